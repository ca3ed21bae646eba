"""The fused backend: our own forward pass for Llama-like models, on the C kernels of `cpu/`."""

from collections.abc import Sequence

from torch import Tensor
from transformers import PreTrainedModel

from outlast.kernels.cpu.losses import TOKEN_MULTIPLE
from outlast.kernels.cpu.matmul import MatmulLibraries
from outlast.kernels.cpu.model import FusedModel
from outlast.kernels.cpu.prefixes import SharedPack
from outlast.kernels.output_layer import OutputLayer
from outlast.kernels.runner import RoutedStates, Runner, RunnerSettings
from outlast.models.balancing import Balancing
from outlast.models.sample import Sample


class FusedRunner(Runner):
    """Runs a model from its weights alone, without calling its blocks. Samples share their common prefixes."""

    def __init__(self, model: PreTrainedModel, settings: RunnerSettings) -> None:
        super().__init__(model, settings)
        libraries = MatmulLibraries(*settings.matmuls.split())
        self._fused = FusedModel(model, settings.dtype, settings.activation_checkpointing, libraries)
        self._output_layer = OutputLayer(model, settings)

    def hidden_states(self, samples: Sequence[Sample]) -> Tensor:
        return self._fused.hidden_states(SharedPack.of(samples, TOKEN_MULTIPLE))

    def routed_states(self, samples: Sequence[Sample], balancing: Balancing) -> RoutedStates:
        pack = SharedPack.of(samples, TOKEN_MULTIPLE)
        return RoutedStates(self._fused.hidden_states(pack, routes_every_token=True), pack.slots_as_given)

    def logits(self, hidden_states: Tensor) -> Tensor:
        return self._output_layer.logits(hidden_states)

    def losses(self, hidden_states: Tensor, targets: Tensor, summed: bool, temperature: float) -> Tensor:
        if temperature == 1 and self._fused.can_fuse_loss(summed):
            return self._fused.loss(hidden_states, targets, summed)
        losses = self._output_layer.losses(hidden_states, targets, temperature)
        return losses.sum() if summed else losses

    def weights_changed(self) -> None:
        self._fused.weights_changed()
