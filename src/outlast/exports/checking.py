"""Finding the mistakes in a job's exports before any training."""

from typing import Any

from outlast.errors import InputError
from outlast.exports.quantizing import FORMATS, choose_scheme, short_names
from outlast.exports.tensors import Layout
from outlast.job.settings import Job
from outlast.training.configs import load_config


def check_exports(job: Job, tokenizer: Any) -> list[str]:
    """Raises InputError for an export that could not be written, and returns warnings."""
    if job.exports and getattr(load_config(job, tokenizer), "quantization_config", None):
        raise InputError(
            "this model is stored quantized. Export from the unquantized one, or only score it.", "exports"
        )
    quantized = {name: export for name, export in job.exports.items() if export.format in FORMATS}
    if not quantized:
        return []
    layout = Layout(job, tokenizer)
    schemes = {name: choose_scheme(layout, export, f"exports.{name}") for name, export in quantized.items()}
    return [
        f"Export {name} leaves {short_names(scheme.left)} unquantized: the format holds only linear layers."
        for name, scheme in schemes.items()
        if scheme.left
    ]
