"""A run's status as `outlast status` prints it, and as one line for `outlast logs --follow`."""

from collections import Counter

from outlast.api.display.run_text import headline, speed_text, with_relative_paths
from outlast.api.display.score_table import USUAL
from outlast.api.display.terminal import print_scores
from outlast.cli.text import print_table
from outlast.runs.views.notes import notes_of
from outlast.storage.records import Json
from outlast.text import duration_text, metrics_text, number_text, size_text, strip_control_characters

_TIME_LABELS = {
    "training": "training",
    "data": "of that waiting for data",
    "setup": "set-up",
    "blocked": "blocked on saves",
    "scoring": "scoring between steps",
    "lost": "lost steps",
    "restarts": "restarts",
    "paused": "between commands",
}
_CHECKPOINTS_SHOWN = 12


def print_status(status: Json, all_scores: bool = False) -> None:
    print(headline(status))
    print_table([(label, text) for label, text in _details(status).items() if text], indent="  ")
    print_scores(status, None if all_scores else USUAL)
    for note in notes_of(status):
        print(strip_control_characters(f"Note: {with_relative_paths(note)}"))
    if status["message"]:
        print(strip_control_characters(status["message"]))


def progress_text(status: Json) -> str:
    """Return one line that says where a run is."""
    parts = [headline(status), status.get("waiting")]
    if status["state"] == "running" and not status.get("waiting"):
        latest = {name: value for name, value in status["latest"].items() if name in ("reward", "loss")}
        parts += [metrics_text(latest), speed_text(status["speed"], with_mfu=False)]
        if status["saved_step"]:
            parts.append(f"step {status['saved_step']} is saved")
        parts += [f"eval {result['name']} is running" for result in status["evals"] if result["state"] == "running"]
    return strip_control_characters("; ".join(part for part in parts if part))


def _details(status: Json) -> dict[str, str]:
    """Return the text of each row of the status table by its label, in order. A row with nothing to say is empty."""
    details = {"owner": status.get("user") or "", "waiting": status.get("waiting") or "", "folder": status["path"]}
    if parent := status["parent"]:
        details["branch of"] = f"{parent['run']} at step {parent['step']}"
    if status["state"] == "running" and status["supervisor_pid"]:
        details["supervisor"] = f"process {status['supervisor_pid']} on {status['supervisor_host']}"
    latest = {name: value for name, value in status["latest"].items() if name not in ("step", "time")}
    details["latest"] = metrics_text(latest)
    details["speed"] = speed_text(status["speed"])
    details["model"] = _model_text(status["facts"])
    details["memory"] = _memory_text(status["facts"])
    outcomes = Counter(attempt["outcome"] for attempt in status["attempts"])
    details["attempts"] = ", ".join(f"{count} {outcome}" for outcome, count in outcomes.items())
    last_checkpoints = status["checkpoints"][-_CHECKPOINTS_SHOWN:]
    details["checkpoints"] = ", ".join(str(checkpoint["step"]) for checkpoint in last_checkpoints)
    if best := status["best"]:
        details["best"] = f"step {best['step']}, {best['metric']} {number_text(best['value'])}"
    details["time"] = _time_text(status["time"])
    if status["time"]["goodput"] is not None:
        details["goodput"] = f"{status['time']['goodput']:.1%}"
    if budget := status["settings"]["budget"]["time"]:
        details["budget"] = f"{duration_text(status['used_seconds'])} of {budget}"
    return details


def _model_text(facts: Json) -> str:
    if "parameters" not in facts:
        return ""
    parts = [f"{facts['parameters']:,} parameters"]
    if facts.get("trained_parameters"):
        parts.append(f"{facts['trained_parameters']:,} trained")
    if facts.get("precision"):
        parts.append(facts["precision"])
    if facts.get("kernels"):
        parts.append(f"{facts['kernels']} backend")
    return ", ".join(parts)


def _memory_text(facts: Json) -> str:
    sizes = {kind: facts.get(f"{kind}_memory") for kind in ("expected", "peak")}
    return ", ".join(f"{size_text(size)} {kind}" for kind, size in sizes.items() if size)


def _time_text(seconds: Json) -> str:
    """Return where the run's time went, leaving out what took no time to speak of."""
    parts = []
    for key, label in _TIME_LABELS.items():
        # That the data took no time is worth saying, wherever it was timed at all.
        least_shown = 1e-9 if key == "data" else 0.05
        if seconds[key] >= least_shown:
            parts.append(f"{label} {duration_text(seconds[key])}")
    return ", ".join(parts)
