"""The lines in which every display, and `outlast status`, describes a run."""

import os
import re
import time
from collections.abc import Sequence

from outlast.api.display.interface import RunProgress
from outlast.runs.maintenance.export_links import path_to_show
from outlast.storage.records import Json
from outlast.text import duration_text, metrics_text, strip_control_characters

_MAIN_METRICS = ("reward", "loss", "lr")


def headline(status: Json) -> str:
    """Return a line such as `tickets: stopped at step 40 of 120`."""
    line = f"{status['name']}: {status['state'].replace('_', ' ')}"
    if status["attempts"]:
        line += f" at step {status['reached_step']}"
        if status["steps"]:
            line += f" of {status['steps']}"
    return strip_control_characters(line)


def speed_text(speed: Json, with_mfu: bool = True) -> str:
    """Return the known parts of a status's `speed`, as in `1,200 tokens/s, 0.8 s a step, 2m10s left`."""
    parts = []
    if speed.get("tokens_per_second"):
        parts.append(f"{speed['tokens_per_second']:,.0f} tokens/s")
    if speed.get("step_seconds"):
        parts.append(f"{speed['step_seconds']:.3g} s a step")
    if with_mfu and speed.get("matrix_share"):
        parts.append(f"MFU {speed['matrix_share']:.0%}")
    if speed.get("seconds_left"):
        parts.append(f"{duration_text(speed['seconds_left'])} left")
    return ", ".join(parts)


def step_text(progress: RunProgress) -> str:
    """Return a training run's step, its main metrics and its speed, or `setting up` before its first step."""
    if not progress.metrics:
        return "setting up"
    step = f"step {progress.step}/{progress.steps}" if progress.steps else f"step {progress.step}"
    main_metrics = {name: progress.metrics[name] for name in _MAIN_METRICS if name in progress.metrics}
    parts = [step, metrics_text(main_metrics or progress.metrics, 4), speed_text(progress.speed, with_mfu=False)]
    return "  ".join(part for part in parts if part)


def commit_text(progress: RunProgress) -> str:
    """Return a line such as `last commit: step 40, 12.0s ago`."""
    if progress.saved_step is None:
        return "no commit yet"
    line = f"last commit: step {progress.saved_step}"
    if progress.saved_at:
        line += f", {duration_text(max(0, time.time() - progress.saved_at))} ago"
    return line


def export_lines(status: Json) -> list[str]:
    """Return a line for each of the run's exports that says where its files are."""
    lines = []
    for export in status["exports"]:
        path = path_to_show(status["path"], export["name"], export["path"])
        lines.append(f"Export {export['name']}: {with_relative_paths(path)}")
    return lines


def aligned(rows: Sequence[Sequence[str]]) -> list[str]:
    """Return a table's rows as lines with aligned columns, without control characters."""
    cells = [[strip_control_characters(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    lines = []
    for row in cells:
        padded = [cell.ljust(width) for cell, width in zip(row, widths, strict=True)]
        lines.append("  ".join(padded).rstrip())
    return lines


def as_sentence(message: str) -> str:
    return f"{message[0].upper()}{message[1:]}."


def with_relative_paths(text: str) -> str:
    """Return the text with the working directory removed from the front of each path in it."""
    return re.sub(f"(^| ){re.escape(os.getcwd())}/", r"\1", text)  # noqa: PTH109
