"""Checking what is to be hosted, and starting the server."""

import os
import re
import secrets
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from typing import TYPE_CHECKING

from outlast.api.arguments import PathLike, check_step_and_export, require_at_least
from outlast.api.display import Display, default_display
from outlast.api.hosting.hosted_runs import hosted_runs
from outlast.api.process_state import in_callers_process
from outlast.api.servers import needing_service_extra, require_port
from outlast.errors import InputError
from outlast.runs.views.reader import RunReader
from outlast.wording import worded_for_python

if TYPE_CHECKING:
    from outlast.hosting.server import ModelServer

KEY_VARIABLE = "OUTLAST_API_KEY"


@worded_for_python
def host(
    runs: RunReader | PathLike | Sequence[RunReader | PathLike],
    *,
    step: int | None = None,
    export: str | None = None,
    port: int = 8000,
    bind: str = "127.0.0.1",
    max_requests: int = 256,
    cache_gb: float | None = None,
    display: Display | None = None,
) -> "ModelServer":
    """Serve the models of one or more runs behind OpenAI's chat and completions API, each under its run's name.

    It returns once they are loaded, with a server that has the `url` and the `key` for a client, and runs until its
    `stop()`. The key is that of OUTLAST_API_KEY, or else a new one. `RUN@best` follows a run that is still training.

    `max_requests` is how many answers may be under way or waiting. `cache_gb` is the memory for generating.
    """
    display = display or default_display()
    require_port(port)
    check_step_and_export(step, export)
    require_at_least("max_requests", max_requests, 1)
    if cache_gb is not None and not (isinstance(cache_gb, int | float) and 0 < cache_gb < 1e6):
        raise InputError(f"--cache-gb must be a number above 0, not {cache_gb!r}.")
    hosted = hosted_runs([runs] if isinstance(runs, RunReader | str | os.PathLike) else runs)
    if (step is not None or export) and any(each.is_followed for each in hosted):
        raise InputError("RUN@best chooses its own checkpoint, so it goes with neither --step nor --export.")
    given_key = os.environ.get(KEY_VARIABLE, "").strip()
    if not re.fullmatch(r"[!-~]*", given_key):
        raise InputError(f"{KEY_VARIABLE} has a space, or a character that no HTTP header can hold. Choose another.")
    key = given_key or f"sk-outlast-{secrets.token_hex(24)}"

    with ExitStack() as resources:
        with needing_service_extra("Hosting"):
            from outlast.server.web_server import listen
        listener = resources.enter_context(listen(bind, port))  # A port that is taken is refused before the loading.
        with in_callers_process(display), needing_service_extra("Hosting"):
            from outlast.api.hosting.catalog import Catalog
            from outlast.api.models.loaded_model import ModelChoice
            from outlast.hosting.server import ModelServer

            catalog = Catalog(display)
            resources.callback(catalog.close)
            catalog.load(hosted, ModelChoice(step, export), int(cache_gb * 1e9) if cache_gb else None)
        preparer = resources.enter_context(ThreadPoolExecutor(2, "outlast prompts"))
        return ModelServer(catalog.models, key, max_requests, preparer, listener, resources.pop_all())
