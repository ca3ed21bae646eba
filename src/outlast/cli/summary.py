"""A run's status, for people."""

import os
import re
import shlex
import sys
from collections import Counter

from outlast.cli.text import print_table
from outlast.runs.maintenance.export_links import path_to_show
from outlast.runs.views.notes import failures_of, notes_of
from outlast.storage.records import Json
from outlast.text import clock_text, metrics_text, number_text, plain, score_text, size_text

_SPENT = {
    "training": "training",
    "data": "of that waiting for data",
    "setup": "set-up",
    "blocked": "blocked on saves",
    "lost": "lost steps",
    "restarts": "restarts",
    "paused": "between commands",
}


def print_status(status: Json) -> None:
    facts, speed, spent = status["facts"], status["speed"], status["time"]
    print(_headline(status))
    latest = {name: value for name, value in status["latest"].items() if name not in ("step", "time")}
    outcomes = Counter(attempt["outcome"] for attempt in status["attempts"])
    memory = [f"{size_text(size)} {kind}" for kind in ("expected", "peak") if (size := facts.get(f"{kind}_memory"))]
    times = [f"{label} {clock_text(spent[key])}" for key, label in _SPENT.items() if spent[key] >= _least(key)]
    budget, best, parent = status["settings"]["budget"]["time"], status["best"], status["parent"]
    lines = {
        "owner": status.get("user"),
        "waiting": status.get("waiting"),
        "folder": status["path"],
        "branch of": parent and f"{parent['run']} at step {parent['step']}",
        "supervisor": status["state"] == "running"
        and status["supervisor_pid"]
        and f"process {status['supervisor_pid']} on {status['supervisor_host']}",
        "latest": metrics_text(latest),
        "speed": speed_text(speed),
        "model": "parameters" in facts and _model_text(facts),
        "memory": ", ".join(memory),
        "attempts": ", ".join(f"{count} {outcome}" for outcome, count in outcomes.items()),
        "checkpoints": ", ".join(str(checkpoint["step"]) for checkpoint in status["checkpoints"][-12:]),
        "best": best and f"step {best['step']}, {best['metric']} {number_text(best['value'])}",
        "time": ", ".join(times),
        "goodput": spent["goodput"] is not None and f"{spent['goodput']:.1%}",
        "budget": budget and f"{clock_text(status['used_seconds'])} of {budget}",
    }
    print_table([(label, text) for label, text in lines.items() if text], indent="  ")
    _print_results(status)
    for note in notes_of(status):
        print(plain(f"Note: {_short(note)}"))
    if status["message"]:
        print(plain(status["message"]))


def _least(kind: str) -> float:
    """That the data took no time is worth saying, where it was timed at all."""
    return 1e-9 if kind == "data" else 0.05


def print_ending(status: Json) -> None:
    """What `outlast run` says last: the scores, where the model is, and what to do next."""
    print(f"\n{_headline(status)}")
    _print_results(status)
    run = shlex.quote(_short(status["path"]))
    if not status["exports"] and status["checkpoints"]:
        print(plain(f"Last checkpoint: {_short(status['checkpoints'][-1]['path'])}"))
    for note in failures_of(status):
        print(plain(f"Note: {_short(note)}"))
    if status["state"] == "failed":
        sys.stdout.flush()
        print(plain(f"{status['message']}\nFor more: outlast logs {run}"), file=sys.stderr)
        return
    if status["message"]:
        print(plain(f"{status['message'][0].upper()}{status['message'][1:]}."))
    steps = [(f"outlast status {run}", "scores, speed, and where the time went")]
    if status["settings"]["model"] and status["checkpoints"]:
        steps += [(f"outlast chat {run}", "try the model"), (f"outlast export {run} --format int8", "a smaller copy")]
    print("\nNext:")
    print_table(steps, indent="  ")


def speed_text(speed: Json) -> str:
    parts = [
        speed["tokens_per_second"] and f"{speed['tokens_per_second']:,.0f} tokens/s",
        speed["step_seconds"] and f"{speed['step_seconds']:.3g} s a step",
        speed["matrix_share"] and f"MFU {speed['matrix_share']:.0%}",
        speed["seconds_left"] and f"{clock_text(speed['seconds_left'])} left",
    ]
    return ", ".join(filter(None, parts))


def progress_text(status: Json) -> str:
    """Where a run is, in one line."""
    parts = [_headline(status), status.get("waiting")]
    if status["state"] == "running" and not status.get("waiting"):
        latest = {name: value for name, value in status["latest"].items() if name in ("reward", "loss")}
        parts += [metrics_text(latest), speed_text(status["speed"] | {"matrix_share": None})]
        parts += [status["saved_step"] and f"step {status['saved_step']} is saved"]
        parts += [f"eval {each['name']} is running" for each in status["evals"] if each["state"] == "running"]
    return plain("; ".join(filter(None, parts)))


def _headline(status: Json) -> str:
    where = f" at step {status['reached_step']}" + f" of {status['steps']}" * bool(status["steps"])
    return plain(f"{status['name']}: {status['state'].replace('_', ' ')}{where * bool(status['attempts'])}")


def _model_text(facts: Json) -> str:
    trained = f", {facts['trained_parameters']:,} trained" if facts.get("trained_parameters") else ""
    how = [facts.get("precision"), facts.get("kernels") and f"{facts['kernels']} path"]
    return ", ".join([f"{facts['parameters']:,} parameters{trained}", *filter(None, how)])


def _print_results(status: Json) -> None:
    """The starting model, the shipped and the last checkpoint, and each export, side by side."""
    done = [result for result in status["evals"] if result["state"] == "completed"]
    shipped = {export["step"] for export in status["exports"]} | {(status["best"] or {}).get("step")}
    columns: dict[str, Json] = {}
    for result in done:
        if result["step"] in (0, done[-1]["step"], *shipped):
            column = columns.setdefault(f"step {result['step']}", {"metrics": {}, "spread": {}})
            for part, values in column.items():
                values.update({f"{result['name']}/{name}": value for name, value in result[part].items()})
    columns |= {f"{export['name']} ({export['format']})": export for export in status["exports"]}
    names = list({name: None for column in columns.values() for name in column["metrics"]})
    rows = [
        [name, *(score_text(c["metrics"].get(name, ""), c["spread"].get(name)) for c in columns.values())]
        for name in names
    ]
    if status["exports"]:
        rows.append(["size", *(size_text(column["size"]) if "size" in column else "" for column in columns.values())])
    if rows:
        print()
        print_table([["", *columns], *rows], indent="  ")
        print()
    for export in status["exports"]:
        print(plain(f"Export {export['name']}: {_export_path(status, export)}"))


def _export_path(status: Json, export: Json) -> str:
    return _short(path_to_show(status["path"], export["name"], export["path"]))


def _short(text: str) -> str:
    return re.sub(f"(^| ){re.escape(os.getcwd())}/", r"\1", text)  # noqa: PTH109
