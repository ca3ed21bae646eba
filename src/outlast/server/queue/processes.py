"""A run's `outlast run` process, which has a session of its own and so outlives the server.

It inherits a locked file and holds it until it exits. The lock is taken before the process exists, so whenever a
server dies, the next can tell whether the run has a process, and never starts a second.
"""

import fcntl
import json
import math
import os
import signal
import subprocess
import sys
from contextlib import suppress
from typing import IO

from outlast.job.paths import Kind, map_paths
from outlast.job.uploads import UPLOAD
from outlast.server.protocol import is_run_id
from outlast.server.queue.environment import environment_for
from outlast.server.rules import Rules
from outlast.storage.records import Json
from outlast.system.secrets import masker

_OUTPUT_BYTES = 4000


def try_lock(file: IO[str]) -> bool:
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def is_alive(rules: Rules, run_id: str) -> bool:
    with suppress(FileNotFoundError), (rules.process_folder(run_id) / "lock").open("a") as lock:
        return not try_lock(lock)
    return False


def launch(rules: Rules, run_id: str, stored: Json, slots: list[int]) -> subprocess.Popen[bytes]:
    folder = rules.process_folder(run_id)
    # Workers import from their working folder and look for names in it, so it holds nothing of the user's.
    (workdir := folder / "start").mkdir(parents=True, exist_ok=True)
    job = runnable_job(rules, run_id, stored)
    if rules.gpus:
        visible = ",".join(rules.gpus[slot % len(rules.gpus)] for slot in slots)
        job["compute"]["env"] = job["compute"].get("env", {}) | {"CUDA_VISIBLE_DEVICES": visible}
    (workdir / "job.json").write_text(json.dumps(job))
    command = [sys.executable, "-P", "-m", "outlast", "run", "job.json", "--dir", rules.location(run_id)]
    with (folder / "lock").open("w") as lock, (folder / "output.txt").open("w") as output:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        process = subprocess.Popen(
            command,
            cwd=workdir,
            env=environment_for(rules, os.environ),
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            pass_fds=[lock.fileno()],
            start_new_session=True,
        )
        lock.write(str(process.pid))
    return process


def terminate(rules: Rules, run_id: str) -> None:
    """Only while `is_alive`, when the recorded id is certainly the run's."""
    with suppress(ValueError, ProcessLookupError):
        os.kill(int((rules.process_folder(run_id) / "lock").read_text()), signal.SIGTERM)


def last_output(rules: Rules, run_id: str) -> str:
    """What the process said last. A job that fails in set-up has no journal, and this is all that there is."""
    try:
        text = (rules.process_folder(run_id) / "output.txt").read_text(errors="replace")
    except FileNotFoundError:
        return ""
    text = masker(os.environ, rules.secrets)(text)
    return text.replace(f"{rules.inputs(run_id)}/", "")[-_OUTPUT_BYTES:].strip()


def runnable_job(rules: Rules, run_id: str, stored: Json) -> Json:
    """The submitted job, with this server's paths and the administrator's settings."""

    def placed(_key: str, kind: Kind, path: str) -> str:
        if path.startswith(UPLOAD):
            return f"{rules.inputs(run_id)}/{path.removeprefix(UPLOAD)}"
        return rules.location(path) if kind == "model" and is_run_id(path) else path

    job: Json = map_paths(stored, placed)
    compute = _for_ranks(rules.settings.get("compute", {}), job["compute"]["ranks"]) | job["compute"]
    return job | {"compute": compute, "trackers": rules.settings.get("trackers", {}) | job["trackers"]}


def _for_ranks(compute: Json, ranks: int) -> Json:
    """The administrator describes the machines. A job takes only as much of them as its ranks are charged for."""
    if most := compute.get("gpus_per_node"):
        nodes = math.ceil(ranks / most)
        return compute | {"nodes": nodes, "gpus_per_node": math.ceil(ranks / nodes)}
    return compute | {"nodes": min(compute["nodes"], ranks)} if "nodes" in compute else compute
