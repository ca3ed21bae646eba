"""`outlast.diff`: the rows that two of a run's models answer differently."""

from dataclasses import dataclass
from typing import NamedTuple

from outlast.api.display import Display, default_display
from outlast.api.run import Run, RunLike, open_run
from outlast.errors import InputError
from outlast.storage.records import Json
from outlast.wording import worded_for_python

_COMPARED_FIELDS = ("prediction", "correct", "loss")


class RowPair(NamedTuple):
    """One row of an eval, as the run stored it for model A and for model B."""

    a: Json
    b: Json


@dataclass(frozen=True)
class EvalDiff:
    """The rows of one eval that differ, out of `rows` in all."""

    name: str
    rows: int
    pairs: list[RowPair]

    def summary(self, a: int | str, b: int | str) -> str:
        """Return how many rows differ between the models `a` and `b`, and how many of them became right or wrong."""
        summary = f"{self.name}: {len(self.pairs)} of {self.rows} rows differ."
        if not any("correct" in pair.a for pair in self.pairs):
            return summary
        verdicts = [(pair.a.get("correct"), pair.b.get("correct")) for pair in self.pairs]
        gained = sum(in_a is False and in_b is True for in_a, in_b in verdicts)
        lost = sum(in_a is True and in_b is False for in_a, in_b in verdicts)
        return f"{summary} Against {model_label(a)}, {model_label(b)} gains {gained} and loses {lost}."


def model_label(step_or_export: int | str) -> str:
    """Return what a comparison calls one of its models: `step 200`, or an export's name."""
    return f"step {step_or_export}" if str(step_or_export).isdecimal() else str(step_or_export)


class Diff(list[Json]):
    """A list with one flat dict for each row that differs. `evals` has the whole stored rows, and each eval's size.

    A dict has `eval`, `id`, `input` and `answer`. Of `prediction`, `correct`, `loss` and `output`, those that the eval
    stores follow twice, as in `prediction_a` and `prediction_b`.
    """

    def __init__(self, evals: list[EvalDiff], a: int | str, b: int | str) -> None:
        super().__init__(_flat_row(compared.name, pair) for compared in evals for pair in compared.pairs)
        self.evals = evals
        self._summaries = [compared.summary(a, b) for compared in evals]

    def _repr_html_(self) -> str:
        from outlast.api.display.notebook import rows_html

        return rows_html(self._summaries, self)


@worded_for_python
def diff(run: RunLike, a: int | str, b: int | str, *, eval: str | None = None, display: Display | None = None) -> Diff:
    """Return the rows that two of a run's models answer differently. It reads stored predictions, and loads no model.

    `a` and `b` are each a step, with 0 for the starting model, or an export's name. `eval` names the only eval to
    compare. Otherwise `loss` evals are left out if there is any other, since nearly every row's loss differs.
    """
    display = display or default_display()
    opened = open_run(run)
    eval_types = _evals_that_store_rows(opened, eval)
    compared = []
    problems = []
    for name in eval_types:
        try:
            rows_a = _predictions(opened, name, a)
            rows_b = _predictions(opened, name, b)
        except InputError as error:
            problems.append(str(error))
        else:
            compared.append(EvalDiff(name, len(rows_a), _differing_pairs(rows_a, rows_b)))
    if not compared:
        raise InputError("\n".join(dict.fromkeys(problems)))
    for problem in problems:
        display.note(problem)
    with_answers = [result for result in compared if eval_types[result.name] != "loss"]
    return Diff(with_answers or compared, a, b)


def _evals_that_store_rows(run: Run, only: str | None) -> dict[str, str]:
    """Return the type of each built-in eval of the run by its name, or only that of the eval `only`."""
    evals = run.settings["evals"]
    types = {name: evals[name]["type"] for name in evals if evals[name]["type"] not in ("python", "command")}
    if not types or (only is not None and only not in types):
        raise InputError(f"{run.path} has no eval {only or 'that stores rows'}. It has: {', '.join(types) or 'none'}.")
    return {only: types[only]} if only else types


def _predictions(run: Run, eval_name: str, step_or_export: int | str) -> list[Json]:
    if str(step_or_export).isdecimal():
        return run.predictions(eval_name, step=int(step_or_export))
    return run.predictions(eval_name, export=str(step_or_export))


def _differing_pairs(rows_a: list[Json], rows_b: list[Json]) -> list[RowPair]:
    """Pair the rows by their ids, and return the pairs that differ.

    They keep the eval's order. Rows of a `loss` eval, which predict nothing, are sorted by the size of their change.
    """
    b_by_id = {row["id"]: row for row in rows_b}
    pairs = [RowPair(row, b_by_id[row["id"]]) for row in rows_a if row["id"] in b_by_id]
    differing = [pair for pair in pairs if any(pair.a.get(key) != pair.b.get(key) for key in _COMPARED_FIELDS)]
    return sorted(differing, key=lambda pair: -abs(pair.a.get("loss", 0) - pair.b.get("loss", 0)))


def _flat_row(eval_name: str, pair: RowPair) -> Json:
    row = {"eval": eval_name, "id": pair.a["id"], "input": pair.a.get("input"), "answer": pair.a.get("answer")}
    for key in (*_COMPARED_FIELDS, "output"):
        if key in pair.a or key in pair.b:
            row[f"{key}_a"] = pair.a.get(key)
            row[f"{key}_b"] = pair.b.get(key)
    return row
