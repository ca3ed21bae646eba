"""Sending the answer to one request, whole or as server-sent events, for as long as its client stays."""

import asyncio
import json
import logging
import secrets
import time
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from typing import Protocol

from starlette.responses import JSONResponse, Response
from starlette.types import Receive, Scope, Send

from outlast.hosting.bodies import Body
from outlast.hosting.errors import ApiError
from outlast.hosting.served_model import ServedModel
from outlast.storage.records import Json

log = logging.getLogger("outlast")
SendChunk = Callable[[Json], Awaitable[None]]
_STREAM_HEADERS = [(b"content-type", b"text/event-stream; charset=utf-8"), (b"cache-control", b"no-cache")]


class Exchange(Protocol):
    """A request that has been checked and tokenized, so that nothing about it is still to be refused."""

    body: Body
    model: ServedModel
    id_prefix: str
    object_name: str
    """The `object` of the reply, or of each chunk if it is streamed."""
    choice_count: int
    prompt_tokens: int
    completion_tokens: int

    async def choice(self, index: int, send_chunk: SendChunk | None) -> Json:
        """Generate one choice and return it. With `send_chunk`, all of it is sent through that function too."""


class Places:
    """Counts the answers that are being generated or are waiting, and refuses more than `limit`."""

    def __init__(self, limit: int) -> None:
        self.limit = limit
        self.taken = 0

    @contextmanager
    def holding(self, count: int) -> Iterator[None]:
        if self.taken + count > self.limit:
            message = f"The server has its limit of {self.limit:,} answers under way or waiting. Try again shortly."
            raise ApiError(message, status=429, code="rate_limit_exceeded")
        self.taken += count
        try:
            yield
        finally:
            self.taken -= count


class Reply(Response):
    """Prepares an exchange and answers it. If the client hangs up, the work is cancelled and its places are free."""

    def __init__(self, prepare: Callable[[], Awaitable[Exchange]], places: Places) -> None:
        super().__init__()
        self._prepare = prepare
        self._places = places
        self._is_streaming = False

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        answering = asyncio.create_task(self._answer_or_refuse(scope, receive, send))
        # The request's body has been read, so the only message to come says that the client has left.
        leaving = asyncio.ensure_future(receive())
        try:
            await asyncio.wait([answering, leaving], return_when=asyncio.FIRST_COMPLETED)
        except asyncio.CancelledError:  # uvicorn cancels the requests that outlast its shutdown.
            answering.cancel()
            await self._refuse(ApiError("The server is shutting down.", status=503), scope, receive, send)
        finally:
            answering.cancel()
            leaving.cancel()

    async def _answer_or_refuse(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            with self._places.holding(1):
                exchange = await self._prepare()
                if exchange.choice_count > self._places.limit:
                    asked = f"The request asks for {exchange.choice_count:,} answers"
                    raise ApiError(f"{asked}, and the server takes {self._places.limit:,} at once. Split it.", "n")
                with self._places.holding(exchange.choice_count - 1):
                    if exchange.body.stream:
                        await self._stream(exchange, send)
                        return
                    whole = _envelope(exchange) | {"choices": await _choices(exchange, None)}
            await JSONResponse(whole | {"usage": _usage(exchange)})(scope, receive, send)
        except Exception as error:
            await self._refuse(_as_api_error(error), scope, receive, send)

    async def _refuse(self, error: ApiError, scope: Scope, receive: Receive, send: Send) -> None:
        if self._is_streaming:
            await _send_event(send, json.dumps(error.body), is_last=True)
        else:
            await JSONResponse(error.body, error.status, error.headers)(scope, receive, send)

    async def _stream(self, exchange: Exchange, send: Send) -> None:
        envelope = _envelope(exchange)
        with_usage = exchange.body.stream_options.include_usage
        if with_usage:
            envelope["usage"] = None

        async def send_chunk(choice: Json) -> None:
            await _send_event(send, json.dumps(envelope | {"choices": [choice]}))

        await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        self._is_streaming = True
        await _choices(exchange, send_chunk)
        if with_usage:
            await _send_event(send, json.dumps(envelope | {"choices": [], "usage": _usage(exchange)}))
        await _send_event(send, "[DONE]", is_last=True)


async def _choices(exchange: Exchange, send_chunk: SendChunk | None) -> list[Json]:
    async with asyncio.TaskGroup() as group:
        tasks = [group.create_task(exchange.choice(index, send_chunk)) for index in range(exchange.choice_count)]
    return [task.result() for task in tasks]


def _envelope(exchange: Exchange) -> Json:
    return {
        "id": exchange.id_prefix + secrets.token_hex(12),
        "object": exchange.object_name,
        "created": int(time.time()),
        "model": exchange.model.name,
        "system_fingerprint": exchange.model.fingerprint,
    }


def _usage(exchange: Exchange) -> Json:
    prompt, completion = exchange.prompt_tokens, exchange.completion_tokens
    return {"prompt_tokens": prompt, "completion_tokens": completion, "total_tokens": prompt + completion}


async def _send_event(send: Send, data: str, is_last: bool = False) -> None:
    await send({"type": "http.response.body", "body": f"data: {data}\n\n".encode(), "more_body": not is_last})


def _as_api_error(error: Exception) -> ApiError:
    if isinstance(error, ExceptionGroup):
        error = error.exceptions[0]
    if isinstance(error, ApiError):
        return error
    log.error("A request failed.", exc_info=error)
    return ApiError("The request failed. The server's output has the cause.", status=500)
