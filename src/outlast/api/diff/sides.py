"""The two models of a comparison, and the evals by which they are compared."""

import os
from dataclasses import dataclass

from outlast.api.run import Run, RunLike, open_run
from outlast.errors import InputError
from outlast.runs.views.pairing import SETTINGS_THAT_JUDGE, Scored
from outlast.runs.views.status import published_exports
from outlast.storage.records import Json

# These evals store no row that two models share: the user's own store none, and `drift` compares with a run's start.
_TYPES_WITHOUT_ROWS = ("python", "command", "drift")


@dataclass(frozen=True)
class Side:
    """One of a run's models: the checkpoint at `step`, with 0 for the starting model, or its export `export`."""

    run: Run
    step: int
    export: str | None = None

    @classmethod
    def of(cls, run: Run, step_or_export: int | str) -> "Side":
        """Return the side that a step or an export's name stands for."""
        if str(step_or_export).isdecimal():
            return cls(run, int(step_or_export))
        return cls(run, run.export_named(str(step_or_export)).work.step, str(step_or_export))

    @classmethod
    def named(cls, name: RunLike) -> "Side":
        """Return the side that `RUN@STEP`, `RUN@EXPORT` or `RUN` stands for. The last means what the run ships."""
        try:
            run = open_run(name)
        except InputError:
            location, at, model = os.fspath(name).rpartition("@") if isinstance(name, str | os.PathLike) else ("",) * 3
            if not at:
                raise
            return cls.of(open_run(location), model)
        state = run.read_state()
        if not state.job["data"]["train"] and state.job["model"]:
            return cls(run, 0)
        exports = published_exports(state)
        if state.freed and exports:
            return cls.of(run, next(iter(exports)))
        return cls(run, run.commit_at().step)

    @property
    def label(self) -> str:
        """The model within its run: `step 200`, or an export's name."""
        return self.export or f"step {self.step}"

    @property
    def title(self) -> str:
        """The model with its run, as in `tickets, step 200`."""
        return f"{self.run.settings['name']}, {self.label}"

    @property
    def evals(self) -> dict[str, Json]:
        """The settings of each of the run's evals that stores rows to compare, by the eval's name."""
        evals = self.run.settings["evals"]
        return {name: spec for name, spec in evals.items() if spec["type"] not in _TYPES_WITHOUT_ROWS}

    def scored(self, eval_name: str) -> Scored:
        """Return the model's stored result of an eval. Raises InputError if the run has none."""
        step = None if self.export else self.step
        score = self.run.result_of(eval_name, step, self.export).score
        return Scored(score, self.run.predictions(eval_name, step, self.export), samples_of(self.evals[eval_name]))


@dataclass(frozen=True, eq=False)
class SharedEval:
    """An eval by which two runs are compared, and what each run calls it. A run that lacks it borrows the other's."""

    name: str
    spec: Json
    names: tuple[str | None, str | None]

    @property
    def reads_rows(self) -> bool:
        """Whether the eval scores rows of the user's data, which a run could also have trained on."""
        return self.spec["type"] in ("loss", "generate") and not self.spec.get("prompts")


def shared_evals(a: Side, b: Side) -> list[SharedEval]:
    """Return A's evals, each with the one of B's that judges in the same way, and then B's other evals."""
    unmatched = dict(b.evals)
    shared = []
    for name, spec in a.evals.items():
        alike = [other for other, other_spec in unmatched.items() if _how_it_judges(other_spec) == _how_it_judges(spec)]
        # Another name is taken only if A has no eval of that name, which would be the better match.
        counterpart = name if name in alike else next((other for other in alike if other not in a.evals), None)
        unmatched.pop(counterpart or "", None)
        shared.append(SharedEval(name, spec, (name, counterpart)))
    return shared + [SharedEval(name, spec, (None, name)) for name, spec in unmatched.items() if name not in a.evals]


def samples_of(spec: Json) -> int:
    """Return how many answers to each prompt an eval stores."""
    return int(spec.get("samples", 1))


def _how_it_judges(spec: Json) -> list[object]:
    """Return what must be equal in two evals for their verdicts on one row to mean the same."""
    return [spec.get(key) for key in (*SETTINGS_THAT_JUDGE, "prompts")]
