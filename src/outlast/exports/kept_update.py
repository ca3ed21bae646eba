"""Measuring how much of training's change to the weights has survived in an export's files."""

from collections.abc import Callable
from pathlib import Path

from torch import Tensor

from outlast.exports.formats.gguf.reading import stored_weights
from outlast.exports.source import ExportSource
from outlast.job.settings.evals import Export
from outlast.models.loading.stored_weights import StoredTensors, WeightMapping


def kept_update_share(source: ExportSource, export: Export, folder: Path) -> float | None:
    """Return the share of the checkpoint's update that the export in `folder` has kept.

    An update is the change from the starting model's weights. The export's update is projected on the checkpoint's, so
    rounding without bias gives 1, apart from noise. Returns None for a quantized export, for adapters, and for a model
    that was not trained or was trained from scratch.
    """
    read_exported = _weight_reader(source, export, folder)
    if not (read_exported and source.base_files):
        return None
    dot_product = 0.0
    squared_norm = 0.0
    for name in filter(source.is_trained, source.skeleton.tensors):
        if not any(alias in source.base_naming for alias in source.skeleton.tied_names[name]):
            continue
        start = source.base_tensor(name)
        if source.spec.lora:
            start = start.to(source.dtype)  # the frozen weights as the adapters were trained on them
        start = start.float()
        update = source.tensor(name) - start
        exported_update = read_exported(name).float() - start
        dot_product += float(exported_update.mul_(update).sum())
        squared_norm += float(update.square_().sum())
    return dot_product / squared_norm if squared_norm else None


def _weight_reader(source: ExportSource, export: Export, folder: Path) -> Callable[[str], Tensor] | None:
    """Return a function that reads a weight of an unquantized export by the model's name for it, or else None."""
    if export.format == "gguf" and export.quantization in ("f16", "bf16"):
        return stored_weights(source.skeleton.model, folder).__getitem__
    if export.format != "hf":
        return None
    files = StoredTensors(folder)
    naming = WeightMapping(source.skeleton.model, files.shapes)
    return lambda name: source.read_stored(name, naming, files)
