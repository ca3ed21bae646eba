"""The servers of hosting.py and hosting_soak.py, on SmolLM2-135M-Instruct in fp32."""

import json
import os
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Self

import aiohttp
import httpx2
import psutil
from generating import QUIET, SEALED
from generating_peers import TOOLS, fp32_gguf
from measure import OUTLAST, data_folder
from training_jobs import MODEL, PEERS_ENVIRONMENT, THREADS, prepare

import outlast
from outlast.system.ports import free_ports

KEY = "only-for-loopback"


def seal_this_process() -> None:
    """Download the model, and then start this program again in a network namespace with no route out."""
    if "HOSTING_IS_SEALED" not in os.environ:
        prepare("fp32")
        environment = os.environ | THREADS | PEERS_ENVIRONMENT | QUIET | {"HOSTING_IS_SEALED": "1"}
        os.execvpe(SEALED[0], [*SEALED, sys.executable, *sys.argv], environment)


def questions() -> list[str]:
    lines = (data_folder() / "finetune/gsm8k_train_2000.jsonl").read_text().splitlines()
    return [json.loads(line)["question"] for line in lines]


def starting_run(scratch: Path) -> outlast.Run:
    """A run that trains nothing, named `start`."""
    evals = {"hello": {"type": "generate", "prompts": ["Hello"], "max_new_tokens": 1}}
    job = {"model": {"pretrained": MODEL}, "train": {"precision": "fp32"}, "evals": evals}
    return outlast.run(job, dir=scratch / "start", display=outlast.Display())


def _command(name: str, run: outlast.Run, port: int) -> list[object]:
    from outlast.models.hub.files import model_folder

    folder, _ = model_folder(MODEL, weights=True, key="model")
    if name == "outlast":
        return [*OUTLAST, "host", run.path, "--port", port]
    if name == "vllm":
        options = ["--served-model-name", "start", "--dtype", "float32", "--max-model-len", 512, "--disable-log-stats"]
        return [TOOLS / "vllm/bin/vllm", "serve", folder, *options, "--host", "127.0.0.1", "--port", port]
    options = ["-t", THREADS["OMP_NUM_THREADS"], "-np", 32, "-c", 16384, "--offline", "--log-disable", "--port", port]
    return [TOOLS / "llama.cpp/bin/llama-server", "-m", fp32_gguf(str(folder), Path(run.path).parent), *options]


class Server:
    """A contender's name, with any further options. It is suspended except within `running`."""

    def __init__(self, contender: str, run: outlast.Run) -> None:
        name, *options = contender.split()
        (port,) = free_ports(1)
        self._url = f"http://127.0.0.1:{port}/v1/"
        self._headers = {"Authorization": f"Bearer {KEY}"}
        self.log = Path(run.path).with_name(f"{port}.log")
        # Left alone, vLLM keeps a core for its scheduler.
        variables = {"OUTLAST_API_KEY": KEY, "VLLM_CPU_KVCACHE_SPACE": "2", "VLLM_CPU_NUM_OF_RESERVED_CPU": "0"}
        argv = [*map(str, _command(name, run, port)), *options]
        with self.log.open("w") as log:
            self.process = psutil.Popen(argv, env=os.environ | variables, stdout=log, stderr=subprocess.STDOUT)

    def __enter__(self) -> Self:
        while self.process.poll() is None:
            with suppress(httpx2.TransportError):
                if httpx2.get(f"{self._url}models", headers=self._headers).is_success:
                    return self
            time.sleep(0.5)
        sys.exit(self.log.read_text()[-3000:])

    def __exit__(self, *_: object) -> None:
        self._tell_all("kill")

    def session(self) -> aiohttp.ClientSession:
        # Each request has a connection of its own, since a server may close an idle one just as it is used again.
        connector = aiohttp.TCPConnector(limit=0, force_close=True)
        return aiohttp.ClientSession(
            self._url, headers=self._headers, connector=connector, timeout=aiohttp.ClientTimeout()
        )

    @contextmanager
    def running(self) -> Iterator[None]:
        self._tell_all("resume")
        yield
        self._tell_all("suspend")

    def _tell_all(self, what: str) -> None:
        for process in (*self.process.children(recursive=True), self.process):
            getattr(process, what)()
