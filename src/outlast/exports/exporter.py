"""The steps of an export: it is checked before training, written, and scored from its own files."""

from collections.abc import Callable, Iterable, Mapping
from pathlib import Path

import torch
from transformers import PreTrainedModel

from outlast.devices.base import Device
from outlast.errors import InputError
from outlast.evals.evaluator import Evaluator
from outlast.exports.formats import FORMATS
from outlast.exports.quantize.calibration import Calibration, calibration_warnings
from outlast.exports.source import ExportSource
from outlast.grading.results import EvalResult
from outlast.job.settings.evals import Export
from outlast.models.configs import BAD_CONFIG_ERRORS, first_line, is_quantized
from outlast.models.precision import eval_precision


def check_exports(source: ExportSource, exports: Mapping[str, Export]) -> list[str]:
    """Return warnings about a job's exports, before any training. Raises InputError if one could not be written."""
    if not exports:
        return []
    if is_quantized(source.config):
        fix = "Export from the unquantized one, or only score it."
        raise InputError(f"this model is stored quantized. {fix}", "exports")
    _check_names_round_trip(source)
    warnings: list[str] = []
    for name, export in exports.items():
        warnings += FORMATS[export.format].check(source, export, name)
        warnings += calibration_warnings(source, export, name)
    return warnings


def _check_names_round_trip(source: ExportSource) -> None:
    """Raise InputError if some tensor would not come back, in its shape, from the keys that transformers saves it as.

    The trial uses tensors without values, so it costs no memory.
    """
    skeleton = source.skeleton
    try:
        naming = skeleton.default_naming
        shapes_read_back = {}
        for group in naming.groups.values():
            naming.as_stored(group, {name: torch.empty(shape, device="meta") for name, shape in group.shapes.items()})
            shapes_read_back.update(group.shapes)
        lost = [name for name, tensor in skeleton.tensors.items() if shapes_read_back.get(name) != tensor.shape]
        problem = lost[0] if lost else None
    except BAD_CONFIG_ERRORS as error:
        problem = first_line(error)
    if problem:
        cause = f"transformers cannot read back the files that it names for this {source.config.model_type} model"
        raise InputError(f"{cause} ({problem}). Give another model, or set exports: {{}}.", "exports")


def write_export(source: ExportSource, export: Export, name: str, folder: Path, device: Device = "cpu") -> None:
    """Write an export's files, all but its card, into `folder`. Any calibration runs on `device`."""
    FORMATS[export.format].write(source, export, Calibration(source, export, name, device), folder)


def score_export(
    evaluator: Evaluator,
    evals: Iterable[str],
    export: Export,
    name: str,
    folder: Path,
    device: Device,
    on_load: Callable[[PreTrainedModel], object] = lambda model: None,
) -> dict[str, EvalResult]:
    """Load an export from its files and score the named evals on it. With no evals, the files are only loaded.

    Call this in another process than the writer's, so that nothing but the files can give the scores. `on_load` is
    called with the model each time that it has been loaded.
    """
    export_format = FORMATS[export.format]
    spec = evaluator.model
    tokenizer = evaluator.inputs.tokenizer
    export_format.check_tokenizer(spec, name, folder, tokenizer)

    def load(precision: str, device: Device) -> PreTrainedModel:
        model = export_format.load(spec, folder, tokenizer, precision, device)
        on_load(model)
        return model

    if not evals:
        load(eval_precision("auto", spec, device), device)
    return evaluator.score(evals, load, device)
