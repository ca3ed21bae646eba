"""The part of a model card that says whether the export is worth using: its baselines, its mistakes, and its drift.

A card travels to other people, so no text of a row is quoted here. An answer is named as a label only if several rows
share it, since an answer that one row has may be that row's own words.
"""

from collections import Counter
from collections.abc import Mapping

from outlast.exports.markdown import escape, table
from outlast.grading.results import EvalResult
from outlast.job.resolved import ModelJob
from outlast.runs.views.quoted import ROW_NOUNS, main_metric, rows_kind
from outlast.runs.views.verdict import coverage_point, verdict_of
from outlast.storage.records import Json
from outlast.text import counted, score_text

_MIN_ROWS_OF_A_NAMED_LABEL = 3
_MAX_LABELS_IN_MATRIX = 12
_CONFUSIONS_SHOWN = 10
_COVERAGES_SHOWN = (0.5, 0.7, 0.9, 1.0)


def findings_section(
    job: ModelJob, results: Mapping[str, EvalResult], start_rows: Mapping[str, list[Json]]
) -> list[str]:
    """Return the lines of a card's "Result" section, or none if no eval says how well the export does its task.

    `results` are the export's, and `start_rows` the starting model's rows of the same evals, where the run has them.
    """
    evals = {name: job.evals[name].model_dump(mode="json") for name in results}
    lines = []
    if main := main_metric(evals, {name: result.metrics for name, result in results.items()}):
        name, metric = main
        result = results[name]
        kind = rows_kind(evals[name])
        rows = counted(result.spread[metric]["rows"], ROW_NOUNS[kind])
        score = score_text(result.metrics[metric], result.spread[metric])
        quote = f"This export's {name}/{metric} is {score}, on {rows}."
        if kind == "validation" and job.best:
            quote += " The checkpoint was chosen by these rows, so new rows may score a little worse."
        lines += ["", escape(quote)]
        if evals[name]["type"] == "generate":
            lines += _baseline_lines(name, result.rows, start_rows.get(name), ROW_NOUNS[kind])
        lines += _coverage_lines(result.details)
        lines += _confusion_lines(result.details.get("confusions", []))
    for name, result in results.items():
        if evals[name]["type"] == "drift":
            lines += _drift_lines(result)
    return ["", "## Result", *lines] if lines else []


def _baseline_lines(eval_name: str, rows: list[Json], start_rows: list[Json] | None, noun: str) -> list[str]:
    verdict = verdict_of(eval_name, rows, start_rows, noun)
    if not verdict:
        return []
    scores = [("This export", verdict.score)]
    scores += [(baseline.title[0].upper() + baseline.title[1:], baseline.score) for baseline in verdict.baselines]
    cells = [(title, score_text(score.value, vars(score))) for title, score in scores]
    return ["", escape(verdict.sentence), "", *table(("On the same rows", verdict.metric), cells)]


def _coverage_lines(details: Json) -> list[str]:
    """Return a table of a classifier's accuracy on its surest predictions, from a few points of its curve."""
    curve = details.get("coverage")
    if not curve:
        return []
    cells = []
    for wanted in _COVERAGES_SHOWN:
        point = coverage_point(curve, wanted)
        share = f"{point['coverage']:.0%}"
        cells.append(
            (share, str(point["rows"]), f"{point['min_confidence']:.3f}", score_text(point["accuracy"], point))
        )
    header = ("Surest predictions", "Rows", "Confidence from", "Accuracy")
    caveat = (
        "`outlast predict` gives the confidence. Another runtime gives only the answer, which may be no label. "
        "An input that fits no label may get one all the same, and a high confidence if it resembles the training rows."
    )
    return ["", *table(header, dict.fromkeys(cells)), "", caveat]


def _confusion_lines(confusions: list[Json]) -> list[str]:
    """Return the whole confusion matrix if it is small and all its labels may be named, or else the main mistakes."""
    rows_by_label: Counter[str] = Counter()
    for cell in confusions:
        rows_by_label[cell["answer"]] += cell["rows"]
    named = {label for label, rows in rows_by_label.items() if rows >= _MIN_ROWS_OF_A_NAMED_LABEL}
    counts = {(cell["answer"], cell["prediction"]): cell["rows"] for cell in confusions}
    public = {pair: rows for pair, rows in counts.items() if named.issuperset(pair)}
    mistakes = [(*pair, str(rows)) for pair, rows in public.items() if pair[0] != pair[1]]
    if not mistakes:
        return []
    if public != counts or len(named) > _MAX_LABELS_IN_MATRIX:
        introduction = f"Its commonest mistakes, among labels that have at least {_MIN_ROWS_OF_A_NAMED_LABEL} rows:"
        return ["", introduction, "", *table(("Right label", "Predicted", "Rows"), mistakes[:_CONFUSIONS_SHOWN])]
    labels = sorted(named)
    numbers = [str(number) for number in range(1, len(labels) + 1)]
    matrix = [
        (f"{number}. {label}", *(str(counts.get((label, predicted), "")) for predicted in labels))
        for number, label in zip(numbers, labels, strict=True)
    ]
    introduction = "Each line counts what was predicted for one right label. The columns have the same numbers."
    return ["", introduction, "", *table(("Right label", *numbers), matrix)]


def _drift_lines(result: EvalResult) -> list[str]:
    same = score_text(result.metrics["same_token"], result.spread["same_token"])
    divergence = score_text(result.metrics["kl"], result.spread["kl"])
    return [
        "",
        f"Drift: in the base model's answers to {counted(len(result.rows), 'general question')}, the share of tokens "
        f"that this export would still choose is {same}. The KL divergence is {divergence} nats a token.",
    ]
