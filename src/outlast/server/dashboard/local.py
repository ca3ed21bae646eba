"""The dashboard for one person: the runs in a folder, on loopback, behind a token in its address."""

import secrets
import socket
from collections.abc import Awaitable, Callable
from contextlib import suppress

import uvicorn
from fastapi import FastAPI, Request, Response
from fastapi.responses import JSONResponse
from starlette.middleware.trustedhost import TrustedHostMiddleware

from outlast.errors import InputError
from outlast.runs.views.index import RunsInFolder
from outlast.server.dashboard.catalog import Catalog
from outlast.server.dashboard.routes import dashboard_router
from outlast.storage.store import READER_PATIENCE_SECONDS, open_store

_REFUSAL = "This needs the token. Open the whole address that outlast dashboard printed."


def local_app(folder: str) -> FastAPI:
    """Every request needs the token that is made here, which is `state.token` of the app."""
    store = open_store(folder, READER_PATIENCE_SECONDS * ("://" in folder))
    store.names()  # a wrong bucket, or a file, is reported now
    app = FastAPI(openapi_url=None)
    app.state.token = secrets.token_hex(24)
    app.middleware("http")(_require_token)
    # Otherwise a web page could point its own name at 127.0.0.1 and read the runs.
    app.add_middleware(TrustedHostMiddleware, allowed_hosts=["127.0.0.1", "localhost"])
    found = RunsInFolder(store)
    app.include_router(dashboard_router(lambda: Catalog(found())))
    return app


async def _require_token(request: Request, answer: Callable[[Request], Awaitable[Response]]) -> Response:
    """The address gives the token once, and a cookie carries it for the requests that the page then makes."""
    token = request.app.state.token
    # A browser shares a host's cookies among its ports, and each port may have a dashboard.
    cookie = f"outlast-token-{request.url.port}"

    def is_right(given: str) -> bool:
        return secrets.compare_digest(given.encode(errors="replace"), token.encode())

    is_in_address = is_right(request.query_params.get("token", ""))
    is_in_header = is_right(request.headers.get("Authorization", "").partition(" ")[2])
    if not (is_in_address or is_in_header or is_right(request.cookies.get(cookie, ""))):
        return JSONResponse({"detail": _REFUSAL}, 403)
    response = await answer(request)
    if is_in_address:
        response.set_cookie(cookie, token, httponly=True, samesite="strict")
    return response


def serve_dashboard(folder: str, port: int) -> None:
    app = local_app(folder)
    try:
        listener = socket.create_server(("127.0.0.1", port))
    except OSError as error:
        problem = (error.strerror or "").partition(" (")[0]
        fix = "Choose another with --port, or any free one with --port 0."
        raise InputError(f"Port {port}: {problem}. {fix}") from None
    address = f"http://127.0.0.1:{listener.getsockname()[1]}/?token={app.state.token}"
    print(f"The dashboard is at {address}  (Ctrl-C ends it)", flush=True)
    config = uvicorn.Config(app, log_level="warning", access_log=False, ws="none", timeout_graceful_shutdown=2)
    with suppress(KeyboardInterrupt):
        uvicorn.Server(config).run([listener])
