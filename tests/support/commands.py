"""The `outlast` command and its functions in the test's own process, which has already paid for the imports."""

import io
import sys

import pytest

from outlast import Display
from outlast.cli.main import main


class Command:
    """Runs `outlast ARGUMENTS`, checks its exit status, and returns its output, or for a failure its message.

    `printed` has both streams of the last call.
    """

    def __init__(self, monkeypatch, capsys):
        self._monkeypatch = monkeypatch
        self._capsys = capsys
        self.printed = None

    def __call__(self, *arguments, status=0, typed=""):
        self._monkeypatch.setattr(sys, "argv", ["outlast", *map(str, arguments)])
        self._monkeypatch.setattr(sys, "stdin", io.StringIO(typed))
        self._capsys.readouterr()
        with pytest.raises(SystemExit) as ended:
            main()
        self.printed = self._capsys.readouterr()
        assert ended.value.code == status, self.printed.err
        return self.printed.err if status else self.printed.out


class Notes(Display):
    """A display that keeps its notes in `notes`."""

    def __init__(self):
        self.notes = []

    def note(self, text):
        self.notes.append(text)
