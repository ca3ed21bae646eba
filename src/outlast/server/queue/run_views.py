"""A server's run as its user sees it, in every route and page: its journal, and over that the queue's word."""

import re
import threading
from collections.abc import Iterator
from functools import lru_cache

import sqlalchemy as sa

from outlast.errors import InputError, OutlastError
from outlast.job.durations import Duration
from outlast.job.settings.job import Job
from outlast.runs.journal.messages import Progress
from outlast.runs.journal.state import RunState
from outlast.runs.views.reader import Run, events_after, journal_of, logs_after
from outlast.runs.views.status import status_of, waiting_for
from outlast.server.protocol import LIVE
from outlast.server.queue import fair_share, ledger, processes
from outlast.server.queue.removal import has_entry, is_removed
from outlast.server.rules import Rules
from outlast.storage.records import Json
from outlast.storage.store import to_json

Waits = dict[str, tuple[int, str]]
_MOST_OPEN = 512
_MOST_ENDED_BYTES = 200 << 20
_REPEAT = re.compile(r"([Rr]aise (?:budget\.time|the budget) and )?[Rr]epeat the command")


class Views:
    def __init__(self, rules: Rules, engine: sa.Engine) -> None:
        self._rules, self._engine = rules, engine
        # A kept Run reads only the entries that are new. It is not for two threads at once.
        self._kept = lru_cache(_MOST_OPEN)(lambda run_id, turn: (self.open(run_id), threading.Lock()))
        self._ended: dict[tuple[str, int], tuple[int, bytes]] = {}
        """By run and turn: the length of its journal, and its status."""
        self._ended_bytes = 0

    def has_journal(self, run_id: str) -> bool:
        return has_entry(self._rules, run_id, 1)

    def open(self, run_id: str) -> Run:
        if not self.has_journal(run_id):
            raise InputError(f"{run_id} has not begun to train, or has been removed. See outlast status {run_id}.")
        return Run(self._rules.store(run_id))

    def status_json(self, run: sa.Row) -> bytes:
        """An ended run's is computed once, and stands until its journal grows or goes."""
        known = self._ended.get((run.id, run.turn))
        if known and [has_entry(self._rules, run.id, known[0] + more) for more in (0, 1)] == [True, False]:
            return known[1]
        if run.state in LIVE or not self.has_journal(run.id):
            return to_json(self.status(run)).encode()
        state = journal_of(opened := self.open(run.id)).state
        entries, has_ended = state.entries, state.ended
        text = to_json(self._with_entry(run, opened.status())).encode()
        if has_ended:
            if self._ended_bytes > _MOST_ENDED_BYTES:
                self._ended, self._ended_bytes = {}, 0
            self._ended[run.id, run.turn] = entries, text
            self._ended_bytes += len(text)
        return text

    def status(self, run: sa.Row) -> Json:
        if self.has_journal(run.id):
            opened, lock = self._kept(run.id, run.turn)
            with lock:
                status = opened.status()
            return self._with_entry(run, status)
        job = Job.model_validate(processes.runnable_job(self._rules, run.id, ledger.job_of(self._engine, run.id)))
        state = RunState(job=job.model_dump(mode="json"), created=run.submitted, updated=run.submitted)
        store = self._rules.store(run.id)
        return self._with_entry(run, status_of(store, state, Progress(), supervised=False))

    def _with_entry(self, run: sa.Row, status: Json) -> Json:
        # A run shows as ended only once it has been charged, so a client that sees the end also sees the refund.
        status |= self.entry(run, self.waits() if run.state == "queued" else {})
        if run.turn > 1:  # `requeue --time` may not have reached the journal
            total = Duration.parse(ledger.job_of(self._engine, run.id)["budget"]["time"])
            status["settings"] = status["settings"] | {"budget": status["settings"]["budget"] | {"time": str(total)}}
        return status | {"warnings": [reworded(text, run.id) for text in status["warnings"]]}

    def waits(self) -> Waits:
        return fair_share.waits(ledger.unfinished(self._engine), self._rules.slots)

    def entry(self, run: sa.Row, waits: Waits) -> Json:
        position, waiting = waits.get(run.id, (None, "")) if run.state == "queued" else (None, "")
        state, message = run.state, reworded(run.message, run.id)
        if is_removed(self._rules, run):
            state, message = "removed", f"It was {state.replace('_', ' ')}, and its files have been deleted."
        elif state == "running":
            state, waiting = self._started(run)
        copied = {name: getattr(run, name) for name in ("name", "user", "ranks", "submitted", "cancelled")}
        seconds = {"reserved_seconds": run.reserved / 1000, "charged_seconds": run.charged / 1000}
        told = {"state": state, "message": message, "position": position, "waiting": waiting}
        return {"run": run.id, **copied, **told, **seconds}

    def _started(self, run: sa.Row) -> tuple[str, str]:
        """The state of a run that holds its slots, and what it waits for."""
        stopping = "It has been asked to save and stop." * run.cancelled
        try:
            opened, lock = self._kept(run.id, run.turn)
            with lock:
                state = (journal := journal_of(opened)).state
                if state.queued:
                    usual = f"It has its slots here, and waits for {state.job['compute']['launcher'].title()}."
                    return "queued", stopping or waiting_for(journal.store, state) or usual
                is_set_up = state.entries > run.old_entries
        except OutlastError:
            is_set_up = False
        return "running", stopping or "Its data and model are being set up." * (not is_set_up)

    def logs(self, run: sa.Row, cursor: dict[str, int]) -> Iterator[Json]:
        yield from logs_after(self.open(run.id), cursor) if self.has_journal(run.id) else ()
        if not cursor and (lines := set_up_lines(run)):
            cursor["set-up"] = 1
            yield from lines

    def events(self, run_id: str) -> Iterator[Json]:
        for event in events_after(self.open(run_id), RunState()) if self.has_journal(run_id) else ():
            yield event | {"text": reworded(event["text"], run_id)}

    def queue(self, viewer: sa.Row, ended: bool, limit: int, offset: int) -> list[Json]:
        """The viewer's unfinished runs in order of turn; or with `ended` all of them, newest first."""
        unfinished = ledger.unfinished(self._engine)
        waits = fair_share.waits(unfinished, self._rules.slots)
        if ended:
            rows = ledger.newest(self._engine, viewer, limit, offset)
        else:
            own = (run for run in unfinished if viewer.admin or run.user_id == viewer.id)
            rows = sorted(own, key=lambda run: waits.get(run.id, (0,))[0])[offset : offset + limit]
        return [self.entry(run, waits) for run in rows]


def set_up_lines(run: sa.Row) -> list[Json]:
    """The log of a run that failed before it had one."""
    lines = run.message.splitlines() if run.state == "failed" else ()
    return [{"time": run.submitted, "source": "set-up", "text": text} for text in lines]


def reworded(text: str, run_id: str) -> str:
    """A journal advises repeating the command. Here that would be another job, with a second reservation."""

    def advice(found: re.Match[str]) -> str:
        return f"{'Use' if found[0][0] == 'R' else 'use'} outlast requeue {run_id}" + " --time TOTAL" * bool(found[1])

    return _REPEAT.sub(advice, text)
