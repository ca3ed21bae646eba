"""What the administrator chose with `outlast serve`, and where things lie in the server's folder."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

import psutil

from outlast.errors import InputError
from outlast.job.loader import read_job
from outlast.storage.records import Json
from outlast.storage.store import Store, open_to_read
from outlast.supervisor.start import check_environment
from outlast.system.gpus import gpu_count


@dataclass(frozen=True)
class Rules:
    folder: Path
    slots: int = 1
    allowed: tuple[str, ...] = ()
    """Folders, URL prefixes and patterns of names that any job may read."""
    upload_bytes: int = 2_000_000_000
    requests_per_second: int = 200
    settings: Json = field(default_factory=dict)
    """The `compute` and `trackers` sections that every job starts from."""
    secrets: tuple[str, ...] = ()
    """The names of the variables that those sections forward to runs."""
    gpus: tuple[str, ...] = ()
    """Under the local launcher, the GPU of each slot."""
    bucket: str | None = None
    """The URL under which new runs lie, for machines that do not see this folder."""

    def run_folder(self, run_id: str) -> Path:
        return self.folder / "runs" / run_id

    def location(self, run_id: str) -> str:
        """A run that began before the server had a bucket stays in its folder."""
        is_remote = self.bucket and not self.run_folder(run_id).exists()
        return f"{self.bucket}/{run_id}" if is_remote else str(self.run_folder(run_id))

    def store(self, run_id: str) -> Store:
        return open_to_read(self.location(run_id))

    def inputs(self, run_id: str) -> Path:
        """What was uploaded for the run."""
        return self.folder / "inputs" / run_id

    def process_folder(self, run_id: str) -> Path:
        """The job file, lock and output of the run's `outlast run`."""
        return self.folder / "processes" / run_id

    def uploads(self, user_id: int) -> Path:
        return self.folder / "uploads" / str(user_id)


def read_rules(
    folder: Path,
    overrides: Sequence[str],
    slots: int | None,
    allow: Sequence[str],
    upload_mb: int,
    rate: int,
    bucket: str | None = None,
) -> Rules:
    for override in overrides:
        if not override.startswith(("compute.", "trackers.")):
            raise InputError(f"{override}: a server sets only compute and trackers, as in compute.launcher=slurm.")
    job = read_job({"entrypoint": "any:any"}, overrides)
    compute = job.compute
    if compute.launcher == "platform":
        raise InputError("A platform starts its own processes, so a server cannot use it. Choose another launcher.")
    check_environment(job)
    count = gpu_count(job.compute) if compute.launcher == "local" else 0
    visible = (os.environ | compute.env).get("CUDA_VISIBLE_DEVICES", "").split(",")
    gpus = tuple(visible if visible[0] else map(str, range(count)))[:count]
    if compute.launcher != "local" and not slots:
        raise InputError(f"Say how many ranks may run on {compute.launcher} at once, as in --slots 8.")
    if gpus and slots and slots > count:
        raise InputError(f"A slot is one GPU here, and this machine has {count}. Lower --slots.")
    folder = folder.resolve()
    settings = job.model_dump(mode="json", include={"compute", "trackers"}, exclude_unset=True)
    allowed = tuple(_allowed(entry, folder) for entry in allow)
    slots = slots or count or cores()
    bucket = _bucket(folder, bucket)
    is_mounted = compute.launcher == "kubernetes" and any(folder.is_relative_to(path) for path in compute.volumes)
    if compute.launcher in ("kubernetes", "modal") and not (bucket or is_mounted):
        raise InputError(
            f"Under {compute.launcher}, runs cannot see {folder}. Add, for example, --runs s3://bucket/lab."
        )
    return Rules(folder, slots, allowed, upload_mb * 10**6, rate, settings, tuple(job.secrets), gpus, bucket)


def _bucket(folder: Path, given: str | None) -> str | None:
    """The folder remembers it: under another, every run would look removed."""
    file = folder / "runs-url"
    known = file.read_text() if file.exists() else None
    if not given:
        return known
    if "://" not in given:
        raise InputError(f"--runs takes a bucket's URL, such as s3://bucket/lab, and not {given}.")
    (store := open_to_read(given)).names()
    if known not in (None, store.url):
        raise InputError(f"This server's runs are under {known}. Leave --runs out; or move them, and edit {file}.")
    folder.mkdir(parents=True, exist_ok=True)
    file.write_text(store.url)
    return store.url


def cores() -> int:
    process = psutil.Process()
    return len(process.cpu_affinity()) if hasattr(process, "cpu_affinity") else os.cpu_count() or 1


def _allowed(entry: str, server: Path) -> str:
    if "://" in entry:
        return entry.rstrip("/")
    if not entry.startswith(("/", ".")) and not Path(entry).exists():
        return entry
    path = Path(entry).resolve()
    if not path.exists():
        raise InputError(f"--allow {entry}: no such file or folder. Check the path.")
    if server.is_relative_to(path) or path.is_relative_to(server):
        raise InputError(f"--allow {entry} would let users read the server's own folder, {server}. Keep the two apart.")
    return str(path)
