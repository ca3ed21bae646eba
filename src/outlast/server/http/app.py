"""`outlast serve`: the web application, and the dispatcher beside it."""

import gc
import logging
import os
import socket
import threading
from collections.abc import Callable
from typing import Any

import sqlalchemy as sa
import uvicorn
from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import HTMLResponse
from starlette.requests import ClientDisconnect

import outlast
from outlast.errors import InputError, OutlastError, StorageError
from outlast.server.admission import uploads
from outlast.server.http.api_page import api_page
from outlast.server.http.limits import BodyLimit
from outlast.server.http.routes import routers
from outlast.server.messages import Problem
from outlast.server.protocol import RefusedError
from outlast.server.queue import processes
from outlast.server.queue.database import open_database
from outlast.server.queue.dispatcher import Dispatcher
from outlast.server.queue.environment import withheld
from outlast.server.rules import Rules
from outlast.storage.store import to_json

log = logging.getLogger("outlast")
_ABOUT = "Queue training jobs on shared machines. Every route under /api needs the header `Authorization: Bearer KEY`."


def serve(rules: Rules, database: str | None, host: str, port: int) -> None:
    engine = open_database(rules.folder, database)
    with (rules.folder / "server.lock").open("a") as lock:
        if not processes.try_lock(lock):
            raise InputError(f"Another server is using {rules.folder}. Stop it, or choose another folder with --dir.")
        try:
            listener = socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
        except OSError as error:
            raise InputError(f"Cannot listen on {host}:{port}: {error.strerror}. Choose another --port.") from None
        # asyncio sets this only on sockets of its own making, and without it a reply can wait 40 ms.
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        for partial in rules.folder.glob(f"uploads/*/*{uploads.PARTIAL}"):
            partial.unlink()
        logging.basicConfig(format="%(asctime)s %(message)s")
        log.setLevel(logging.INFO)
        dispatcher = Dispatcher(rules, engine)
        app = build_app(rules, engine, dispatcher.wake.set)
        threading.Thread(target=dispatcher.run, daemon=True).start()
        address = f"http://{f'[{host}]' if ':' in host else host}:{listener.getsockname()[1]}"
        print(f"Serving {rules.folder} at {address} with {rules.slots} slots, on {engine.name}.", flush=True)
        print(f"Jobs may read their uploads{''.join(f', {entry}' for entry in rules.allowed)}.", flush=True)
        for name in withheld(rules, os.environ):
            print(f"Runs do not get {name}, which holds a secret. compute.secrets=[{name}] forwards it.", flush=True)
        gc.freeze()  # or each full collection walks all that was imported, and stalls every request
        # No access log: a key that somebody puts in a URL by mistake must not be written down.
        config = uvicorn.Config(app, log_level="warning", access_log=False, timeout_graceful_shutdown=5)
        uvicorn.Server(config).run([listener])


def build_app(rules: Rules, engine: sa.Engine, wake: Callable[[], None] = lambda: None) -> FastAPI:
    app = FastAPI(title="outlast", version=outlast.__version__, description=_ABOUT, docs_url=None, redoc_url=None)
    app.add_middleware(BodyLimit, upload_bytes=rules.upload_bytes)
    app.add_api_route("/docs", lambda: HTMLResponse(api_page(app.openapi())), include_in_schema=False)
    for router in routers(rules, engine, wake):
        app.include_router(router, responses={status: {"model": Problem} for status in ("4XX", 422, 503)})
    for kind in (OutlastError, RequestValidationError, ClientDisconnect, OSError, sa.exc.OperationalError):
        app.add_exception_handler(kind, _problem)
    return app


async def _problem(_request: Request, error: Exception) -> Response:
    body: dict[str, Any] = {"detail": str(error), "key": getattr(error, "key", None)}
    match error:
        case RefusedError():
            status, body["missing"] = error.status, error.missing
        case RequestValidationError():
            problems = (f"{'.'.join(map(str, each['loc'])):.200}: {each['msg']}." for each in error.errors()[:10])
            status, body["detail"] = 422, "\n".join(problems)
        case StorageError() | OSError() | sa.exc.OperationalError():
            log.warning("A request failed: %s", str(getattr(error, "orig", error)).partition("\n")[0])
            status, body["detail"] = 503, "The server cannot use its database or its folder. Try again later."
        case _:
            status = 422 if isinstance(error, InputError) else 409
    return Response(to_json(body), status, media_type="application/json")
