"""Downloading an export as one zip file, in a browser.

A plain link cannot carry the user's key, and a script that sent the key would hold gigabytes in memory. So the page
asks, with the key, for a short-lived link that needs none.
"""

import secrets
import time
import zipfile
from collections.abc import Iterator, Sequence
from typing import NamedTuple
from urllib.parse import quote

from fastapi import APIRouter, Response
from fastapi.responses import StreamingResponse

from outlast.server.protocol import RefusedError
from outlast.storage.store import Store

_VALID_SECONDS = 60
_CHUNK_BYTES = 8 << 20


class FileToZip(NamedTuple):
    name_in_zip: str
    path_in_run: str
    size: int


class _Offer(NamedTuple):
    expires: float
    store: Store
    files: Sequence[FileToZip]
    zip_name: str


class DownloadLinks:
    """Makes links that each work once, within a minute. `router` has the route that serves them."""

    def __init__(self) -> None:
        self._offer_by_ticket: dict[str, _Offer] = {}
        self.router = APIRouter()
        self.router.add_api_route("/downloads/{ticket}", self._download, include_in_schema=False)

    def create(self, store: Store, files: Sequence[FileToZip], zip_name: str) -> str:
        """Return a link to a zip of these files, relative to the server's address. Expired links are forgotten."""
        for ticket, offer in list(self._offer_by_ticket.items()):
            if offer.expires < time.monotonic():
                self._offer_by_ticket.pop(ticket, None)
        ticket = secrets.token_urlsafe(32)
        self._offer_by_ticket[ticket] = _Offer(time.monotonic() + _VALID_SECONDS, store, files, zip_name)
        return f"downloads/{ticket}"

    def _download(self, ticket: str) -> Response:
        offer = self._offer_by_ticket.pop(ticket, None)
        if not offer or offer.expires < time.monotonic():
            raise RefusedError(404, "This link has been used, or is over a minute old. Ask for the download again.")
        file_name = quote(offer.zip_name, safe="", errors="replace")
        headers = {"Content-Disposition": f"attachment; filename*=UTF-8''{file_name}.zip", "Cache-Control": "no-store"}
        return StreamingResponse(_stream_zip(offer.store, offer.files), media_type="application/zip", headers=headers)


class _WriteBuffer:
    """A file that can only be written, and that hands over what it has been given. It lets a zip file be streamed."""

    def __init__(self) -> None:
        self._parts: list[bytes] = []

    def write(self, data: bytes, /) -> int:
        self._parts.append(data)
        return len(data)

    def take(self) -> bytes:
        """Return and forget the bytes that have been written since the last call."""
        data = b"".join(self._parts)
        self._parts = []
        return data

    def flush(self) -> None:
        pass

    def close(self) -> None:
        pass


def read_in_chunks(store: Store, path: str, size: int) -> Iterator[bytes]:
    """Yield a stored file of `size` bytes in pieces that are small enough to hold in memory."""
    for start in range(0, size, _CHUNK_BYTES):
        yield store.read(path, start, min(_CHUNK_BYTES, size - start))


def _stream_zip(store: Store, files: Sequence[FileToZip]) -> Iterator[bytes]:
    """Yield the bytes of an uncompressed zip archive of the files, while they are being read."""
    buffer = _WriteBuffer()
    with zipfile.ZipFile(buffer, "w") as archive:
        for file in files:
            info = zipfile.ZipInfo(file.name_in_zip, time.localtime()[:6])
            info.file_size = file.size
            info.external_attr = 0o644 << 16  # The upper half holds the Unix permissions.
            with archive.open(info, "w") as member:
                for chunk in read_in_chunks(store, file.path_in_run, file.size):
                    member.write(chunk)
                    yield buffer.take()
    yield buffer.take()
