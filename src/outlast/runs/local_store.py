"""A run folder on a file system."""

import errno
import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path


class LocalStore:
    def __init__(self, root: Path) -> None:
        self.root = root

    def read(self, path: str, start: int = 0, size: int = -1) -> bytes:
        with (self.root / path).open("rb") as file:
            file.seek(start)
            return file.read(size)

    def size(self, path: str) -> int:
        return (self.root / path).stat().st_size

    def names(self, folder: str) -> list[str]:
        try:
            return [name for name in os.listdir(self.root / folder) if not name.endswith(_PARTIAL)]  # noqa: PTH208
        except FileNotFoundError:
            return []

    def write(self, path: str, data: bytes | memoryview | Path, durable: bool) -> None:
        with self._partial(path, data, durable) as partial:
            partial.replace(self.root / path)

    def create(self, path: str, data: bytes) -> None:
        with self._partial(path, data, durable=True) as partial:
            try:
                os.link(partial, self.root / path)
            except OSError as error:
                if error.errno in (errno.EPERM, errno.ENOTSUP, errno.ENOSYS):
                    raise NotImplementedError("the file system has no hard links") from None
                raise

    def delete(self, path: str) -> None:
        target = self.root / path
        with suppress(FileNotFoundError):
            shutil.rmtree(target) if target.is_dir() else target.unlink()

    @contextmanager
    def _partial(self, path: str, data: bytes | memoryview | Path, durable: bool) -> Iterator[Path]:
        """A complete copy of `data` beside `path`, for the caller to put in place."""
        folder = (self.root / path).parent
        folder.mkdir(parents=True, exist_ok=True)
        partial = folder / f".{uuid.uuid4().hex}{_PARTIAL}"
        try:
            if isinstance(data, Path):
                _link_or_copy(data, partial)
            else:
                partial.write_bytes(data)
            if durable:
                sync(partial)
            yield partial
            if durable:
                for parent in Path(path).parents:
                    sync(self.root / parent)
        finally:
            partial.unlink(missing_ok=True)


_PARTIAL = ".outlast-partial"


def _link_or_copy(source: Path, target: Path) -> None:
    try:
        os.link(source, target)
    except OSError:
        shutil.copyfile(source, target)


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
