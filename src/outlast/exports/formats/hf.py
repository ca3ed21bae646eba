"""The `hf` format: the whole model with its adapters merged, as transformers saves a model."""

import json
import shutil
from collections.abc import Callable, Iterable
from itertools import chain
from pathlib import Path

import torch
from torch import Tensor
from transformers import PretrainedConfig

from outlast.devices.hardware import DTYPES
from outlast.exports.formats.base import Format
from outlast.exports.formats.config_file import write_config
from outlast.exports.formats.tokenizer_files import write_tokenizer
from outlast.exports.quantize.calibration import Calibration
from outlast.exports.source import ExportSource, TensorToStore, cast_for_storage
from outlast.job.resolved import ModelSpec
from outlast.job.settings.evals import Export
from outlast.models.loading.stored_weights import WeightMapping
from outlast.models.loading.weight_files import write_weights

TensorGroup = dict[str, Tensor]
"""Tensors that are written to the same shard, by their keys in the file."""


class TransformersFormat(Format):
    """Safetensors files under the starting model's own keys, with a config and a tokenizer."""

    def write(self, source: ExportSource, export: Export, calibration: Calibration, folder: Path) -> None:
        dtype = DTYPES[export.dtype] if export.dtype else source.dtype
        # Tensors that transformers ignores are copied, since other runtimes may read them.
        files = source.base_files
        unused = ({key: files[key]} for key in source.base_naming.unused) if files else ()
        write_model(source, folder, dtype, source.base_naming, extra_tensors=unused)

    def describe(self, spec: ModelSpec, folder: Path) -> list[tuple[str, str]]:
        config = json.loads((folder / "config.json").read_bytes())
        return [("Format", f"transformers, {config['dtype']}")]


def write_model(
    source: ExportSource,
    folder: Path,
    dtype: torch.dtype,
    naming: WeightMapping,
    quantize: Callable[[TensorToStore], TensorGroup] = lambda tensor: {},
    extra_tensors: Iterable[TensorGroup] = (),
) -> None:
    """Write a model folder that transformers loads, holding one tensor in memory at a time.

    `quantize` returns the tensors to store in place of a given tensor, or an empty dict to store that tensor in
    `dtype`. Towers, buffers, integers and the weights that the model always keeps in fp32 are stored as they are.
    """
    model = source.skeleton.model
    names_kept_as_is = source.skeleton.tower | {name for name, _ in model.named_buffers()}
    fp32_modules = getattr(model, "_keep_in_fp32_modules_strict", None) or ()

    def encode(item: TensorToStore) -> TensorGroup:
        quantized = quantize(item)
        if quantized:
            return quantized
        name, key, tensor = item
        if name in names_kept_as_is or not tensor.is_floating_point() or any(part in name for part in fp32_modules):
            return {key: tensor}
        return {key: cast_for_storage(key, tensor, dtype)}

    write_weights(chain(map(encode, source.tensors_to_store(naming)), extra_tensors), folder)
    write_config(_exported_config(source, dtype), folder)
    if source.origin and source.spec.trust_remote_code:
        for code_file in source.origin.folder.glob("*.py"):
            shutil.copyfile(code_file, folder / code_file.name)
    write_tokenizer(source, folder)


def _exported_config(source: ExportSource, dtype: torch.dtype) -> PretrainedConfig:
    """Return the skeleton's config, after setting the model's class and the stored type of each part in it."""
    model = source.skeleton.model
    config = model.config
    config.architectures = [type(model).__name__]
    # Building the skeleton overwrote the towers' types, and the towers are stored in their original types.
    for key, original in vars(source.config).items():
        if isinstance(original, PretrainedConfig):
            getattr(config, key).dtype = original.dtype
    config.dtype = dtype
    config.get_text_config().dtype = dtype
    return config
