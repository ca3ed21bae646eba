"""`outlast.diff`, which compares two models of one run, or of two runs, on the same rows."""

from collections import Counter
from collections.abc import Callable, Iterable
from pathlib import Path

from outlast.api.diff.result import Diff, EvalDiff
from outlast.api.diff.sides import SharedEval, Side, shared_evals
from outlast.api.display import Display, default_display
from outlast.api.models.kept_model import unload_model
from outlast.api.process_state import in_callers_process
from outlast.api.run import RunLike, open_run
from outlast.errors import InputError
from outlast.job.identity import rows_key
from outlast.runs.views.comparison import objective_basis
from outlast.runs.views.label_scores import is_of_one_label
from outlast.runs.views.pairing import (
    LOSS_PER_ROW,
    RowPair,
    Scored,
    pair_by_content,
    pair_by_id,
    paired_loss_per_row,
    paired_metric,
)
from outlast.runs.views.reader import locate
from outlast.text import counted
from outlast.wording import worded_for_python

Note = Callable[[str], None]

_METRICS_OF_ANY_OBJECTIVE = ("perplexity", "cross_entropy", "bits_per_byte")


@worded_for_python
def diff(
    run: RunLike,
    a: RunLike | int,
    b: int | str | None = None,
    *,
    eval: str | None = None,
    display: Display | None = None,
) -> Diff:
    """Compare two models on the same rows. Return the rows that differ, with `.metrics` and a `.verdict`.

    `diff(run_a, run_b)` compares what two runs ship, or `"RUN@STEP"` or `"RUN@EXPORT"`, on the rows that neither
    trained on. It loads a model only to score rows that its run has no prediction for. `diff(run, a, b)` compares two
    steps or exports of one run, with 0 for the starting model. `eval` names the only eval to compare.
    """
    display = display or default_display()
    if b is not None:
        opened = open_run(run)
        sides = Side.of(opened, str(a)), Side.of(opened, str(b))
    elif isinstance(a, int) or (isinstance(a, str) and a.isdecimal() and not Path(locate(a)).is_dir()):
        raise InputError("Give two runs, or one run and two of its steps or exports.")
    else:
        sides = Side.named(run), Side.named(a)
    evals = _chosen_evals(*sides, eval)
    problems: list[str] = []
    if sides[0].run.path == sides[1].run.path:
        compared = _compare_within_run(sides, evals, problems.append)
        labels = sides[0].label, sides[1].label
    else:
        compared = _compare_runs(sides, evals, problems.append, display)
        labels = "A", "B"
    if not compared:
        raise InputError("\n".join(dict.fromkeys(problems)))
    for problem in dict.fromkeys(problems):
        display.note(problem)
    return Diff(compared, sides[0].title, sides[1].title, labels)


def _chosen_evals(a: Side, b: Side, only: str | None) -> list[SharedEval]:
    evals = shared_evals(a, b)
    chosen = [shared for shared in evals if only is None or only in shared.names]
    if not chosen:
        names = ", ".join(shared.name for shared in evals) or "none"
        raise InputError(f"{a.run.path} has no eval {only or 'that stores rows'}. It has: {names}.")
    return chosen


def _compare_within_run(sides: tuple[Side, Side], evals: list[SharedEval], note: Note) -> list[EvalDiff]:
    """Compare two models of one run by the evals that both have been scored by."""
    compared = []
    for shared in evals:
        try:
            a, b = (side.scored(shared.name) for side in sides)
        except InputError as error:
            # It is by design that most checkpoints are not scored on the test rows.
            if shared.spec.get("split") != "test" or len(evals) == 1:
                note(str(error))
        else:
            compared.append(_eval_diff(shared, a, pair_by_id(a.rows, b.rows), a.score["metrics"]))
    return compared


def _compare_runs(sides: tuple[Side, Side], evals: list[SharedEval], note: Note, display: Display) -> list[EvalDiff]:
    """Compare the models of two runs, by each eval that has rows which neither trained on."""
    results = {shared.name: _stored_results(sides, shared, note) for shared in evals}
    unaligned = [
        shared
        for shared in evals
        if shared.reads_rows and any(results[shared.name]) and not _hold_out_the_same(sides, shared, results)
    ]
    rows = {name: [scored.rows if scored else [] for scored in pair] for name, pair in results.items()}
    if unaligned:
        unload_model()
        with in_callers_process(display):
            from outlast.api.diff.two_runs import score_unseen_rows

            score_unseen_rows(sides, unaligned, rows, note, display)

    compared = []
    for shared in evals:
        stored = [scored for scored in results[shared.name] if scored]
        rows_a, rows_b = rows[shared.name]
        # The rows of earlier releases have no keys. Those that are left here are known to be in the same order.
        lacks_keys = shared.reads_rows and not all(row.get("key") for row in rows_a + rows_b)
        pairs = pair_by_id(rows_a, rows_b) if lacks_keys else pair_by_content(rows_a, rows_b)
        if pairs:
            compared.append(_eval_diff(shared, stored[0], pairs, _comparable_metrics(sides, shared, stored[0], pairs)))
            _note_other_answers(shared, pairs, note)
        elif shared.reads_rows:
            fix = "Give both runs the same data.validation, or add an eval of new rows to one and repeat outlast run."
            note(f"{shared.name}: no row is left that neither run trained on. {fix}")
        else:
            note(
                f"{shared.name}: the runs have scored no row in common. Add this eval to both, and repeat outlast run."
            )
    return compared


def _stored_results(sides: tuple[Side, Side], shared: SharedEval, note: Note) -> list[Scored | None]:
    """Return each model's stored result of an eval, or None where it has none."""
    results: list[Scored | None] = []
    errors = []
    for side, name in zip(sides, shared.names, strict=True):
        try:
            results.append(side.scored(name) if name else None)
        except InputError as error:
            results.append(None)
            errors.append(str(error))
    if not any(results):
        note(errors[0])
    return results


def _hold_out_the_same(sides: tuple[Side, Side], shared: SharedEval, results: dict[str, list[Scored | None]]) -> bool:
    """Return whether both runs held out and scored the very same rows, which neither can then have trained on."""
    a, b = results[shared.name]
    if not a or not b:
        return False
    has_own_files = any(side.evals[str(name)]["data"] for side, name in zip(sides, shared.names, strict=True))
    keys_a = Counter(row.get("key") for row in a.rows)
    keys_b = Counter(row.get("key") for row in b.rows)
    if None not in keys_a and None not in keys_b:
        return keys_a == keys_b and not has_own_files
    # The rows of earlier releases have no keys, and cannot be looked up. But the eval's key says if they are the same.
    return len({rows_key(side.run.read_state().keys.get(f"eval/{shared.name}", "")) for side in sides}) == 1


def _comparable_metrics(
    sides: tuple[Side, Side], shared: SharedEval, scored: Scored, pairs: list[RowPair]
) -> list[str]:
    """Return the metrics that mean the same for both runs. A loss depends on the objective and on the tokenizer."""
    metrics = list(scored.score["metrics"])
    if shared.spec["type"] != "loss":
        return metrics
    statuses = [side.run.status() for side in sides]
    bases = [objective_basis(status, with_settings=True) for status in statuses]
    if any(basis["the objective"] == "dpo" for basis in bases):
        if bases[0] == bases[1]:
            return metrics
        has_same_reference = objective_basis(statuses[0], False) == objective_basis(statuses[1], False)
        return [metric for metric in metrics if has_same_reference and metric.endswith("reward_accuracy")]
    if any(pair.a["weight"] != pair.b["weight"] for pair in pairs):
        return [LOSS_PER_ROW, *(metric for metric in metrics if metric.endswith("bits_per_byte"))]
    return [metric for metric in metrics if bases[0] == bases[1] or metric.endswith(_METRICS_OF_ANY_OBJECTIVE)]


def _eval_diff(shared: SharedEval, scored: Scored, pairs: list[RowPair], metrics: Iterable[str]) -> EvalDiff:
    """Compare pairs of rows by those of the `metrics` of `scored` that the rows give."""
    differences = {}
    for metric in metrics:
        if metric == LOSS_PER_ROW:
            differences[metric] = paired_loss_per_row(pairs)
        elif not is_of_one_label(metric) and (difference := paired_metric(metric, scored, pairs)):
            differences[metric] = difference
    return EvalDiff(
        shared.name, shared.spec, pairs, differences, frozenset(filter(scored.is_lower_better, differences))
    )


def _note_other_answers(shared: SharedEval, pairs: list[RowPair], note: Note) -> None:
    """Say so if the runs expect different answers to the same rows, as when they learn different columns."""
    count = sum(str(pair.a.get("answer")).casefold() != str(pair.b.get("answer")).casefold() for pair in pairs)
    if count:
        note(f"{shared.name}: the runs expect different answers to {counted(count, 'row')}. Each is held to its own.")
