"""Running a web application in a background thread, so that it also works in a notebook."""

import socket
import threading
from collections.abc import Sequence
from contextlib import ExitStack
from typing import Self

import uvicorn
from starlette.types import ASGIApp

from outlast.errors import InputError


def listen(host: str, port: int) -> socket.socket:
    """Return a socket that listens on an address, or raise InputError with the reason why none can."""
    try:
        return socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except OSError as error:
        cause = (error.strerror or "").partition(" (")[0]
        fix = "Choose another port with --port, or any free one with --port 0."
        raise InputError(f"Cannot listen on {host}:{port}: {cause}. {fix}") from None


def url_of(listener: socket.socket) -> str:
    address, port, *_ = listener.getsockname()
    return f"http://[{address}]:{port}" if ":" in address else f"http://{address}:{port}"


class WebServer:
    """A server that answers requests from the moment it is made until `stop`. It is also a context manager."""

    def __init__(
        self,
        app: ASGIApp,
        listener: socket.socket,
        url: str,
        notes: Sequence[str],
        shutdown_seconds: int,
        resources: ExitStack | None = None,
    ) -> None:
        """Serve `app` on a socket that is listening already.

        When the server stops, requests under way get `shutdown_seconds` to finish, and `resources` is then closed.
        """
        self.url = url
        self.notes = list(notes)
        """Sentences to show to the person who started the server."""
        self._resources = resources or ExitStack()
        # asyncio sets this only on sockets of its own making, and without it a reply can wait 40 ms.
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        config = uvicorn.Config(
            app,
            log_config=None,
            log_level="warning",
            access_log=False,  # A key or token in a URL must not be written down.
            ws="none",
            timeout_graceful_shutdown=shutdown_seconds,
        )
        self._server = uvicorn.Server(config)
        self._resources.callback(listener.close)
        self._thread = threading.Thread(target=self._server.run, args=([listener],), daemon=True)
        self._thread.start()

    def __repr__(self) -> str:
        return f"WebServer({self.url!r})"

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    def wait(self) -> None:
        """Block until the server stops.

        Ctrl-C and SIGTERM shut the server down in good order, and then have their usual effect: Ctrl-C raises
        KeyboardInterrupt, and SIGTERM ends the process.
        """
        with self._server.capture_signals():
            # With a timeout, so that Python runs the handler even if the signal was delivered to another thread.
            while self._thread.is_alive():
                self._thread.join(0.2)
            self.stop()

    def stop(self) -> None:
        """Stop answering, and free the port. No run is stopped. This is safe to repeat."""
        self._server.should_exit = True
        self._thread.join()
        self._resources.close()
