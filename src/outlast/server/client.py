"""The Python client of `outlast serve`. It needs none of the server's libraries."""

import hashlib
import json
import os
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any
from urllib.parse import quote

from xxhash import xxh3_128

from outlast.errors import DamagedError, InputError
from outlast.job.uploads import is_inner_path
from outlast.server.connection import Connection, UnreachableError
from outlast.server.protocol import LIVE, RefusedError

if TYPE_CHECKING:
    from outlast.job.settings.job import Job
    from outlast.runs.journal.state import RunState

Json = dict[str, Any]
_PAGE = 1000

_LOG_PAGE_LINES = 5000


class Client:
    """A user of a server. `url` and `key` default to `OUTLAST_URL` and `OUTLAST_KEY`.

    A request that the server refuses raises `InputError`. One that it does not answer is repeated for `patience`
    seconds, and then raises `OutlastError`.
    """

    def __init__(self, url: str | None = None, key: str | None = None, *, patience: float = 10) -> None:
        self._connection = Connection(url, key, patience)
        self._hashes: dict[tuple[Path, int, int], str] = {}

    def __repr__(self) -> str:
        return f"Client({self._connection.url!r})"

    def account(self) -> Json:
        """Your budget, what is reserved and charged, and the server's limits."""
        return self._connection.json("GET", "/me")

    def submit(self, job: str | os.PathLike[str] | Mapping[str, Any], overrides: Sequence[str] = ()) -> "RemoteRun":
        """Send a job file or dict with its local files. An identical job gives the run that it made before."""
        from outlast.job.loader import read_job

        return self.open(submit_job(self, read_job(job, overrides))["run"])

    def queue(self, all: bool = False) -> list[Json]:
        """Your unfinished runs in order of turn; with `all`, ended ones too, newest first."""
        entries: list[Json] = []
        while True:
            entries += (page := self._connection.json("GET", "/runs", all=all, limit=_PAGE, offset=len(entries)))
            if len(page) < _PAGE:
                return entries

    def open(self, run: str) -> "RemoteRun":
        """A run, by the id that submitting gave."""
        return RemoteRun(self._connection, run)

    def _send(self, tree: Json, files: Mapping[str, Path]) -> Json:
        """The server checks the job first, and then asks for the files that it lacks."""
        hashes = {name: self._sha256(file) for name, file in files.items()}
        by_hash, tries_left = {hashes[name]: file for name, file in files.items()}, 3
        while True:
            try:
                return self._connection.json("POST", "/runs", {"job": tree, "files": hashes})
            except RefusedError as error:
                if not error.missing or not tries_left:
                    raise
                tries_left -= 1
                for sha256 in by_hash.keys() & error.missing:
                    self._connection.json("PUT", f"/files/{sha256}", by_hash[sha256])

    def _sha256(self, file: Path) -> str:
        """Remembered, since every job of a sweep has the same files."""
        stat = file.stat()
        if (stamp := (file, stat.st_size, stat.st_ctime_ns)) not in self._hashes or stat.st_size < 1 << 20:
            with file.open("rb") as content:
                self._hashes[stamp] = hashlib.file_digest(content, "sha256").hexdigest()
        return self._hashes[stamp]


class RemoteRun:
    """A run on a server, read as an `outlast.Run` is. Every call asks anew."""

    def __init__(self, connection: Connection, run: str) -> None:
        self._connection, self._path = connection, f"/runs/{quote(run, safe='')}"
        self.id = run

    def __repr__(self) -> str:
        return f"RemoteRun({self.id!r})"

    @property
    def state(self) -> str:
        """`queued`, `running`, `completed`, `stopped`, `out_of_budget`, `failed` or `removed`."""
        return str(self.status()["state"])

    def status(self) -> Json:
        """What `outlast status --json` prints, with `run`, `user`, `reserved_seconds` and `charged_seconds`."""
        return self._connection.json("GET", self._path)

    def wait(self, timeout: float | None = None) -> Json:
        """The status, once the run has ended and been charged. It waits through a restart of the server."""
        began = time.monotonic()
        while True:
            with suppress(UnreachableError):
                if (status := self.status())["state"] not in LIVE:
                    return status
            if timeout is not None and time.monotonic() - began >= timeout:
                raise TimeoutError(f"{self.id} has not ended after {timeout} s.")
            time.sleep(min(0.1 + (time.monotonic() - began) / 20, 2))

    def cancel(self) -> Json:
        """Take it out of the queue, or ask it to save and stop. Returns its entry of the queue."""
        return self._connection.json("POST", f"{self._path}/cancel")

    def requeue(self, time: str | None = None) -> Json:
        """Continue it after a cancel, a failure or the end of its budget. `time` is a new total for `budget.time`."""
        return self._connection.json("POST", f"{self._path}/requeue", {"time": time})

    def metrics(self) -> Iterator[Json]:
        """One row a step, in order."""
        return self._connection.lines(f"{self._path}/metrics")

    def events(self) -> Iterator[Json]:
        """Every decision in the run's journal, in order."""
        return self._connection.lines(f"{self._path}/events")

    def logs(self) -> list[Json]:
        """What ranks and workers printed, in order of time: `time`, `source` and `text`."""
        return list(logs_after(self, {}))

    def download(self, export: str, folder: str | os.PathLike[str]) -> None:
        """Copy an export's files into `folder`, checking their hashes."""
        path = f"{self._path}/exports/{quote(export, safe='')}"
        for name, stored in self._connection.json("GET", path).items():
            if not is_inner_path(name):
                raise DamagedError(f"Export {export} of {self.id} lists a file outside itself: {name!r}")
            target, hasher = Path(folder) / name, xxh3_128()
            target.parent.mkdir(parents=True, exist_ok=True)
            partial = target.with_name(f".{target.name}.partial")
            try:
                with self._connection.stream(f"{path}/{quote(name)}") as reply, partial.open("wb") as file:
                    while chunk := reply.read(1 << 20):
                        hasher.update(chunk)
                        file.write(chunk)
                if hasher.hexdigest() != stored["hash"]:
                    raise DamagedError(f"{name} of export {export} arrived with the wrong hash. Try again.")
                partial.replace(target)
            finally:
                partial.unlink(missing_ok=True)


# For outlast's own commands. As methods, these would be a promise to users.


def submit_job(client: Client, job: "Job") -> Json:
    from outlast.runs.bundle.files import pack

    account = client.account()
    try:
        tree, files = pack(job, account)
        if (size := sum(file.stat().st_size for file in set(files.values()))) > account["upload_bytes"]:
            raise InputError(
                f"The job's files take {size / 1e6:,.1f} MB, and the server's limit is "
                f"{account['upload_bytes'] / 1e6:,.0f} MB. Put them in a folder that it allows, or send less."
            )
        return client._send(tree, files)
    except OSError as error:
        raise InputError(f"{error.filename}: {error.strerror}. Check the path.") from None
    except InputError as error:
        error.args = job.located(error).args
        raise


def free(run: RemoteRun, whole: bool, **query: bool) -> Json:
    return run._connection.json("DELETE" if whole else "POST", run._path + "/gc" * (not whole), **query)


def logs_after(run: RemoteRun, cursor: dict[str, int]) -> Iterator[Json]:
    while True:
        reply = run._connection.json("GET", f"{run._path}/logs", cursor=json.dumps(cursor), limit=_LOG_PAGE_LINES)
        cursor.update(json.loads(reply["cursor"]))
        yield from reply["lines"]
        if len(reply["lines"]) < _LOG_PAGE_LINES:
            return


def events_after(run: RemoteRun, seen: "RunState") -> Iterator[Json]:
    for event in run._connection.lines(f"{run._path}/events", after=seen.entries):
        seen.entries = event["number"]
        yield event
