"""A run's model, ready to generate. The model that was used last stays in memory for the next call."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from transformers import PreTrainedModel

from outlast.api.models.kept_model import KEPT, unload_model
from outlast.api.models.run_models import (
    export_locations,
    is_starting_model,
    job_and_metadata,
    local_export_folder,
    model_at,
)
from outlast.devices.hardware import default_device
from outlast.evals.labels.classifier import StoredClassifier
from outlast.exports.formats import FORMATS
from outlast.inference.local import make_sampler
from outlast.inference.responses import TextSampler
from outlast.job.resolved import ModelJob
from outlast.kernels.backends import backend_for_scoring
from outlast.models.chat.tokenizer import load_tokenizer
from outlast.models.hub.files import is_adapter, model_digest, model_folder
from outlast.models.loading.loader import Weights, load_folder, load_model
from outlast.models.loading.shared_base import SharedBases
from outlast.models.precision import eval_precision
from outlast.runs.views.reader import RunReader
from outlast.storage.cache import hash_values


@dataclass(frozen=True)
class ModelChoice:
    """Which model answers. At most one field is set. With none, it is the run's best checkpoint, or else its last."""

    step: int | None = None
    export: str | None = None
    other: str | None = None
    """The folder or hub name of a model that is not the run's. Rows still become prompts by the run's settings."""


class LoadedModel:
    """A model and its tokenizer, with the job that says how rows become its prompts.

    The weights are loaded at the first use of `sampler` or `module`, which must come before `stack` is closed. So a
    caller can check its input with the tokenizer first, and refuse bad input quickly.
    """

    def __init__(self, run: RunReader, choice: ModelChoice, stack: ExitStack, bases: SharedBases | None = None) -> None:
        """With `bases`, adapters are not merged, and share their base's weights with other models."""
        job, metadata = job_and_metadata(run)
        self.choice = choice
        self.classifier: StoredClassifier | None = None
        """The model's labels and calibration, once `predict` has found them."""
        self.is_chat_model = metadata.converses
        self._folder = _folder_of(run, choice, stack)
        self._load_folder = FORMATS[job.exports[choice.export].format].load if choice.export else load_folder
        if bases and self._folder and is_adapter(self._folder):
            self._load_folder = bases.load_folder
        self._load_model = bases.load_model if bases else load_model
        self._weights: Weights = None
        # A GGUF is read with the job's tokenizer, and an adapter may have none.
        has_own_tokenizer = self._folder is not None and (self._folder / "tokenizer_config.json").exists()
        step = choice.step
        if has_own_tokenizer and job.model:
            self.job = ModelJob.of(job)
        else:
            base_step = 0 if self._folder and job.model else choice.step
            run_model = stack.enter_context(model_at(run, base_step, with_rows=False))
            self.job = run_model.job
            self._weights = run_model.weights
            step = run_model.step

        spec = self.job.model_spec
        if choice.export and has_own_tokenizer:
            # The export has its own chat template, and the file that the job names may be gone.
            spec = spec.changed(chat_template=None, system=None, template_kwargs={})
        if has_own_tokenizer or choice.other:
            spec = spec.for_other_model(str(self._folder))
        self.tokenizer = load_tokenizer(spec)
        self.label = f"export {choice.export}" if choice.export else choice.other or f"step {step}"
        """The model in a few words: `step 200`, `export small`, or the other model's name."""

    @cached_property
    def sampler(self) -> TextSampler:
        """The sampler that generates with this model. Its first use loads the weights."""
        return TextSampler(make_sampler(self.module, self.tokenizer), self.tokenizer)

    @cached_property
    def conversing_sampler(self) -> TextSampler:
        """A sampler that keeps its cache between calls, so that a next turn computes only what is new."""
        return TextSampler(make_sampler(self.module, self.tokenizer, keeps_cache=True), self.tokenizer)

    @property
    def backend(self) -> str:
        """The name of the kernels with which an eval would score this model."""
        return backend_for_scoring(self.module, self.job.model_spec)

    @cached_property
    def module(self) -> PreTrainedModel:
        """The model itself. Its first use loads the weights."""
        spec = self.job.model_spec
        device = default_device()
        has_own_config = self._folder and (self._folder / "config.json").exists()
        precision = eval_precision("auto", spec.for_other_model(str(self._folder)) if has_own_config else spec, device)
        if self._folder:
            model = self._load_folder(spec, self._folder, self.tokenizer, precision, device)
        else:
            model = self._load_model(spec, self.tokenizer, self._weights, precision, device)
        self._weights = None
        return model


@contextmanager
def using_model(run: RunReader, choice: ModelChoice) -> Iterator[LoadedModel]:
    """Yield the chosen model of a run: the one that is kept in memory if it is the same, or else a new one.

    A new model replaces the kept model, which is freed first. The block must use the model's `sampler` or raise.
    """
    choice = with_step_resolved(run, choice)
    key = hash_values([run.path, run.read_state().run_id, run.settings, _weights_identity(run, choice)])
    with KEPT.lock:
        if isinstance(KEPT.model, LoadedModel) and KEPT.key == key:
            yield KEPT.model
            return
        unload_model()
        with ExitStack() as stack:
            model = LoadedModel(run, choice, stack)
            yield model
        KEPT.key = key
        KEPT.model = model


def model_identity(run: RunReader, model: LoadedModel, choice: ModelChoice) -> list[object]:
    """Return JSON values that identify the model's weights and chat template, for a later process to compare.

    The run's id is among them, because a run that is deleted and made again has the old run's path and steps.
    """
    status = run.status()
    export_paths = [path for name, path in export_locations(run).items() if name == choice.export]
    files = model_digest(choice.other) if choice.other else export_paths
    checkpoint_paths = [kept["path"] for kept in status["checkpoints"] if model.label == f"step {kept['step']}"]
    return [[run.path, model.label, files], status["run_id"], checkpoint_paths, model.tokenizer.chat_template]


def with_step_resolved(run: RunReader, choice: ModelChoice) -> ModelChoice:
    """Return the choice with the step that "the best or last checkpoint" means now, as a live run may move on."""
    job, _ = job_and_metadata(run)
    if choice.export or choice.other:
        return choice
    step = 0 if is_starting_model(job, choice.step) else run.commit_at(choice.step).step
    return replace(choice, step=step)


def _weights_identity(run: RunReader, choice: ModelChoice) -> list[str]:
    """Return what tells the chosen weights from any others of the run. No path in a run is ever written twice."""
    if choice.other:
        model_folder(choice.other, weights=True, key="--model")  # It gives a missing model its clear error.
        return [choice.other, model_digest(choice.other)]
    if choice.export:
        return [run.export_named(choice.export).path]
    return [run.commit_at(choice.step).path] if choice.step else []


def _folder_of(run: RunReader, choice: ModelChoice, stack: ExitStack) -> Path | None:
    """Return the local folder of the chosen export or other model, or None if the choice is one of the run's steps."""
    if choice.other:
        folder, _ = model_folder(choice.other, weights=True, key="--model")
        return folder
    if choice.export:
        return local_export_folder(run, choice.export, stack)
    return None
