"""The Python client of `outlast serve`. It needs none of the server's libraries."""

import hashlib
import json
import os
import time
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any
from urllib.parse import quote

from xxhash import xxh3_128

from outlast.errors import DamagedError, InputError
from outlast.job.uploads import is_inner_path
from outlast.server.connection import Connection, UnreachableError
from outlast.server.protocol import UNFINISHED_STATES, RefusedError
from outlast.storage.records import Json
from outlast.wording import worded_for_python

if TYPE_CHECKING:
    from outlast.job.loader import Overrides
    from outlast.job.settings.job import Job
    from outlast.runs.journal.state import RunState

_QUEUE_PAGE_ENTRIES = 1000
_LOG_PAGE_LINES = 5000
_MAX_UPLOAD_ROUNDS = 3
_ALWAYS_REHASH_BELOW_BYTES = 1 << 20


class Client:
    """A user's access to a team's server. `url` and `key` default to `OUTLAST_URL` and `OUTLAST_KEY`.

    A request that the server refuses raises `InputError`. A request that it does not answer is repeated for `patience`
    seconds, and then raises `OutlastError`.
    """

    def __init__(self, url: str | None = None, key: str | None = None, *, patience: float = 10) -> None:
        self._connection = Connection(url, key, patience)
        self._known_hashes: dict[tuple[Path, int, int], str] = {}

    def __repr__(self) -> str:
        return f"Client({self._connection.url!r})"

    def account(self) -> Json:
        """Return your budget, how much of it is reserved and charged, and the server's limits."""
        return self._connection.request("GET", "/me")

    @worded_for_python
    def submit(self, job: str | os.PathLike[str] | Mapping[str, Any], overrides: "Overrides" = ()) -> "RemoteRun":
        """Send a job file or dict with its local files, and return its run. An identical job gives the same run."""
        from outlast.job.loader import read_job

        entry = submit_job(self, read_job(job, overrides))
        return self.open(entry["run"])

    def queue(self, all: bool = False) -> list[Json]:
        """Return your unfinished runs in order of turn; with `all`, return your ended runs too, newest first."""
        entries: list[Json] = []
        while True:
            page = self._connection.request("GET", "/runs", all=all, limit=_QUEUE_PAGE_ENTRIES, offset=len(entries))
            entries += page
            if len(page) < _QUEUE_PAGE_ENTRIES:
                return entries

    def open(self, run: str) -> "RemoteRun":
        """Return the run that has this id on the server."""
        return RemoteRun(self._connection, run)

    def _submit_with_files(self, settings: Json, files: Mapping[str, Path]) -> Json:
        """Submit a job, upload the files that the server says it lacks, and return the job's entry in the queue.

        The server checks the job before it asks for any file, so nothing is uploaded for a job that it refuses.
        """
        hash_by_name = {name: self._sha256(file) for name, file in files.items()}
        file_by_hash = {hash_by_name[name]: file for name, file in files.items()}
        rounds_left = _MAX_UPLOAD_ROUNDS
        while True:
            try:
                return self._connection.request("POST", "/runs", {"job": settings, "files": hash_by_name})
            except RefusedError as error:
                if not error.missing or not rounds_left:
                    raise
                rounds_left -= 1
                for sha256 in file_by_hash.keys() & error.missing:
                    self._connection.request("PUT", f"/files/{sha256}", file_by_hash[sha256])

    def _sha256(self, file: Path) -> str:
        """Return a file's SHA-256. A large file's hash is remembered, since every job of a sweep has the same files."""
        stat = file.stat()
        version = (file, stat.st_size, stat.st_ctime_ns)
        if version not in self._known_hashes or stat.st_size < _ALWAYS_REHASH_BELOW_BYTES:
            with file.open("rb") as content:
                self._known_hashes[version] = hashlib.file_digest(content, "sha256").hexdigest()
        return self._known_hashes[version]


class RemoteRun:
    """A run on a team's server, which is read as an `outlast.Run` is. Every call asks the server again."""

    def __init__(self, connection: Connection, run: str) -> None:
        self.id = run
        self._connection = connection
        self._route = f"/runs/{_path_segment(run)}"

    def __repr__(self) -> str:
        return f"RemoteRun({self.id!r})"

    @property
    def state(self) -> str:
        """The run's state: `queued`, `running`, `completed`, `stopped`, `out_of_budget`, `failed` or `removed`."""
        return str(self.status()["state"])

    def status(self) -> Json:
        """Return what `outlast status --json` prints, with `run`, `user`, `reserved_seconds` and `charged_seconds`."""
        return self._connection.request("GET", self._route)

    def wait(self, timeout: float | None = None) -> Json:
        """Wait until the run has ended and been charged, and return its status. The server may restart meanwhile."""
        began = time.monotonic()
        while True:
            with suppress(UnreachableError):
                status = self.status()
                if status["state"] not in UNFINISHED_STATES:
                    return status
            waited = time.monotonic() - began
            if timeout is not None and waited >= timeout:
                raise TimeoutError(f"{self.id} has not ended after {timeout} s.")
            time.sleep(min(0.1 + waited / 20, 2))

    def cancel(self) -> Json:
        """Take the run out of the queue, or ask it to save and stop. Return its entry in the queue."""
        return self._connection.request("POST", f"{self._route}/cancel")

    @worded_for_python
    def requeue(self, time: str | None = None) -> Json:
        """Continue a run that was cancelled, failed or ran out of budget. `time` is a new total for `budget.time`."""
        return self._connection.request("POST", f"{self._route}/requeue", {"time": time})

    def metrics(self) -> Iterator[Json]:
        """Yield one row of training metrics for each step, in order."""
        return self._connection.stream_json_lines(f"{self._route}/metrics")

    def events(self) -> Iterator[Json]:
        """Yield every decision in the run's journal, in order."""
        return self._connection.stream_json_lines(f"{self._route}/events")

    def logs(self) -> list[Json]:
        """Return the lines that ranks and workers printed, in order of time. Each has `time`, `source` and `text`."""
        return list(logs_after(self, {}))

    def download(self, export: str, folder: str | os.PathLike[str]) -> None:
        """Copy an export's files into `folder`, and check their hashes."""
        export_route = f"{self._route}/exports/{_path_segment(export)}"
        for name, listed in self._connection.request("GET", export_route).items():
            if not is_inner_path(name):
                raise DamagedError(f"Export {export} of {self.id} lists a file outside itself: {name!r}")
            chunks = self._connection.stream_bytes(f"{export_route}/{quote(name)}")
            if not _save_if_intact(chunks, listed["hash"], Path(folder) / name):
                raise DamagedError(f"{name} of export {export} arrived with the wrong hash. Try again.")


def _path_segment(name: str) -> str:
    """Escape a name for use as one part of a URL's path. Dots are escaped too, or `..` would climb a level."""
    return quote(name, safe="").replace(".", "%2E")


def _save_if_intact(chunks: Iterator[bytes], expected_hash: str, target: Path) -> bool:
    """Write `chunks` to `target` if together they have the expected XXH3 hash, and return whether they had."""
    target.parent.mkdir(parents=True, exist_ok=True)
    partial = target.with_name(f".{target.name}.partial")
    hasher = xxh3_128()
    try:
        with partial.open("wb") as file:
            for chunk in chunks:
                hasher.update(chunk)
                file.write(chunk)
        if hasher.hexdigest() != expected_hash:
            return False
        partial.replace(target)
        return True
    finally:
        partial.unlink(missing_ok=True)


# The functions below serve outlast's own commands. As methods, they would be a promise to users.


def submit_job(client: Client, job: "Job") -> Json:
    """Submit a job that has been read already, with its local files, and return its entry in the queue."""
    from outlast.runs.bundle.files import collect_upload

    account = client.account()
    try:
        settings, files = collect_upload(job, account)
        total_bytes = sum(file.stat().st_size for file in set(files.values()))
        if total_bytes > account["upload_bytes"]:
            raise InputError(
                f"The job's files take {total_bytes / 1e6:,.1f} MB, and the server's limit is "
                f"{account['upload_bytes'] / 1e6:,.0f} MB. Put them in a folder that it allows, or send less."
            )
        return client._submit_with_files(settings, files)
    except OSError as error:
        raise InputError(f"{error.filename}: {error.strerror}. Check the path.") from None
    except InputError as error:
        error.args = job.located(error).args  # Adds the job's file and line, and keeps the error's class.
        raise


def free_remote_run(run: RemoteRun, whole: bool, **query: bool) -> Json:
    """Delete an ended run's checkpoints, or with `whole` all its files, and return the server's report of what went."""
    if whole:
        return run._connection.request("DELETE", run._route, None, **query)
    return run._connection.request("POST", f"{run._route}/gc", None, **query)


def logs_after(run: RemoteRun, cursor: dict[str, int]) -> Iterator[Json]:
    """Yield the log lines that come after `cursor`, and move `cursor` on. An empty cursor is the beginning."""
    while True:
        page = run._connection.request("GET", f"{run._route}/logs", cursor=json.dumps(cursor), limit=_LOG_PAGE_LINES)
        cursor.update(json.loads(page["cursor"]))
        yield from page["lines"]
        if len(page["lines"]) < _LOG_PAGE_LINES:
            return


def events_after(run: RemoteRun, seen: "RunState") -> Iterator[Json]:
    """Yield the events that come after the first `seen.entries`, and count each one in `seen.entries`."""
    for event in run._connection.stream_json_lines(f"{run._route}/events", after=seen.entries):
        seen.entries = event["number"]
        yield event
