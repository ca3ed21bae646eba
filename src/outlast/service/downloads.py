"""An export as one file, for a browser. A link cannot carry the key, and a script would hold gigabytes in memory."""

import secrets
import time
import zipfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from urllib.parse import quote

from fastapi import APIRouter, Response
from fastapi.responses import StreamingResponse

from outlast.service.protocol import RefusedError

_VALID_SECONDS = 60


class Downloads:
    def __init__(self) -> None:
        self._offers: dict[str, tuple[float, Path, list[str], str]] = {}
        self.router = APIRouter()
        self.router.add_api_route("/downloads/{ticket}", self._take, include_in_schema=False)

    def offer(self, folder: Path, files: Iterable[str], name: str) -> str:
        """The address, relative to the server's."""
        for ticket, (until, *_) in list(self._offers.items()):
            if until < time.monotonic():
                self._offers.pop(ticket, None)
        ticket = secrets.token_urlsafe(32)
        self._offers[ticket] = time.monotonic() + _VALID_SECONDS, folder, list(files), name
        return f"downloads/{ticket}"

    def _take(self, ticket: str) -> Response:
        if not (offer := self._offers.pop(ticket, None)) or offer[0] < time.monotonic():
            raise RefusedError(404, "This link has been used, or is over a minute old. Ask for the download again.")
        _, folder, files, name = offer
        saved_as = f"attachment; filename*=UTF-8''{quote(name, safe='', errors='replace')}.zip"
        headers = {"Content-Disposition": saved_as, "Cache-Control": "no-store"}
        return StreamingResponse(_zipped(folder, files), media_type="application/zip", headers=headers)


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


def _zipped(folder: Path, files: list[str]) -> Iterator[bytes]:
    with zipfile.ZipFile(pipe := _Pipe(), "w") as archive:
        for name in files:
            info = zipfile.ZipInfo.from_file(folder / name, name, strict_timestamps=False)
            with (folder / name).open("rb") as source, archive.open(info, "w") as target:
                while chunk := source.read(1 << 20):
                    target.write(chunk)
                    yield pipe.drained()
    yield pipe.drained()
