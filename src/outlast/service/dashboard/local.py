"""The dashboard for one person: the runs in a folder, on loopback, with no account."""

import socket
import threading
import time
from collections.abc import Iterator
from contextlib import suppress

import uvicorn
from fastapi import FastAPI
from starlette.middleware.trustedhost import TrustedHostMiddleware

from outlast.errors import InputError, OutlastError
from outlast.runs import Store, layout, open_store
from outlast.runs.journal import read_entry
from outlast.runs.store import READER_PATIENCE_SECONDS
from outlast.service.dashboard.routes import dashboard_router

DEEPEST = 3
_FRESH_SECONDS = 2


class RunsInFolder:
    """A folder that is a run, or holds runs up to three levels down."""

    def __init__(self, store: Store) -> None:
        self._store, self._lock = store, threading.Lock()
        self._runs: dict[str, str] = {}
        self._created: dict[str, float] = {}
        self._fresh_until = 0.0

    def __call__(self) -> dict[str, str]:
        with self._lock:
            if (began := time.monotonic()) >= self._fresh_until:
                found = sorted(self._below("", DEEPEST), key=self._when_created, reverse=True)
                own_name = self._store.url.rpartition("/")[2]
                self._runs = {path[:-1] or own_name: self._store.location(path)[:-1] for path in found}
                # A large or distant folder is searched less often.
                self._fresh_until = began + max(_FRESH_SECONDS, 10 * (time.monotonic() - began))
            return self._runs

    def _below(self, folder: str, depth: int) -> Iterator[str]:
        """Paths end with a `/`, but for the folder's own, which is empty."""
        with suppress(OutlastError):  # a file, or a folder that is closed to us
            names = self._store.names(folder.rstrip("/"))
            if layout.JOURNAL in names and self._is_run(folder):
                yield folder
                return
            for name in names if depth else ():
                if not name.startswith("."):
                    yield from self._below(f"{folder}{name}/", depth - 1)

    def _is_run(self, folder: str) -> bool:
        with suppress(FileNotFoundError, OutlastError):
            return self._store.size(folder + layout.entry(1)) >= 0
        return False

    def _when_created(self, path: str) -> float:
        if path not in self._created:
            with suppress(OutlastError):
                self._created[path] = read_entry(open_store(self._store.location(path), 0), 1)[1]
        return self._created.get(path, 0)


def local_app(folder: str) -> FastAPI:
    store = open_store(folder, READER_PATIENCE_SECONDS * ("://" in folder))
    store.names()  # a wrong bucket, or a file, is reported now
    app = FastAPI(openapi_url=None)
    # Otherwise a web page could point its own name at 127.0.0.1 and read the runs.
    app.add_middleware(TrustedHostMiddleware, allowed_hosts=["127.0.0.1", "localhost"])
    app.include_router(dashboard_router(RunsInFolder(store)))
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
