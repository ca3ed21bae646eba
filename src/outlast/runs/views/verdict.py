"""Whether a run's model beats what could be had without training it, judged from the rows that its evals stored."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from statistics import fmean
from typing import Literal

from outlast.errors import InputError, OutlastError
from outlast.runs.views.reader import RunReader
from outlast.runs.views.stored_results import prompt_of_each_question
from outlast.stats import intervals
from outlast.stats.intervals import Estimate
from outlast.stats.paired import Difference, paired_means
from outlast.storage.records import Json
from outlast.text import counted, escape_invisible, shortened

Outcome = Literal["better", "worse", "unclear", "unfair"]

_TITLES = {
    "tfidf": "TF-IDF",
    "shown_labels": "the starting model when shown the labels",
    "commonest": "the commonest label",
    "start": "the starting model",
}
_COLUMN_OF_METRIC = {"accuracy": "correct", "reward": "reward", "score": "score"}
"""The metrics that a verdict can be about, the preferred one first, each with its column in the stored rows."""
_QUOTED_COVERAGE = 0.7
_CONFUSIONS_SHOWN = 3
_UNSCORED_LABELS_SHOWN = 3
_LABEL_WIDTH = 60


@dataclass(frozen=True)
class Baseline:
    """Something that a model has to beat, with its score on the model's rows."""

    name: str
    """One of `tfidf`, `shown_labels`, `commonest` and `start`."""
    title: str
    score: Estimate


@dataclass(frozen=True)
class Verdict:
    """A model's score in one eval, against the best of its baselines on the same rows."""

    eval: str
    metric: str
    score: Estimate
    baselines: list[Baseline]
    """The best comes first."""
    difference: Difference
    """The model's score less the best baseline's. Rows with the same prompt count as one here."""
    outcome: Outcome
    """`unfair` means that the model wins only where the starting model's answers were cut off."""
    sentence: str


def verdicts(run: RunReader, export: str | None = None) -> list[Verdict]:
    """Return a verdict for each `generate` eval that has scored the checkpoint to ship, or the named export.

    Evals of the test rows come first, and stand in for their twins on the validation rows. An eval whose own
    files hold trained prompts has no verdict.
    """
    fair_evals = run.read_state().fair_evals
    evals = {name: settings for name, settings in fair_evals.items() if settings["type"] == "generate"}
    of_test_rows: list[Verdict] = []
    of_other_rows: list[Verdict] = []
    for name, settings in evals.items():
        rows = _stored_rows(run, name, export=export)
        # An earlier release scored labels by their wording, which says nothing fair of the starting model.
        if not rows or (settings.get("match") == "label" and "baselines" not in rows[0]):
            continue
        is_of_test_rows = settings.get("split") == "test"
        verdict = verdict_of(name, rows, _stored_rows(run, name, step=0), "test row" if is_of_test_rows else "row")
        if verdict:
            (of_test_rows if is_of_test_rows else of_other_rows).append(verdict)
    twins = [evals[verdict.eval] | {"split": None, "every": None} for verdict in of_test_rows]
    return of_test_rows + [
        verdict for verdict in of_other_rows if evals[verdict.eval] | {"split": None, "every": None} not in twins
    ]


def with_verdicts(run: RunReader, status: Json) -> Json:
    """Return a run's status with `verdicts`. They take reading the stored rows, so a status that is polled has none."""
    try:
        found = verdicts(run)
    except (OutlastError, OSError):  # Damaged rows must not hide the scores. `outlast verify` reports them.
        found = []
    return status | {"verdicts": [asdict(verdict) for verdict in found]}


def quoted_verdict(status: Json) -> Json | None:
    """Return the one of a status's `verdicts` that is about its score to quote, or None if that score has none."""
    quoted = status.get("quoted")
    if not quoted or not quoted["step"]:
        return None
    return next((verdict for verdict in status.get("verdicts", []) if verdict["eval"] == quoted["eval"]), None)


def verdict_of(eval_name: str, rows: list[Json], start_rows: list[Json] | None, noun: str = "row") -> Verdict | None:
    """Return the verdict on a model's prediction rows, or None if they have no score or nothing to beat.

    `start_rows` are the same eval's rows at step 0, if it was run there. `noun` is what the sentence calls a row.
    """
    metric = next((name for name, column in _COLUMN_OF_METRIC.items() if rows and column in rows[0]), None)
    if not metric:
        return None
    column = _COLUMN_OF_METRIC[metric]
    values = _by_question(rows, [row[column] for row in rows])
    values_by_baseline = _baseline_values(rows, start_rows or [], column)
    if not values_by_baseline:
        return None
    prompts = prompt_of_each_question(rows)
    baselines = [
        Baseline(name, _TITLES[name], intervals.mean(of_baseline, prompts))
        for name, of_baseline in values_by_baseline.items()
    ]
    baselines.sort(key=lambda baseline: -baseline.score.value)
    score = intervals.mean(values, prompts)

    # Rows with the same prompt get the same answer, so counting each would claim more evidence than there is.
    groups = intervals.members_of(prompts)
    if len(groups) < len(values):
        noun = f"distinct {noun}"
    values = _means(groups, values)
    best_values = _means(groups, values_by_baseline[baselines[0].name])
    difference = paired_means(best_values, values)
    outcome = _outcome_of(difference)
    sentence = _sentence(outcome, difference, baselines, noun)

    # A label is chosen whatever becomes of the answer, so only other matches suffer from a cut.
    if start_rows and "baselines" not in rows[0]:
        cut_shares = _means(groups, _by_question(start_rows, [not row["finished"] for row in start_rows]))
        whole = [index for index, cut_share in enumerate(cut_shares) if not cut_share]
        if outcome == "better" and len(whole) < len(values):
            cut = f"{len(values) - len(whole):,} of {counted(len(values), noun)}"
            if whole and paired_means([best_values[i] for i in whole], [values[i] for i in whole]).better() == "b":
                sentence += f" The starting model was cut off on {cut}, and loses on the others too."
            else:
                outcome = "unfair"
                sentence = (
                    f"The model's {difference.b:.3f} against the starting model's {difference.a:.3f} is no fair "
                    f"comparison, since the starting model was cut off on {cut}: raise the eval's max_new_tokens."
                )
    return Verdict(eval_name, metric, score, baselines, difference, outcome, sentence)


def label_lines(details: Json) -> list[str]:
    """Return a line each on a classifier's surest predictions, commonest confusions, and labels that no row tried."""
    lines = []
    if details.get("coverage"):
        point = coverage_point(details["coverage"], _QUOTED_COVERAGE)
        threshold = f"a confidence from {point['min_confidence']:g}"
        if "validation_coverage" in point:
            threshold += " (chosen on the validation rows)"
        lines.append(
            f"The surest {point['coverage']:.0%} of predictions, with {threshold}, "
            f"have accuracy {point['accuracy']:.3f} ({point['low']:.3f} to {point['high']:.3f})."
        )
    mistakes = [cell for cell in details.get("confusions", []) if cell["answer"] != cell["prediction"]]
    if mistakes:
        shown = [
            f"{_label_text(cell['answer'])} as {_label_text(cell['prediction'])} ({cell['rows']:,})"
            for cell in mistakes[:_CONFUSIONS_SHOWN]
        ]
        lines.append(f"Most often mistaken: {'; '.join(shown)}.")
    if unscored := details.get("unscored_labels"):
        names = ", ".join(map(_label_text, unscored[:_UNSCORED_LABELS_SHOWN]))
        more = ", ..." if len(unscored) > _UNSCORED_LABELS_SHOWN else ""
        lines.append(f"The score says nothing of {counted(len(unscored), 'label')} with no row here: {names}{more}")
    return lines


def coverage_point(curve: list[Json], share: float) -> Json:
    """Return the first point of a coverage curve that keeps `share` of the rows which chose its thresholds."""
    key = "validation_coverage" if "validation_coverage" in curve[0] else "coverage"
    return next(point for point in curve if point[key] >= share)


def _stored_rows(run: RunReader, eval_name: str, step: int | None = None, export: str | None = None) -> list[Json]:
    """Return an eval's rows for one model, or none if that model has not been scored by it."""
    try:
        return run.predictions(eval_name, step, export)
    except InputError:
        return []


def _baseline_values(rows: list[Json], start_rows: list[Json], column: str) -> dict[str, list[float]]:
    """Return each baseline's value on each question. Of the two ways to score the starting model, the better counts."""
    values = {}
    for scored in (rows, start_rows):
        for name in scored[0].get("baselines", {}) if scored else ():
            values[name] = _by_question(scored, [row["baselines"][name] == row["answer"] for row in scored])
    if start_rows and column in start_rows[0]:
        values["start"] = _by_question(start_rows, [row[column] for row in start_rows])
    if "start" in values and "shown_labels" in values:
        del values[min("start", "shown_labels", key=lambda name: sum(values[name]))]
    return values


def _by_question(rows: list[Json], values: Sequence[float]) -> list[float]:
    """Average the values of the rows that are samples of one question. Their ids are `0/0`, `0/1` and so on."""
    samples = defaultdict(list)
    for row, value in zip(rows, values, strict=True):
        samples[row["id"].partition("/")[0]].append(value)
    return [fmean(of_question) for of_question in samples.values()]


def _means(groups: list[list[int]], values: Sequence[float]) -> list[float]:
    return [fmean(values[index] for index in group) for group in groups]


def _outcome_of(difference: Difference) -> Outcome:
    if not difference.is_clear:
        return "unclear"
    return "better" if difference.better() == "b" else "worse"


def _sentence(outcome: Outcome, difference: Difference, baselines: list[Baseline], noun: str) -> str:
    model = f"the model ({difference.b:.3f})"
    rival = f"{baselines[0].title} ({difference.a:.3f})"
    if len(baselines) > 1:
        rival = f"the best baseline, {rival}"
    rows = counted(difference.rows, noun)
    gap = f"{difference.difference:+.3f}"
    if difference.low is not None and difference.high is not None:
        gap += f" ({difference.low:+.3f} to {difference.high:+.3f})"
    if outcome == "unclear":
        return f"{rows} cannot tell {model} from {rival}: the difference is {gap}."
    return f"On {rows}, {model} {'beats' if outcome == 'better' else 'loses to'} {rival}: the difference is {gap}."


def _label_text(label: str | None) -> str:
    """Return a label as one short line. A sampled answer may be no label."""
    return shortened(escape_invisible(label or "no label"), _LABEL_WIDTH)
