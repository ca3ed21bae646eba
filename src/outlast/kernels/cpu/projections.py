"""Linear layers that share an input, with their LoRA adapters, as one step of autograd."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import accumulate, compress
from typing import Any

import torch
from peft.tuners.lora import Linear as LoraLinear
from peft.tuners.lora.variants import DoraLinearVariant
from torch import Tensor, nn
from torch.autograd import Function

from outlast.devices.allocator import like
from outlast.kernels.cpu.matmul import (
    OWN,
    MatmulLibraries,
    down_gradient,
    is_one_kernel,
    linear,
    matmul,
    up_gradient,
    weight_gradients,
)
from outlast.kernels.cpu.native import call


@dataclass(frozen=True)
class Copies:
    """The layers' weights in the dtype of the matmuls, made once a step. Frozen weights are already in it."""

    weights: list[Tensor]
    biases: list[Tensor | None]
    down: Tensor | None
    """Every adapter's A, stacked."""
    ups: list[Tensor | None]
    """Each layer's B, scaled."""
    ranks: list[int]
    """0 for a layer with no adapter."""
    scales: list[float]
    norms: list[Tensor | None]
    """With DoRA, of each row of the adapted weight. As in the paper, they pass no gradient."""
    by: MatmulLibraries


class Mask:
    """Dropout's, drawn from torch's generator. What it keeps is still to be multiplied by `boost`."""

    def __init__(self, rate: float) -> None:
        self._rate, self._seed, self.boost = float(rate), int(torch.randint(2**62, ())), 1 / (1 - rate)

    def __call__(self, x: Tensor, onto: Tensor | None = None) -> Tensor:
        out = like(x) if onto is None else onto
        call("masked", x.dtype, *x.shape, onto is not None, self._seed, self._rate, x, out)
        return out


class Projections:
    def __init__(self, layers: Sequence[Any], dtype: torch.dtype, by: MatmulLibraries = OWN) -> None:
        self._layers, self._dtype, self._by = layers, dtype, by
        self._copies: Copies | None = None
        self._parts = [_parts_of(layer) for layer in layers] if all(map(_is_simple, layers)) else None
        self._is_one_matmul = self._parts is not None and not any(map(_has_dora, layers))
        self._dropouts = [layer.lora_dropout["default"] for layer in layers if isinstance(layer, LoraLinear)]

    def __call__(self, x: Tensor, remake: Callable[..., Tensor] = torch.detach, *sources: Tensor) -> Sequence[Tensor]:
        """`remake(*sources)` gives `x` again for the backward pass, from tensors that are kept anyway."""
        if self._parts is None:
            with torch.autocast("cpu", torch.bfloat16, enabled=self._dtype == torch.bfloat16):
                return [layer(x).to(self._dtype) for layer in self._layers]
        self._copies = self._copies or self._copy(self._parts)
        parameters = (weight for parts in self._parts for weight in parts)
        rate = next((it.p for it in self._dropouts if isinstance(it, nn.Dropout) and it.training), 0.0)
        masks = [Mask(rate) for _ in self._dropouts if rate]
        outputs = _Project.apply(self._copies, remake, sources or (x,), masks, x, *parameters)
        return outputs if self._is_one_matmul else list(map(_rescaled, self._layers, outputs, self._copies.norms))

    def can_be_recorded(self, tokens: int) -> bool:
        has_bias = any(parts[1] is not None for parts in self._parts or ())
        return self._is_one_matmul and is_one_kernel(tokens, self._dtype, has_bias)

    def apply(self, x: Tensor) -> Sequence[Tensor]:
        """With no gradient, and for as few as one token."""
        if self._parts is None or not self._is_one_matmul:
            return self(x)
        copies = self._copies = self._copies or self._copy(self._parts)
        lows = [x] * len(copies.ups) if copies.down is None else _by_layer(linear(x, copies.down), copies, 1)
        layers = zip(copies.weights, copies.biases, copies.ups, lows, strict=True)
        return [linear(x, weight, None if up is None else (low, up), bias) for weight, bias, up, low in layers]

    def weights_changed(self) -> None:
        self._copies = None

    @torch.no_grad()
    def _copy(self, parts: list[list[Any]]) -> Copies:
        weights, biases, downs, ups = zip(*parts, strict=True)
        scales = [layer.scaling["default"] if isinstance(layer, LoraLinear) else 0.0 for layer in self._layers]
        stack = [down for down in downs if down is not None]
        return Copies(
            weights=[weight.detach().to(self._dtype) for weight in weights],
            biases=[None if bias is None else bias.detach().to(self._dtype) for bias in biases],
            down=torch.cat(stack).to(self._dtype) if stack else None,
            ups=[None if up is None else (up * scale).to(self._dtype) for up, scale in zip(ups, scales, strict=True)],
            ranks=[0 if up is None else up.shape[1] for up in ups],
            scales=scales,
            norms=[
                torch.addmm(weight.float(), up, down, alpha=scale).norm(dim=1) if _has_dora(layer) else None
                for layer, weight, down, up, scale in zip(self._layers, weights, downs, ups, scales, strict=True)
            ],
            by=self._by,
        )


def _is_simple(layer: Any) -> bool:
    """Quantized layers, and DoRA with dropout, keep their own forward pass."""
    if type(layer) is LoraLinear:
        dropouts = (nn.Identity,) if layer.lora_variant else (nn.Identity, nn.Dropout)
        is_known = isinstance(layer.lora_dropout["default"], dropouts) and (not layer.lora_variant or _has_dora(layer))
        return is_known and type(layer.base_layer) is nn.Linear
    return type(layer) is nn.Linear


def _has_dora(layer: Any) -> bool:
    return isinstance(layer, LoraLinear) and type(layer.lora_variant.get("default")) is DoraLinearVariant


def _parts_of(layer: Any) -> list[Any]:
    if isinstance(layer, LoraLinear):
        bias = None if _has_dora(layer) else layer.base_layer.bias
        return [layer.base_layer.weight, bias, layer.lora_A["default"].weight, layer.lora_B["default"].weight]
    return [layer.weight, layer.bias, None, None]


def _rescaled(layer: Any, y: Tensor, norms: Tensor | None) -> Tensor:
    """DoRA's magnitudes, and then the bias. A factor near 1 would lose its digits in bf16, so its excess is applied."""
    if norms is None:
        return y
    y = torch.addcmul(y, y, (layer.lora_magnitude_vector["default"].weight / norms - 1).to(y.dtype))
    return y if layer.base_layer.bias is None else y + layer.base_layer.bias.to(y.dtype)


def _by_layer(stacked: Tensor, copies: Copies, dim: int) -> Sequence[Tensor]:
    return stacked.split_with_sizes(copies.ranks, dim)


def _by_adapter(stacked: Tensor, copies: Copies, dim: int) -> list[Tensor]:
    return [part for part in _by_layer(stacked, copies, dim) if part.shape[dim]]


class _Project(Function):
    """The parameters (weight, bias, A and B of each layer) are inputs only so that their gradients reach them.

    With dropout each adapter has one of the `masks`.
    """

    @staticmethod
    def forward(
        ctx: Any,
        copies: Copies,
        remake: Callable[..., Tensor],
        sources: Sequence[Tensor],
        masks: Sequence[Mask],
        x: Tensor,
        *parameters: Tensor | None,
    ) -> tuple[Tensor, ...]:
        if copies.down is not None and masks:
            downs = zip(masks, _by_adapter(copies.down, copies, 0), strict=True)
            low = torch.cat([matmul(mask(x), down.T) for mask, down in downs], 1).mul_(masks[0].boost)
        else:
            low = x[:, :0] if copies.down is None else matmul(x, copies.down.T)
        outputs, parts = [], _by_layer(low, copies, 1)
        for weight, bias, up, part in zip(copies.weights, copies.biases, copies.ups, parts, strict=True):
            y = matmul(x, weight.T, adapter=None if up is None else (part, up.T), by=copies.by.forward)
            outputs.append(y if bias is None else y.add_(bias))
        ctx.copies, ctx.remake, ctx.masks = copies, remake, masks
        ctx.save_for_backward(low, *sources)
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *d_outputs: Tensor) -> tuple[Tensor | None, ...]:
        (low, *sources), copies, masks = ctx.saved_tensors, ctx.copies, ctx.masks
        x, (to_x, *wanted) = ctx.remake(*sources), ctx.needs_input_grad[4:]
        d_outputs = tuple(d_y.contiguous() for d_y in d_outputs)
        d_x = adapter = None
        d_ups: list[Tensor | None] = [None] * len(d_outputs)
        d_downs: Sequence[Tensor | None] = d_ups
        if copies.down is not None:
            d_low, firsts = torch.empty_like(low), accumulate(copies.ranks, initial=0)
            d_ups = [
                None if up is None else up_gradient(d_y, up, scale, low, d_low, first)
                for d_y, up, scale, first in zip(d_outputs, copies.ups, copies.scales, firsts, strict=False)
            ]
            if masks:
                d_lows = _by_adapter(d_low.mul_(masks[0].boost), copies, 1)
                d_down = torch.cat([down_gradient(d, mask(x)) for d, mask in zip(d_lows, masks, strict=True)])
            else:
                d_down, adapter = down_gradient(d_low, x), (d_low, copies.down)
            d_downs = _by_layer(d_down, copies, 0)
        gradients: list[Tensor | None] = []
        d_weights = iter(weight_gradients(list(compress(d_outputs, wanted[::4])), x, copies.by.to_weight))
        for n, d_y in enumerate(d_outputs):
            if to_x:
                d_x, adapter = matmul(d_y, copies.weights[n], d_x, adapter, copies.by.to_input), None
            to_weight, to_bias, to_down, to_up = wanted[4 * n : 4 * n + 4]
            gradients += [
                next(d_weights) if to_weight else None,
                d_y.sum(0, dtype=torch.float32) if to_bias else None,
                d_downs[n] if to_down else None,
                d_ups[n] if to_up else None,
            ]
        if masks and to_x:
            for mask, d_part, down in zip(masks, d_lows, _by_adapter(copies.down, copies, 0), strict=True):
                mask(matmul(d_part, down), onto=d_x)
        return None, None, None, None, d_x, *gradients
