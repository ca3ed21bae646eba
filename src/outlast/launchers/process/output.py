"""Keeping what a process prints in the run folder."""

import codecs
import os
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import suppress

from outlast.errors import StorageError
from outlast.storage.records import Json
from outlast.storage.streams import StreamWriter
from outlast.text import counted

_LONGEST_LINE = 1 << 16
MOST_UNWRITTEN_BYTES = 32 << 20
_ENTRY_BYTES = 150


class Output:
    """One thread empties the pipe and another stores the lines, so slow storage never blocks a `print`."""

    def __init__(self, descriptor: int, stream: StreamWriter, mask: Callable[[str], str], pause_seconds: float) -> None:
        self._texts: deque[tuple[float, str]] = deque()
        self._size = self._dropped_lines = self._taken_lines = 0
        self._lock = threading.Lock()
        self._more, self._closed, self._stored = threading.Event(), threading.Event(), threading.Event()
        threading.Thread(target=self._read, args=(descriptor,), daemon=True).start()
        threading.Thread(target=self._store, args=(stream, mask, pause_seconds), daemon=True).start()

    def is_stored(self, wait_seconds: float) -> bool:
        """With a wait, it goes on waiting for as long as the lines of a process that has ended keep being stored."""
        while True:
            taken = self._taken_lines
            if self._stored.wait(wait_seconds) or not (wait_seconds and self._closed.is_set()):
                return self._stored.is_set()
            if taken == self._taken_lines:
                return False

    def _read(self, descriptor: int) -> None:
        decoder, unfinished = codecs.getincrementaldecoder("utf-8")("replace"), ""
        while data := os.read(descriptor, _LONGEST_LINE):
            text = unfinished + decoder.decode(data)
            end = max(text.rfind("\n"), text.rfind("\r")) + 1
            end = end if len(text) - end < _LONGEST_LINE else len(text)
            self._add(text[:end])
            unfinished = text[end:]
        os.close(descriptor)
        self._add(unfinished + decoder.decode(b"", final=True))
        self._closed.set()
        self._more.set()

    def _add(self, text: str) -> None:
        with self._lock:
            self._texts.append((time.time(), text))
            self._size += len(text) + _ENTRY_BYTES
            # The oldest go, since the last lines say how the process ended.
            while self._size > MOST_UNWRITTEN_BYTES:
                self._dropped_lines += len(_lines(self._take()[1]))
        self._more.set()

    def _take(self) -> tuple[float, str]:
        self._size -= len(self._texts[0][1]) + _ENTRY_BYTES
        return self._texts.popleft()

    def _rows(self, mask: Callable[[str], str]) -> Iterator[Json]:
        """Of the texts that are waiting now, so that a steady trickle is stored too."""
        for _ in range(len(self._texts)):
            with self._lock:
                if not self._texts:
                    return
                (at, text), dropped, self._dropped_lines = self._take(), self._dropped_lines, 0
            if dropped:
                mark = f"[{counted(dropped, 'line')} dropped: they were printed faster than they could be stored]"
                yield {"time": at, "text": mark, "dropped": dropped}
            for line in _lines(mask(text)):
                self._taken_lines += 1
                yield {"time": at, "text": line}

    def _store(self, stream: StreamWriter, mask: Callable[[str], str], pause_seconds: float) -> None:
        while self._texts or not self._closed.is_set():
            self._more.wait(None if not self._texts else 0)
            self._closed.wait(pause_seconds if self._size < _LONGEST_LINE else 0)
            self._more.clear()
            rows = self._rows(mask)
            while True:
                with suppress(StorageError):
                    stream.write(rows)
                    break
                time.sleep(1)
        self._stored.set()


def _lines(text: str) -> list[str]:
    """A carriage return ends a line too, as in a progress bar. Blank lines are left out."""
    return [stripped for line in text.replace("\r", "\n").split("\n") if (stripped := line.rstrip())]
