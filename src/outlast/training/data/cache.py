"""The data cache: entries named by a hash of what they were made from, and complete or absent."""

import json
import os
import shutil
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import xxhash
from filelock import FileLock

from outlast.errors import OutlastError
from outlast.runs.events import clock_text
from outlast.training.hardware import cache_folder


def digest(*values: Any) -> str:
    return xxhash.xxh3_128_hexdigest(json.dumps(values, sort_keys=True).encode())


def cached_folder(kind: str, made_from: Any, fill: Callable[[Path], object]) -> Path:
    """The entry for `made_from`. If there is none, one process calls `fill` on an empty folder while others wait."""
    folder = cache_folder() / "data" / kind / digest(made_from)
    if folder.exists():
        return folder
    partial = folder.with_suffix(".partial")
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(folder.with_suffix(".lock")):
            if not folder.exists():
                shutil.rmtree(partial, ignore_errors=True)  # left by a process that was killed
                partial.mkdir()
                try:
                    fill(partial)
                    _flush(partial)
                    partial.rename(folder)
                finally:
                    shutil.rmtree(partial, ignore_errors=True)
    except OSError as error:
        raise OutlastError(f"{folder.parent}: {error.strerror}. Free some space, or set OUTLAST_CACHE.") from None
    return folder


def _flush(folder: Path) -> None:
    for path in folder.iterdir():
        with path.open("rb") as file:
            os.fsync(file.fileno())


def remembered(kind: str, made_from: Any, compute: Callable[[], str]) -> str:
    folder = cached_folder(kind, made_from, lambda folder: (folder / "value").write_text(compute()))
    return (folder / "value").read_text()


class Progress:
    """One line on stderr for work that takes long: redrawn on a terminal, and repeated now and then in a log."""

    def __init__(self, what: str, total_bytes: int) -> None:
        self.what, self.total_bytes = what, max(total_bytes, 1)
        self.terminal = sys.stderr.isatty()
        self.start = self.shown = time.monotonic()

    def update(self, done_bytes: int, counts: str) -> None:
        now = time.monotonic()
        if now - self.shown >= (0.5 if self.terminal else 5):
            self.shown, share = now, min(max(done_bytes, 1) / self.total_bytes, 1)
            self._print(f"{share:.0%}, {counts}, {clock_text((now - self.start) * (1 - share) / share)} left", False)

    def finish(self, counts: str) -> None:
        if self.shown != self.start:
            self._print(f"{counts} in {clock_text(time.monotonic() - self.start)}", True)

    def _print(self, text: str, last: bool) -> None:
        start, end = ("\r\x1b[K", "\n" if last else "") if self.terminal else ("", "\n")
        print(f"{start}{self.what}: {text}", end=end, file=sys.stderr, flush=True)
