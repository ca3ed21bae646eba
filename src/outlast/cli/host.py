"""`outlast host`."""

import gc
import os
from contextlib import suppress
from typing import Annotated

import typer

import outlast
from outlast.cli.arguments import ExportName, Step

app = typer.Typer()

_RUNS = "Runs, each served under its name. RUN@best follows a run that is still training."
_BIND = "The address to listen on. For other machines, put a TLS proxy in front."
_MAX_REQUESTS = "Answers under way or waiting. Further requests get status 429."
_CACHE = "The memory for generating.  [default: a third of what the weights leave; on a CPU at most 2]"


@app.command()
def host(
    runs: Annotated[list[str], typer.Argument(metavar="RUN...", help=_RUNS)],
    step: Step = None,
    export: ExportName = None,
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 takes any free port.")] = 8000,
    bind: Annotated[str, typer.Option(metavar="ADDRESS", help=_BIND)] = "127.0.0.1",
    max_requests: Annotated[int, typer.Option(min=1, metavar="N", help=_MAX_REQUESTS)] = 256,
    cache_gb: Annotated[float | None, typer.Option(metavar="GB", help=_CACHE)] = None,
) -> None:
    """Serve runs' models behind an OpenAI-compatible URL, with the answers that predict gives.

    Clients need a key: that of OUTLAST_API_KEY, or else one that is made and printed. It needs the service extra.

    \b
      outlast host my-run                   the best checkpoint, as the model my-run
      outlast host my-run --export small    an export, from its files
      outlast host old new@best             two models; the second follows its run
    """
    from outlast.api.hosting.start import KEY_VARIABLE

    server = outlast.host(
        runs, step=step, export=export, port=port, bind=bind, max_requests=max_requests, cache_gb=cache_gb
    )
    with server, suppress(KeyboardInterrupt):
        is_given = server.key == os.environ.get(KEY_VARIABLE, "").strip()
        models = ", ".join(f"{name} ({fingerprint})" for name, fingerprint in server.models.items())
        print(f"base_url  {server.url}")
        print(f"api_key   {f'that of {KEY_VARIABLE}' if is_given else server.key}")
        print(f"model     {models}\nCtrl-C ends it.", flush=True)
        gc.freeze()  # Otherwise each full collection walks all that was imported, and stalls every request.
        server.wait()
