"""Limits on how much one caller may ask of the server."""

import threading
import time
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager

from fastapi import HTTPException
from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

MAX_REQUEST_BYTES = 1_000_000
BURST_SECONDS = 5
_MAX_REMEMBERED_CALLERS = 10_000


class RateLimit:
    """Limits each caller to `per_second` requests a second, after a burst of `BURST_SECONDS` seconds' worth."""

    def __init__(self, per_second: int, clock: Callable[[], float] = time.monotonic) -> None:
        self._per_second = per_second
        self._clock = clock
        self._paid_off_at: dict[Hashable, float] = {}
        """For each caller, the time at which their requests so far would have ended if they had come at the rate."""
        self._lock = threading.Lock()

    def check(self, caller: Hashable) -> None:
        """Count one request of this caller's, or raise status 429 if the caller is over the limit."""
        with self._lock:
            now = self._clock()
            if len(self._paid_off_at) > _MAX_REMEMBERED_CALLERS:
                self._paid_off_at = {other: at for other, at in self._paid_off_at.items() if at > now}
            paid_off_at = max(self._paid_off_at.get(caller, now), now) + 1 / self._per_second
            if paid_off_at > now + BURST_SECONDS:
                message = f"Over the limit of {self._per_second} requests a second. Wait, and try again."
                raise HTTPException(429, message, {"Retry-After": "1"})
            self._paid_off_at[caller] = paid_off_at


class OneAtATime:
    """Runs short requests one after another. Threads that hand the GIL over at every small read use triple the CPU.

    Only speed depends on this, so a request that has waited `patience_seconds` goes ahead without its turn.
    """

    def __init__(self, patience_seconds: float = 1) -> None:
        self._patience_seconds = patience_seconds
        self._lock = threading.Lock()

    @contextmanager
    def turn(self) -> Iterator[None]:
        """Wait for the request before this one, and hold up the next request during the `with` block."""
        has_lock = self._lock.acquire(timeout=self._patience_seconds)
        try:
            yield
        finally:
            if has_lock:
                self._lock.release()


class BodyLimit:
    """ASGI middleware that refuses a request whose body is too long. Only an upload, a PUT, may be large.

    A body is refused by its stated length before any of it is read, or else as soon as it has grown too long.
    """

    def __init__(self, app: ASGIApp, upload_bytes: int, request_bytes: int = MAX_REQUEST_BYTES) -> None:
        self._app = app
        self._upload_bytes = upload_bytes
        self._request_bytes = request_bytes

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self._app(scope, receive, send)
            return
        max_bytes = self._upload_bytes if scope["method"] == "PUT" else self._request_bytes
        received_bytes = 0

        def check_size(size: int) -> None:
            if size > max_bytes:
                raise HTTPException(413, f"The request is over this server's limit of {max_bytes / 1e6:,.0f} MB.")

        async def receive_within_limit() -> Message:
            nonlocal received_bytes
            check_size(int(Headers(scope=scope).get("content-length", 0)))
            message = await receive()
            received_bytes += len(message.get("body", b""))
            check_size(received_bytes)
            return message

        await self._app(scope, receive_within_limit, send)
