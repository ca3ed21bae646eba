"""The compressed-tensors formats: which layers are rounded, to what, and how config.json says so."""

import json
import math
import re
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from outlast.errors import InputError
from outlast.exports.formats.base import Format
from outlast.exports.formats.hf import write_model
from outlast.exports.quantizing import Grid, quantized
from outlast.exports.tensors import Layout, Source
from outlast.job.eval_settings import Export
from outlast.job.resolved import ModelSpec

_DEFAULT_GROUPS = (32, 16, 8)
# Above this share of the matrices' weights, an export that left them as they are would not be what was asked for.
_MOST_LEFT = 0.1


@dataclass(frozen=True)
class Compressed(Format):
    description: str
    bits: int
    is_float: bool = False
    has_zero_points: bool = False
    rounds_activations: bool = False
    libraries = ("transformers", "compressed-tensors")
    compared_with = "Unquantized"

    def check(self, source: Source, export: Export, name: str) -> list[str]:
        left = _short_names(self._plan(source.layout, export, name)[2])
        return [f"Export {name} leaves {left} unquantized: the format holds only linear layers."] if left else []

    def write(self, source: Source, export: Export, name: str, folder: Path) -> None:
        grid, layers, left = self._plan(source.layout, export, name)
        ignored = sorted({_head(source.layout.model), *(each.rpartition(".")[0] for each in left)})
        source.layout.model.config.quantization_config = self._config(grid, ignored)
        dtype = torch.float16 if source.dtype == torch.float16 else torch.bfloat16
        write_model(source, folder, dtype, lambda key, each: quantized(key, each, grid, dtype) if key in layers else {})

    def describe(self, spec: ModelSpec, folder: Path) -> list[tuple[str, str]]:
        config = json.loads((folder / "config.json").read_bytes())
        weights = config["quantization_config"]["config_groups"]["group_0"]["weights"]
        group = f" Groups of {weights['group_size']}, {'a' * (not weights['symmetric'])}symmetric." * (self.bits < 8)
        kept = f"embeddings, norms, biases, {_short_names(config['quantization_config']['ignore'])}"
        return [("Format", f"compressed-tensors: {self.description}.{group}"), (f"Kept in {config['dtype']}", kept)]

    def _plan(self, layout: Layout, export: Export, name: str) -> tuple[Grid, set[str], list[str]]:
        layers, left, has_experts = _matrices(layout, key := f"exports.{name}")
        widths = {tensor.shape[1]: layer for layer, tensor in layers.items()}
        group_size = _group_size(export.group_size, widths, key) if self.bits < 8 else None
        # transformers drops the zero points of experts as it loads them.
        return Grid(self.bits, self.is_float, group_size, has_experts or not self.has_zero_points), set(layers), left

    def _config(self, grid: Grid, ignored: list[str]) -> dict[str, Any]:
        kind, packing = ("float", "float-quantized") if self.is_float else ("int", "pack-quantized")
        weights = {"num_bits": grid.bits, "type": kind, "symmetric": grid.symmetric, "dynamic": False}
        weights |= {"strategy": "group" if grid.group_size else "channel", "group_size": grid.group_size}
        activations = {"num_bits": 8, "type": kind, "symmetric": kind == "float", "dynamic": True, "strategy": "token"}
        rounded = activations if self.rounds_activations else None
        group = {"targets": ["Linear"], "weights": weights, "input_activations": rounded, "format": packing}
        return {
            "quant_method": "compressed-tensors",
            "version": version("compressed-tensors"),
            "format": packing,
            "quantization_status": "compressed",
            "config_groups": {"group_0": group},
            "ignore": ignored,
        }


_ROWS, _GROUPS = "weights, one scale for each output", "int4 weights, one scale for each group"
INT8 = Compressed(f"int8 {_ROWS}", 8)
INT4 = Compressed(_GROUPS, 4, has_zero_points=True)
FP8 = Compressed(f"fp8 (E4M3) {_ROWS}; activations rounded to fp8 for each token", 8, True, rounds_activations=True)
W4A8 = Compressed(f"{_GROUPS}; activations rounded to int8 for each token", 4, rounds_activations=True)


def _head(model: Any) -> str:
    return next(name for name, module in model.named_modules() if module is model.get_output_embeddings())


def _matrices(layout: Layout, key: str) -> tuple[dict[str, Tensor], list[str], bool]:
    """Those to round, those that the format cannot hold (such as routers), and whether some are experts."""
    model, head = layout.model, _head(layout.model)
    modules = {name: getattr(module, "base_layer", module) for name, module in model.named_modules()}
    layers: dict[str, Tensor] = {}
    left: dict[str, Tensor] = {}
    experts = False
    for name, tensor in layout.tensors.items():
        path = name.rpartition(".")[0]
        if tensor.ndim < 2 or path == head or isinstance(modules[path], nn.Embedding):
            continue
        parts = layout.stored_parts(name, tensor.to("meta"))
        split = tensor.ndim == 3 and all(part.endswith(".weight") and each.ndim == 2 for part, each in parts.items())
        experts |= split
        (layers if split or isinstance(modules[path], nn.Linear) else left).update(parts)
    left_size = sum(tensor.numel() for tensor in left.values())
    if not layers or left_size > _MOST_LEFT * (left_size + sum(tensor.numel() for tensor in layers.values())):
        example = max(left, key=lambda name: left[name].numel(), default="none")
        cause = f"compressed-tensors holds only linear layers, and this {model.config.model_type} model keeps its"
        raise InputError(f"{key}: {cause} weights in another kind, such as {example}. Use format: hf.", f"{key}.format")
    return layers, sorted(left), experts


def _group_size(asked: int | None, widths: dict[int, str], key: str) -> int:
    common = math.gcd(*widths)
    sizes = [asked] if asked else _DEFAULT_GROUPS
    if fitting := next((size for size in sizes if common % size == 0), None):
        return fitting
    width = next(width for width in widths if width % sizes[-1])
    choices = ", ".join(str(size) for size in range(2, common + 1) if common % size == 0)
    raise InputError(
        f"{key}: {widths[width].removesuffix('.weight')} is {width} wide, which groups of {sizes[-1]} do not divide. "
        + (f"Set group_size to one of {choices}." if choices else "No group size fits every layer. Use format: int8."),
        f"{key}.group_size",
    )


def _short_names(names: list[str]) -> str:
    return ", ".join(dict.fromkeys(re.sub(r"\.\d+\.", ".*.", name).removesuffix(".weight") for name in names))
