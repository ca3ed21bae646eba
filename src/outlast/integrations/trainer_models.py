"""A `Trainer`'s model, in the form that the built-in evals and exports take.

Each checkpoint carries the model's small files. From those and its weights a temporary folder is made, which then is
the `model.pretrained` of a job that does not train.
"""

import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import torch
from peft import load_peft_weights
from torch import Tensor

from outlast.context import Checkpoint
from outlast.context.checkpoint import lazy_tensors
from outlast.errors import InputError
from outlast.exports.exporter import check_exports
from outlast.exports.source import ExportSource
from outlast.inference.sampler import context_limit
from outlast.integrations.trainer_files import FILES_KEY, START_FILE, TrainingStart
from outlast.job.resolved import ModelJob
from outlast.job.settings.job import Job
from outlast.job.settings.training import Lora, Model
from outlast.models.configs import read_stored_config
from outlast.models.hub.files import is_adapter, model_folder
from outlast.models.hub.origins import PRETRAINED_KEY
from outlast.models.loading import adapters
from outlast.models.loading.loader import Weights
from outlast.models.loading.starting_model import empty_model
from outlast.models.loading.stored_weights import StoredTensors, WeightMapping
from outlast.models.loading.weight_files import write_weights
from outlast.system import scratch
from outlast.training.validation import evaluator_of

_MAX_DEFAULT_SEQ_LEN = 2048


class _UnpackedModel(NamedTuple):
    """A `Trainer`'s small files in a temporary folder, which has no weights yet."""

    folder: Path
    job: ModelJob
    """A job whose `model.pretrained` is the folder."""
    starting_model: Model | None
    """None for a model from scratch."""

    def job_on_starting_model(self) -> ModelJob:
        """Return the job on the model that training started from, with the trainer's own tokenizer."""
        assert self.starting_model
        model = self.starting_model.model_copy(update={"tokenizer": str(self.folder)})
        return self.job.model_copy(update={"model": model})


@contextmanager
def _unpack(job: Job, files: Mapping[str, Tensor]) -> Iterator[_UnpackedModel]:
    """Write a checkpoint's small `files` into a temporary folder, and turn `job` into a job on that model."""
    start: TrainingStart = json.loads(files[START_FILE].numpy().tobytes())
    with scratch.temporary_folder() as parent:
        # An export's card shows the folder's name.
        folder = parent / (Path(start["pretrained"] or "").name or "from-scratch")
        for name in files:
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_bytes(files[name].numpy().tobytes())

        starting_model = None
        if start["pretrained"]:
            starting_model = Model(pretrained=start["pretrained"], revision=start["revision"])
        model = Model(pretrained=str(folder))
        model_with_config = model
        if starting_model and is_adapter(folder):
            model = model.model_copy(update={"lora": Lora(), "quantize": start["quantize"]})
            model_with_config = starting_model

        seq_len = job.data.seq_len or min(
            context_limit(read_stored_config(model_with_config, PRETRAINED_KEY)), _MAX_DEFAULT_SEQ_LEN
        )
        job = job.changed(data={"seq_len": seq_len}, train={"precision": start["precision"]})
        model_job = ModelJob.of(job.model_copy(update={"model": model, "entrypoint": None}))
        yield _UnpackedModel(folder, model_job, starting_model)


def check_evals_and_exports(job: Job, files: Mapping[str, Tensor]) -> list[str]:
    """Raise InputError for an eval or export that would fail on the model that `files` describe; return warnings."""
    with _unpack(job, files) as unpacked:
        has_adapters = is_adapter(unpacked.folder)
        for name, export in job.exports.items():
            if export.format == "adapter" and not has_adapters:
                raise InputError(f"exports.{name}: this Trainer's model has no adapters.", f"exports.{name}")
        # The adapters have no weights yet, so the model beneath them is checked.
        model_job = unpacked.job_on_starting_model() if has_adapters and unpacked.starting_model else unpacked.job
        evaluator = evaluator_of(model_job)
        _, _, eval_warnings = evaluator.check(job.best, job.exports)
        source = ExportSource(model_job.model_spec, evaluator.inputs.tokenizer, data=evaluator.inputs.data)
        whole_model_exports = {name: export for name, export in job.exports.items() if export.format != "adapter"}
        return eval_warnings + check_exports(source, whole_model_exports)


@contextmanager
def trainer_model(job: Job, checkpoint: Checkpoint, at_start: bool) -> Iterator[tuple[ModelJob, Weights]]:
    """Yield a job on the model in a `Trainer`'s checkpoint, and any trained weights that must be laid over that model.

    With `at_start`, the job is on the model that the checkpoint's training started from.
    """
    try:
        files = lazy_tensors(checkpoint, FILES_KEY)
        weights = lazy_tensors(checkpoint, "model")
    except KeyError:
        cause = f"Checkpoint {checkpoint.step} does not say what its model is."
        raise InputError(f"{cause} Train on under TrainerCallback, with the tokenizer as processing_class.") from None
    with _unpack(job, files) as unpacked:
        if at_start:
            if not unpacked.starting_model:
                raise InputError("This Trainer started from scratch, so the run has no step 0.")
            yield unpacked.job_on_starting_model(), None
        elif is_adapter(unpacked.folder):
            write_weights(_adapter_weights(weights), unpacked.folder, "adapter_model", float("inf"))
            if adapters.continued_adapter(unpacked.job.model_spec):
                yield unpacked.job, load_peft_weights(str(unpacked.folder), "cpu")
            else:  # outlast has no such adapters of its own, so loading merges them into the model.
                yield unpacked.job.changed(model={"lora": None, "quantize": None}), None
        else:
            write_weights(_whole_model_weights(unpacked.job, weights, unpacked.starting_model), unpacked.folder)
            yield unpacked.job, None


def _adapter_weights(weights: Mapping[str, Tensor]) -> Iterator[dict[str, Tensor]]:
    """Yield each weight of peft's default adapter, under its name in an adapter's file."""
    for name in weights:
        if ".default" in name:
            yield {adapters.name_in_adapter_file(name).replace(".modules_to_save", ""): weights[name]}


def _whole_model_weights(
    job: ModelJob, trained: Mapping[str, Tensor], starting_model: Model | None
) -> Iterator[dict[str, Tensor]]:
    """Yield all the model's weights, a group at a time, as `save_pretrained` would store them.

    A weight that was frozen is not in `trained`, and is read from the files of `starting_model`.
    """
    with torch.random.fork_rng(devices=[]):
        model = empty_model(job.model_spec, read_stored_config(job.model, PRETRAINED_KEY), torch.float32)
    state = model.state_dict()
    # Unlike the state dict, these name a tied weight only once.
    names = [name for name, _ in (*model.named_parameters(), *model.named_buffers()) if name in state]
    naming = WeightMapping.as_saved(model, {name: state[name] for name in names})
    frozen = set(names) - trained.keys()
    lacking = frozen
    if frozen and starting_model:
        folder, _ = model_folder(
            str(starting_model.pretrained), starting_model.revision, weights=True, key=PRETRAINED_KEY
        )
        files = StoredTensors(folder)
        stored = WeightMapping(model, files.shapes)
        lacking = {name for name in frozen if name not in stored}
    if lacking:
        raise InputError(f"{min(lacking)} was frozen, so no checkpoint has it, and no starting model does.")
    for group in naming.groups.values():
        tensors = {name: stored.read(name, files) if name in frozen else trained[name] for name in group.shapes}
        yield naming.as_stored(group, tensors)
