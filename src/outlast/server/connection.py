"""Requests to a server. Every route is safe to repeat, so one that gets no whole answer is sent again."""

import json
import os
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from http.client import HTTPException, HTTPResponse
from pathlib import Path
from typing import Any, TypeVar
from urllib.error import HTTPError
from urllib.parse import urlencode
from urllib.request import Request, urlopen

from outlast.errors import InputError, OutlastError
from outlast.server.protocol import RefusedError

_SILENCE_SECONDS = 120
_T = TypeVar("_T")
_Reply = TypeVar("_Reply", HTTPResponse, HTTPError)


class UnreachableError(OutlastError):
    """The server did not answer, or could not for now."""


class Connection:
    def __init__(self, url: str | None, key: str | None, patience_seconds: float) -> None:
        self.url = (url or os.environ.get("OUTLAST_URL", "")).strip().rstrip("/")
        self._key, self._patience_seconds = (key or os.environ.get("OUTLAST_KEY", "")).strip(), patience_seconds
        if not self.url.startswith(("http://", "https://")) or any(sign in self.url for sign in "@?# "):
            raise InputError("Set OUTLAST_URL to the server's address, such as http://127.0.0.1:8000.")
        if not (self._key and self._key.isascii() and self._key.isprintable()):
            raise InputError("Set OUTLAST_KEY to the key that outlast user add printed for you.")

    def json(self, method: str, path: str, body: Any = None, **query: Any) -> Any:
        """`body` is a `Path`, whose bytes are sent, or else JSON."""

        def exchange() -> bytes:
            with self._reading(self._send(method, path, body, query)) as reply:
                return reply.read()

        text = self._patiently(exchange)
        try:
            return json.loads(text or "null")
        except ValueError:
            raise InputError(f"{self.url} does not answer as an outlast server does. Check OUTLAST_URL.") from None

    def lines(self, path: str, **query: Any) -> Iterator[Any]:
        with self.stream(path, **query) as reply:
            rest = b""
            while chunk := reply.read(1 << 16):  # unlike readline, this notices a reply that is cut short
                *whole, rest = (rest + chunk).split(b"\n")
                yield from map(json.loads, whole)

    def stream(self, path: str, **query: Any) -> AbstractContextManager[HTTPResponse]:
        """An answer to read in parts. Once it has begun it is not asked for again, since the reader has used some."""
        return self._reading(self._patiently(lambda: self._send("GET", path, None, query)))

    def _patiently(self, exchange: Callable[[], _T]) -> _T:
        deadline, pause = time.monotonic() + self._patience_seconds, 0.1
        while True:
            try:
                return exchange()
            except UnreachableError:
                if time.monotonic() >= deadline:
                    raise
            time.sleep(pause := min(2 * pause, 1))

    @contextmanager
    def _reading(self, reply: _Reply) -> Iterator[_Reply]:
        with reply:
            try:
                yield reply
            except (HTTPException, ConnectionError, TimeoutError) as error:
                if isinstance(error, BrokenPipeError):  # ours, as in `outlast logs RUN | head`
                    raise
                raise UnreachableError(f"{self.url} broke off its answer. Try again.") from None

    def _send(self, method: str, path: str, body: Any, query: dict[str, Any]) -> HTTPResponse:
        url = f"{self.url}/api{path}{'?' * bool(query)}{urlencode(query)}"
        with ExitStack() as stack:
            data: Any = None if body is None or isinstance(body, Path) else json.dumps(body).encode()
            headers = {"Content-Type": "application/json"}
            if isinstance(body, Path):
                data = stack.enter_context(body.open("rb"))
                headers = {"Content-Type": "application/octet-stream", "Content-Length": str(body.stat().st_size)}
            try:
                request = Request(url, data, headers, method=method)
                request.add_unredirected_header("Authorization", f"Bearer {self._key}")
                return urlopen(request, timeout=_SILENCE_SECONDS)
            except HTTPError as error:
                raise self._refusal(error) from None
            except (OSError, HTTPException, ValueError) as error:
                cause = getattr(error, "reason", error)
                fix = "Check OUTLAST_URL, and the server."
                raise UnreachableError(f"{self.url} does not answer ({cause}). {fix}") from None

    def _refusal(self, error: HTTPError) -> OutlastError:
        try:
            with self._reading(error):
                problem = json.load(error)
            message = str(problem["detail"])
        except (ValueError, KeyError, TypeError, OSError):
            problem, message = {}, f"{self.url} answered {error.code} {error.reason}. Check OUTLAST_URL."
        if error.code == 429 or error.code > 500:
            return UnreachableError(message)
        if error.code == 500:
            return OutlastError(f"{self.url} met an error of its own. Its log says which.")
        return RefusedError(error.code, message, problem.get("key"), problem.get("missing", ()))
