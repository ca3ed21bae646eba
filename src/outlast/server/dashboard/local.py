"""The dashboard for one person: the runs in a folder, served on loopback, behind a token in its address."""

import secrets
from collections.abc import Awaitable, Callable

from fastapi import FastAPI, Request, Response
from fastapi.responses import JSONResponse
from starlette.middleware.trustedhost import TrustedHostMiddleware

import outlast
from outlast.runs.views.index import RunsInFolder
from outlast.server.dashboard.catalog import FolderCatalog
from outlast.server.dashboard.routes import dashboard_router
from outlast.server.web_server import WebServer, listen, url_of
from outlast.storage.store import READER_PATIENCE_SECONDS, open_store

_REFUSAL = "This needs the token. Open the whole address that outlast dashboard printed."
_DESCRIPTION = (
    "Read the runs in one folder. This browser has the dashboard's token already. "
    "From anywhere else, send it as `Authorization: Bearer TOKEN`."
)


def start_dashboard(folder: str, port: int) -> WebServer:
    """Serve the runs under a folder or URL from a background thread. The returned server's `url` has the token."""
    app = local_app(folder)
    listener = listen("127.0.0.1", port)
    url = f"{url_of(listener)}/?token={app.state.token}"
    return WebServer(app, listener, url, notes=[f"The dashboard is at {url}"], shutdown_seconds=2)


def local_app(folder: str) -> FastAPI:
    """Return the dashboard's web application for a folder or URL. Every request needs the app's `state.token`."""
    patience_seconds = READER_PATIENCE_SECONDS if "://" in folder else 0
    store = open_store(folder, patience_seconds)
    store.names()  # A wrong bucket, or a file in place of a folder, is reported now.
    app = FastAPI(
        title="outlast dashboard", version=outlast.__version__, description=_DESCRIPTION, docs_url=None, redoc_url=None
    )
    app.state.token = secrets.token_hex(24)
    app.middleware("http")(_require_token)
    # Without this, a web page could point its own host name at 127.0.0.1 and read the runs.
    app.add_middleware(TrustedHostMiddleware, allowed_hosts=["127.0.0.1", "localhost"])
    find_runs = RunsInFolder(store, with_set_up=True)
    app.include_router(dashboard_router(lambda: FolderCatalog(find_runs())))
    return app


async def _require_token(request: Request, call_next: Callable[[Request], Awaitable[Response]]) -> Response:
    """Refuse a request that does not have the dashboard's token in its address, a header or a cookie.

    The address that the user opens has the token. The reply sets a cookie, which the page's later requests carry.
    """
    token = request.app.state.token
    # A browser shares a host's cookies among its ports, and each port may have a dashboard.
    cookie_name = f"outlast-token-{request.url.port}"

    def is_token(given: str) -> bool:
        return secrets.compare_digest(given.encode(errors="replace"), token.encode())

    is_in_address = is_token(request.query_params.get("token", ""))
    is_in_header = is_token(request.headers.get("Authorization", "").partition(" ")[2])
    is_in_cookie = is_token(request.cookies.get(cookie_name, ""))
    if not (is_in_address or is_in_header or is_in_cookie):
        return JSONResponse({"detail": _REFUSAL}, 403)
    response = await call_next(request)
    if is_in_address:
        response.set_cookie(cookie_name, token, httponly=True, samesite="strict")
    return response
