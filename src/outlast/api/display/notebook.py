"""The display for a Jupyter kernel: one output of static HTML for each run, which is replaced as the run goes on.

It uses only the `display_data` and `update_display_data` messages, which need no extension in the notebook. The HTML
has no script, and its chart is an image.
"""

import html
import sys
import threading
from base64 import b64encode
from collections import deque
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any

from outlast.api.display.curve import curve_svg
from outlast.api.display.findings import finding_lines
from outlast.api.display.following import LOOP_OUTPUT
from outlast.api.display.interface import Display, RunProgress
from outlast.api.display.run_text import (
    aligned,
    as_sentence,
    commit_text,
    export_lines,
    headline,
    step_text,
    with_relative_paths,
)
from outlast.api.display.score_table import BRIEF, score_table
from outlast.errors import OutlastError
from outlast.runs.views.notes import notes_of
from outlast.runs.views.reader import open_reader
from outlast.storage.records import Json
from outlast.text import counted, strip_control_characters

_EVENTS_SHOWN = 8
_CELL_STYLE = 'style="padding:2px 10px;text-align:left"'
_LOOP_LINES_KEPT = 20
_MAX_SHOWN_ROWS = 20
_MAX_CELL_CHARACTERS = 200
_CHARTED_METRICS = ("reward", "loss")


class _Output:
    """One output of a cell, which can be replaced from any thread once it has been shown."""

    def __init__(self) -> None:
        self._handle: Any = None
        self._shown: dict[str, str] | None = None

    def show(self, markup: str, text: str) -> None:
        from IPython.display import display

        bundle = {"text/html": markup, "text/plain": strip_control_characters(text)}
        if self._handle is None:
            self._handle = display(bundle, raw=True, display_id=True)
        elif bundle != self._shown:
            self._handle.update(bundle, raw=True)
        self._shown = bundle


class _Curve:
    """The values by step of the one metric that is charted for a run."""

    def __init__(self) -> None:
        self._metric: str | None = None
        self._training: dict[int, float] = {}
        self._validation_metrics: dict[int, Json] = {}

    def reload_training(self, path: str) -> None:
        """Replace the training values with the run's stored ones, which leave out the steps that were lost."""
        with suppress(OutlastError, OSError):
            reader = open_reader(path)
            self._training.clear()
            for row in reader.metrics():
                self.add_step(row["step"], row)

    def add_step(self, step: int, metrics: Mapping[str, object]) -> None:
        self._metric = self._metric or _metric_to_chart(metrics)
        value = metrics.get(self._metric or "")
        if isinstance(value, int | float):
            self._training[step] = value

    def add_validation(self, status: Json) -> None:
        """Take the results of the `val` eval from a run's status."""
        for result in status["evals"]:
            if result["name"] == "val":
                self._validation_metrics[result["step"]] = result["metrics"]

    def image(self, steps: int | None) -> str:
        """Return the chart as an `<img>`, or "" before the first step."""
        metric = self._metric or ""
        scores = {step: metrics.get(metric) for step, metrics in self._validation_metrics.items()}
        validation = {step: score for step, score in scores.items() if score is not None}
        svg = curve_svg(metric, self._training, validation, steps)
        if not svg:
            return ""
        source = f"data:image/svg+xml;base64,{b64encode(svg.encode()).decode()}"
        return f'<div><img src="{source}" alt="The training curve" style="max-width:100%"></div>'


class _RunView:
    """The output that shows one run, with all that it has been told of the run."""

    def __init__(self, path: str) -> None:
        self._output = _Output()
        self._title = with_relative_paths(path)
        self._curve = _Curve()
        self._events: deque[str] = deque(maxlen=_EVENTS_SHOWN)
        self._loop_lines: deque[str] = deque(maxlen=_LOOP_LINES_KEPT)
        self._progress: RunProgress | None = None

    def add_event(self, text: str) -> None:
        self._events.append(text)
        if text.startswith(LOOP_OUTPUT):
            self._loop_lines.append(text)

    def show_progress(self, progress: RunProgress) -> None:
        previous = self._progress
        self._progress = progress
        if previous is None or previous.attempt != progress.attempt:
            self._curve.reload_training(progress.path)
        if previous is None or previous.last_result != progress.last_result:
            with suppress(OutlastError, OSError):
                self._curve.add_validation(open_reader(progress.path).status())
        self._curve.add_step(progress.step, progress.metrics)
        if progress.attempt is not None:
            self.show_live([step_text(progress), commit_text(progress)])
        else:
            self.show_live([f"{work} is running" for work in progress.running] or ["setting up"])

    def show_live(self, lines: list[str]) -> None:
        """Show the progress bar, then `lines`, the curve and the latest events."""
        progress = self._progress
        markup = _title(self._title)
        if progress and progress.steps:
            markup += _bar(progress.step / progress.steps)
        markup += _text_block(lines)
        markup += self._curve.image(progress.steps if progress else None)
        markup += _text_block(self._events)
        self._output.show(markup, "\n".join([self._title, *lines, *self._events]))

    def show_end(self, status: Json) -> None:
        """Show the run's state, its whole curve, its scores and its notes."""
        lines = [*self._loop_lines, *_summary_lines(status)]
        # A stop or a failure is explained by the error that `outlast.run` then raises.
        if status["message"] and status["state"] not in ("stopped", "failed"):
            lines.append(as_sentence(status["message"].replace("repeat the command", "run the cell again")))
        self._output.show(*_summary(status, lines))


class NotebookDisplay(Display):
    """Shows a run as a progress bar, a curve and its latest events, and at its end as the curve and its scores."""

    def __init__(self) -> None:
        self._status_line = _Output()
        self._view = _RunView("")
        self._is_following = False
        # A slow bucket can keep the following thread at work after the run has been left.
        self._lock = threading.Lock()

    def note(self, text: str) -> None:
        print(strip_control_characters(text), file=sys.stderr, flush=True)

    def progress(self, text: str, done: bool = False) -> None:
        self._status_line.show(_text_block([text]), text)
        if done:
            self._status_line = _Output()

    def run_followed(self, path: str) -> None:
        # The output is first shown here, from the cell's own thread, so that it belongs to that cell.
        with self._lock:
            self._view = _RunView(path)
            self._view.show_live(["checking the job and reading its data"])
            self._is_following = True

    def run_event(self, text: str) -> None:
        with self._lock:
            self._view.add_event(text)

    def run_progress(self, progress: RunProgress) -> None:
        with self._lock:
            if self._is_following:
                self._view.show_progress(progress)

    def run_left(self) -> None:
        with self._lock:
            self._is_following = False
            self._view.show_live([])

    def run_ended(self, status: Json) -> None:
        with self._lock:
            self._view.show_end(status)


def run_html(status: Json) -> str:
    """Return HTML that shows a run in any state: its curve, its scores, its exports, its notes and its message."""
    message = [status["message"]] if status["message"] else []
    markup, _ = _summary(status, [*_summary_lines(status), *message])
    return markup


def rows_html(lines: list[str], rows: Sequence[Json]) -> str:
    """Return HTML that shows some lines of text, and then the first of a result's rows as a table."""
    shown = rows[:_MAX_SHOWN_ROWS]
    columns = list(dict.fromkeys(column for row in shown for column in row))
    cells = [[_cell_text(row.get(column)) for column in columns] for row in shown]
    markup = _text_block(lines)
    if shown:
        markup += _table([columns, *cells])
    if len(rows) > len(shown):
        markup += _text_block([f"{len(rows) - len(shown):,} more. pandas.DataFrame takes them all."])
    return markup


def _cell_text(value: object) -> str:
    """Return a value for a table: nothing for None, a float in few digits, and only the start of a long text."""
    if value is None:
        return ""
    text = f"{value:.5g}" if isinstance(value, float) else str(value)
    return text if len(text) <= _MAX_CELL_CHARACTERS else f"{text[:_MAX_CELL_CHARACTERS]} [...]"


def _summary_lines(status: Json) -> list[str]:
    return [*export_lines(status), *(f"Note: {with_relative_paths(note)}" for note in notes_of(status))]


def _summary(status: Json, lines: list[str]) -> tuple[str, str]:
    """Return a run's headline, curve, findings and scores, and then `lines`: as HTML, and as plain text."""
    findings = finding_lines(status)
    table = score_table(status, BRIEF)
    if table.left_out:
        lines = [f"{counted(table.left_out, 'more score')}: pandas.DataFrame(run.scores())", *lines]
    curve = _Curve()
    curve.reload_training(status["path"])
    curve.add_validation(status)
    markup = _title(headline(status)) + curve.image(status["steps"])
    markup += _text_block(findings) + _table(table.rows) + _text_block(lines)
    return markup, "\n".join([headline(status), *findings, *aligned(table.rows), *lines])


def _metric_to_chart(metrics: Mapping[str, object]) -> str | None:
    """Return `reward` or `loss` if the run has one, and else the first number that its own loop reports."""
    for name in _CHARTED_METRICS:
        if name in metrics:
            return name
    for name, value in metrics.items():
        if name not in ("step", "time") and isinstance(value, int | float):
            return name
    return None


def _escaped(text: str) -> str:
    """Return text that stays text in HTML. It is in `<code>`, so that a notebook takes no `$` for mathematics."""
    return f'<code style="background:none;color:inherit;padding:0">{html.escape(strip_control_characters(text))}</code>'


def _title(text: str) -> str:
    return f"<div><b>{_escaped(text)}</b></div>"


def _bar(share: float) -> str:
    filled = f'<div style="width:{min(1, share):.1%};height:8px;background-color:#3b82f6"></div>'
    return f'<div style="max-width:560px;margin:6px 0;background-color:rgba(128,128,128,0.25)">{filled}</div>'


def _text_block(lines: Iterable[str]) -> str:
    text = "\n".join(lines)
    return (
        f'<pre style="white-space:pre-wrap;margin:4px 0">{html.escape(strip_control_characters(text))}</pre>'
        if text
        else ""
    )


def _table(rows: Sequence[Sequence[str]]) -> str:
    if not rows:
        return ""
    markup = ["<tr>" + "".join(f"<th {_CELL_STYLE}>{_escaped(cell)}</th>" for cell in rows[0]) + "</tr>"]
    for row in rows[1:]:
        markup.append("<tr>" + "".join(f"<td {_CELL_STYLE}>{_escaped(cell)}</td>" for cell in row) + "</tr>")
    return f"<table>{''.join(markup)}</table>"
