"""The packed backend: the model's own layers, on samples that are laid end to end with no padding."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from outlast.devices.hardware import is_gpu
from outlast.kernels.cpu.experts import experts_forwards
from outlast.kernels.cpu.native import why_not_compiled
from outlast.kernels.cuda import kernels as gpu
from outlast.kernels.cuda import liger
from outlast.kernels.cuda.compiler import COMPILER, compile_norms_and_mlps
from outlast.kernels.output_layer import OutputLayer
from outlast.kernels.packing import Pack, packed_attention
from outlast.kernels.patches import Patch, replaced_attention, text_body
from outlast.kernels.runner import RoutedStates, Runner, RunnerSettings
from outlast.models.balancing import Balancing
from outlast.models.families import family_of
from outlast.models.sample import Sample

LayerForwards = dict[nn.Module, Callable[..., Tensor]]
"""For some of a model's layers, the function to call in place of the layer's own `forward`."""


class PackedRunner(Runner):
    """Runs a model on a pack, with attention that stays within each sample. On a GPU it adds the kernels that work."""

    def __init__(self, model: PreTrainedModel, settings: RunnerSettings) -> None:
        super().__init__(model, settings)
        self._output_layer = OutputLayer(model, settings)
        forwards = _experts_forwards(model, settings) | _recurrent_forwards(model)
        self._patches += [Patch(layer, "forward", forward) for layer, forward in forwards.items()]
        if is_gpu(settings.device):
            self.gpu_kernels, self.warnings = gpu.working_kernels(model, settings.dtype, settings.device)
        if gpu.LIGER in self.gpu_kernels:
            self._patches += liger.patches(model)
        if gpu.LIGER_LOSS in self.gpu_kernels:
            self._output_layer.cross_entropy_kernel = liger.cross_entropy
        if COMPILER in self.gpu_kernels:
            self.compile()
        self._enable_activation_checkpointing()

    def compile(self) -> None:
        """Apply `torch.compile` to the loss, and to the norms and MLPs unless Liger has replaced them."""
        self._output_layer.compile()
        if gpu.LIGER not in self.gpu_kernels:
            compile_norms_and_mlps(self.model)

    def hidden_states(self, samples: Sequence[Sample]) -> Tensor:
        pack = Pack.of(samples, self.settings.device, gpu.attention_kernel(self.gpu_kernels))
        body = text_body(self.model)
        with self.settings.autocast(), self._in_pass():
            output = body(input_ids=pack.tokens[None], position_ids=pack.positions[None], pack=pack, use_cache=False)
        return output.last_hidden_state[0].index_select(0, pack.predicting)

    def routed_states(self, samples: Sequence[Sample], balancing: Balancing) -> RoutedStates:
        token_count = sum(len(sample.tokens) for sample in samples)
        return RoutedStates(self.hidden_states(samples), torch.arange(token_count, device=self.settings.device))

    def logits(self, hidden_states: Tensor) -> Tensor:
        return self._output_layer.logits(hidden_states)

    def losses(self, hidden_states: Tensor, targets: Tensor, summed: bool, temperature: float) -> Tensor:
        if self._output_layer.can_fuse_loss(summed):
            return self._output_layer.fused_losses(hidden_states, targets, summed, temperature)
        losses = self._output_layer.losses(hidden_states, targets, temperature)
        return losses.sum() if summed else losses

    @contextmanager
    def _in_pass(self) -> Iterator[None]:
        """Within the block, the model builds no mask and expects a `pack` keyword. Afterwards it is a stock model."""
        with replaced_attention(self.model, packed_attention), super()._in_pass():
            yield


def _experts_forwards(model: PreTrainedModel, settings: RunnerSettings) -> LayerForwards:
    """Return faster forward functions for the model's experts. In bf16 on a CPU they use our kernel, if it builds."""
    if is_gpu(settings.device):
        return experts_forwards(model, None, torch_dtype=settings.dtype)
    if settings.dtype == torch.bfloat16:
        with_our_kernel = experts_forwards(model, settings.dtype)
        if with_our_kernel and not why_not_compiled(settings.dtype):
            return with_our_kernel
    return experts_forwards(model, None)


def _recurrent_forwards(model: PreTrainedModel) -> LayerForwards:
    """Return forward functions that keep each recurrent layer from carrying its state from one sample to the next."""
    layer_name = family_of(model.config).recurrent_layer
    if not layer_name:
        return {}
    return {
        layer: partial(_one_sample_at_a_time, layer.forward)
        for name, layer in model.named_modules()
        if name.endswith(f".{layer_name}")
    }


def _one_sample_at_a_time(forward: Callable[..., Tensor], hidden_states: Tensor, *, pack: Pack, **_: object) -> Tensor:
    return torch.cat([forward(sample) for sample in hidden_states.split(pack.lengths, dim=1)], dim=1)
