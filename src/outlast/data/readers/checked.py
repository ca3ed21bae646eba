"""Reading a file that must still be what it was when it was hashed. Each block is checked as it is read."""

import io
import os
import weakref
from collections.abc import Callable
from contextlib import suppress
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any, Self

from outlast.errors import OutlastError
from outlast.storage import cache
from outlast.storage.cache import BLOCK_BYTES, SMALL_BYTES, CacheEntry, Content, block_hashes


class _Open:
    def __init__(self, path: Path) -> None:
        self._descriptor = os.open(path, os.O_RDONLY)
        weakref.finalize(self, os.close, self._descriptor)

    def read(self, start: int, size: int) -> bytes:
        return os.pread(self._descriptor, size, start)


class CheckedFile:
    """`restore` puts the content back, or raises. It is given the error, if the file could not be read at all.

    Unless `keep_open`, the file is opened for each read.
    """

    def __init__(
        self, path: Path, content: Content, restore: Callable[[OSError | None], None], keep_open: bool = False
    ) -> None:
        self.path, self.content, self._restore, self._keep_open = path, content, restore, keep_open
        self._hashes = b""
        """Of the blocks. A large file's stay in the cache."""
        self._reopen()

    @classmethod
    def in_cache(cls, entry: CacheEntry, name: str, keep_open: bool = False) -> Self:
        path = entry.folder / name
        return cls(path, entry.content(name), lambda _: entry.repair(f"{path} had changed"), keep_open)

    def read(self, start: int, stop: int) -> memoryview:
        if start >= (stop := min(stop, self.content.size)):
            return memoryview(b"")
        first, after = start // BLOCK_BYTES, -(-stop // BLOCK_BYTES)
        data = self._blocks(first, after)
        if data is None:
            with cache.repairs.waiting():
                self._recover()
            data = self._blocks(first, after)
        if data is None:
            raise OutlastError(f"{self.path} reads differently each time. Check its disk, and what else writes to it.")
        return memoryview(data)[start - first * BLOCK_BYTES : stop - first * BLOCK_BYTES]

    def stream(self) -> io.BufferedReader:
        return io.BufferedReader(_Stream(self), 16 * BLOCK_BYTES)

    @cached_property
    def _hashes_file(self) -> Path:
        return cache.block_hashes_file(self.content)

    def _reopen(self) -> None:
        self._open: Callable[[Path], _Open] = lru_cache(_Open) if self._keep_open else _Open

    def _blocks(self, first: int, after: int) -> bytes | None:
        start = first * BLOCK_BYTES
        with suppress(OSError):
            data = self._open(self.path).read(start, min(after * BLOCK_BYTES, self.content.size) - start)
            found = block_hashes(data)
            if len(found) == 8 * (after - first) and found == self._expected(first, after):
                return data
        return None

    def _expected(self, first: int, after: int) -> bytes:
        if self.content.size >= SMALL_BYTES:
            return self._open(self._hashes_file).read(8 * first, 8 * (after - first))
        if not self._hashes:
            self._hash_again()
        return self._hashes[8 * first : 8 * after]

    def _hash_again(self) -> bool:
        """Whether the file is whole. If so, the hashes of its blocks are now right too."""
        self._reopen()
        content, hashes = cache.hash_file(self.path)
        if content != self.content:
            cache.forget_content(self.path)
        elif content.size < SMALL_BYTES:
            self._hashes = hashes
        return content == self.content

    def _recover(self) -> None:
        unreadable = None
        try:
            if self._hash_again():
                cache.repairs.add(f"a block of {self.path} did not match its stored hash")
                return
        except OSError as error:
            unreadable = error
        self._restore(unreadable)
        if not self._hash_again():
            raise OutlastError(
                f"{self.path} was damaged, and making it again gives other content than this run has read. "
                "Check that the data, the tokenizer and the chat template give the same tokens each time."
            )


class _Stream(io.RawIOBase):
    def __init__(self, file: CheckedFile) -> None:
        self._file, self._at = file, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        if (at := offset + (0, self._at, self._file.content.size)[whence]) < 0:
            raise OSError("the file is too short")
        self._at = at
        return at

    def readinto(self, buffer: Any) -> int:
        data = self._file.read(self._at, self._at + min(len(buffer), 1 << 24))
        buffer[: len(data)] = data
        self._at += len(data)
        return len(data)
