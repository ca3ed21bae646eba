"""Servers for tests: the routes alone in a thread, or the whole command."""

import json
import os
import socket
import subprocess
import threading
from contextlib import suppress

import httpx
import psutil
import sqlalchemy as sa
import uvicorn

from outlast import Client
from outlast.server.config import ServerConfig
from outlast.server.http.app import build_app
from outlast.server.queue import accounts
from outlast.server.queue.database import charges, open_database
from outlast.system.ports import free_ports
from support.models import TINY
from support.runs import OUTLAST, wait_for, write_job

ARCHITECTURE = {"model_type": "qwen3", **TINY}
LOOP = """
import os, time
from pathlib import Path

def main(ctx):
    with open(ctx.params["starts"], "a") as file:
        print(ctx.params["label"], file=file)
    print("environment:", dict(os.environ))
    step = ctx.checkpoint.step if ctx.checkpoint else 0
    while True:
        step, last = step + 1, Path(ctx.params["gate"]).exists()
        time.sleep(0.05)
        ctx.report(step, {"loss": 1 / step}, checkpoint={"step": step} if ctx.checkpoint_due(step, last=last) else None)
        if last:
            return
"""


def loop_job(folder, label="a"):
    """It notes each start in `folder/starts`, and trains until `folder/gate` exists."""
    (folder / "work").mkdir(exist_ok=True)
    (folder / "work/loop.py").write_text(LOOP)
    params = {"starts": str(folder / "starts"), "gate": str(folder / "gate"), "label": label}
    job = {"entrypoint": "loop.py:main", "params": params, "budget": {"time": "10min"}}
    return write_job(folder / "work", job, f"{label}.yaml")


def small_job(folder, **sections):
    """A job that trains for a moment, with its data in `folder`."""
    rows = [{"prompt": f"{number} + 1?", "completion": str(number + 1)} for number in range(40)]
    (folder / "train.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return {
        "model": {"architecture": ARCHITECTURE},
        "data": {"train": str(folder / "train.jsonl"), "validation": 0.1, "seq_len": 64},
        "train": {"duration": "4steps", "batch_size": 4, "precision": "fp32"},
        "evals": {"val": {}},
        "budget": {"time": "10min"},
    } | sections


class Team:
    """What the two kinds of server share: a folder, its database, and users."""

    def __init__(self, folder, database, port):
        self.folder, self.url = folder, f"http://127.0.0.1:{port}"
        self.engine, self.keys = open_database(folder, database), {}

    def user(self, name, budget="100h", **flags):
        self.keys[name] = accounts.add_user(self.engine, name, budget, **flags)
        return Client(self.url, self.keys[name], patience=120)

    def environment(self, name):
        return os.environ | {"OUTLAST_URL": self.url, "OUTLAST_KEY": self.keys[name]}

    def charges(self):
        with self.engine.connect() as connection:
            return list(connection.execute(sa.select(charges)))


class Routes(Team):
    """With no dispatcher, so that whatever is submitted stays in the queue."""

    def __init__(self, folder, database=None, **rules):
        listener = socket.create_server(("127.0.0.1", 0))
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        super().__init__(folder, database, listener.getsockname()[1])
        self.rules = ServerConfig(folder, **{"slots": 4} | rules)
        self.app = build_app(self.rules, self.engine)
        self._server = uvicorn.Server(uvicorn.Config(self.app, log_config=None, access_log=False))
        self._thread = threading.Thread(target=self._server.run, args=([listener],), daemon=True)
        self._thread.start()
        self._http = httpx.Client(base_url=self.url, trust_env=False, verify=False, timeout=120)

    def request(self, method, path, name, **options):
        headers = {"Authorization": f"Bearer {self.keys[name]}"} if name else {}
        return self._http.request(method, path, headers=headers | options.pop("headers", {}), **options)

    def close(self):
        self._http.close()
        self._server.should_exit = True
        self._thread.join()
        self.engine.dispose()


class Server(Team):
    """The real `outlast serve`, with all that it prints in `.log`."""

    def __init__(self, folder, database=None, *arguments, **environment):
        [port] = free_ports(1)
        super().__init__(folder, database, port)
        self.log = folder.parent / "server.log"
        self._command = [*OUTLAST, "serve", "--dir", str(folder), "--port", str(port), *map(str, arguments)]
        self._environment = os.environ | environment | ({"OUTLAST_DATABASE_URL": database} if database else {})
        self.start()

    def start(self):
        with self.log.open("a") as log:
            options = {"stdout": log, "stderr": log, "env": self._environment, "start_new_session": True}
            self.process = subprocess.Popen(self._command, **options)

        def answers():
            assert self.process.poll() is None, self.log.read_text()
            with suppress(httpx.TransportError):
                return httpx.get(f"{self.url}/api/me", trust_env=False, verify=False, timeout=60).status_code == 401

        wait_for(answers)

    def kill(self):
        """Its whole group, as a closed terminal would."""
        os.killpg(self.process.pid, 9)
        self.process.wait()

    def close(self):
        if self.process.poll() is None:
            self.kill()
        for lock in self.folder.glob("processes/*/lock"):
            with suppress(ValueError, psutil.Error):
                process = psutil.Process(int(lock.read_text()))
                if process.cwd() == str(lock.parent / "start"):
                    process.kill()
        self.engine.dispose()
