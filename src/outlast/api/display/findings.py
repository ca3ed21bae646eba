"""The few lines that say whether a run's model is worth shipping: its score, what it has to beat, and its mistakes."""

import json
from contextlib import suppress

from outlast.api.display.run_text import aligned
from outlast.errors import OutlastError
from outlast.runs.views.quoted import ROW_NOUNS, rows_kind
from outlast.runs.views.reader import RunReader, open_reader
from outlast.runs.views.verdict import label_lines, quoted_verdict, with_verdicts
from outlast.storage.records import Json
from outlast.text import counted, score_text, shortened, strip_control_characters

_QUOTE_WIDTH = 50


def finding_lines(status: Json) -> list[str]:
    """Return the score to quote, its baselines and verdict, and how far the model has drifted. There may be none.

    A run on a team's server gets only the score and the verdict, because its stored rows cannot be read from here.
    """
    lines = _quoted_lines(status) + _no_label_lines(status)
    if "run" in status:
        lines += _verdict_lines(status)
    else:
        with suppress(OutlastError, OSError):  # Damaged rows must not hide the scores. `outlast verify` reports them.
            run = open_reader(status["path"])
            lines += _verdict_lines(status if "verdicts" in status else with_verdicts(run, status))
            lines += _classifier_lines(run, status)
            lines += _drift_lines(run, status)
    return [strip_control_characters(line) for line in lines]


def _quoted_lines(status: Json) -> list[str]:
    """Return the score to quote, and a caution if the checkpoint was chosen by the same rows."""
    quoted = status.get("quoted")
    if not quoted:
        return []
    rows = counted(quoted["rows"], ROW_NOUNS[quoted["split"]])
    name = quoted["metric"].replace("_", " ").capitalize()
    score = score_text(quoted["value"], quoted).replace("(", "(95% interval ")
    lines = [f"{name} on {rows}: {score}"]
    evals = status["settings"]["evals"]
    chooser = evals.get(status["best"]["metric"].partition("/")[0]) if status["best"] else None
    if chooser and _rows_of(chooser) == _rows_of(evals[quoted["eval"]]):
        lines.append(
            "These rows also chose the checkpoint, so that may be too good. For a score to quote, set data.test."
        )
    return lines


def _no_label_lines(status: Json) -> list[str]:
    """Return a caution if the quoted accuracy, or an export's, counts labels that the model did not write."""
    quoted = status.get("quoted")
    if not quoted:
        return []
    results = {(result["name"], result["step"]): result["metrics"] for result in status["evals"]}
    metrics = results[quoted["eval"], quoted["step"]]
    if "calibration_error" not in metrics:  # Without a confidence, an answer that is no label counts as wrong.
        return []
    shares = {f"step {quoted['step']}": metrics["no_label"]}
    for export in status["exports"]:
        shares[f"export {export['name']}"] = export["metrics"].get(f"{quoted['eval']}/no_label")
    strays = ", ".join(f"{share:.1%} for {model}" for model, share in shares.items() if share)
    return [f"Answers that are no label: {strays}. Only outlast predict turns them into labels."] if strays else []


def _rows_of(settings: Json) -> object:
    """Return a value that is equal for two evals if they score the same rows."""
    return (rows_kind(settings), settings.get("data")) if settings["type"] in ("loss", "generate") else None


def _verdict_lines(status: Json) -> list[str]:
    """Return the baselines and the verdict of the quoted score."""
    verdict = quoted_verdict(status)
    return [*_baseline_lines(verdict["baselines"]), verdict["sentence"]] if verdict else []


def _classifier_lines(run: RunReader, status: Json) -> list[str]:
    """Return how sure and how wrong the model is, if the quoted score is of labels."""
    quoted = status["quoted"]
    if not quoted or not quoted["step"] or status["settings"]["evals"][quoted["eval"]]["type"] != "generate":
        return []
    lines = []
    score = run.result_of(quoted["eval"], quoted["step"]).score
    if "calibration_error" in score["metrics"]:
        error = score_text(score["metrics"]["calibration_error"], score["spread"]["calibration_error"])
        lines.append(f"Calibration error, the mean gap between confidence and accuracy: {error}.")
    return lines + label_lines(run.details(quoted["eval"], quoted["step"]))


def _baseline_lines(baselines: list[Json]) -> list[str]:
    """Return a line for each baseline. A lone baseline needs none, because the verdict's sentence has its score."""
    if len(baselines) < 2:
        return []
    rows = [[baseline["title"], score_text(baseline["score"]["value"], baseline["score"])] for baseline in baselines]
    return [f"  {line}" for line in aligned(rows)]


def _drift_lines(run: RunReader, status: Json) -> list[str]:
    """Return how much the shipped checkpoint still answers general questions as its start did, with an example."""
    evals = status["settings"]["evals"]
    step = status["best"]["step"] if status["best"] else status["saved_step"]
    for result in status["evals"]:
        if evals[result["name"]]["type"] != "drift" or result["step"] != step or result["state"] != "completed":
            continue
        lines = [f"Drift: on general questions it keeps {result['metrics']['same_token']:.0%} of the start's tokens."]
        answered = [row for row in run.predictions(result["name"], step) if "prediction" in row]
        if changed := [row for row in answered if row["prediction"] != row["before"]]:
            row = min(changed, key=lambda row: row["same_token"])
            lines.append(f"  {_quote(row['input'])} now gets {_quote(row['prediction'])}")
        return lines
    return []


def _quote(text: str) -> str:
    """Return the start of a text on one line, in quotes."""
    return json.dumps(shortened(text, _QUOTE_WIDTH), ensure_ascii=False)
