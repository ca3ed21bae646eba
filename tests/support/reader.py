"""Somebody who types what the manual says."""

import io
import os
import re
import shlex
import subprocess
import sys
from contextlib import redirect_stdout
from pathlib import Path

import pytest

from outlast.cli.main import main
from support.runs import wait_for

# What a page leaves to its reader, and how to find the real one in what was printed before.
PLACEHOLDERS = {r"OUTLAST_KEY=\.\.\.": r"OUTLAST_KEY=\S+", r"r-[0-9a-f]{16}": r"r-[0-9a-f]{16}"}


class Reader:
    def __init__(self, folder, start_process):
        self.folder, self.typed, self._printed, self._start_process = folder, 0, "", start_process
        self._variables = {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
        self._addresses = {}

    def type(self, line):
        for placeholder, real in PLACEHOLDERS.items():
            if found := re.search(real, self._printed):
                line = re.sub(placeholder, found[0], line)
        match words := shlex.split(line, comments=True):
            case [] | ["pip", "install", *_]:
                return
            case ["cd", folder]:
                self.folder /= folder
            case ["export", *assignments]:
                pairs = (assignment.split("=") for assignment in assignments)
                self._variables |= {name: self._addresses.get(value, value) for name, value in pairs}
            case ["outlast", "serve" | "dashboard", *_]:
                self._start_server(words)
            case ["outlast", "host", run]:
                self._start_server([*words[:2], self.folder / "runs" / run])
            case ["outlast", "init", *_]:
                self._run_here([*words, "--model", "./tiny"])
            case ["outlast", "check" | "chat" | "eval" | "export", *_] if not set(line) & set("|<>$*&;"):
                self._run_here(words)
            case _:
                self.run(["bash", "-o", "pipefail", "-c", line])
        self.typed += 1

    def run_python(self, code):
        for written, real in self._addresses.items():
            code = code.replace(written, real)
        self.run([sys.executable, "-c", code])

    def _start_server(self, words):
        """Its own port may be in use on this machine."""
        output = self._start_process([*words, "--port", "0"], self._variables).output
        address = wait_for(lambda: re.search(r"http://127.0.0.1:\d+", output.read_text()))
        self._addresses["http://127.0.0.1:8000"] = address[0]

    def run(self, argv):
        options = {"stdin": subprocess.DEVNULL, "capture_output": True, "text": True}
        done = subprocess.run(argv, cwd=self.folder, env=os.environ | self._variables, **options)
        assert done.returncode == 0, f"{argv[-1]}\n{done.stdout}\n{done.stderr}"
        self._printed += done.stdout

    def _run_here(self, words):
        """For commands that load a model: this process has the libraries, which cost a new one seconds."""
        with pytest.MonkeyPatch.context() as patch, redirect_stdout(io.StringIO()) as printed:
            patch.chdir(self.folder)
            for name, value in (self._variables | {"PWD": str(self.folder)}).items():
                patch.setenv(name, value)
            for name, value in {"argv": words, "stdin": io.StringIO(), "path": list(sys.path)}.items():
                patch.setattr(sys, name, value)
            with pytest.raises(SystemExit) as ended:
                main()
        assert ended.value.code == 0, f"{shlex.join(words)}\n{printed.getvalue()}"
        self._printed += printed.getvalue()
