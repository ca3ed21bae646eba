"""Requests to a team's server. Every route is safe to repeat, so a request that gets no whole answer is sent again."""

import json
import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import IO, Any, TypeVar

import httpx2
from tenacity import Retrying, retry_if_exception_type, stop_after_delay, wait_exponential

from outlast.errors import InputError, OutlastError
from outlast.server.protocol import RefusedError
from outlast.storage.records import Json
from outlast.system.http_requests import send_request

_SILENCE_SECONDS = 120
_CHUNK_BYTES = 1 << 16
_T = TypeVar("_T")
QueryValue = str | int | bool


class UnreachableError(OutlastError):
    """The server did not answer, or said that it cannot for now."""


class Connection:
    """One user's access to one server. The key is sent only to the server's own address, never after a redirect."""

    def __init__(self, url: str | None, key: str | None, patience_seconds: float) -> None:
        self.url = (url or os.environ.get("OUTLAST_URL", "")).strip().rstrip("/")
        self._key = (key or os.environ.get("OUTLAST_KEY", "")).strip()
        self._patience_seconds = patience_seconds
        if not self.url.startswith(("http://", "https://")) or any(sign in self.url for sign in "@?# "):
            raise InputError("Set OUTLAST_URL to the server's address, such as http://127.0.0.1:8000.")
        if not (self._key and self._key.isascii() and self._key.isprintable()):
            raise InputError("Set OUTLAST_KEY to the key that outlast user add printed for you.")

    def request(self, method: str, path: str, body: Json | Path | None = None, **query: QueryValue) -> Any:
        """Call a route, and return its answer parsed as JSON. If `body` is a `Path`, the file's bytes are sent."""

        def exchange() -> bytes:
            with self._open(method, path, body, query) as response:
                return b"".join(self._read_body(response))

        answer = self._with_retries(exchange)
        try:
            return json.loads(answer or "null")
        except ValueError:
            raise InputError(f"{self.url} does not answer as an outlast server does. Check OUTLAST_URL.") from None

    def stream_bytes(self, path: str, **query: QueryValue) -> Iterator[bytes]:
        """Yield the answer to a GET request in pieces, as they arrive.

        Once the answer has begun it is not asked for again, since the caller has used part of it.
        """
        with ExitStack() as stack:
            response = self._with_retries(lambda: stack.enter_context(self._open("GET", path, None, query)))
            yield from self._read_body(response)

    def stream_json_lines(self, path: str, **query: QueryValue) -> Iterator[Json]:
        """Yield each line of the answer to a GET request, parsed as JSON."""
        unfinished_line = b""
        for chunk in self.stream_bytes(path, **query):
            *lines, unfinished_line = (unfinished_line + chunk).split(b"\n")
            yield from map(json.loads, lines)

    def _with_retries(self, action: Callable[[], _T]) -> _T:
        """Call `action`, and call it again for as long as the server is unreachable and patience lasts."""
        retrying = Retrying(
            retry=retry_if_exception_type(UnreachableError),
            stop=stop_after_delay(self._patience_seconds),
            wait=wait_exponential(multiplier=0.2, max=1),
            reraise=True,
        )
        return retrying(action)

    @contextmanager
    def _open(
        self, method: str, path: str, body: Json | Path | None, query: dict[str, QueryValue]
    ) -> Iterator[httpx2.Response]:
        """Send one request, and yield a successful response with its body unread. Any other outcome raises."""
        url = f"{self.url}/api{path}"
        if query:
            url += f"?{httpx2.QueryParams(query)}"
        headers = {"Authorization": f"Bearer {self._key}", "Content-Type": "application/json"}
        with ExitStack() as stack:
            content: bytes | Iterator[bytes] | None = None
            if isinstance(body, Path):
                file = stack.enter_context(body.open("rb"))
                size = os.fstat(file.fileno()).st_size
                content = _first_bytes(file, size)
                headers["Content-Length"] = str(size)
                headers["Content-Type"] = "application/octet-stream"
            elif body is not None:
                content = json.dumps(body).encode()
            try:
                response = stack.enter_context(send_request(method, url, headers, content, _SILENCE_SECONDS))
            except (httpx2.RequestError, httpx2.InvalidURL, UnicodeError) as error:
                cause = str(error).rstrip(".") or type(error).__name__
                fix = "Check OUTLAST_URL, and the server."
                raise UnreachableError(f"{self.url} does not answer ({cause}). {fix}") from None
            if not response.is_success:
                raise self._error_for(response)
            yield response

    def _read_body(self, response: httpx2.Response) -> Iterator[bytes]:
        """Yield a response's body in pieces, and raise UnreachableError if it is cut short."""
        try:
            yield from response.iter_bytes()
        except httpx2.RequestError:
            raise UnreachableError(f"{self.url} broke off its answer. Try again.") from None

    def _error_for(self, response: httpx2.Response) -> OutlastError:
        """Return the exception that stands for an unsuccessful response, with the server's reason if it gave one."""
        status = response.status_code
        try:
            problem = json.loads(b"".join(self._read_body(response)))
            message = str(problem["detail"])
        except (ValueError, KeyError, TypeError):
            problem = {}
            message = f"{self.url} answered {status} {response.reason_phrase}. Check OUTLAST_URL."
        if status == 429 or status > 500:
            return UnreachableError(message)
        if status == 500:
            return OutlastError(f"{self.url} met an error of its own. Its log says which.")
        return RefusedError(status, message, problem.get("key"), problem.get("missing", ()))


def _first_bytes(file: IO[bytes], size: int) -> Iterator[bytes]:
    """Yield exactly the `size` bytes that a request has announced, though the file may change meanwhile.

    The server checks an upload's hash, and so notices any other change.
    """
    while size:
        try:
            chunk = file.read(min(size, _CHUNK_BYTES))
        except OSError as error:
            raise InputError(f"{file.name} could not be read while it was sent: {error.strerror}.") from None
        if not chunk:
            raise InputError(f"{file.name} became shorter while it was sent. Try again once it is written.")
        size -= len(chunk)
        yield chunk
