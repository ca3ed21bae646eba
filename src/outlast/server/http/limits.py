"""How much one caller may ask of the server."""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from fastapi import HTTPException
from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

MOST_REQUEST_BYTES = 1_000_000
BURST_SECONDS = 5


class RateLimit:
    """Each caller may run `BURST_SECONDS` ahead of the rate."""

    def __init__(self, per_second: int, clock: Callable[[], float] = time.monotonic) -> None:
        self._per_second, self._clock = per_second, clock
        self._busy_until: dict[object, float] = {}
        self._lock = threading.Lock()

    def check(self, caller: object) -> None:
        with self._lock:
            now = self._clock()
            if len(self._busy_until) > 10_000:
                self._busy_until = {name: until for name, until in self._busy_until.items() if until > now}
            until = max(self._busy_until.get(caller, now), now) + 1 / self._per_second
            if until > now + BURST_SECONDS:
                message = f"Over the limit of {self._per_second} requests a second. Wait, and try again."
                raise HTTPException(429, message, {"Retry-After": "1"})
            self._busy_until[caller] = until


class Turns:
    """Runs short requests one at a time: threads that hand the GIL over at every small read spend triple the CPU.

    Nothing but speed depends on it, so a request that has waited `patience_seconds` goes ahead without its turn.
    """

    def __init__(self, patience_seconds: float = 1) -> None:
        self._patience_seconds, self._lock = patience_seconds, threading.Lock()

    @contextmanager
    def take(self) -> Iterator[None]:
        has_turn = self._lock.acquire(timeout=self._patience_seconds)
        try:
            yield
        finally:
            if has_turn:
                self._lock.release()


class BodyLimit:
    """Refuses a body by its stated length before any of it is read, and otherwise as soon as it has grown too long."""

    def __init__(self, app: ASGIApp, upload_bytes: int) -> None:
        self._app, self._upload_bytes = app, upload_bytes

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        limit, received = self._upload_bytes if scope["method"] == "PUT" else MOST_REQUEST_BYTES, 0

        def check(size: int) -> None:
            if size > limit:
                raise HTTPException(413, f"The request is over this server's limit of {limit / 1e6:,.0f} MB.")

        async def limited() -> Message:
            nonlocal received
            check(int(Headers(scope=scope).get("content-length", 0)))
            message = await receive()
            check(received := received + len(message.get("body", b"")))
            return message

        await self._app(scope, limited, send)
