"""An export as one file, for a browser. A link cannot carry the key, and a script would hold gigabytes in memory."""

import secrets
import time
import zipfile
from collections.abc import Iterator
from urllib.parse import quote

from fastapi import APIRouter, Response
from fastapi.responses import StreamingResponse

from outlast.server.protocol import RefusedError
from outlast.storage.store import Store

_VALID_SECONDS = 60
_CHUNK_BYTES = 8 << 20
Files = dict[str, tuple[str, int]]
"""By name, each one's path in the run and its size."""


class Downloads:
    def __init__(self) -> None:
        self._offers: dict[str, tuple[float, Store, Files, str]] = {}
        self.router = APIRouter()
        self.router.add_api_route("/downloads/{ticket}", self._take, include_in_schema=False)

    def offer(self, store: Store, files: Files, name: str) -> str:
        """The address, relative to the server's."""
        for ticket, (until, *_) in list(self._offers.items()):
            if until < time.monotonic():
                self._offers.pop(ticket, None)
        ticket = secrets.token_urlsafe(32)
        self._offers[ticket] = time.monotonic() + _VALID_SECONDS, store, files, name
        return f"downloads/{ticket}"

    def _take(self, ticket: str) -> Response:
        if not (offer := self._offers.pop(ticket, None)) or offer[0] < time.monotonic():
            raise RefusedError(404, "This link has been used, or is over a minute old. Ask for the download again.")
        _, store, files, name = offer
        saved_as = f"attachment; filename*=UTF-8''{quote(name, safe='', errors='replace')}.zip"
        headers = {"Content-Disposition": saved_as, "Cache-Control": "no-store"}
        return StreamingResponse(_zipped(store, files), media_type="application/zip", headers=headers)


class _Pipe:
    def __init__(self) -> None:
        self._parts: list[bytes] = []

    def write(self, data: bytes, /) -> int:
        self._parts.append(data)
        return len(data)

    def drained(self) -> bytes:
        parts, self._parts = self._parts, []
        return b"".join(parts)

    def flush(self) -> None:
        pass

    close = flush


def chunks(store: Store, path: str, size: int) -> Iterator[bytes]:
    return (store.read(path, start, min(_CHUNK_BYTES, size - start)) for start in range(0, size, _CHUNK_BYTES))


def _zipped(store: Store, files: Files) -> Iterator[bytes]:
    with zipfile.ZipFile(pipe := _Pipe(), "w") as archive:
        for name, (path, size) in files.items():
            info = zipfile.ZipInfo(name, time.localtime()[:6])
            info.file_size, info.external_attr = size, 0o644 << 16
            with archive.open(info, "w") as target:
                for chunk in chunks(store, path, size):
                    target.write(chunk)
                    yield pipe.drained()
    yield pipe.drained()
