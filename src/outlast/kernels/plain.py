"""The plain backend: the model's own forward pass, on samples that are padded to one length."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from transformers import PreTrainedModel
from transformers.utils import ModelOutput

from outlast.devices.hardware import is_gpu
from outlast.devices.transfers import indices_to_device
from outlast.kernels.output_layer import token_losses
from outlast.kernels.runner import RoutedStates, Runner, RunnerSettings
from outlast.models.balancing import Balancing
from outlast.models.families import why_not_strictly_causal
from outlast.models.parts import blocks_of
from outlast.models.sample import Sample


class PlainRunner(Runner):
    """Runs any causal language model as transformers does. Its "hidden states" are already the model's logits."""

    def __init__(self, model: PreTrainedModel, settings: RunnerSettings) -> None:
        super().__init__(model, settings)
        # transformers would wait for a GPU in order to look at a mask. Padding comes last, so causal models need none.
        self._needs_mask = not is_gpu(settings.device) or bool(why_not_strictly_causal(model.config))
        self._enable_activation_checkpointing()

    def hidden_states(self, samples: Sequence[Sample]) -> Tensor:
        return self._predicting_logits(self._run(samples), samples)

    def routed_states(self, samples: Sequence[Sample], balancing: Balancing) -> RoutedStates:
        if balancing.routers:
            output = self._run(samples)
            routings = []
        else:
            output = self._run(samples, output_router_logits=True)
            routings = balancing.routings_in(output)
        token_indices = indices_to_device(np.flatnonzero(_attention_mask(samples)), self.settings.device)
        return RoutedStates(self._predicting_logits(output, samples), token_indices, routings)

    def logits(self, hidden_states: Tensor) -> Tensor:
        return hidden_states.float()

    def losses(self, hidden_states: Tensor, targets: Tensor, summed: bool, temperature: float) -> Tensor:
        losses = token_losses(self.logits(hidden_states), targets, temperature)
        return losses.sum() if summed else losses

    def _run(self, samples: Sequence[Sample], **options: bool) -> ModelOutput:
        """Call the model on the padded samples, with `options` as further keyword arguments."""
        device = self.settings.device
        input_ids = indices_to_device(_padded([sample.tokens for sample in samples]), device)
        inputs = {"input_ids": input_ids}
        if self._needs_mask:
            inputs["attention_mask"] = indices_to_device(_attention_mask(samples), device)
        no_waiting = nullcontext() if self._needs_mask else _known_to_be_unpacked(self.model, input_ids.shape)
        with self.settings.autocast(), self._in_pass(), no_waiting:
            return self.model(**inputs, **options, use_cache=False)

    def _predicting_logits(self, output: ModelOutput, samples: Sequence[Sample]) -> Tensor:
        """Return the logits at the position before each token that a loss mask selects."""
        selected = np.flatnonzero(_padded([sample.loss_mask for sample in samples]))
        return output.logits.flatten(0, 1).index_select(0, indices_to_device(selected - 1, self.settings.device))


def _padded(rows: Sequence[np.ndarray]) -> np.ndarray:
    """Stack rows of different lengths into one array, with zeros after the end of each."""
    padded = np.zeros((len(rows), max(map(len, rows))), np.int64)
    for index, row in enumerate(rows):
        padded[index, : len(row)] = row
    return padded


def _attention_mask(samples: Sequence[Sample]) -> np.ndarray:
    return _padded([np.ones(len(sample.tokens)) for sample in samples])


@contextmanager
def _known_to_be_unpacked(model: PreTrainedModel, shape: torch.Size) -> Iterator[None]:
    """Keep a call of `model` on input ids of that shape, with no attention mask, from waiting for the GPU.

    Given no mask, transformers reads the position ids to see whether a row holds several packed sequences. The model
    has just made those ids itself, so the answer is known. The check comes before the first block, where the mode that
    answers it is ended, because a function mode slows every operation a little.
    """
    with ExitStack() as mode, ExitStack() as hooks:
        mode.enter_context(_ConsecutivePositions(shape))
        for block in blocks_of(model):
            hooks.enter_context(block.register_forward_pre_hook(lambda *_: mode.close()))
        yield


class _ConsecutivePositions(TorchFunctionMode):
    """Answers the `torch.diff` with which transformers compares position ids: each is one more than the one before.

    The answer is a tensor in main memory, so reading it does not wait for the GPU.
    """

    def __init__(self, shape: torch.Size) -> None:
        super().__init__()
        self._shape = shape

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if function is torch.diff and "prepend" in kwargs:
            positions = args[0]
            if positions.shape == self._shape and positions.dtype == torch.int64:
                return torch.ones(self._shape, dtype=torch.int64, device="cpu")
        return function(*args, **kwargs)
