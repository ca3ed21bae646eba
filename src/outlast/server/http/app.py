"""`outlast serve`: the web application, and the dispatcher that runs beside it."""

import logging
import os
import threading
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path

import sqlalchemy as sa
from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from starlette.requests import ClientDisconnect

import outlast
from outlast.errors import InputError, OutlastError, StorageError
from outlast.server import uploads
from outlast.server.config import ServerConfig
from outlast.server.http.limits import BodyLimit
from outlast.server.http.routes import build_routers
from outlast.server.messages import Problem
from outlast.server.protocol import RefusedError
from outlast.server.queue.database import open_database
from outlast.server.queue.dispatcher import Dispatcher
from outlast.server.queue.environment import withheld_variables
from outlast.server.web_server import WebServer, listen, url_of
from outlast.storage.records import Json
from outlast.storage.store import to_json
from outlast.system.files import try_lock

log = logging.getLogger("outlast")
_DESCRIPTION_FILE = Path(__file__).with_name("description.md")


def start_server(config: ServerConfig, database: str | None, host: str, port: int) -> WebServer:
    """Start a team's server in background threads, and return it. `database` is a PostgreSQL URL, if one is used.

    Only one server can use a folder at a time. Stopping the server stops no run.
    """
    with ExitStack() as resources:
        engine = open_database(config.folder, database)
        resources.callback(engine.dispose)
        lock_file = resources.enter_context((config.folder / "server.lock").open("a"))
        if not try_lock(lock_file):
            raise InputError(f"Another server is using {config.folder}. Stop it, or choose another folder with --dir.")
        uploads.require_hard_links(config.folder / "server.lock")
        listener = resources.enter_context(listen(host, port))
        for unfinished_upload in config.folder.glob(f"uploads/*/*{uploads.PARTIAL_SUFFIX}"):
            unfinished_upload.unlink()

        dispatcher = Dispatcher(config, engine)
        app = build_app(config, engine, dispatcher.wake)
        dispatcher_thread = threading.Thread(target=dispatcher.run, daemon=True)
        dispatcher_thread.start()
        # Callbacks run last to first, so the dispatcher has ended before another server can take the lock.
        resources.callback(dispatcher_thread.join)
        resources.callback(dispatcher.stop)

        url = url_of(listener)
        notes = _startup_notes(config, url, engine.name)
        return WebServer(app, listener, url, notes, shutdown_seconds=5, resources=resources.pop_all())


def _startup_notes(config: ServerConfig, url: str, database_kind: str) -> list[str]:
    """Return the sentences that tell the administrator where the server is, and what its jobs can and cannot read."""
    readable = ", ".join(["their uploads", *config.allowed])
    notes = [
        f"Serving {config.folder} at {url} with {config.slots} slots, on {database_kind}.",
        f"Jobs may read {readable}.",
    ]
    for name in withheld_variables(config, os.environ):
        notes.append(f"Runs do not get {name}, which holds a secret. compute.secrets=[{name}] forwards it.")
    return notes


def build_app(config: ServerConfig, engine: sa.Engine, on_queue_change: Callable[[], None] = lambda: None) -> FastAPI:
    """Return the web application: the API, the dashboard and the API page. It starts no run by itself."""
    app = FastAPI(
        title="outlast",
        version=outlast.__version__,
        description=_DESCRIPTION_FILE.read_text(),
        # FastAPI's own pages load scripts from the network, into the origin that holds keys. The dashboard has a copy.
        docs_url=None,
        redoc_url=None,
    )
    app.add_middleware(BodyLimit, upload_bytes=config.upload_bytes)
    for router in build_routers(config, engine, on_queue_change):
        app.include_router(router, responses={status: {"model": Problem} for status in ("4XX", 422, 503)})
    for error_class in (OutlastError, RequestValidationError, ClientDisconnect, OSError, sa.exc.OperationalError):
        app.add_exception_handler(error_class, _error_response)
    return app


async def _error_response(_request: Request, error: Exception) -> Response:
    """Turn an exception from a route into a `Problem`. The cause of a failure of storage goes only to the log."""
    problem: Json = {"detail": str(error), "key": getattr(error, "key", None)}
    match error:
        case RefusedError():
            status = error.status
            problem["missing"] = error.missing
        case RequestValidationError():
            status = 422
            problem["detail"] = _describe_invalid_request(error)
        case StorageError() | OSError() | sa.exc.OperationalError():
            cause = getattr(error, "orig", error)
            log.warning("A request failed: %s", str(cause).partition("\n")[0])
            status = 503
            problem["detail"] = "The server cannot use its database or its folder. Try again later."
        case InputError():
            status = 422
        case _:
            status = 409
    return Response(to_json(problem), status, media_type="application/json")


def _describe_invalid_request(error: RequestValidationError) -> str:
    """Return a line for each of the first ten mistakes in a request, with the place of the mistake."""
    lines = []
    for mistake in error.errors()[:10]:
        place = ".".join(map(str, mistake["loc"]))
        lines.append(f"{place:.200}: {mistake['msg']}.")
    return "\n".join(lines)
