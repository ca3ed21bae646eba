"""`ModelServer`: the running server that `outlast.host` returns."""

import socket
from collections.abc import Mapping
from concurrent.futures import Executor
from contextlib import ExitStack

from outlast.hosting.app import make_app
from outlast.hosting.reply import Places
from outlast.hosting.served_model import ServedModel
from outlast.server.web_server import WebServer, url_of


class ModelServer(WebServer):
    """Give its `url` to an OpenAI client as `base_url`, and its `key` as `api_key`."""

    def __init__(
        self,
        models: Mapping[str, ServedModel],
        key: str,
        max_requests: int,
        preparer: Executor,
        listener: socket.socket,
        resources: ExitStack,
    ) -> None:
        self.key = key
        self._models = models
        app = make_app(models, key, Places(max_requests), preparer)
        super().__init__(app, listener, f"{url_of(listener)}/v1", notes=[], shutdown_seconds=2, resources=resources)

    @property
    def models(self) -> dict[str, str]:
        """Each model's name, with which of its run's models it is now, as in `step-200`."""
        return {name: model.fingerprint for name, model in self._models.items()}
