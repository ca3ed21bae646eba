"""What the administrator chose with `outlast serve`, and where things lie in the server's folder."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from outlast.errors import InputError
from outlast.job.loader import Overrides, read_job
from outlast.job.settings.compute import Compute
from outlast.job.settings.job import Job
from outlast.storage.records import Json
from outlast.storage.store import Store, open_to_read
from outlast.supervisor.start import check_environment
from outlast.system.gpus import visible_gpus
from outlast.system.machine import usable_cores


@dataclass(frozen=True)
class ServerConfig:
    """A server's configuration, with the paths that follow from its folder."""

    folder: Path
    slots: int = 1
    """How many ranks may run at once."""
    allowed: tuple[str, ...] = ()
    """Folders, URL prefixes and patterns of hub names that any job may read."""
    upload_bytes: int = 2_000_000_000
    requests_per_second: int = 200
    settings: Json = field(default_factory=dict)
    """The `compute` and `trackers` sections that every job starts from."""
    secrets: tuple[str, ...] = ()
    """The names of the environment variables that those sections forward to runs."""
    gpus: tuple[str, ...] = ()
    """Under the local launcher, the id of each slot's GPU."""
    bucket: str | None = None
    """The URL under which new runs are stored, for machines that do not see the server's folder."""

    def run_folder(self, run_id: str) -> Path:
        """Return the run's folder on this machine. A run in the bucket does not have one."""
        return self.folder / "runs" / run_id

    def run_url(self, run_id: str) -> str:
        """Return the path or URL of a run. A run that began before the server had a bucket stays in its folder."""
        if self.bucket and not self.run_folder(run_id).exists():
            return f"{self.bucket}/{run_id}"
        return str(self.run_folder(run_id))

    def store(self, run_id: str) -> Store:
        return open_to_read(self.run_url(run_id))

    def inputs_folder(self, run_id: str) -> Path:
        """Return the folder that holds a run's uploaded files, under the names that its job uses."""
        return self.folder / "inputs" / run_id

    def process_folder(self, run_id: str) -> Path:
        """Return the folder that holds the job file, lock and output of the run's `outlast run` process."""
        return self.folder / "processes" / run_id

    def uploads_folder(self, user_id: int) -> Path:
        """Return the folder that holds a user's uploaded files, each named by its SHA-256."""
        return self.folder / "uploads" / str(user_id)


def read_server_config(
    folder: Path,
    overrides: Overrides,
    slots: int | None,
    allow: Sequence[str],
    upload_mb: int,
    rate: int,
    bucket: str | None = None,
) -> ServerConfig:
    """Turn the arguments of `outlast serve` into a configuration, and raise InputError for any that cannot work.

    `rate` is the number of requests that each user may make in a second.
    """
    job = _read_shared_settings(overrides)
    compute = job.compute
    gpus = tuple(visible_gpus(compute.env)) if compute.launcher == "local" else ()
    if compute.launcher != "local" and not slots:
        raise InputError(f"Say how many ranks may run on {compute.launcher} at once, as in --slots 8.")
    if gpus and slots and slots > len(gpus):
        raise InputError(f"A slot is one GPU here, and this machine has {len(gpus)}. Lower --slots.")
    folder = folder.resolve()
    allowed = tuple(_normalize_allowed(entry, folder) for entry in allow)
    bucket = _remember_bucket(folder, bucket)
    if not bucket and not _runs_can_see(folder, compute):
        raise InputError(
            f"Under {compute.launcher}, runs cannot see {folder}. Add, for example, --runs s3://bucket/lab."
        )
    return ServerConfig(
        folder=folder,
        slots=slots or len(gpus) or usable_cores(),
        allowed=allowed,
        upload_bytes=upload_mb * 10**6,
        requests_per_second=rate,
        settings=job.model_dump(mode="json", include={"compute", "trackers"}, exclude_unset=True),
        secrets=tuple(job.secrets),
        gpus=gpus,
        bucket=bucket,
    )


def _read_shared_settings(overrides: Overrides) -> Job:
    """Check the administrator's `compute` and `trackers` settings, by applying them to a placeholder job."""
    for override in [overrides] if isinstance(overrides, str) else overrides:
        if not override.startswith(("compute.", "trackers.")):
            raise InputError(f"{override}: a server sets only compute and trackers, as in compute.launcher=slurm.")
    job = read_job({"entrypoint": "any:any"}, overrides)
    if job.compute.launcher == "platform":
        raise InputError("A platform starts its own processes, so a server cannot use it. Choose another launcher.")
    check_environment(job)
    return job


def _runs_can_see(folder: Path, compute: Compute) -> bool:
    """Return False if runs will be in containers that do not mount the server's folder."""
    if compute.launcher == "kubernetes":
        return any(folder.is_relative_to(mount) for mount in compute.volumes)
    return compute.launcher != "modal"


def _remember_bucket(folder: Path, given_url: str | None) -> str | None:
    """Return the URL of the server's bucket, and record a new one in the server's folder.

    A URL other than the recorded one is refused, because every existing run would then look removed.
    """
    record = folder / "runs-url"
    recorded_url = record.read_text() if record.exists() else None
    if not given_url:
        return recorded_url
    if "://" not in given_url:
        raise InputError(f"--runs takes a bucket's URL, such as s3://bucket/lab, and not {given_url}.")
    store = open_to_read(given_url)
    store.names()  # A bucket that cannot be read is reported now, and not at the first job.
    if recorded_url not in (None, store.url):
        raise InputError(
            f"This server's runs are under {recorded_url}. Leave --runs out; or move them, and edit {record}."
        )
    folder.mkdir(parents=True, exist_ok=True)
    record.write_text(store.url)
    return store.url


def _normalize_allowed(entry: str, server_folder: Path) -> str:
    """Return one `--allow` value as it is matched: a URL with no final slash, a hub pattern, or an absolute path."""
    if "://" in entry:
        return entry.rstrip("/")
    is_hub_pattern = not entry.startswith(("/", ".")) and not Path(entry).exists()
    if is_hub_pattern:
        return entry
    path = Path(entry).resolve()
    if not path.exists():
        raise InputError(f"--allow {entry}: no such file or folder. Check the path.")
    if server_folder.is_relative_to(path) or path.is_relative_to(server_folder):
        raise InputError(
            f"--allow {entry} would let users read the server's own folder, {server_folder}. Keep the two apart."
        )
    return str(path)
