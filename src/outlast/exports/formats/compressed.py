"""The compressed-tensors formats `int8`, `int4`, `fp8` and `w4a8`, which transformers and vLLM load."""

import json
import math
import re
from collections.abc import Iterable
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from outlast.devices.base import Device
from outlast.errors import InputError
from outlast.exports.formats.base import Format
from outlast.exports.formats.hf import TensorGroup, write_model
from outlast.exports.quantize.calibration import Calibration
from outlast.exports.quantize.expert_activations import round_expert_activations
from outlast.exports.quantize.schemes import QuantizedTensor, QuantScheme
from outlast.exports.skeleton import ModelSkeleton
from outlast.exports.source import ExportSource, TensorToStore
from outlast.job.resolved import ModelSpec
from outlast.job.settings.evals import Export
from outlast.models.parts import expert_weights, inner_linear_layers
from outlast.storage.records import Json

_DEFAULT_GROUP_SIZES = (32, 16, 8)
_FAST_VLLM_GROUP_SIZES = (32, 64, 128)
# transformers 5.27 initialises or converts these families' weights in ways that fail on packed integers.
_UNREADABLE_WHEN_PACKED = """bailing_hybrid falcon gpt_bigcode hrm_text inkling2_loop_text inkling2_text kimi_linear
    modernbert-decoder nanochat olmo_hybrid recurrent_gemma rwkv xlstm"""
_UNREADABLE_IN_FP8 = "hrm_text"


@dataclass(frozen=True)
class CompressedFormat(Format):
    """A format in which the linear layers of a model's blocks are quantized, and all other tensors have 16 bits."""

    description: str
    bits: int
    is_float: bool = False
    has_zero_points: bool = False
    rounds_activations: bool = False
    read_back_with = ("transformers", "compressed-tensors")
    reference_heading = "Unquantized"

    def check(self, source: ExportSource, export: Export, name: str) -> list[str]:
        plan = _LayerPlan(source.skeleton)
        unreadable = _UNREADABLE_IN_FP8 if self.is_float else _UNREADABLE_WHEN_PACKED
        if plan.model_type in unreadable.split():
            cause = f"exports.{name}: transformers cannot read a {plan.model_type} model back as {export.format}"
            raise InputError(f"{cause}, so it could not be scored. Use format: hf.", f"exports.{name}.format")
        scheme = self._scheme(plan, export, name)
        warnings = []
        if plan.unsupported_sizes:
            total_size = sum(tensor.numel() for tensor in source.skeleton.tensors.values())
            share = sum(plan.unsupported_sizes.values()) / total_size
            layers = _summarize_layers(sorted(plan.unsupported_sizes))
            cause = f"Export {name} leaves {layers} unquantized ({share:.0%} of the weights)"
            warnings.append(f"{cause}: the format holds only linear layers.")
        if scheme.group_size and scheme.group_size not in _FAST_VLLM_GROUP_SIZES:
            cause = f"Export {name} has groups of {scheme.group_size}"
            warnings.append(f"{cause}, and vLLM's fast kernels take only 32, 64 or 128. For vLLM, use those or int8.")
        return warnings

    def write(self, source: ExportSource, export: Export, calibration: Calibration, folder: Path) -> None:
        skeleton = source.skeleton
        plan = _LayerPlan(skeleton)
        scheme = self._scheme(plan, export, export.format)
        dtype = torch.float16 if source.dtype == torch.float16 else torch.bfloat16

        def quantize(item: TensorToStore) -> TensorGroup:
            matrices = {item.key: item.tensor}
            if item.key in plan.llama4_stacks:
                matrices = _split_llama4_experts(item.key, item.tensor)
            stored: TensorGroup = {}
            for key, matrix in matrices.items():
                if key in plan.input_widths:
                    expert = _expert_index(key) if skeleton.tensors[item.name].ndim == 3 else None
                    quantized = calibration.quantize(item.name, expert, matrix, scheme, dtype)
                    stored |= _stored_tensors(key, quantized, scheme, dtype)
            return stored

        ignored_layers = plan.ignored_layers | _stored_tower_layers(source)
        skeleton.model.config.quantization_config = self._quantization_config(scheme, sorted(ignored_layers))
        skeleton.model.config.rounding = calibration.method
        write_model(source, folder, dtype, skeleton.default_naming, quantize)

    def load(
        self, spec: ModelSpec, folder: Path, tokenizer: PreTrainedTokenizerBase, precision: str, device: Device
    ) -> PreTrainedModel:
        model = super().load(spec, folder, tokenizer, precision, device)
        settings = json.loads((folder / "config.json").read_bytes())["quantization_config"]
        if activations := settings["config_groups"]["group_0"]["input_activations"]:
            round_expert_activations(model, activations, settings["ignore"])
        return model

    def usage(self, spec: ModelSpec, folder: Path) -> dict[str, list[str]]:
        usage = super().usage(spec, folder)
        if self is INT8:
            del usage["vllm"]  # vLLM's CPU build, the only build that was tried, has no kernel for int8
        return usage

    def describe(self, spec: ModelSpec, folder: Path) -> list[tuple[str, str]]:
        config = json.loads((folder / "config.json").read_bytes())
        settings = config["quantization_config"]
        summary = f"compressed-tensors: {self.description}."
        if self.bits < 8:
            weights = settings["config_groups"]["group_0"]["weights"]
            symmetry = "symmetric" if weights["symmetric"] else "asymmetric"
            summary += f" Groups of {weights['group_size']}, {symmetry}."
        rows = [("Format", summary)]
        if "rounding" in config:
            rows.append(("Rounding", config["rounding"]))
        rows.append(
            (f"Kept in {config['dtype']}", f"embeddings, norms, biases, {_summarize_layers(settings['ignore'])}")
        )
        return rows

    def is_described_by(self, quantization_config: Json) -> bool:
        """Return whether a model's `quantization_config` is that of this format, whatever its group size."""
        group = (quantization_config.get("config_groups") or {}).get("group_0") or {}
        weights = group.get("weights") or {}
        return (
            weights.get("num_bits") == self.bits
            and (weights.get("type") == "float") == self.is_float
            and bool(group.get("input_activations")) == self.rounds_activations
        )

    def _scheme(self, plan: "_LayerPlan", export: Export, name: str) -> QuantScheme:
        """Return how this model's weights are quantized. Raises InputError if none can be, or no group size fits."""
        if not plan.input_widths:
            largest = max(plan.unsupported_sizes, key=plan.unsupported_sizes.__getitem__, default="none")
            raise InputError(
                f"exports.{name}: compressed-tensors holds only linear layers, and this {plan.model_type} model keeps "
                f"its weights in another kind, such as {largest}. Use format: hf.",
                f"exports.{name}.format",
            )
        group_size = None
        if self.bits < 8:
            group_size = _choose_group_size(export.group_size, plan.input_widths, f"exports.{name}")
        # transformers drops the zero points of experts as it loads them, so a model with experts gets none.
        symmetric = plan.has_experts or not self.has_zero_points
        return QuantScheme(self.bits, self.is_float, group_size, symmetric)

    def _quantization_config(self, scheme: QuantScheme, ignored_layers: list[str]) -> Json:
        """Return the `quantization_config` of the export's config.json."""
        number_type = "float" if self.is_float else "int"
        storage_format = "float-quantized" if self.is_float else "pack-quantized"
        weights = {
            "num_bits": scheme.bits,
            "type": number_type,
            "symmetric": scheme.symmetric,
            "dynamic": False,
            "strategy": "group" if scheme.group_size else "channel",
            "group_size": scheme.group_size,
        }
        activations = None
        if self.rounds_activations:
            activations = {"num_bits": 8, "type": number_type, "symmetric": True, "dynamic": True, "strategy": "token"}
        group = {"targets": ["Linear"], "weights": weights, "input_activations": activations, "format": storage_format}
        return {
            "quant_method": "compressed-tensors",
            "version": version("compressed-tensors"),
            "format": storage_format,
            "quantization_status": "compressed",
            "config_groups": {"group_0": group},
            "ignore": ignored_layers,
        }


INT8 = CompressedFormat("int8 weights, one scale for each output", bits=8)
INT4 = CompressedFormat("int4 weights, one scale for each group", bits=4, has_zero_points=True)
FP8 = CompressedFormat(
    "fp8 (E4M3) weights, one scale for each output; activations rounded to fp8 for each token",
    bits=8,
    is_float=True,
    rounds_activations=True,
)
W4A8 = CompressedFormat(
    "int4 weights, one scale for each group; activations rounded to int8 for each token",
    bits=4,
    rounds_activations=True,
)


class _LayerPlan:
    """Sorts a model's stored matrices into those that are quantized and those that are not."""

    def __init__(self, skeleton: ModelSkeleton) -> None:
        model = skeleton.model
        self.model_type = model.config.model_type
        self.has_experts = False
        self.input_widths: dict[str, int] = {}
        """The number of columns of each matrix that is quantized, by its key in the file."""
        self.llama4_stacks: set[str] = set()
        """The keys of Llama 4's stacked experts, which are split into separate layers to be quantized."""
        self.unsupported_sizes: dict[str, int] = {}
        """The number of weights in each matrix that the format cannot hold, such as a router, by key."""
        self.ignored_layers = {path for path, layer in model.named_modules() if isinstance(layer, nn.Linear)}
        """The layers left unquantized, under the model's names for transformers and the files' names for vLLM."""

        naming = skeleton.default_naming
        block_layers = inner_linear_layers(model)
        experts = expert_weights(model)
        for name, group in naming.groups.items():
            path = _layer_of(name)
            layer = model.get_submodule(path)
            if len(group.shapes[name]) < 2 or isinstance(layer, nn.Embedding):
                continue
            shapes = {key: naming.shapes[key] for key in group.keys}
            if name in experts and type(layer).__name__ == "Llama4TextExperts":
                self.llama4_stacks |= shapes.keys()
                matrices = _split_llama4_experts(next(iter(shapes)), experts[name])
                shapes = {key: matrix.shape for key, matrix in matrices.items()}
            are_plain_matrices = all(key.endswith(".weight") and len(shape) == 2 for key, shape in shapes.items())
            are_separate_experts = name in experts and are_plain_matrices
            is_plain_linear = path in block_layers and isinstance(layer, nn.Linear) and not group.converter
            if are_separate_experts or is_plain_linear:
                self.input_widths |= {key: shape[1] for key, shape in shapes.items()}
                self.has_experts |= are_separate_experts
                self.ignored_layers.discard(path)
                continue
            self.ignored_layers |= set(map(_layer_of, shapes))
            if name not in skeleton.tower and layer is not model.get_output_embeddings():
                self.unsupported_sizes |= {key: math.prod(shape) for key, shape in shapes.items()}


def _layer_of(tensor_name: str) -> str:
    return tensor_name.rpartition(".")[0]


def _expert_index(key: str) -> int | None:
    found = re.search(r"\.experts\.(\d+)\.", key)
    return int(found[1]) if found else None


def _stored_tower_layers(source: ExportSource) -> set[str]:
    """Return the layers of a tower's matrices as the starting model's files name them, which an export keeps."""
    layers: set[str] = set()
    for name, group in source.base_naming.groups.items():
        if name in source.skeleton.tower and len(group.shapes[name]) == 2:
            layers.update(map(_layer_of, group.keys))
    return layers


def _stored_tensors(key: str, weight: QuantizedTensor, scheme: QuantScheme, dtype: torch.dtype) -> TensorGroup:
    """Return the tensors that compressed-tensors stores for one quantized matrix. Integers are packed into int32."""
    from compressed_tensors.compressors import pack_to_int32

    scales = weight.scales.to(dtype)
    if scheme.is_float:
        return {key: weight.levels, f"{key}_scale": scales}
    stored = {
        f"{key}_scale": scales,
        f"{key}_packed": pack_to_int32(weight.levels, scheme.bits),
        f"{key}_shape": torch.tensor(weight.levels.shape),
    }
    if not scheme.symmetric:
        stored[f"{key}_zero_point"] = pack_to_int32(weight.zero_points.to(torch.int8), scheme.bits, 0)
    return stored


def _split_llama4_experts(key: str, stack: Tensor) -> TensorGroup:
    """Split Llama 4's [experts, inputs, outputs] tensor into the weights of linear layers, with gate and up apart."""
    path, _, stack_name = key.rpartition(".")
    layer_names = ("gate_proj", "up_proj") if stack_name == "gate_up_proj" else (stack_name,)
    matrices = {}
    for expert, matrix in enumerate(stack):
        for layer_name, weight in zip(layer_names, matrix.T.chunk(len(layer_names)), strict=True):
            matrices[f"{path}.{expert}.{layer_name}.weight"] = weight
    return matrices


def _choose_group_size(requested: int | None, input_widths: dict[str, int], key: str) -> int:
    """Return the requested group size, or else the largest default size, provided that it divides every layer's width.

    Otherwise raises InputError, which names a layer that does not fit and the sizes that would.
    """
    layer_by_width = {width: layer for layer, width in input_widths.items()}
    common_divisor = math.gcd(*layer_by_width)
    candidates = [requested] if requested else _DEFAULT_GROUP_SIZES
    for size in candidates:
        if common_divisor % size == 0:
            return size
    smallest = candidates[-1]
    width = next(width for width in layer_by_width if width % smallest)
    layer = layer_by_width[width].removesuffix(".weight")
    fitting = ", ".join(str(size) for size in range(2, common_divisor + 1) if common_divisor % size == 0)
    fix = f"Set group_size to one of {fitting}." if fitting else "No group size fits every layer. Use format: int8."
    cause = f"{key}: {layer} is {width} wide, which groups of {smallest} do not divide."
    raise InputError(f"{cause} {fix}", f"{key}.group_size")


def _summarize_layers(names: Iterable[str]) -> str:
    """List layer names for people, with `*` for each block's or expert's number so that repeats appear once."""
    patterns = (re.sub(r"\.\d+\.", ".*.", name).removesuffix(".weight") for name in names)
    return ", ".join(dict.fromkeys(patterns))
