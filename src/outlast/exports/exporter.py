"""An export's life: checked before training, written, scored from its own files, and held to its gate."""

import math
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

import torch

from outlast.devices.hardware import Device, eval_precision
from outlast.errors import InputError, OutlastError
from outlast.evals.evaluator import Evaluator
from outlast.evals.results import Scored
from outlast.exports.formats import FORMATS
from outlast.exports.quantize.calibration import Calibration, check_calibration
from outlast.exports.tensors import Source
from outlast.job.settings.evals import Export, MaxDrop
from outlast.models.configs import BAD_VALUES, first_line, is_quantized
from outlast.runs.journal.entries import Score


def check_exports(source: Source, exports: Mapping[str, Export]) -> list[str]:
    """Raises InputError for an export that could not be written, and returns warnings."""
    if not exports:
        return []
    if is_quantized(source.config):
        fix = "Export from the unquantized one, or only score it."
        raise InputError(f"this model is stored quantized. {fix}", "exports")
    _check_plan(source)
    warnings: list[str] = []
    for name, export in exports.items():
        warnings += FORMATS[export.format].check(source, export, name) + check_calibration(source, export, name)
    return warnings


def _check_plan(source: Source) -> None:
    """Every tensor, without its values, goes to the names that files have and back."""
    layout = source.layout
    try:
        naming = layout.usual_naming
        for group in naming.groups.values():
            naming.as_stored(group, {name: torch.empty(shape, device="meta") for name, shape in group.shapes.items()})
        found = {name: shape for group in naming.groups.values() for name, shape in group.shapes.items()}
        lost = next((name for name, tensor in layout.tensors.items() if found.get(name) != tensor.shape), None)
    except BAD_VALUES as error:
        lost = first_line(error)
    if lost:
        cause = f"transformers cannot read back the files that it names for this {source.config.model_type} model"
        raise InputError(f"{cause} ({lost}). Give another model, or set exports: {{}}.", "exports")


def write_export(source: Source, export: Export, name: str, folder: Path, device: Device = "cpu") -> None:
    FORMATS[export.format].write(source, export, Calibration(source, export, name, device), folder)


def score_export(
    evaluator: Evaluator,
    evals: Iterable[str],
    export: Export,
    name: str,
    folder: Path,
    device: Device,
    on_load: Callable[[Any], object] = lambda model: None,
) -> dict[str, Scored]:
    """Call it in another process than the writer's. With no evals, the files are only loaded.

    `on_load` is given the model whenever it has been loaded.
    """
    kind, spec, tokenizer = FORMATS[export.format], evaluator.model, evaluator.inputs.tokenizer
    kind.check_tokenizer(spec, name, folder, tokenizer)

    def load(precision: str, device: Device) -> Any:
        model = kind.load(spec, folder, tokenizer, precision, device)
        on_load(model)
        return model

    if not evals:
        load(eval_precision("auto", spec.precision, device), device)
    return evaluator.score(evals, load, device)


def check_gate(name: str, gate: MaxDrop, scores: Mapping[str, Score], reference: Mapping[str, Score]) -> None:
    eval_name, _, metric = gate.metric.partition("/")
    before = reference.get(eval_name, {}).get("metrics", {}).get(metric)
    after = scores[eval_name]["metrics"].get(metric)
    if before is None or after is None or not math.isfinite(before + after):
        missing = "the export" if before is not None and math.isfinite(before) else "the unquantized model"
        raise OutlastError(f"Export {name} fails its gate: {missing} has no finite {gate.metric} to compare.")
    lost = after - before if scores[eval_name]["spread"][metric].get("lower_is_better") else before - after
    if lost > gate.relative * abs(before):
        share = f"{lost / abs(before) * 100:.3g}%" if before else f"{lost:.3g}"
        raise OutlastError(
            f"Export {name} fails its gate: {gate.metric} went from {before:.6g} to {after:.6g}, {share} worse, "
            f"and max_drop allows {gate.relative * 100:.3g}%. Use more bits or a smaller group_size, or allow more."
        )
