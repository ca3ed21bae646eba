"""Running a job's evals on a checkpoint, or on a model in a folder."""

import io
import json
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import redirect_stderr
from pathlib import Path
from typing import Any

import torch
from peft import PeftModel

from outlast.evals.checking import prepare, prepare_as_keyed
from outlast.evals.results import Scored
from outlast.job.settings import Job
from outlast.training.adapters import bitsandbytes_only_if_quantized, merged
from outlast.training.configs import load_config
from outlast.training.hardware import Device, choose_precision
from outlast.training.kernels.paths import choose_path
from outlast.training.model import load_trained
from outlast.training.tokenizer import load_tokenizer

ADAPTER_CONFIG = "adapter_config.json"
Keys = Mapping[str, str] | None
"""A run's work keys. With them, each eval scores the rows that its other results in the run are of, or fails."""


def score_checkpoint(
    job: Job, name: str, weights: Mapping[str, torch.Tensor] | None, device: Device, keys: Keys = None
) -> Scored:
    """The eval `name` on a checkpoint's weights, or with None on the starting model."""
    tokenizer = load_tokenizer(job)

    def load(precision: str) -> Any:
        return load_model(job, tokenizer, weights, precision, device)

    return dict(score_model(job, [name], tokenizer, load_config(job, tokenizer), load, device, keys))[name]


def score_model(
    job: Job,
    names: Iterable[str],
    tokenizer: Any,
    config: Any,
    load: Callable[[str], Any],
    device: Device,
    keys: Keys = None,
) -> Iterator[tuple[str, Scored]]:
    """Check every eval, then score each. `load(precision)` is called once for each precision that they need."""
    prepared = {
        name: prepare_as_keyed(job, name, tokenizer, config, keys[f"eval/{name}"])
        if keys
        else prepare(job, name, tokenizer, config)
        for name in names
    }
    precisions = {name: precision_for(job, job.model_evals[name].precision, device) for name in prepared}
    for precision in dict.fromkeys(precisions.values()):
        evals = {name: each for name, each in prepared.items() if precisions[name] == precision}
        for each in evals.values():
            if each.before_loading:
                each.before_loading(precision, device)
        model = load(precision)
        # The tuned kernels read weights directly, and would leave out a format's rounding of activations.
        kernels = "plain" if getattr(model.config, "quantization_config", None) else choose_path(model.config, job)[0]
        for name, each in evals.items():
            yield name, each.score(model, kernels)
        del model


def precision_for(job: Job, setting: str, device: Device) -> str:
    return choose_precision("fp32" if setting == "auto" and job.train.precision == "fp32" else setting, device)


def whole_model_of(job: Job, folder: Path) -> Job:
    """A job about the model in `folder` or, if that holds adapters, about the model under them."""
    if not (folder / ADAPTER_CONFIG).is_file():
        return job.about(str(folder))
    assert job.model
    config = json.loads((folder / ADAPTER_CONFIG).read_bytes())
    base = job.about(config["base_model_name_or_path"], config.get("revision"))
    assert base.model
    # Adapters that were trained over 4-bit weights are right only over the same.
    quantize = job.model.quantize if job.model.pretrained == base.model.pretrained else None
    return base.changed(model={"quantize": quantize})


def load_folder(job: Job, folder: Path, tokenizer: Any, precision: str, device: Device) -> Any:
    """The model in `folder`, read by stock transformers, or by peft over its base model."""
    model = load_model(whole_model_of(job, folder), tokenizer, None, precision, device)
    if (folder / ADAPTER_CONFIG).is_file():
        with bitsandbytes_only_if_quantized(model):
            model = merged(PeftModel.from_pretrained(model, folder)).eval()
    return model


def load_model(
    job: Job, tokenizer: Any, weights: Mapping[str, torch.Tensor] | None, precision: str, device: Device
) -> Any:
    """`load_trained`, also for a model that is stored quantized."""
    if not getattr(load_config(job, tokenizer), "quantization_config", None):
        return load_trained(job, tokenizer, weights, precision, device)
    # compressed-tensors draws four progress bars that have no switch, and unpacks its weights in the first pass.
    with redirect_stderr(io.StringIO()), torch.no_grad():
        model = load_trained(job, tokenizer, weights, precision, device)
        model(input_ids=torch.zeros((1, 1), dtype=torch.long, device=device))
    return model
