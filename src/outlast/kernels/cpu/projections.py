"""Linear layers that share an input, with their LoRA adapters, as one step of autograd."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from peft.tuners.lora import Linear as LoraLinear
from peft.tuners.lora.variants import DoraLinearVariant
from torch import Tensor, nn
from torch.autograd import Function

from outlast.devices.allocator import empty_activations_like
from outlast.kernels.cpu.matmul import (
    MatmulLibraries,
    linear,
    linear_is_only_kernels,
    lora_a_gradient,
    lora_b_gradient,
    matmul,
    weight_gradients,
)
from outlast.kernels.cpu.native import call

Layer = Any
"""An `nn.Linear`, peft's LoRA layer around one, or any other layer that takes their place, such as a quantized one."""


class _Parameters(NamedTuple):
    """The parameters of one linear layer and its adapter."""

    weight: Tensor
    bias: Tensor | None
    lora_a: Tensor | None
    lora_b: Tensor | None


class _LayerCopy(NamedTuple):
    """One layer's weights in the dtype of the matmuls. A frozen weight is already in it, and is not really copied."""

    weight: Tensor
    bias: Tensor | None
    scaled_b: Tensor | None
    """The adapter's B, multiplied by `scale`."""
    scale: float
    dora_norms: Tensor | None
    """With DoRA, the norm of each row of the adapted weight. As in the paper, no gradient passes through them."""


@dataclass(frozen=True)
class _Copies:
    """The weights of a group of layers, ready for the matmuls. They are made once for all micro-batches of a step."""

    layers: list[_LayerCopy]
    stacked_a: Tensor | None
    """The A of every adapter, one below the other, so that one matmul serves them all. None if there is no adapter."""
    ranks: list[int]
    """The rank of each layer's adapter, which is 0 if it has none."""
    libraries: MatmulLibraries

    def split_by_layer(self, stacked: Tensor, dim: int) -> Sequence[Tensor]:
        """Split a tensor along the dimension in which all adapters' ranks lie, with an empty part for a plain layer."""
        return stacked.split_with_sizes(self.ranks, dim)

    def split_by_adapter(self, stacked: Tensor, dim: int) -> list[Tensor]:
        """Do as `split_by_layer`, but give no part for a layer without an adapter."""
        return [part for part in self.split_by_layer(stacked, dim) if part.shape[dim]]


class DropoutMask:
    """One dropout mask, which is drawn from torch's generator as a seed and can be applied any number of times."""

    def __init__(self, rate: float) -> None:
        self._rate = float(rate)
        self._seed = int(torch.randint(2**62, ()))
        self.keep_scale = 1 / (1 - rate)
        """The factor by which dropout multiplies what it keeps. Applying the mask leaves that to the caller."""

    def __call__(self, x: Tensor, add_to: Tensor | None = None) -> Tensor:
        """Return `x` with the dropped values set to zero. If `add_to` is given, add that to it in place."""
        out = empty_activations_like(x) if add_to is None else add_to
        call("dropout", x.dtype, *x.shape, add_to is not None, self._seed, self._rate, x, out)
        return out


class Projections:
    """Applies several linear layers to one input, such as those for queries, keys and values.

    If our kernels cannot compute one of the layers, each layer's own forward pass is called instead.
    """

    def __init__(self, layers: Sequence[Layer], dtype: torch.dtype, libraries: MatmulLibraries) -> None:
        self._layers = layers
        self._dtype = dtype
        self._libraries = libraries
        self._can_fuse = all(_can_fuse(layer) for layer in layers)
        self._uses_dora = any(_uses_dora(layer) for layer in layers)
        self._parameters = [_parameters_of(layer) for layer in layers] if self._can_fuse else []
        self._dropouts = [layer.lora_dropout["default"] for layer in layers if isinstance(layer, LoraLinear)]
        self._copies: _Copies | None = None

    def __call__(
        self, x: Tensor, recompute_x: Callable[..., Tensor] = torch.detach, *recompute_from: Tensor
    ) -> Sequence[Tensor]:
        """Return each layer's output for `x`, with gradients.

        To save memory, `x` need not be kept for the backward pass: `recompute_x(*recompute_from)` must then give it
        again, from tensors that are kept anyway.
        """
        if not self._can_fuse:
            with torch.autocast("cpu", torch.bfloat16, enabled=self._dtype == torch.bfloat16):
                return [layer(x).to(self._dtype) for layer in self._layers]
        copies = self._current_copies()
        parameters = [parameter for layer_parameters in self._parameters for parameter in layer_parameters]
        outputs = _Project.apply(copies, recompute_x, recompute_from or (x,), self._draw_masks(), x, *parameters)
        if not self._uses_dora:
            return outputs
        return [
            _with_dora_magnitudes(layer, y, copy.dora_norms)
            for layer, y, copy in zip(self._layers, outputs, copies.layers, strict=True)
        ]

    def infer(self, x: Tensor) -> Sequence[Tensor]:
        """Return each layer's output for `x`, for generating. This is quick even for a single token."""
        if not self._can_fuse or self._uses_dora:
            return self(x)
        copies = self._current_copies()
        if copies.stacked_a is None:
            return [linear(x, layer.weight, None, layer.bias) for layer in copies.layers]
        low_ranks = copies.split_by_layer(linear(x, copies.stacked_a), dim=1)
        return [
            linear(x, layer.weight, None if layer.scaled_b is None else (low_rank, layer.scaled_b), layer.bias)
            for layer, low_rank in zip(copies.layers, low_ranks, strict=True)
        ]

    def can_be_recorded(self, tokens: int) -> bool:
        """Return whether `infer` on that many tokens computes nothing in torch, so that a `Recording` can replay it."""
        if not self._can_fuse or self._uses_dora:
            return False
        has_bias = any(parameters.bias is not None for parameters in self._parameters)
        return linear_is_only_kernels(tokens, self._dtype, has_bias)

    def weights_changed(self) -> None:
        self._copies = None

    def _draw_masks(self) -> list[DropoutMask]:
        """Return a new dropout mask for each adapter, or no masks if dropout is off."""
        for dropout in self._dropouts:
            if isinstance(dropout, nn.Dropout) and dropout.training:
                return [DropoutMask(dropout.p) for _ in self._dropouts] if dropout.p else []
        return []

    def _current_copies(self) -> _Copies:
        if self._copies is None:
            self._copies = self._copy_weights()
        return self._copies

    @torch.no_grad()
    def _copy_weights(self) -> _Copies:
        all_a = [parameters.lora_a for parameters in self._parameters if parameters.lora_a is not None]
        return _Copies(
            layers=[
                _copy_layer(layer, parameters, self._dtype)
                for layer, parameters in zip(self._layers, self._parameters, strict=True)
            ],
            stacked_a=torch.cat(all_a).to(self._dtype) if all_a else None,
            ranks=[0 if parameters.lora_a is None else len(parameters.lora_a) for parameters in self._parameters],
            libraries=self._libraries,
        )


def _can_fuse(layer: Layer) -> bool:
    """Return whether our kernels can compute the layer: an `nn.Linear`, perhaps with LoRA or dropout-free DoRA."""
    if type(layer) is not LoraLinear:
        return type(layer) is nn.Linear
    if type(layer.base_layer) is not nn.Linear:
        return False
    dropout = layer.lora_dropout["default"]
    if layer.lora_variant:
        return _uses_dora(layer) and isinstance(dropout, nn.Identity)
    return isinstance(dropout, nn.Identity | nn.Dropout)


def _uses_dora(layer: Layer) -> bool:
    return isinstance(layer, LoraLinear) and type(layer.lora_variant.get("default")) is DoraLinearVariant


def _parameters_of(layer: Layer) -> _Parameters:
    """Return the parameters that `_Project` applies. DoRA's bias is left out, to be added after its magnitudes."""
    if not isinstance(layer, LoraLinear):
        return _Parameters(layer.weight, layer.bias, None, None)
    bias = None if _uses_dora(layer) else layer.base_layer.bias
    return _Parameters(layer.base_layer.weight, bias, layer.lora_A["default"].weight, layer.lora_B["default"].weight)


def _copy_layer(layer: Layer, parameters: _Parameters, dtype: torch.dtype) -> _LayerCopy:
    weight, bias, lora_a, lora_b = parameters
    weight_copy = weight.detach().to(dtype)
    bias_copy = None if bias is None else bias.detach().to(dtype)
    if lora_a is None or lora_b is None:
        return _LayerCopy(weight_copy, bias_copy, scaled_b=None, scale=0.0, dora_norms=None)
    scale = layer.scaling["default"]
    dora_norms = torch.addmm(weight.float(), lora_b, lora_a, alpha=scale).norm(dim=1) if _uses_dora(layer) else None
    return _LayerCopy(weight_copy, bias_copy, (lora_b * scale).to(dtype), scale, dora_norms)


def _with_dora_magnitudes(layer: Layer, y: Tensor, dora_norms: Tensor | None) -> Tensor:
    """If the layer uses DoRA, rescale each of its outputs to the trained magnitude, and then add the bias."""
    if dora_norms is None:
        return y
    # A factor near 1 would lose its digits in bf16, so only its difference from 1 is rounded.
    excess = layer.lora_magnitude_vector["default"].weight / dora_norms - 1
    y = torch.addcmul(y, y, excess.to(y.dtype))
    bias = layer.base_layer.bias
    return y if bias is None else y + bias.to(y.dtype)


class _Project(Function):
    """Returns the output of each layer in `copies` for `x`.

    `masks` has a dropout mask for each adapter, or is empty. `parameters` has the fields of each layer's `_Parameters`.
    Their values are read from `copies`, and they are inputs only so that autograd hands them their gradients.
    """

    @staticmethod
    def forward(
        ctx: Any,
        copies: _Copies,
        recompute_x: Callable[..., Tensor],
        recompute_from: Sequence[Tensor],
        masks: Sequence[DropoutMask],
        x: Tensor,
        *parameters: Tensor | None,
    ) -> tuple[Tensor, ...]:
        low_rank = _apply_all_a(x, copies, masks)
        outputs = []
        for layer, layer_low_rank in zip(copies.layers, copies.split_by_layer(low_rank, dim=1), strict=True):
            adapter = None if layer.scaled_b is None else (layer_low_rank, layer.scaled_b.T)
            y = matmul(x, layer.weight.T, adapter=adapter, library=copies.libraries.forward)
            outputs.append(y if layer.bias is None else y.add_(layer.bias))
        ctx.copies = copies
        ctx.recompute_x = recompute_x
        ctx.masks = masks
        ctx.save_for_backward(low_rank, *recompute_from)
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *d_outputs: Tensor) -> tuple[Tensor | None, ...]:
        copies: _Copies = ctx.copies
        low_rank, *recompute_from = ctx.saved_tensors
        x = ctx.recompute_x(*recompute_from)
        d_ys = [d_y.contiguous() for d_y in d_outputs]
        wants_d_x, *wanted = ctx.needs_input_grad[4:]

        adapters = _adapter_gradients(d_ys, x, low_rank, copies, ctx.masks)
        # Each layer has four entries in `wanted`, of which the first is for its weight.
        trained_d_ys = [d_y for d_y, wants_weight in zip(d_ys, wanted[::4], strict=True) if wants_weight]
        d_weights = iter(weight_gradients(trained_d_ys, x, copies.libraries.weight_gradient))
        d_x = _input_gradient(d_ys, adapters.d_low_rank, copies, ctx.masks) if wants_d_x else None

        d_parameters: list[Tensor | None] = []
        for index, d_y in enumerate(d_ys):
            wants_weight, wants_bias, wants_a, wants_b = wanted[4 * index : 4 * index + 4]
            d_parameters += [
                next(d_weights) if wants_weight else None,
                d_y.sum(0, dtype=torch.float32) if wants_bias else None,
                adapters.d_a[index] if wants_a else None,
                adapters.d_b[index] if wants_b else None,
            ]
        return None, None, None, None, d_x, *d_parameters


def _apply_all_a(x: Tensor, copies: _Copies, masks: Sequence[DropoutMask]) -> Tensor:
    """Return `dropout(x) @ A.T` for all adapters side by side. With no adapter, the result has no columns."""
    if copies.stacked_a is None:
        return x[:, :0]
    if not masks:
        return matmul(x, copies.stacked_a.T)
    all_a = copies.split_by_adapter(copies.stacked_a, dim=0)
    low_ranks = [matmul(mask(x), lora_a.T) for mask, lora_a in zip(masks, all_a, strict=True)]
    return torch.cat(low_ranks, dim=1).mul_(masks[0].keep_scale)


class _AdapterGradients(NamedTuple):
    d_a: Sequence[Tensor | None]
    """The gradient of each layer's A."""
    d_b: Sequence[Tensor | None]
    """The gradient of each layer's B."""
    d_low_rank: Tensor
    """The gradient of all adapters' `masked x @ A.T`, side by side."""


def _adapter_gradients(
    d_ys: list[Tensor], x: Tensor, low_rank: Tensor, copies: _Copies, masks: Sequence[DropoutMask]
) -> _AdapterGradients:
    """Run the backward pass through the adapters, from the gradient of each layer's output."""
    if copies.stacked_a is None:
        return _AdapterGradients(d_a=(), d_b=(), d_low_rank=low_rank)

    d_low_rank = torch.empty_like(low_rank)
    d_b: list[Tensor | None] = []
    first_column = 0
    for d_y, layer, rank in zip(d_ys, copies.layers, copies.ranks, strict=True):
        if layer.scaled_b is None:
            d_b.append(None)
        else:
            d_b.append(lora_b_gradient(d_y, layer.scaled_b, layer.scale, low_rank, d_low_rank, first_column))
        first_column += rank

    if masks:
        d_parts = copies.split_by_adapter(d_low_rank.mul_(masks[0].keep_scale), dim=1)
        d_stacked_a = torch.cat([lora_a_gradient(d_part, mask(x)) for d_part, mask in zip(d_parts, masks, strict=True)])
    else:
        d_stacked_a = lora_a_gradient(d_low_rank, x)
    return _AdapterGradients(copies.split_by_layer(d_stacked_a, dim=0), d_b, d_low_rank)


def _input_gradient(d_ys: list[Tensor], d_low_rank: Tensor, copies: _Copies, masks: Sequence[DropoutMask]) -> Tensor:
    """Return the gradient of the layers' shared input: the sum of what passes back through each weight and adapter."""
    library = copies.libraries.input_gradient
    # Without dropout, all adapters' share is one narrow matmul, which rides along with the first layer's.
    adapters = (d_low_rank, copies.stacked_a) if copies.stacked_a is not None and not masks else None
    d_x = matmul(d_ys[0], copies.layers[0].weight, adapter=adapters, library=library)
    for d_y, layer in zip(d_ys[1:], copies.layers[1:], strict=True):
        d_x = matmul(d_y, layer.weight, add_to=d_x, library=library)
    if copies.stacked_a is not None and masks:
        d_parts = copies.split_by_adapter(d_low_rank, dim=1)
        all_a = copies.split_by_adapter(copies.stacked_a, dim=0)
        for mask, d_part, lora_a in zip(masks, d_parts, all_a, strict=True):
            mask(matmul(d_part, lora_a), add_to=d_x)
    return d_x
