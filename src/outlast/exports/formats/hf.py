"""The whole model, adapters merged, as transformers saves one."""

import json
import shutil
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

import torch
from torch import Tensor
from transformers import PretrainedConfig

from outlast.devices.hardware import DTYPES
from outlast.exports.formats.base import Format
from outlast.exports.quantize.calibration import Calibration
from outlast.exports.small_files import write_config, write_tokenizer
from outlast.exports.tensors import Source, converted
from outlast.job.resolved import ModelSpec
from outlast.job.settings.evals import Export
from outlast.models.loading.stored_weights import Naming
from outlast.models.loading.weight_files import write_weights

Group = dict[str, Tensor]


class Transformers(Format):
    def write(self, source: Source, export: Export, calibration: Calibration, folder: Path) -> None:
        unused = ({key: source.files[key]} for key in source.naming.unused) if source.files else ()
        write_model(source, folder, DTYPES[export.dtype] if export.dtype else source.dtype, source.naming, more=unused)

    def describe(self, spec: ModelSpec, folder: Path) -> list[tuple[str, str]]:
        return [("Format", f"transformers, {json.loads((folder / 'config.json').read_bytes())['dtype']}")]


def write_model(
    source: Source,
    folder: Path,
    dtype: torch.dtype,
    naming: Naming,
    in_place_of: Callable[[str, str, Tensor], Group] = lambda *_: {},
    more: Iterable[Group] = (),
) -> None:
    layout, model = source.layout, source.layout.model
    kept = layout.tower | {name for name, _ in model.named_buffers()}
    always_fp32 = getattr(model, "_keep_in_fp32_modules_strict", None) or ()

    def groups() -> Iterator[Group]:
        for name, key, tensor in source.stream(naming):
            as_it_is = name in kept or not tensor.is_floating_point() or any(part in name for part in always_fp32)
            yield in_place_of(name, key, tensor) or {key: tensor if as_it_is else converted(key, tensor, dtype)}
        yield from more

    write_weights(groups(), folder)
    model.config.architectures = [type(model).__name__]
    for key, part in vars(source.config).items():
        if isinstance(part, PretrainedConfig):  # building a model overwrites its towers' types
            getattr(model.config, key).dtype = part.dtype
    model.config.dtype = model.config.get_text_config().dtype = dtype
    write_config(model.config, folder)
    for code in source.origin.folder.glob("*.py") if source.origin and source.spec.trust_remote_code else ():
        shutil.copyfile(code, folder / code.name)
    write_tokenizer(source, folder)
