"""The balancing loss of a mixture of experts, which keeps its routers from sending all tokens to a few experts.

It is the Switch Transformer's loss as transformers computes it, but for each sample alone. A step's gradient then does
not depend on which samples share a micro-batch or a rank.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import reduce
from operator import attrgetter
from typing import NamedTuple, cast

import torch
from torch import Tensor, nn
from transformers import PretrainedConfig, PreTrainedModel
from transformers.utils import ModelOutput

from outlast.models.families import runs_own_code

DEFAULT_COEFFICIENT = 0.001
"""The weight of the balancing loss if the config names none. It is the default of most families that do."""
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
    """[tokens, experts], in fp32. Each token's probabilities sum to 1."""
    chosen: Tensor
    """[tokens, experts for each token]: the indices of the experts that each token was sent to."""


def _routing_from_logits(router: nn.Module, output: Sequence[Tensor]) -> Routing:
    """Read the output of the usual router: its logits, the chosen experts' weights, and the chosen experts.

    The choice is taken from the router and not from the logits, because some families add a bias before they choose.
    """
    return Routing(output[0].float().softmax(-1), output[2])


def _routing_from_probabilities(router: nn.Module, output: Sequence[Tensor]) -> Routing:
    """Read the output of a router that returns probabilities where the usual router returns logits."""
    return Routing(output[0].float(), output[2])


def _routing_from_last_logits(router: nn.Module, output: Sequence[Tensor]) -> Routing:
    """Read the output of a router that returns its logits last."""
    return _top_k_routing(output[-1], cast(int, router.top_k))


def _routing_from_product_keys(router: nn.Module, output: Sequence[Tensor]) -> Routing:
    """Read the output of a router whose experts form a grid. An expert's logit is its row's plus its column's."""
    row_logits, column_logits = output[-1]
    logits = (row_logits[:, :, None] + column_logits[:, None, :]).flatten(1)
    return _top_k_routing(logits, cast(int, router.top_k))


def _top_k_routing(logits: Tensor, experts_per_token: int) -> Routing:
    return Routing(logits.float().softmax(-1), logits.topk(experts_per_token).indices)


_ROUTING_READERS: dict[str, Callable[[nn.Module, Sequence[Tensor]], Routing]] = {
    "doge": _routing_from_product_keys,
    "gemma4_text": _routing_from_probabilities,
    "jetmoe": _routing_from_last_logits,
    "llama4_text": _routing_from_last_logits,
}
"""How to read the output of the routers that are unusual, by the `model_type` of the text model."""


@dataclass(frozen=True)
class Balancing:
    """One model's balancing loss: its weight in the total loss, and how to learn what the routers did."""

    coefficient: float
    config: PretrainedConfig
    routers: list[nn.Module]
    """Empty for a model that runs code of its own. Its forward pass is asked for its routers' logits instead."""

    @contextmanager
    def recording(self) -> Iterator[list[Routing]]:
        """Yield a list that is filled, when the block ends, with what each router did within it."""
        outputs: list[tuple[nn.Module, Sequence[Tensor]]] = []

        def keep_output(router: nn.Module, inputs: object, output: Sequence[Tensor]) -> None:
            # A hook must compute nothing, because activation checkpointing repeats the pass without it.
            outputs.append((router, output))

        routings: list[Routing] = []
        with ExitStack() as hooks:
            for router in self.routers:
                hooks.enter_context(router.register_forward_hook(keep_output))
            yield routings
        read = _ROUTING_READERS.get(self.config.model_type, _routing_from_logits)
        routings += [read(router, output) for router, output in outputs]

    def routings_in(self, output: ModelOutput) -> list[Routing]:
        """Return what each router did, from the output of a forward pass that was given `output_router_logits`."""
        layers = [logits for logits in output.router_logits if logits is not None]
        return [_top_k_routing(logits.flatten(0, -2), self.config.num_experts_per_tok) for logits in layers]


def balancing_of(model: PreTrainedModel) -> Balancing | None:
    """Return the model's balancing loss, or None if the model is dense, its routers are frozen or the weight is 0."""
    config = model.config.get_text_config()
    routers = _routers(model)
    if routers:
        weights = [weight for router in routers for weight in router.parameters()]
    elif _has_routers_in_own_code(config):
        weights = [weight for name, weight in model.named_parameters() if ".gate." in name or ".router." in name]
    else:
        return None
    coefficient = _coefficient(config)
    is_trained = any(weight.requires_grad for weight in weights)
    return Balancing(coefficient, config, routers) if coefficient and is_trained else None


def _coefficient(config: PretrainedConfig) -> float:
    """Return the weight of the balancing loss, under whichever name the model's family gives it."""
    for name in _COEFFICIENT_NAMES:
        with suppress(AttributeError):
            value = attrgetter(name)(config)
            if value is not None:
                return float(value)
    return DEFAULT_COEFFICIENT


def _routers(model: nn.Module) -> list[nn.Module]:
    """Return the layers whose output transformers would report as `router_logits`."""
    submodels = [module for module in model.modules() if isinstance(module, PreTrainedModel)]
    recorders = [submodel.can_record_outputs.get("router_logits") for submodel in submodels]
    router_classes = tuple(recorder.target_class for recorder in recorders if recorder)
    return [layer for layer in model.modules() if isinstance(layer, router_classes)]


def _has_routers_in_own_code(config: PretrainedConfig) -> bool:
    """Return whether the model runs code of its own, with a config that has the settings of a mixture of experts."""
    settings = ("output_router_logits", "router_aux_loss_coef", "num_experts_per_tok")
    return runs_own_code(config) and all(hasattr(config, setting) for setting in settings)


def sample_balancing_losses(routings: list[Routing], token_indices: Tensor, lengths: list[int]) -> Tensor:
    """Return each sample's balancing loss. Under even routing it equals the number of experts for each token.

    The loss is the number of experts, times the sum over experts of the mean probability that the sample's tokens give
    an expert, times the share of them that were sent to it. Both means are also over all routers.

    `token_indices` has the index of each token of each sample among the tokens that the routers saw, and so leaves
    padding out. `lengths` has each sample's number of tokens.
    """
    probabilities = reduce(torch.add, (routing.probabilities for routing in routings))
    times_chosen = torch.zeros_like(probabilities)
    for routing in routings:
        times_chosen.scatter_add_(1, routing.chosen, torch.ones_like(routing.chosen, dtype=times_chosen.dtype))
    by_token = torch.stack([probabilities, times_chosen], dim=1).index_select(0, token_indices) / len(routings)
    by_sample = torch.stack([tokens.mean(0) for tokens in by_token.split(lengths)])
    mean_probabilities = by_sample[:, 0]
    chosen_shares = by_sample[:, 1]
    expert_count = probabilities.shape[1]
    return (mean_probabilities * chosen_shares).sum(1) * expert_count
