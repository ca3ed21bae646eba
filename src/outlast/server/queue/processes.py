"""A run's `outlast run` process, which has a session of its own and so outlives the server.

The process inherits a locked file, and holds it until it exits. The lock is taken before the process exists, so
whenever a server dies, the next server can tell whether the run has a process, and never starts a second.
"""

import json
import math
import os
import signal
import subprocess
import sys
from contextlib import suppress

from outlast.job.paths import PathKind, map_paths
from outlast.job.uploads import UPLOAD_PREFIX
from outlast.server.config import ServerConfig
from outlast.server.protocol import is_run_id
from outlast.server.queue.environment import environment_for_runs
from outlast.storage.records import Json
from outlast.system import files
from outlast.system.gpus import VISIBLE_GPUS_VARIABLE
from outlast.system.secrets import masker

_LAST_OUTPUT_CHARACTERS = 4000


def is_alive(config: ServerConfig, run_id: str) -> bool:
    """Return whether a run has a process, whichever server started it."""
    with suppress(FileNotFoundError), (config.process_folder(run_id) / "lock").open("a") as lock_file:
        return not files.try_lock(lock_file)
    return False


def launch(config: ServerConfig, run_id: str, stored_job: Json, slots: list[int]) -> subprocess.Popen[bytes]:
    """Start `outlast run` for a run, on the GPUs of its slots. The process's id is written into its lock file."""
    folder = config.process_folder(run_id)
    # Workers import from their working folder and look for names in it, so it must hold nothing of the user's.
    workdir = folder / "start"
    workdir.mkdir(parents=True, exist_ok=True)
    job = runnable_job(config, run_id, stored_job)
    if config.gpus:
        gpu_ids = ",".join(config.gpus[slot % len(config.gpus)] for slot in slots)
        job["compute"]["env"] = job["compute"].get("env", {}) | {VISIBLE_GPUS_VARIABLE: gpu_ids}
    (workdir / "job.json").write_text(json.dumps(job))
    with (folder / "lock").open("w") as lock_file, (folder / "output.txt").open("w") as output:
        files.lock(lock_file)
        process = subprocess.Popen(
            [sys.executable, "-P", "-m", "outlast", "run", "job.json", "--dir", config.run_url(run_id)],
            cwd=workdir,
            env=environment_for_runs(config, os.environ),
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            pass_fds=[lock_file.fileno()],
            start_new_session=True,
        )
        lock_file.write(str(process.pid))
    return process


def terminate(config: ServerConfig, run_id: str) -> None:
    """Send SIGTERM to a run's process. Call this only while `is_alive`, or the recorded id may be a stranger's."""
    with suppress(ValueError, ProcessLookupError):
        pid = int((config.process_folder(run_id) / "lock").read_text())
        os.kill(pid, signal.SIGTERM)


def last_output(config: ServerConfig, run_id: str) -> str:
    """Return the end of what a run's process printed, with secrets masked and uploads under the user's own names.

    A job that fails in set-up has no journal, so this is the only record of why it failed.
    """
    try:
        text = (config.process_folder(run_id) / "output.txt").read_text(errors="replace")
    except FileNotFoundError:
        return ""
    text = masker(os.environ, config.secrets)(text)
    text = text.replace(f"{config.inputs_folder(run_id)}/", "")
    return text[-_LAST_OUTPUT_CHARACTERS:].strip()


def runnable_job(config: ServerConfig, run_id: str, stored_job: Json) -> Json:
    """Return a stored job as `outlast run` needs it: with this server's paths, over the administrator's settings."""

    def to_server_path(_key: str, kind: PathKind, path: str) -> str:
        if path.startswith(UPLOAD_PREFIX):
            return f"{config.inputs_folder(run_id)}/{path.removeprefix(UPLOAD_PREFIX)}"
        if kind == "model" and is_run_id(path):
            return config.run_url(path)
        return path

    job: Json = map_paths(stored_job, to_server_path)
    server_compute = _shrink_to_ranks(config.settings.get("compute", {}), job["compute"]["ranks"])
    server_trackers = config.settings.get("trackers", {})
    return job | {"compute": server_compute | job["compute"], "trackers": server_trackers | job["trackers"]}


def _shrink_to_ranks(compute: Json, ranks: int) -> Json:
    """Return the administrator's `compute` section with only as many nodes and GPUs as `ranks` ranks need.

    The administrator describes whole machines, and a job is charged only for its ranks.
    """
    if gpus_per_node := compute.get("gpus_per_node"):
        nodes = math.ceil(ranks / gpus_per_node)
        return compute | {"nodes": nodes, "gpus_per_node": math.ceil(ranks / nodes)}
    if "nodes" in compute:
        return compute | {"nodes": min(compute["nodes"], ranks)}
    return compute
