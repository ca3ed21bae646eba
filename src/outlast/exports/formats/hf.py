"""The whole model, adapters merged, as transformers saves one."""

import json
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path

import torch
from torch import Tensor, nn

from outlast.exports.formats.base import Format, write_tokenizer
from outlast.exports.shards import write_weights
from outlast.exports.tensors import Source, stream_tensors
from outlast.job.eval_settings import Export
from outlast.job.resolved import ModelSpec

Group = dict[str, Tensor]


class Transformers(Format):
    def write(self, source: Source, export: Export, name: str, folder: Path) -> None:
        write_model(source, folder, source.dtype)

    def describe(self, spec: ModelSpec, folder: Path) -> list[tuple[str, str]]:
        return [("Format", f"transformers, {json.loads((folder / 'config.json').read_bytes())['dtype']}")]


def write_model(
    source: Source, folder: Path, dtype: torch.dtype, in_place_of: Callable[[str, Tensor], Group] = lambda *_: {}
) -> None:
    layout, model = source.layout, source.layout.model
    buffers = {name for name, tensor in layout.tensors.items() if not isinstance(tensor, nn.Parameter)}
    always_fp32 = getattr(model, "_keep_in_fp32_modules_strict", None) or ()

    def groups() -> Iterator[Group]:
        for key, tensor in stream_tensors(source):
            as_it_is = key in buffers or not tensor.is_floating_point() or any(part in key for part in always_fp32)
            yield in_place_of(key, tensor) or {key: tensor if as_it_is else tensor.to(dtype)}

    write_weights(groups(), folder)
    model.config.architectures = [type(model).__name__]
    model.config.dtype = model.config.get_text_config().dtype = dtype
    model.config.save_pretrained(folder)
    for code in source.folder.glob("*.py") if source.folder and source.spec.trust_remote_code else ():
        shutil.copyfile(code, folder / code.name)
    write_tokenizer(source, folder)
