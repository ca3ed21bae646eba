"""The balancing loss of a mixture of experts, which keeps its routers from sending all tokens to a few experts.

It is the Switch Transformer's loss as transformers computes it, but for each row alone. A step's gradient then does not
depend on which rows share a micro-batch or a rank.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import reduce
from operator import attrgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

DEFAULT_COEFFICIENT = 0.001
"""For a config that names none. It is the default of most families that do."""
_COEFFICIENT_NAMES = (
    "router_aux_loss_coef",
    "aux_loss_coef",  # JetMoE
    "aux_loss_alpha",  # DeepSeek
    "moe_aux_loss_coeff",  # Aria
    "ffn_config.moe_loss_weight",  # DBRX
)


class Routing(NamedTuple):
    """What one router did with the tokens of one pass."""

    probabilities: Tensor
    """[tokens, experts], in fp32. Each token's sum to 1."""
    chosen: Tensor
    """[tokens, experts for each token]"""


def _from_logits(router: Any, output: Any) -> Routing:
    """The choice is the router's own, since some families add a bias to the logits before they choose."""
    return Routing(output[0].float().softmax(-1), output[2])


def _from_probabilities(router: Any, output: Any) -> Routing:
    return Routing(output[0].float(), output[2])


def _from_last_logits(router: Any, output: Any) -> Routing:
    return _top(output[-1], router.top_k)


def _from_product_keys(router: Any, output: Any) -> Routing:
    first, second = output[-1]
    return _top((first[:, :, None] + second[:, None, :]).flatten(1), router.top_k)


def _top(logits: Tensor, count: int) -> Routing:
    return Routing(logits.float().softmax(-1), logits.topk(count).indices)


# By the `model_type` of the text model. Other routers return their logits, their weights and their choice.
_READERS: dict[str, Callable[[Any, Any], Routing]] = {
    "doge": _from_product_keys,
    "gemma4_text": _from_probabilities,
    "jetmoe": _from_last_logits,
    "llama4_text": _from_last_logits,
}


@dataclass(frozen=True)
class Balancing:
    coefficient: float
    config: Any
    routers: list[nn.Module]
    """Empty for a model that runs code of its own. Its forward pass is asked for its routers' logits instead."""

    @contextmanager
    def recording(self) -> Iterator[list[Routing]]:
        """Yields a list that is filled, when the block ends, with what each router did within it."""
        outputs: list[tuple[nn.Module, Any]] = []
        routings: list[Routing] = []
        with ExitStack() as hooks:
            for router in self.routers:
                # A hook must compute nothing: activation checkpointing repeats the pass without it.
                hook = router.register_forward_hook(lambda module, _, output: outputs.append((module, output)))
                hooks.callback(hook.remove)
            yield routings
        read = _READERS.get(self.config.model_type, _from_logits)
        routings += [read(router, output) for router, output in outputs]

    def routings_in(self, output: Any) -> list[Routing]:
        """From the output of a forward pass that was given `output_router_logits`."""
        layers = [logits for logits in output.router_logits if logits is not None]
        return [_top(logits.flatten(0, -2), self.config.num_experts_per_tok) for logits in layers]


def balancing_of(model: Any) -> Balancing | None:
    """None where there is nothing to balance: the model is dense, its routers are frozen, or the coefficient is 0."""
    config = model.config.get_text_config()
    coefficient = _coefficient(config)
    routers = _routers(model)
    if routers:
        weights = [weight for router in routers for weight in router.parameters()]
    elif _has_routers_of_its_own(config):
        weights = [weight for name, weight in model.named_parameters() if ".gate." in name or ".router." in name]
    else:
        return None
    is_trained = any(weight.requires_grad for weight in weights)
    return Balancing(coefficient, config, routers) if coefficient and is_trained else None


def _coefficient(config: Any) -> float:
    for name in _COEFFICIENT_NAMES:
        with suppress(AttributeError):
            value = attrgetter(name)(config)
            if value is not None:
                return float(value)
    return DEFAULT_COEFFICIENT


def _routers(model: nn.Module) -> list[nn.Module]:
    """The layers whose output transformers would give as `router_logits`."""
    parts = [part for part in model.modules() if isinstance(part, PreTrainedModel)]
    recorders = [part.can_record_outputs.get("router_logits") for part in parts]
    kinds = tuple(recorder.target_class for recorder in recorders if recorder)
    return [layer for layer in model.modules() if isinstance(layer, kinds)]


def _has_routers_of_its_own(config: Any) -> bool:
    is_own_code = not type(config).__module__.startswith("transformers.models.")
    settings = ("output_router_logits", "router_aux_loss_coef", "num_experts_per_tok")
    return is_own_code and all(hasattr(config, setting) for setting in settings)


def row_losses(routings: list[Routing], places: Tensor, lengths: list[int]) -> Tensor:
    """Each row's loss. Under even routing it equals the number of experts for each token.

    `places` lists where each token of each row lies among those that the routers saw, and so leaves padding out.
    """
    probabilities = reduce(torch.add, (routing.probabilities for routing in routings))
    counts = torch.zeros_like(probabilities)
    for routing in routings:
        counts.scatter_add_(1, routing.chosen, torch.ones_like(routing.chosen, dtype=counts.dtype))
    by_token = torch.stack([probabilities, counts], 1).index_select(0, places) / len(routings)
    by_row = torch.stack([tokens.mean(0) for tokens in by_token.split(lengths)])
    return (by_row[:, 0] * by_row[:, 1]).sum(1) * probabilities.shape[1]
