"""Running a job's evals: checking them before training, and scoring every model of a run on the same rows."""

import difflib
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

from transformers import PreTrainedModel

from outlast.devices.base import Device
from outlast.errors import InputError, OutlastError
from outlast.evals.base import EvalInputs, PreparedEval
from outlast.evals.drift import PreparedDrift
from outlast.evals.gauntlet import PreparedGauntlet
from outlast.evals.harness import PreparedHarness
from outlast.evals.icl import prepare_icl
from outlast.evals.labels.prepared import prepare_generate
from outlast.evals.loss import PreparedLoss
from outlast.grading.results import EvalResult
from outlast.job.directions import Mode
from outlast.job.identity import rows_key, work_key
from outlast.job.resolved import ModelSpec
from outlast.job.settings.evals import Best, Export, ModelEval
from outlast.kernels.backends import backend_for_scoring
from outlast.models.loading.loader import Weights, load_model
from outlast.models.precision import eval_precision
from outlast.storage import cache

EVALS: dict[str, Callable[[Any, EvalInputs, str, Any], PreparedEval]] = {
    "loss": PreparedLoss,
    "icl": prepare_icl,
    "gauntlet": PreparedGauntlet,
    "generate": prepare_generate,
    "drift": PreparedDrift,
    "harness": PreparedHarness,
}
"""For each type of eval, what prepares it from its settings, the job's inputs, its key in the job and any snapshot."""
WorkKeys = Mapping[str, str] | None
"""The keys under which a run stores the results of its evals, by `eval/NAME`. None outside a run."""
_SNAPSHOT_CACHE = "eval_rows"


class RowsChangedError(InputError):
    """An eval's files no longer hold the rows that the run's other scores are of, and this machine has no copy."""


class CheckedEvals(NamedTuple):
    """What a run records about its evals before it starts."""

    digests: dict[str, str]
    """For each eval, a hash of the content that it scores."""
    modes: dict[str, Mode]
    """Whether higher or lower is better, by `EVAL/METRIC`, for the metrics whose names may not tell."""
    warnings: list[str]


class PinnedEval(NamedTuple):
    """An eval prepared on the rows that its run began with."""

    prepared: PreparedEval
    note: str | None = None
    """If the rows came from a snapshot because the files have changed, a sentence that says so."""


@dataclass(frozen=True)
class Evaluator:
    """Prepares and scores the evals of one job. With a run's `keys`, it scores only the rows the run began with."""

    evals: Mapping[str, ModelEval]
    model: ModelSpec
    inputs: EvalInputs
    keys: WorkKeys = None

    def score_weights(self, names: Iterable[str], weights: Weights, device: Device) -> dict[str, EvalResult]:
        """Score the named evals on a checkpoint's weights, or on the job's starting model if `weights` is None."""
        load = partial(load_model, self.model, self.inputs.tokenizer, weights)
        return self.score(names, load, device, is_start=weights is None)

    def score(
        self,
        names: Iterable[str],
        load: Callable[[str, Device], PreTrainedModel],
        device: Device,
        is_start: bool = False,
    ) -> dict[str, EvalResult]:
        """Score the named evals on the model that `load(precision, device)` returns.

        Every eval is prepared first, so a mistake shows before any model is loaded. The model is then loaded once for
        each precision that the evals need.
        """
        by_precision: dict[str, dict[str, PinnedEval]] = {}
        for name in names:
            by_precision.setdefault(self.precision(name, device), {})[name] = self.prepare_on_run_rows(name)
        results: dict[str, EvalResult] = {}
        for precision, evals in by_precision.items():
            for prepared, _ in evals.values():
                prepared.before_loading(precision, device)
            model = load(precision, device)
            for name, (prepared, note) in evals.items():
                score = prepared.score_start if is_start else prepared.score
                results[name] = score(model, backend_for_scoring(model, self.model))
                if note:
                    results[name].notes.append(note)
            del model  # before the next precision's model is loaded
        return results

    def precision(self, name: str, device: Device) -> str:
        """Return the precision in which an eval runs on this device, such as `bf16`."""
        return eval_precision(self.evals[name].precision, self.model, device)

    def prepare(self, name: str, snapshot: Any = None) -> PreparedEval:
        """Prepare an eval from its files as they are now, or from an earlier `PreparedEval.snapshot()`."""
        spec = self.evals[name]
        return EVALS[spec.type](spec, self.inputs, f"evals.{name}", snapshot)

    def key_of(self, name: str, prepared: PreparedEval) -> str:
        """Return the key under which a run stores this eval's results: a hash of its settings and its content."""
        return work_key("eval", name, self.evals[name], prepared.digest)

    def prepare_on_run_rows(self, name: str) -> PinnedEval:
        """Prepare an eval on the rows that the run's other results of it were scored on.

        The rows come from the eval's files, or from this machine's snapshot if the files have changed or cannot be
        read. Raises RowsChangedError if neither has the run's rows.
        """
        if not self.keys:
            return PinnedEval(self.prepare(name))
        run_key = rows_key(self.keys[f"eval/{name}"])
        try:
            from_files = self.prepare(name)
            if self.key_of(name, from_files) == run_key:
                return PinnedEval(from_files)
            files = " or ".join(dict.fromkeys(from_files.files))
            problem = f"{files or 'Its content'} has changed since the run read it."
        except OutlastError as error:
            problem = str(error)
        snapshot = cache.load_json(_SNAPSHOT_CACHE, cache.hash_values(run_key))
        if snapshot:
            from_snapshot = self.prepare(name, snapshot)
            if self.key_of(name, from_snapshot) == run_key:
                return PinnedEval(from_snapshot, f"Scored on a copy of the rows that the run read. {problem}")
        raise RowsChangedError(
            f"Eval {name} cannot score the run's rows: {problem} Put them back; or repeat outlast run, which "
            "scores the kept checkpoints again on the rows as they are now.",
            f"evals.{name}",
        )

    def check(self, best: Best | None, exports: Mapping[str, Export]) -> CheckedEvals:
        """Prepare every eval to find its mistakes before training, and keep a snapshot of its rows in the cache.

        Also raises InputError if `best` or an export's `max_drop` names a metric that its eval will not report.
        """
        evals = {name: self.prepare(name) for name in self.evals}
        if best and best.metric.partition("/")[0] in evals:
            _require_metric(best.metric, evals, "best.metric")
        for name, export in exports.items():
            if export.max_drop:
                _require_metric(export.max_drop.metric, evals, f"exports.{name}.max_drop.metric")
        checked = CheckedEvals(digests={}, modes={}, warnings=[])
        for name, prepared in evals.items():
            snapshot = prepared.snapshot()
            if snapshot:
                cache.save_json(_SNAPSHOT_CACHE, cache.hash_values(self.key_of(name, prepared)), snapshot)
            checked.digests[name] = prepared.digest
            checked.modes.update({f"{name}/{metric}": mode for metric, mode in prepared.modes.items()})
            warnings = [*prepared.warnings, *prepared.check_job_rows()]
            checked.warnings.extend(f"Eval {name}: {warning}" for warning in warnings)
        return checked


def _require_metric(metric: str, evals: Mapping[str, PreparedEval], key: str) -> None:
    """Raise InputError unless one of the evals will report `metric`, which the job's setting `key` names."""
    name = metric.partition("/")[0]
    if name not in evals:
        raise InputError(f"{key}: eval {name} takes a checkpoint, so it cannot score an export. Name another.", key)
    reported = [f"{name}/{suffix}" for suffix in evals[name].metrics]
    wildcard_prefixes = tuple(pattern.removesuffix("*") for pattern in reported if pattern.endswith("/*"))
    if metric not in reported and not metric.startswith(wildcard_prefixes):
        closest = difflib.get_close_matches(metric, reported, n=8, cutoff=0)
        raise InputError(f"{key}: eval {name} will not report {metric}. Name one of {', '.join(closest)}.", key)
