"""Displays for the commands whose notes are part of their output, and so do not go to standard error."""

from typing import TextIO

from outlast.api.display.terminal import LineDisplay
from outlast.text import strip_control_characters


class NotesToFile(LineDisplay):
    """Prints notes to a given stream, and progress to standard error as usual."""

    def __init__(self, file: TextIO) -> None:
        super().__init__()
        self._file = file
        self._progress_display = LineDisplay()

    def note(self, text: str) -> None:
        print(strip_control_characters(text), file=self._file, flush=True)

    def progress(self, text: str, done: bool = False) -> None:
        self._progress_display.progress(text, done)
