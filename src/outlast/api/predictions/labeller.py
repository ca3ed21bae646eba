"""Labelling rows as a classifier's eval does: always a label, with a confidence calibrated on the validation rows."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from outlast.api.display import Display
from outlast.api.models.loaded_model import LoadedModel
from outlast.errors import InputError, OutlastError
from outlast.evals.labels.classifier import Classifier, StoredClassifier
from outlast.evals.labels.confidence import Calibration
from outlast.evals.labels.prepared import PreparedLabels
from outlast.inference.responses import Response
from outlast.job.resolved import ModelJob
from outlast.job.settings.evals import GenerateEval
from outlast.migration.recorded_values import with_recorded_values
from outlast.runs.views.reader import RunReader
from outlast.training.validation import evaluator_of


class Labelled(NamedTuple):
    """A row's label, which is None if its confidence is below the caller's minimum."""

    label: str | None
    confidence: float


class Labeller:
    """Turns one model's greedy responses into labels and confidences."""

    def __init__(self, model: LoadedModel, stored: StoredClassifier, min_confidence: float | None) -> None:
        self.max_new_tokens = stored["max_new_tokens"]
        """The limit under which the eval scored the model."""
        self.names = list(dict.fromkeys(name for name, _ in stored["tokens"]["spellings"]))
        self.longest_tokens = max(len(tokens) - 1 for _, tokens in stored["tokens"]["spellings"])
        """The length of the longest label, without its stop token."""
        self._classifier = Classifier(model.module, model.tokenizer, model.backend, stored["tokens"])
        self._calibration = Calibration(**stored["calibration"])
        self._min_confidence = min_confidence or 0.0

    def label(
        self, prompts: Sequence[list[int]], responses: Sequence[Response], counts: Counter[str]
    ) -> list[Labelled]:
        """Return each prompt's label, and count the answers that were no label and the rows that are left blank."""
        labelled = []
        for choice in self._classifier.choose(prompts, responses):
            confidence = self._calibration.confidence(choice.evidence)
            is_sure = confidence >= self._min_confidence
            counts["no_label"] += is_sure and not choice.is_greedy
            counts["unsure"] += not is_sure
            labelled.append(Labelled(choice.label if is_sure else None, confidence))
        return labelled


def classifier_of(run: RunReader, model: LoadedModel, display: Display) -> StoredClassifier | None:
    """Return the labels and the calibration of a run's model, or None if the job is no classifier.

    They are what an eval stored for this model. A model that no eval has scored answers the validation rows now.
    """
    names = _label_evals(model.job)
    if names and not model.classifier:
        try:
            model.classifier = _stored_classifier(run, model, names) or _calibrate_now(run, model, names)
        except OutlastError as error:
            display.note(f"The answers are given as they come, since the job's labels cannot be read: {error}")
    stored = model.classifier
    if not stored or not stored["is_whole_task"]:
        return None
    if not stored["calibration"]["rows"]:
        display.note("The job has no validation rows, so the confidences are the model's own, and not calibrated.")
    return stored


def _label_evals(job: ModelJob) -> list[str]:
    """Return the names of the job's evals with `match: label`, those of the validation rows first."""
    evals = {name: spec for name, spec in job.evals.items() if isinstance(spec, GenerateEval) and spec.match == "label"}
    return sorted(evals, key=lambda name: (evals[name].has_own_rows, evals[name].on_test_rows))


def _stored_classifier(run: RunReader, model: LoadedModel, names: list[str]) -> StoredClassifier | None:
    if model.choice.other:
        return None
    for name in names:
        try:
            stored: StoredClassifier | None = run.details(name, model.choice.step, model.choice.export).get(
                "classifier"
            )
        except InputError:  # This eval has not scored this model.
            continue
        if stored:
            return stored
    return None


def _calibrate_now(run: RunReader, model: LoadedModel, names: list[str]) -> StoredClassifier | None:
    """Calibrate on the rows that the run held out, or return None if no eval gives confidences."""
    state = run.read_state()
    job = ModelJob.of(with_recorded_values(model.job, state))
    if model.choice.other:  # The run's keys are of its own tokenizer's tokens.
        evaluator = evaluator_of(job, None, model.tokenizer, model.module.config)
    else:
        evaluator = evaluator_of(job, state.keys if state.job.get("model") else None)
    for name in names:
        prepared, _ = evaluator.prepare_on_run_rows(name)
        if isinstance(prepared, PreparedLabels) and prepared.gives_confidence:
            return prepared.calibrate(model.module, model.backend)
    return None
