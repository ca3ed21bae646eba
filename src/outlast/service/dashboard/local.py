"""The dashboard for one person: the runs in a folder, on loopback, with no account."""

import socket
from contextlib import suppress

import uvicorn
from fastapi import FastAPI
from starlette.middleware.trustedhost import TrustedHostMiddleware

from outlast.errors import InputError
from outlast.runs import open_store
from outlast.runs.finding import RunsInFolder
from outlast.runs.store import READER_PATIENCE_SECONDS
from outlast.service.dashboard.catalog import Catalog
from outlast.service.dashboard.routes import dashboard_router


def local_app(folder: str) -> FastAPI:
    store = open_store(folder, READER_PATIENCE_SECONDS * ("://" in folder))
    store.names()  # a wrong bucket, or a file, is reported now
    app = FastAPI(openapi_url=None)
    # Otherwise a web page could point its own name at 127.0.0.1 and read the runs.
    app.add_middleware(TrustedHostMiddleware, allowed_hosts=["127.0.0.1", "localhost"])
    found = RunsInFolder(store)
    app.include_router(dashboard_router(lambda: Catalog(found())))
    return app


def serve_dashboard(folder: str, port: int) -> None:
    app = local_app(folder)
    try:
        listener = socket.create_server(("127.0.0.1", port))
    except OSError as error:
        problem = (error.strerror or "").partition(" (")[0]
        fix = "Choose another with --port, or any free one with --port 0."
        raise InputError(f"Port {port}: {problem}. {fix}") from None
    print(f"The dashboard is at http://127.0.0.1:{listener.getsockname()[1]}/  (Ctrl-C ends it)", flush=True)
    config = uvicorn.Config(app, log_level="warning", ws="none", timeout_graceful_shutdown=2)
    with suppress(KeyboardInterrupt):
        uvicorn.Server(config).run([listener])
