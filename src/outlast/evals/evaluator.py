"""A job's evals: finding their mistakes before any training, holding them to their rows after, and scoring."""

import difflib
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from outlast.devices.hardware import Device, eval_precision
from outlast.errors import InputError, OutlastError
from outlast.evals.gauntlet import prepare_gauntlet
from outlast.evals.generate import prepare_generate
from outlast.evals.harness import prepare_harness
from outlast.evals.icl import prepare_icl
from outlast.evals.loss import prepare_loss
from outlast.evals.results import Inputs, Prepared, Scored
from outlast.job.directions import Mode
from outlast.job.identity import rows_key, work_key
from outlast.job.resolved import ModelSpec
from outlast.job.settings.evals import Best, Export, ModelEval
from outlast.kernels.backends import path_of
from outlast.models.loading.loader import load_model
from outlast.storage import cache

EVALS: dict[str, Callable[[Any, Inputs, str, Any], Prepared]] = {
    "loss": prepare_loss,
    "icl": prepare_icl,
    "gauntlet": prepare_gauntlet,
    "generate": prepare_generate,
    "harness": prepare_harness,
}
Keys = Mapping[str, str] | None
"""A run's work keys. With them, each eval scores the rows that its other results in the run are of, or fails."""
_ROWS = "eval_rows"


class RowsChangedError(InputError):
    """An eval's files no longer hold the rows of its other scores, and this machine has no copy."""


@dataclass(frozen=True)
class Evaluator:
    evals: Mapping[str, ModelEval]
    model: ModelSpec
    inputs: Inputs
    keys: Keys = None

    def score_weights(self, names: Iterable[str], weights: Any, device: Device) -> dict[str, Scored]:
        """On a checkpoint's weights, or with None on the starting model."""
        return self.score(names, partial(load_model, self.model, self.inputs.tokenizer, weights), device)

    def score(self, names: Iterable[str], load: Callable[[str, Device], Any], device: Device) -> dict[str, Scored]:
        """Check every eval, then score each. `load` is called once for each precision that they need."""
        prepared = {name: self.prepare_as_keyed(name) for name in names}
        precisions = {name: self.precision(name, device) for name in prepared}
        scores: dict[str, Scored] = {}
        for precision in dict.fromkeys(precisions.values()):
            evals = {name: each for name, each in prepared.items() if precisions[name] == precision}
            for each in evals.values():
                if each.before_loading:
                    each.before_loading(precision, device)
            model = load(precision, device)
            scores |= {name: each.score(model, path_of(model, self.model)) for name, each in evals.items()}
            del model
        return scores

    def precision(self, name: str, device: Device) -> str:
        return eval_precision(self.evals[name].precision, self.model.precision, device)

    def prepare(self, name: str, kept: Any = None) -> Prepared:
        """From its files, or from `kept`, which an earlier `Prepared.to_keep` gave."""
        return EVALS[self.evals[name].type](self.evals[name], self.inputs, f"evals.{name}", kept)

    def key_of(self, name: str, prepared: Prepared) -> str:
        return work_key("eval", name, self.evals[name], prepared.digest)

    def prepare_as_keyed(self, name: str) -> Prepared:
        """On the rows that its results are stored under: from its files, or if they changed, from our copy."""
        if not self.keys:
            return self.prepare(name)
        key = rows_key(self.keys[f"eval/{name}"])
        try:
            if self.key_of(name, prepared := self.prepare(name)) == key:
                return prepared
            files = " or ".join(dict.fromkeys(prepared.files))
            problem = f"{files or 'Its content'} has changed since the run read it."
        except OutlastError as error:
            problem = str(error)
        copy = self.prepare(name, kept) if (kept := cache.kept(_ROWS, cache.digest(key))) else None
        if not copy or self.key_of(name, copy) != key:
            raise RowsChangedError(
                f"Eval {name} cannot score the run's rows: {problem} Put them back; or repeat outlast run, which "
                "scores the kept checkpoints again on the rows as they are now.",
                f"evals.{name}",
            )

        def score(model: Any, kernels: str) -> Scored:
            scored = copy.score(model, kernels)
            scored.notes.append(f"Scored on a copy of the rows that the run read. {problem}")
            return scored

        return replace(copy, score=score)

    def check(self, best: Best | None, exports: dict[str, Export]) -> tuple[dict[str, str], dict[str, Mode], list[str]]:
        """For each eval a hash of what it scores; metrics' directions; and warnings. It keeps a copy of the rows."""
        prepared = {name: self.prepare(name) for name in self.evals}
        warnings = [f"Eval {name}: {warning}" for name, each in prepared.items() for warning in each.warnings]
        if best and best.metric.partition("/")[0] in prepared:
            _check_metric(best.metric, prepared, "best.metric")
        for name, export in exports.items():
            if export.max_drop:
                _check_metric(export.max_drop.metric, prepared, f"exports.{name}.max_drop.metric")
        for name, each in prepared.items():
            if rows := each.to_keep():
                cache.keep(_ROWS, cache.digest(self.key_of(name, each)), rows)
        modes = {f"{name}/{metric}": mode for name, each in prepared.items() for metric, mode in each.modes.items()}
        return {name: each.digest for name, each in prepared.items()}, modes, warnings


def _check_metric(metric: str, prepared: dict[str, Prepared], key: str) -> None:
    name = metric.partition("/")[0]
    if name not in prepared:
        raise InputError(f"{key}: eval {name} takes a checkpoint, so it cannot score an export. Name another.", key)
    known = [f"{name}/{each}" for each in prepared[name].metrics]
    if metric not in known and not any(each.endswith("/*") and metric.startswith(each[:-1]) for each in known):
        closest = difflib.get_close_matches(metric, known, n=8, cutoff=0)
        raise InputError(f"{key}: eval {name} will not report {metric}. Name one of {', '.join(closest)}.", key)
