"""A server's run as its user sees it, in every route and page: what its journal says, overlaid with the queue's row."""

import re
import threading
from collections.abc import Iterator, Mapping
from functools import lru_cache
from typing import NamedTuple

import sqlalchemy as sa

from outlast.errors import InputError, OutlastError
from outlast.job.durations import Duration
from outlast.job.settings.job import Job
from outlast.runs.journal.messages import Progress
from outlast.runs.journal.state import RunState
from outlast.runs.set_up import SETTING_UP
from outlast.runs.views.reader import RunReader
from outlast.runs.views.status import status_of, waiting_for
from outlast.runs.views.verdict import with_verdicts
from outlast.server.config import ServerConfig
from outlast.server.protocol import UNFINISHED_STATES
from outlast.server.queue import fair_share, ledger, processes
from outlast.server.queue.database import RunRow, UserRow
from outlast.server.queue.fair_share import QueuePosition
from outlast.server.queue.removal import has_journal_entry, is_removed
from outlast.storage.records import Json
from outlast.storage.store import to_json

_MAX_CACHED_READERS = 512
_MAX_CACHED_STATUS_BYTES = 200 << 20
_ADVICE_TO_REPEAT = re.compile(r"([Rr]aise (?:budget\.time|the budget) and )?[Rr]epeat the command")


class _CachedStatus(NamedTuple):
    journal_length: int
    encoded: bytes


class RunViews:
    """Answers questions about the server's runs, and caches what is costly to read again."""

    def __init__(self, config: ServerConfig, engine: sa.Engine) -> None:
        self._config = config
        self._engine = engine
        self._cached_reader = lru_cache(_MAX_CACHED_READERS)(self._new_reader_and_lock)
        self._ended_statuses: dict[tuple[str, int], _CachedStatus] = {}
        """The statuses of ended runs, by the run's id and turn."""
        self._ended_status_bytes = 0

    def has_journal(self, run_id: str) -> bool:
        return has_journal_entry(self._config, run_id, 1)

    def open(self, run_id: str) -> RunReader:
        """Return a new reader of a run's folder, or raise InputError if the run has no journal."""
        if not self.has_journal(run_id):
            raise InputError(f"{run_id} has not begun to train, or has been removed. See outlast status {run_id}.")
        return RunReader(self._config.store(run_id))

    def _new_reader_and_lock(self, run_id: str, turn: int) -> tuple[RunReader, threading.Lock]:
        """Return a reader that is worth keeping for one turn of a run, and the lock that its users must hold.

        A reader that is kept reads only the entries that are new, but it is not safe for two threads at once.
        """
        return self.open(run_id), threading.Lock()

    def status_json(self, run: RunRow) -> bytes:
        """Return a run's status as JSON. An ended run's status is cached until its journal grows or is deleted."""
        cached = self._ended_statuses.get((run.id, run.turn))
        if cached and self._journal_has_length(run.id, cached.journal_length):
            return cached.encoded
        if run.state in UNFINISHED_STATES or not self.has_journal(run.id):
            return to_json(self.status(run)).encode()
        reader = self.open(run.id)
        state = reader.read_state()
        # These are noted first, because making the status reads any further entries into `state`.
        journal_length = state.entries
        has_ended = bool(state.ended)
        encoded = to_json(self._overlay_entry(run, with_verdicts(reader, reader.status()))).encode()
        if has_ended:
            self._cache_status(run, _CachedStatus(journal_length, encoded))
        return encoded

    def _journal_has_length(self, run_id: str, length: int) -> bool:
        has_last_entry = has_journal_entry(self._config, run_id, length)
        return has_last_entry and not has_journal_entry(self._config, run_id, length + 1)

    def _cache_status(self, run: RunRow, status: _CachedStatus) -> None:
        """Remember an ended run's status. A cache that has grown too large is emptied first."""
        if self._ended_status_bytes > _MAX_CACHED_STATUS_BYTES:
            self._ended_statuses = {}
            self._ended_status_bytes = 0
        self._ended_statuses[run.id, run.turn] = status
        self._ended_status_bytes += len(status.encoded)

    def status(self, run: RunRow) -> Json:
        """Return what `outlast status --json` prints, with the fields of the run's entry in the queue."""
        if not self.has_journal(run.id):
            return self._overlay_entry(run, self._status_before_start(run))
        reader, lock = self._cached_reader(run.id, run.turn)
        with lock:
            status = reader.status()
        return self._overlay_entry(run, status)

    def _status_before_start(self, run: RunRow) -> Json:
        """Return the status of a run that has no journal, made from its job, with the same keys as any other."""
        stored_job = ledger.job_of(self._engine, run.id)
        job = Job.model_validate(processes.runnable_job(self._config, run.id, stored_job))
        state = RunState(job=job.model_dump(mode="json"), created=run.submitted, updated=run.submitted)
        return status_of(self._config.store(run.id), state, Progress(), supervised=False)

    def _overlay_entry(self, run: RunRow, status: Json) -> Json:
        """Return a status from a run's journal with the queue's entry laid over it, and its advice fit for a server.

        The queue's `state` wins. So a run shows as ended only once it has been charged, and a client that sees the end
        also sees the refund.
        """
        status |= self.entry(run)
        status.setdefault("verdicts", [])
        if run.turn > 1 or run.state == "queued":
            # The total from `requeue --time` may not have reached the journal yet.
            total_time = Duration.parse(ledger.job_of(self._engine, run.id)["budget"]["time"])
            budget = status["settings"]["budget"] | {"time": str(total_time)}
            status["settings"] = status["settings"] | {"budget": budget}
        return status | {"warnings": [advise_requeue(text, run.id) for text in status["warnings"]]}

    def entry(self, run: RunRow, positions: Mapping[str, QueuePosition] | None = None) -> Json:
        """Return a run as the queue lists it. A caller that lists many runs passes `positions`, computed once."""
        state = run.state
        message = advise_requeue(run.message, run.id)
        position: int | None = None
        waiting = ""
        if state == "queued":
            if positions is None:
                positions = fair_share.queue_positions(ledger.unfinished(self._engine), self._config.slots)
            position, waiting = positions.get(run.id, (None, ""))
        elif state == "running":
            state, waiting = self._state_of_started_run(run)
        elif is_removed(self._config, run):
            message = f"It was {state.replace('_', ' ')}, and its files have been deleted."
            state = "removed"
        return {
            "run": run.id,
            "name": run.name,
            "user": run.user,
            "ranks": run.ranks,
            "submitted": run.submitted,
            "cancelled": run.cancelled,
            "state": state,
            "message": message,
            "position": position,
            "waiting": waiting,
            "reserved_seconds": run.reserved / 1000,
            "charged_seconds": run.charged / 1000,
        }

    def _state_of_started_run(self, run: RunRow) -> tuple[str, str]:
        """Return the state to show for a run that holds its slots, and a sentence on what it waits for, if anything.

        Such a run shows as queued while its job waits in a scheduler such as Slurm.
        """
        stopping = "It has been asked to save and stop." if run.cancelled else ""
        try:
            reader, lock = self._cached_reader(run.id, run.turn)
            with lock:
                state = reader.read_state()
                if state.queued:
                    default = f"It has its slots here, and waits for {state.job['compute']['launcher'].title()}."
                    return "queued", stopping or waiting_for(reader.store, state) or default
                is_set_up = state.entries > run.old_entries
        except OutlastError:
            is_set_up = False
        if stopping or is_set_up:
            return "running", stopping
        return "running", SETTING_UP

    def logs(self, run: RunRow, cursor: dict[str, int]) -> Iterator[Json]:
        """Yield a run's log lines after `cursor`, and move it on. A run that failed with no log gives its error."""
        if self.has_journal(run.id):
            yield from self.open(run.id).logs_after(cursor)
        lines = failure_as_log_lines(run)
        if lines and not cursor:
            cursor["set-up"] = 1
            yield from lines

    def events(self, run_id: str) -> Iterator[Json]:
        """Yield every event in a run's journal, with its advice fit for a server."""
        if not self.has_journal(run_id):
            return
        for event in self.open(run_id).events_after(RunState()):
            yield event | {"text": advise_requeue(event["text"], run_id)}

    def queue(self, viewer: UserRow, include_ended: bool, limit: int, offset: int) -> list[Json]:
        """Return a page of the viewer's unfinished runs in order of turn; or of all their runs, newest first."""
        unfinished = ledger.unfinished(self._engine)
        positions = fair_share.queue_positions(unfinished, self._config.slots)
        if include_ended:
            page = ledger.newest(self._engine, viewer, limit, offset)
        else:
            visible = [run for run in unfinished if viewer.admin or run.user_id == viewer.id]
            # Runs that have started have no position, and come first.
            visible.sort(key=lambda run: positions[run.id].position if run.id in positions else 0)
            page = visible[offset : offset + limit]
        return [self.entry(run, positions) for run in page]


def failure_as_log_lines(run: RunRow) -> list[Json]:
    """Return a failed run's message as log lines. They stand in for the log of a run that failed during set-up."""
    if run.state != "failed":
        return []
    return [{"time": run.submitted, "source": "set-up", "text": text} for text in run.message.splitlines()]


def advise_requeue(text: str, run_id: str) -> str:
    """Replace a message's advice to repeat the command with advice to use `outlast requeue`.

    On a server, submitting again with a larger budget would make another run, with a second reservation.
    """

    def replacement(match: re.Match[str]) -> str:
        verb = "Use" if match[0].startswith("R") else "use"
        option = " --time TOTAL" if match[1] else ""
        return f"{verb} outlast requeue {run_id}{option}"

    return _ADVICE_TO_REPEAT.sub(replacement, text)
