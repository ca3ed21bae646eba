"""A sweep's runs, ranked: in the terminal and as CSV."""

import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from outlast.cli.sweep_grid import Point
from outlast.cli.text import print_table
from outlast.errors import InputError
from outlast.runs import Json
from outlast.runs.spreadsheets import write_csv
from outlast.text import number_text, plain


def report(points: Sequence[Point], statuses: Mapping[str, Json], csv: Path) -> None:
    rows = ranked(points, statuses)
    metrics = {row["metric"] for row in rows if row["metric"]}
    shown = [name for name in rows[0] if name != "metric" or len(metrics) > 1]
    head = [next(iter(metrics)) if name == "score" and len(metrics) == 1 else name for name in shown]
    print()
    print_table([head, *([_text(name, row[name]) for name in shown] for row in rows)])
    sys.stdout.flush()
    for name, status in statuses.items():
        if status["state"] != "completed" and status["message"]:
            print(plain(f"\n{name}: {status['message']}"), file=sys.stderr)
    try:
        with csv.open("w", encoding="utf-8", newline="") as file:
            write_csv(list(rows[0]), (list(row.values()) for row in rows), file)
    except OSError as error:
        raise InputError(f"{csv}: {error.strerror}. Repeat the command with another --csv.") from None
    print(plain(f"\nThe table is in {csv}."))


def ranked(points: Sequence[Point], statuses: Mapping[str, Json]) -> list[Json]:
    """Best first. A run with no score comes last, and has no rank."""
    rows = []
    for values, job in points:
        status = statuses.get(job.name, {"state": "not run"})
        facts, tokens = status.get("facts", {}), status.get("latest", {}).get("tokens")
        metric, score, sign = _score(status)
        row = {
            "run": status.get("run", job.name),
            **{key: _as_number(value) for key, value in values.items()},
            "state": status["state"],
            "steps": status.get("step"),
            "parameters": facts.get("parameters"),
            "tokens": tokens,
            "flops": tokens * facts["flops_per_token"] if tokens and facts.get("flops_per_token") else None,
            "metric": metric,
            "score": score,
        }
        rows.append(((score is None, sign * (score or 0)), row))
    ordered = [row for _, row in sorted(rows, key=lambda pair: pair[0])]
    return [{"rank": None if row["score"] is None else rank} | row for rank, row in enumerate(ordered, 1)]


def _score(status: Json) -> tuple[str | None, float | None, int]:
    """The metric, its value for the checkpoint that the run ships, and 1 if lower is better or else -1."""
    if "settings" not in status:
        return None, None, 1
    best, evals = status["settings"]["best"], list(status["settings"]["evals"])
    done = (each for each in status["evals"] if each["state"] == "completed")
    last = {each["name"]: each for each in done if each["step"] or not status["attempts"]}
    if best:
        name, _, metric = best["metric"].partition("/")
        untrained = last.get(name, {}).get("metrics", {}).get(metric) if not status["attempts"] else None
        return best["metric"], (status["best"] or {}).get("value", untrained), -1 if best["mode"] == "max" else 1
    if not evals:
        return "loss", status["latest"].get("loss"), 1
    if not (result := last.get(evals[0])) or not result["metrics"]:
        return None, None, 1
    metric = "loss" if "loss" in result["metrics"] else next(iter(result["metrics"]))
    lower = metric == "loss" or result["spread"].get(metric, {}).get("lower_is_better")
    return f"{evals[0]}/{metric}", result["metrics"][metric], 1 if lower else -1


def _as_number(value: str) -> Any:
    """So that a spreadsheet gets -1 as a number, and not as guarded text."""
    for kind in (int, float):
        try:
            return kind(value)
        except ValueError:
            continue
    return value


def _text(name: str, value: Any) -> str:
    if value is None:
        return ""
    if name == "flops":
        return f"{value:.3g}"
    return (
        f"{value:,.0f}" if name in ("parameters", "tokens") else number_text(value) if name == "score" else str(value)
    )
