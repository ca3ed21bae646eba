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


class Diff(list[Json]):
    """A list with one flat dict for each row that differs. `evals` has the whole stored rows, and each eval's size.

    A dict has `eval`, `id`, `input` and `answer`. Of `prediction`, `correct` and `loss`, those that the eval stores
    follow twice, as in `prediction_a` and `prediction_b`.
    """

    def __init__(self, evals: list[EvalDiff]) -> None:
        super().__init__(_flat_row(compared.name, pair) for compared in evals for pair in compared.pairs)
        self.evals = evals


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
    return Diff(with_answers or compared)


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
