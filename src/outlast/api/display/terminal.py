"""The displays for a terminal and for a log. A run's lines go to stdout, and notes and status lines to stderr."""

import math
import shlex
import sys
import time
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from outlast.api.display.findings import finding_lines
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
from outlast.api.display.score_table import BRIEF, TableSize, score_table
from outlast.runs.views.notes import failures_of
from outlast.storage.records import Json
from outlast.text import counted, strip_control_characters

if TYPE_CHECKING:
    from rich.live import Live

_STEP_LINE_SECONDS = 10
_STATUS_LINE_SECONDS = 5
_BAR_WIDTH = 30
_CLEAR_LINE = "\r\x1b[K"


class LineDisplay(Display):
    """Prints plain lines, and spaces out those that only report progress, so that a log stays readable."""

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock = clock
        self._printed_step = 0
        self._step_printed_at = -math.inf
        self._status_printed_at = -math.inf

    def note(self, text: str) -> None:
        print(strip_control_characters(text), file=sys.stderr, flush=True)

    def progress(self, text: str, done: bool = False) -> None:
        if sys.stderr.isatty():
            print(_CLEAR_LINE + strip_control_characters(text), end="\n" if done else "", file=sys.stderr, flush=True)
        elif done or self._clock() - self._status_printed_at >= _STATUS_LINE_SECONDS:
            self._status_printed_at = self._clock()
            self.note(text)

    def run_followed(self, path: str) -> None:
        self._printed_step = 0
        self._step_printed_at = -math.inf

    def run_event(self, text: str) -> None:
        print(strip_control_characters(text), flush=True)

    def run_progress(self, progress: RunProgress) -> None:
        is_news = bool(progress.metrics) and progress.step != self._printed_step
        if not is_news or self._clock() - self._step_printed_at <= _STEP_LINE_SECONDS:
            return
        self._printed_step = progress.step
        self._step_printed_at = self._clock()
        line = step_text(progress)
        if progress.saved_step is not None:
            line += f"; last commit: step {progress.saved_step}"
        self.run_event(line)

    def run_ended(self, status: Json) -> None:
        print(f"\n{headline(status)}")
        print_scores(status, BRIEF)
        if not status["exports"] and status["checkpoints"]:
            print(
                strip_control_characters(f"Last checkpoint: {with_relative_paths(status['checkpoints'][-1]['path'])}")
            )
        for failure in failures_of(status):
            print(strip_control_characters(f"Note: {with_relative_paths(failure)}"))
        run = shlex.quote(with_relative_paths(status["path"]))
        if status["state"] == "failed":
            sys.stdout.flush()
            self.note(f"{status['message']}\nFor more: outlast logs {run}")
            return
        if status["message"]:
            print(strip_control_characters(as_sentence(status["message"])))
        next_commands = [(f"outlast status {run}", "scores, speed, and where the time went")]
        if status["settings"]["model"] and status["checkpoints"]:
            if any(settings.get("match") == "label" for settings in status["settings"]["evals"].values()):
                next_commands.append((f"outlast predict {run} FILE --to OUT", "label new rows"))
                next_commands.append((f"outlast audit {run}", "find wrong labels in your rows"))
            else:
                next_commands.append((f"outlast chat {run}", "try the model"))
            next_commands.append((f"outlast export {run} --format int8", "a smaller copy"))
        print("\nNext:")
        _print_table(next_commands)


class TerminalDisplay(LineDisplay):
    """Redraws a panel with a progress bar under a run's lines, and removes the panel when the run ends."""

    def __init__(self) -> None:
        super().__init__()
        self._panel: Live | None = None

    def run_event(self, text: str) -> None:
        if self._panel:
            self._panel.console.print(
                strip_control_characters(text), markup=False, highlight=False, emoji=False, soft_wrap=True
            )
        else:
            super().run_event(text)

    def run_progress(self, progress: RunProgress) -> None:
        if progress.attempt is not None:
            self._draw([_bar(progress) + step_text(progress), commit_text(progress), progress.last_result])
        elif self._panel:
            self._draw([f"{work} is running" for work in progress.running])

    def run_left(self) -> None:
        if self._panel:
            self._panel.stop()
            self._panel = None

    def _draw(self, lines: list[str]) -> None:
        from rich.live import Live
        from rich.text import Text

        if not self._panel:
            self._panel = Live(auto_refresh=False, transient=True)
            self._panel.start()
        text = strip_control_characters("\n".join(line for line in lines if line))
        self._panel.update(Text(text, no_wrap=True, overflow="ellipsis"), refresh=True)


def _bar(progress: RunProgress) -> str:
    """Return a progress bar with a gap after it, or nothing if the number of steps is unknown."""
    if not progress.steps:
        return ""
    filled = round(_BAR_WIDTH * min(1, progress.step / progress.steps))
    return f"{'█' * filled}{'░' * (_BAR_WIDTH - filled)}  "


def print_scores(status: Json, size: TableSize | None) -> None:
    """Print what a run's scores show, a table of as many as `size` has room for, and where the run's exports are."""
    if findings := finding_lines(status):
        print("", *findings, sep="\n")
    table = score_table(status, size)
    if table.rows:
        print()
        _print_table(table.rows)
        if table.left_out:
            run = shlex.quote(status.get("run") or with_relative_paths(status["path"]))
            print(strip_control_characters(f"  {counted(table.left_out, 'more score')}: outlast status {run} --all"))
        print()
    for line in export_lines(status):
        print(strip_control_characters(line))


def _print_table(rows: Sequence[Sequence[str]]) -> None:
    for line in aligned(rows):
        print(f"  {line}")
