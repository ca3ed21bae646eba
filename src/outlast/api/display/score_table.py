"""The table of a run's scores: the starting model, the chosen and the last checkpoint, and each export."""

from typing import NamedTuple

from outlast.runs.views.label_scores import is_of_one_label
from outlast.runs.views.quoted import main_metric
from outlast.storage.records import Json
from outlast.text import score_text, size_text

_TOLERATED_CUT_SHARE = 0.05


class TableSize(NamedTuple):
    """How many metrics a table has room for."""

    most_in_full: int
    """With more metrics than this, each `loss` and `generate` eval shows only its main one."""
    most: int


BRIEF = TableSize(6, 10)
USUAL = TableSize(24, 40)


class ScoreTable(NamedTuple):
    """A table of scores as text."""

    rows: list[list[str]]
    """The header and then the rows. Empty if the run has neither scores nor exports."""
    left_out: int
    """The number of metrics for which there was no room."""


def score_table(status: Json, size: TableSize | None) -> ScoreTable:
    """Return a row for each metric that `size` has room for, or with None for every metric."""
    columns = _checkpoint_columns(status)
    columns |= {f"{export['name']} ({export['format']})": export for export in status["exports"]}
    evals = status["settings"]["evals"]
    reported = dict.fromkeys(name for column in columns.values() for name in column["metrics"])
    in_job_order = list(evals)
    names = sorted(reported, key=lambda name: in_job_order.index(_eval_of(name)))
    if size:  # Drift has a sentence of its own.
        names = [name for name in names if evals[_eval_of(name)]["type"] != "drift"]
    shown = _fitted(names, status["settings"], size) if size else names

    start = columns.get("step 0") if len(columns) > 1 and status["attempts"] else None
    rows = []
    for name in shown:
        cells = [_score_cell(column, name) for column in columns.values()]
        if start and (reason := _why_start_is_no_baseline(start["metrics"], name, evals[_eval_of(name)])):
            cells[0] = reason
        rows.append([name, _row_count(columns, name), *cells])
    if status["exports"]:
        sizes = [size_text(column["size"]) if "size" in column else "" for column in columns.values()]
        rows.append(["size", "", *sizes])
    header = ["", "rows" if any(row[1] for row in rows) else "", *columns]
    return ScoreTable([header, *rows] if rows else [], len(names) - len(shown))


def _fitted(names: list[str], settings: Json, size: TableSize) -> list[str]:
    """Return those of the metrics `names` that matter most, as many as `size` allows, in their order."""
    deciding = [settings["best"], *(export.get("max_drop") for export in settings["exports"].values())]
    required = {setting["metric"] for setting in deciding if setting}
    names = [name for name in names if name in required or not _is_of_one_label(name, settings["evals"])]
    if len(names) > size.most_in_full:
        for eval_name, eval_settings in settings["evals"].items():
            own = [name.partition("/")[2] for name in names if _eval_of(name) == eval_name]
            if main := main_metric({eval_name: eval_settings}, {eval_name: own}):
                required.add("/".join(main))
                names = [name for name in names if _eval_of(name) != eval_name or name in required]
    # The name of an average has fewer parts than the names of the tasks in it.
    by_importance = sorted(names, key=lambda name: (name not in required, name.count("/")))
    kept = set(by_importance[: size.most])
    return [name for name in names if name in kept]


def _eval_of(name: str) -> str:
    return name.partition("/")[0]


def _is_of_one_label(name: str, evals: Json) -> bool:
    eval_name, _, metric = name.partition("/")
    return evals[eval_name].get("match") == "label" and is_of_one_label(metric)


def _why_start_is_no_baseline(start_metrics: Json, name: str, settings: Json) -> str | None:
    """Return a few words to show in place of the starting model's score, where that score would flatter training."""
    eval_name, _, metric = name.partition("/")
    if settings["type"] == "loss" and metric.endswith("reward_accuracy") and start_metrics.get(name) == 0:
        return "all pairs tie"
    if settings["type"] != "generate" or metric == "finished" or name not in start_metrics:
        return None
    match = settings["match"]
    if match == "label":
        return "not told the labels"
    cut_share = 1 - start_metrics.get(f"{eval_name}/finished", 1)
    if cut_share > _TOLERATED_CUT_SHARE:
        return f"cut off on {cut_share:.0%}"
    needs_a_form = match in (None, "exact", "json") or (isinstance(match, dict) and "regex" in match)
    if needs_a_form and metric.startswith("accuracy") and start_metrics[name] == 0:
        return "never in this wording"
    return None


def _score_cell(column: Json, name: str) -> str:
    return score_text(column["metrics"].get(name, ""), column["spread"].get(name))


def _row_count(columns: dict[str, Json], name: str) -> str:
    """Return how many rows a metric is of. That of a label's precision differs by model, and is the last model's."""
    counts = [column["spread"][name]["rows"] for column in columns.values() if name in column["spread"]]
    return f"{counts[-1]:,}" if counts else ""


def _checkpoint_columns(status: Json) -> dict[str, Json]:
    """Return the `metrics` and `spread` of step 0, of the last scored step, and of the best or exported ones."""
    completed = [result for result in status["evals"] if result["state"] == "completed"]
    shown_steps = {0, *(export["step"] for export in status["exports"])}
    if completed:
        shown_steps.add(completed[-1]["step"])
    if status["best"]:
        shown_steps.add(status["best"]["step"])
    columns: dict[str, Json] = {}
    for result in completed:
        if result["step"] not in shown_steps:
            continue
        column = columns.setdefault(f"step {result['step']}", {"metrics": {}, "spread": {}})
        for part, values in column.items():
            values.update({f"{result['name']}/{name}": value for name, value in result[part].items()})
    return columns
