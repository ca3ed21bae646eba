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
from outlast.exports.quantize.calibration import Calibration
from outlast.exports.quantize.schemes import QuantizedTensor, QuantScheme
from outlast.exports.tensors import ParallelStrategy, Source
from outlast.job.resolved import ModelSpec
from outlast.job.settings.evals import Export
from outlast.models.parts import expert_weights, hidden_layers

_DEFAULT_GROUPS, _FAST_GROUPS = (32, 16, 8), (32, 64, 128)
# transformers 5.27 initialises or converts their weights in ways that fail on packed ones; hrm_text's in fp8 too.
_UNREADABLE = """bailing_hybrid falcon gpt_bigcode hrm_text inkling2_loop_text inkling2_text kimi_linear
    modernbert-decoder nanochat olmo_hybrid recurrent_gemma rwkv xlstm"""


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
        plan = _Plan(source.layout)
        if plan.model_type in _UNREADABLE.split() and (not self.is_float or plan.model_type == "hrm_text"):
            cause = f"exports.{name}: transformers cannot read a {plan.model_type} model back as {export.format}"
            raise InputError(f"{cause}, so it could not be scored. Use format: hf.", f"exports.{name}.format")
        grid = self._grid(plan, export, name)
        share = sum(plan.left.values()) / sum(tensor.numel() for tensor in source.layout.tensors.values())
        cause = f"Export {name} leaves {_short_names(sorted(plan.left))} unquantized ({share:.0%} of the weights)"
        warnings = [f"{cause}: the format holds only linear layers."] if plan.left else []
        if grid.group_size and grid.group_size not in _FAST_GROUPS:
            cause = f"Export {name} has groups of {grid.group_size}"
            warnings.append(f"{cause}, and vLLM's fast kernels take only 32, 64 or 128. For vLLM, use those or int8.")
        return warnings

    def write(self, source: Source, export: Export, calibration: Calibration, folder: Path) -> None:
        plan, dtype = _Plan(source.layout), torch.float16 if source.dtype == torch.float16 else torch.bfloat16
        grid = self._grid(plan, export, export.format)

        def packed(name: str, key: str, tensor: Tensor) -> dict[str, Tensor]:
            parts, stored = _llama4_experts(key, tensor) if key in plan.stacks else {key: tensor}, dict[str, Tensor]()
            for part in filter(plan.widths.__contains__, parts):
                expert = re.search(r"\.experts\.(\d+)\.", part) if source.layout.tensors[name].ndim == 3 else None
                weight = calibration.round(name, int(expert[1]) if expert else None, parts[part], grid, dtype)
                stored |= _packed(part, weight, grid, dtype)
            return stored

        config, tower = source.layout.model.config, source.layout.tower
        plan.ignored |= {
            key.rpartition(".")[0]
            for it, group in source.naming.groups.items()
            if it in tower
            for key in group.keys
            if len(group.shapes[it]) == 2
        }
        config.quantization_config, config.rounding = self._config(grid, sorted(plan.ignored)), calibration.method
        write_model(source, folder, dtype, source.layout.usual_naming, packed)

    def usage(self, spec: ModelSpec, folder: Path) -> dict[str, list[str]]:
        usage = super().usage(spec, folder)
        # vLLM's CPU build, the only one tried, has no kernel for int8.
        return {"transformers": usage["transformers"]} if self is INT8 else usage

    def describe(self, spec: ModelSpec, folder: Path) -> list[tuple[str, str]]:
        config = json.loads((folder / "config.json").read_bytes())
        weights = config["quantization_config"]["config_groups"]["group_0"]["weights"]
        group = f" Groups of {weights['group_size']}, {'a' * (not weights['symmetric'])}symmetric." * (self.bits < 8)
        kept = f"embeddings, norms, biases, {_short_names(config['quantization_config']['ignore'])}"
        rounding = [("Rounding", config["rounding"])] if "rounding" in config else []
        return [
            ("Format", f"compressed-tensors: {self.description}.{group}"),
            *rounding,
            (f"Kept in {config['dtype']}", kept),
        ]

    def is_described_by(self, settings: dict[str, Any]) -> bool:
        """Whether a config's `quantization_config` is that of this format, with any size of group."""
        group = (settings.get("config_groups") or {}).get("group_0") or {}
        weights = group.get("weights") or {}
        found = weights.get("num_bits"), weights.get("type") == "float", bool(group.get("input_activations"))
        return found == (self.bits, self.is_float, self.rounds_activations)

    def _grid(self, plan: "_Plan", export: Export, name: str) -> QuantScheme:
        if not plan.widths:
            cause = (
                f"exports.{name}: compressed-tensors holds only linear layers, and this {plan.model_type} model keeps"
            )
            example = max(plan.left, key=plan.left.__getitem__, default="none")
            raise InputError(
                f"{cause} its weights in another kind, such as {example}. Use format: hf.", f"exports.{name}.format"
            )
        widths = {width: layer for layer, width in plan.widths.items()}
        group_size = _group_size(export.group_size, widths, f"exports.{name}") if self.bits < 8 else None
        # transformers drops the zero points of experts as it loads them.
        return QuantScheme(self.bits, self.is_float, group_size, plan.has_experts or not self.has_zero_points)

    def _config(self, grid: QuantScheme, ignored: list[str]) -> dict[str, Any]:
        kind, packing = ("float", "float-quantized") if self.is_float else ("int", "pack-quantized")
        weights = {"num_bits": grid.bits, "type": kind, "symmetric": grid.symmetric, "dynamic": False}
        weights |= {"strategy": "group" if grid.group_size else "channel", "group_size": grid.group_size}
        activations = {"num_bits": 8, "type": kind, "symmetric": True, "dynamic": True, "strategy": "token"}
        inputs = activations if self.rounds_activations else None
        group = {"targets": ["Linear"], "weights": weights, "input_activations": inputs, "format": packing}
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


class _Plan:
    """Which of the stored matrices are rounded."""

    def __init__(self, layout: ParallelStrategy) -> None:
        model, naming, hidden = layout.model, layout.usual_naming, hidden_layers(layout.model)
        self.model_type, self.has_experts, experts = model.config.model_type, False, expert_weights(model)
        self.widths: dict[str, int] = {}
        """Of those that are."""
        self.stacks: set[str] = set()
        """Llama 4's experts, which are quantized as separate layers."""
        self.left: dict[str, int] = {}
        """The sizes of those that the format cannot hold, such as routers."""
        self.ignored = {name for name, layer in model.named_modules() if isinstance(layer, nn.Linear)}
        """transformers reads the model's names of layers here, and vLLM those in the files."""
        for name, group in naming.groups.items():
            path, shapes = name.rpartition(".")[0], {key: naming.shapes[key] for key in group.keys}
            module = model.get_submodule(path)
            if len(group.shapes[name]) < 2 or isinstance(module, nn.Embedding):
                continue
            if name in experts and type(module).__name__ == "Llama4TextExperts":
                self.stacks |= shapes.keys()
                shapes = {key: it.shape for key, it in _llama4_experts(next(iter(shapes)), experts[name]).items()}
            is_split = name in experts and all(key.endswith(".weight") and len(it) == 2 for key, it in shapes.items())
            if is_split or (path in hidden and isinstance(module, nn.Linear) and not group.converter):
                self.widths |= {key: shape[1] for key, shape in shapes.items()}
                self.has_experts |= is_split
                self.ignored.discard(path)
                continue
            self.ignored |= {key.rpartition(".")[0] for key in shapes}
            if name not in layout.tower and module is not model.get_output_embeddings():
                self.left |= {key: math.prod(shape) for key, shape in shapes.items()}


def _packed(name: str, weight: QuantizedTensor, grid: QuantScheme, dtype: torch.dtype) -> dict[str, Tensor]:
    from compressed_tensors.compressors import pack_to_int32

    stored = {f"{name}_scale": weight.scales.to(dtype)}
    if grid.is_float:
        return {name: weight.levels} | stored
    stored |= {
        f"{name}_packed": pack_to_int32(weight.levels, grid.bits),
        f"{name}_shape": torch.tensor(weight.levels.shape),
    }
    zeros = {} if grid.symmetric else {f"{name}_zero_point": pack_to_int32(weight.zeros.to(torch.int8), grid.bits, 0)}
    return stored | zeros


def _llama4_experts(key: str, stack: Tensor) -> dict[str, Tensor]:
    path, _, name = key.rpartition(".")
    names = ("gate_proj", "up_proj") if name == "gate_up_proj" else (name,)
    return {
        f"{path}.{number}.{each}.weight": part
        for number, matrix in enumerate(stack)
        for each, part in zip(names, matrix.T.chunk(len(names)), strict=True)
    }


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
