"""The routes of `outlast host`, behind its key and its limits."""

import asyncio
import secrets
from collections.abc import Mapping
from concurrent.futures import Executor
from functools import partial

from fastapi import Depends, FastAPI, Request, Response
from fastapi.responses import JSONResponse
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from outlast.hosting.bodies import ChatBody, CompletionBody
from outlast.hosting.chat import ChatExchange
from outlast.hosting.completions import CompletionExchange
from outlast.hosting.errors import ApiError
from outlast.hosting.reply import Exchange, Places, Reply
from outlast.hosting.served_model import ServedModel
from outlast.server.http.limits import BodyLimit
from outlast.storage.records import Json

MAX_BODY_BYTES = 8_000_000
_ROUTES = "/v1/chat/completions, /v1/completions and /v1/models"


def make_app(models: Mapping[str, ServedModel], key: str, places: Places, preparer: Executor) -> FastAPI:
    """Return the application. `models` is read at each request, so a model in it may be replaced.

    `preparer` parses and tokenizes requests, which would otherwise hold up every stream.
    """

    async def require_key(request: Request) -> None:
        scheme, _, given = request.headers.get("Authorization", "").partition(" ")
        if scheme.lower() != "bearer" or not secrets.compare_digest(given.strip().encode(), key.encode()):
            message = "The API key is missing or wrong. Use the one that outlast host printed, or OUTLAST_API_KEY."
            raise ApiError(message, status=401, code="invalid_api_key")

    def model_named(name: str) -> ServedModel:
        if name not in models:
            message = f"There is no model {name[:80]!r} here. This server has {', '.join(models)}."
            raise ApiError(message, "model", status=404, code="model_not_found")
        return models[name]

    def chat_exchange(content: bytes) -> Exchange:
        body = ChatBody.parse(content)
        return ChatExchange(body, model_named(body.model))

    def completion_exchange(content: bytes) -> Exchange:
        body = CompletionBody.parse(content)
        return CompletionExchange(body, model_named(body.model))

    app = FastAPI(openapi_url=None, dependencies=[Depends(require_key)])
    app.add_middleware(BodyLimit, upload_bytes=0, request_bytes=MAX_BODY_BYTES)
    for error_class in (ApiError, HTTPException, ClientDisconnect):
        app.add_exception_handler(error_class, _error_response)

    @app.post("/v1/chat/completions")
    async def chat_completions(request: Request) -> Response:
        loop = asyncio.get_running_loop()
        return Reply(partial(loop.run_in_executor, preparer, chat_exchange, await request.body()), places)

    @app.post("/v1/completions")
    async def completions(request: Request) -> Response:
        loop = asyncio.get_running_loop()
        return Reply(partial(loop.run_in_executor, preparer, completion_exchange, await request.body()), places)

    @app.get("/v1/models")
    async def list_models() -> Json:
        return {"object": "list", "data": [_description(model) for model in list(models.values())]}

    @app.get("/v1/models/{name:path}")
    async def retrieve_model(name: str) -> Json:
        return _description(model_named(name))

    return app


def _description(model: ServedModel) -> Json:
    ours = {"system_fingerprint": model.fingerprint, "max_model_len": model.engine.context_limit}
    return {"id": model.name, "object": "model", "created": model.created, "owned_by": "outlast", **ours}


async def _error_response(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        is_unknown_route = error.status_code in (404, 405)
        unknown = f"There is no {request.method} {request.url.path[:100]} here. This server has {_ROUTES}."
        error = ApiError(unknown if is_unknown_route else error.detail, status=error.status_code)
    elif not isinstance(error, ApiError):
        error = ApiError("The client left before its request was whole.")
    return JSONResponse(error.body, error.status, error.headers)
