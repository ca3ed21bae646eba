"""Storing what a process prints, as timed lines in the run folder."""

import codecs
import os
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator

from tenacity import Retrying, retry_if_exception_type, wait_fixed

from outlast.errors import StorageError
from outlast.storage.records import Json
from outlast.storage.streams import StreamWriter
from outlast.text import counted

MAX_UNWRITTEN_BYTES = 32 << 20
"""How much output may wait in memory. Beyond this, the oldest is dropped."""
_MAX_LINE_LENGTH = 1 << 16
_BYTES_PER_CHUNK = 150
"""About how much memory a waiting chunk takes besides its text."""


class Output:
    """Copies a process's output from a pipe to a stream in the run folder, with secrets masked.

    One thread empties the pipe and another stores the lines, so slow storage never blocks the process's `print`.
    """

    def __init__(self, descriptor: int, stream: StreamWriter, mask: Callable[[str], str], pause_seconds: float) -> None:
        """Start copying from `descriptor`. Lines are gathered for up to `pause_seconds`, and stored in one write."""
        self._chunks: deque[tuple[float, str]] = deque()
        """Whole lines that wait to be stored, each group with the time at which it was read."""
        self._waiting_bytes = 0
        self._dropped_lines = 0
        self._stored_lines = 0
        self._lock = threading.Lock()
        self._has_news = threading.Event()
        self._pipe_closed = threading.Event()
        self._all_stored = threading.Event()
        threading.Thread(target=self._read_pipe, args=(descriptor,), daemon=True).start()
        threading.Thread(target=self._store_lines, args=(stream, mask, pause_seconds), daemon=True).start()

    def is_stored(self, wait_seconds: float) -> bool:
        """Return whether the pipe has closed and every line has been stored, waiting `wait_seconds` for that.

        Once the pipe has closed, the wait is renewed for as long as further lines keep being stored.
        """
        while True:
            stored_before = self._stored_lines
            if self._all_stored.wait(wait_seconds):
                return True
            is_progressing = self._pipe_closed.is_set() and self._stored_lines != stored_before
            if not wait_seconds or not is_progressing:
                return self._all_stored.is_set()

    def _read_pipe(self, descriptor: int) -> None:
        """Queue the pipe's text in whole lines, until the pipe closes. A line that grows too long is cut there."""
        decoder = codecs.getincrementaldecoder("utf-8")("replace")
        unfinished_line = ""
        while data := os.read(descriptor, _MAX_LINE_LENGTH):
            text = unfinished_line + decoder.decode(data)
            end = max(text.rfind("\n"), text.rfind("\r")) + 1
            if len(text) - end >= _MAX_LINE_LENGTH:
                end = len(text)
            self._add_chunk(text[:end])
            unfinished_line = text[end:]
        os.close(descriptor)
        self._add_chunk(unfinished_line + decoder.decode(b"", final=True))
        self._pipe_closed.set()
        self._has_news.set()

    def _add_chunk(self, text: str) -> None:
        """Queue some text. If too much is waiting, drop the oldest, since the last lines say how the process ended."""
        with self._lock:
            self._chunks.append((time.time(), text))
            self._waiting_bytes += len(text) + _BYTES_PER_CHUNK
            while self._waiting_bytes > MAX_UNWRITTEN_BYTES:
                _, dropped_text = self._pop_chunk()
                self._dropped_lines += len(_split_lines(dropped_text))
        self._has_news.set()

    def _pop_chunk(self) -> tuple[float, str]:
        """Remove and return the oldest waiting chunk. The caller holds the lock."""
        read_time, text = self._chunks.popleft()
        self._waiting_bytes -= len(text) + _BYTES_PER_CHUNK
        return read_time, text

    def _waiting_rows(self, mask: Callable[[str], str]) -> Iterator[Json]:
        """Yield a row for each line that is waiting now, and a notice wherever lines were dropped.

        Chunks that arrive meanwhile are left for the next write, or a steady trickle would never be stored.
        """
        for _ in range(len(self._chunks)):
            with self._lock:
                if not self._chunks:
                    return
                read_time, text = self._pop_chunk()
                dropped = self._dropped_lines
                self._dropped_lines = 0
            if dropped:
                notice = f"[{counted(dropped, 'line')} dropped: they were printed faster than they could be stored]"
                yield {"time": read_time, "text": notice, "dropped": dropped}
            for line in _split_lines(mask(text)):
                self._stored_lines += 1
                yield {"time": read_time, "text": line}

    def _store_lines(self, stream: StreamWriter, mask: Callable[[str], str], pause_seconds: float) -> None:
        """Write waiting lines to the stream until the pipe has closed and none is left, through any storage outage."""
        with_retries = Retrying(retry=retry_if_exception_type(StorageError), wait=wait_fixed(1))
        while self._chunks or not self._pipe_closed.is_set():
            if not self._chunks:
                self._has_news.wait()
            if self._waiting_bytes < _MAX_LINE_LENGTH:
                self._pipe_closed.wait(pause_seconds)
            self._has_news.clear()
            with_retries(stream.write, self._waiting_rows(mask))
        self._all_stored.set()


def _split_lines(text: str) -> list[str]:
    """Return the lines of a text that are not blank. A carriage return ends a line too, as in a progress bar."""
    lines = (line.rstrip() for line in text.replace("\r", "\n").split("\n"))
    return [line for line in lines if line]
