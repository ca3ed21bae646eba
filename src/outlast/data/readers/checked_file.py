"""Reading a file that must still hold what it held when it was hashed. Each block is checked as it is read."""

import io
import os
import weakref
from collections.abc import Callable
from contextlib import suppress
from functools import cached_property, lru_cache
from pathlib import Path
from typing import TYPE_CHECKING, Self

from outlast.errors import OutlastError
from outlast.storage import cache
from outlast.storage.cache import BLOCK_BYTES, SMALL_BYTES, CacheEntry, Content, block_hashes

if TYPE_CHECKING:
    from _typeshed import WriteableBuffer

_HASH_BYTES = 8
"""The size of one block's hash."""
_MAX_READ_BYTES = 1 << 24


class _OpenFile:
    """A file that several threads can read at once. It is closed when nothing refers to it any more."""

    def __init__(self, path: Path) -> None:
        self._descriptor = os.open(path, os.O_RDONLY)
        weakref.finalize(self, os.close, self._descriptor)

    def read(self, start: int, size: int) -> bytes:
        return os.pread(self._descriptor, size, start)


class CheckedFile:
    """A file whose reads return the bytes that were hashed as `content`, or else raise an error.

    When the file differs from `content`, `restore` is called, and must put the content back or raise. Its argument is
    the `OSError` if the file could not be read at all. Unless `keep_open` is set, each read opens the file anew.
    """

    def __init__(
        self, path: Path, content: Content, restore: Callable[[OSError | None], None], keep_open: bool = False
    ) -> None:
        self.path = path
        self.content = content
        self._restore = restore
        self._keep_open = keep_open
        self._small_file_hashes = b""
        """The hashes of the blocks, if the file is small. Those of a large file stay in the cache."""
        self._forget_open_files()

    @classmethod
    def in_cache(cls, entry: CacheEntry, name: str, keep_open: bool = False) -> Self:
        """Open the file `name` of a cache entry. If the file is damaged, the whole entry is made again."""
        path = entry.folder / name
        return cls(path, entry.content(name), lambda _: entry.repair(f"{path} had changed"), keep_open)

    def read(self, start: int, stop: int) -> memoryview:
        """Return the bytes from `start` to `stop`, or to the end of the file. Damage is repaired on the way."""
        stop = min(stop, self.content.size)
        if start >= stop:
            return memoryview(b"")
        first_block = start // BLOCK_BYTES
        stop_block = -(-stop // BLOCK_BYTES)
        data = self._read_blocks(first_block, stop_block)
        if data is None:
            with cache.repairs.waiting():
                self._recover()
            data = self._read_blocks(first_block, stop_block)
        if data is None:
            raise OutlastError(f"{self.path} reads differently each time. Check its disk, and what else writes to it.")
        offset = first_block * BLOCK_BYTES
        return memoryview(data)[start - offset : stop - offset]

    def stream(self) -> io.BufferedReader:
        """Return a binary file object whose reads are all checked."""
        return io.BufferedReader(_CheckedStream(self), 16 * BLOCK_BYTES)

    @cached_property
    def _block_hashes_file(self) -> Path:
        return cache.block_hashes_file(self.content)

    def _forget_open_files(self) -> None:
        """Make the next read open its file again, since a repair puts a new file at the same path."""
        self._open: Callable[[Path], _OpenFile] = lru_cache(_OpenFile) if self._keep_open else _OpenFile

    def _read_blocks(self, first_block: int, stop_block: int) -> bytes | None:
        """Return the bytes of a range of blocks, or None if they cannot be read or do not match their hashes."""
        start = first_block * BLOCK_BYTES
        stop = min(stop_block * BLOCK_BYTES, self.content.size)
        with suppress(OSError):
            data = self._open(self.path).read(start, stop - start)
            hashes = block_hashes(data)
            has_all_blocks = len(hashes) == _HASH_BYTES * (stop_block - first_block)
            if has_all_blocks and hashes == self._expected_hashes(first_block, stop_block):
                return data
        return None

    def _expected_hashes(self, first_block: int, stop_block: int) -> bytes:
        start = _HASH_BYTES * first_block
        stop = _HASH_BYTES * stop_block
        if self.content.size >= SMALL_BYTES:
            return self._open(self._block_hashes_file).read(start, stop - start)
        if not self._small_file_hashes:
            self._verify_whole_file()
        return self._small_file_hashes[start:stop]

    def _verify_whole_file(self) -> bool:
        """Hash the whole file, and return whether it is intact. If so, this also renews the hashes of its blocks."""
        self._forget_open_files()
        content, hashes = cache.hash_file(self.path)
        if content != self.content:
            cache.forget_content(self.path)
            return False
        if content.size < SMALL_BYTES:
            self._small_file_hashes = hashes
        return True

    def _recover(self) -> None:
        """After a block has failed its check, repair whichever is damaged: the stored hashes, or the file itself."""
        read_error = None
        try:
            if self._verify_whole_file():
                cache.repairs.add(f"a block of {self.path} did not match its stored hash")
                return
        except OSError as error:
            read_error = error
        self._restore(read_error)
        if not self._verify_whole_file():
            raise OutlastError(
                f"{self.path} was damaged, and making it again gives other content than this run has read. "
                "Check that the data, the tokenizer and the chat template give the same tokens each time."
            )


class _CheckedStream(io.RawIOBase):
    """A `CheckedFile` as a raw stream, for libraries that read from a file object."""

    def __init__(self, file: CheckedFile) -> None:
        self._file = file
        self._position = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        origins = {os.SEEK_SET: 0, os.SEEK_CUR: self._position, os.SEEK_END: self._file.content.size}
        position = origins[whence] + offset
        if position < 0:
            raise OSError("the file is too short")
        self._position = position
        return position

    def readinto(self, buffer: "WriteableBuffer") -> int:
        target = memoryview(buffer)
        data = self._file.read(self._position, self._position + min(len(target), _MAX_READ_BYTES))
        target[: len(data)] = data
        self._position += len(data)
        return len(data)
