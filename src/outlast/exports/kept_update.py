"""How much of training's update an export's stored weights have."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

from torch import Tensor

from outlast.exports.formats import gguf
from outlast.exports.tensors import Source
from outlast.job.settings.evals import Export
from outlast.models.loading.stored_weights import Files, Naming


def kept_share(source: Source, export: Export, folder: Path) -> float | None:
    """The stored weights' change from the starting model, projected on the checkpoint's, as a share of the latter.

    It is 1 but for noise where the rounding has no bias. None for a quantized export, for adapters, and for a model
    that was not trained, or was trained from scratch.
    """
    read = _reader(source, export, folder)
    if not (read and source.files):
        return None
    along = 0.0
    length = 0.0
    for name in filter(source.is_trained, source.layout.tensors):
        if any(each in source.naming for each in source.layout.tied[name]):
            start = source.starting_tensor(name)
            start = (start.to(source.dtype) if source.spec.lora else start).float()
            update = source.tensor(name) - start
            along += float((read(name).float() - start).mul_(update).sum())
            length += float(update.square_().sum())
    return along / length if length else None


def _reader(source: Source, export: Export, folder: Path) -> Callable[[str], Tensor] | None:
    if export.format == "gguf" and export.quantization in ("f16", "bf16"):
        return gguf.stored_weights(source.layout.model, folder).__getitem__
    if export.format != "hf":
        return None
    files = Files(folder)
    return partial(_read, source, Naming(source.layout.model, files.shapes), files)


def _read(source: Source, naming: Naming, files: Files, name: str) -> Tensor:
    return naming.read(next(each for each in (name, *source.layout.tied[name]) if each in naming), files)
