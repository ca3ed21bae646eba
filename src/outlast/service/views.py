"""A queued run as its user sees it: its journal, with the queue's word where the journal has none yet."""

import threading
from collections.abc import Iterator, Mapping
from functools import cached_property, lru_cache

import sqlalchemy as sa

from outlast.errors import InputError
from outlast.job.settings import Job
from outlast.runs import Json, Progress, RunState, layout, open_store, open_to_read
from outlast.runs.reader import Run, logs_after
from outlast.runs.status import status_of
from outlast.service import ledger, processes, sharing
from outlast.service.protocol import LIVE, is_run_id
from outlast.service.rules import Rules

_MOST_OPEN = 512


class Views:
    def __init__(self, rules: Rules, engine: sa.Engine) -> None:
        self._rules, self._engine = rules, engine
        # A kept Run reads only the entries that are new. It is not for two threads at once.
        self._kept = lru_cache(_MOST_OPEN)(lambda run_id: (self.open(run_id), threading.Lock()))

    def has_journal(self, run_id: str) -> bool:
        return (self._rules.run_folder(run_id) / layout.entry(1)).exists()

    def open(self, run_id: str) -> Run:
        if not self.has_journal(run_id):
            raise InputError(f"{run_id} has not begun to train. See outlast status {run_id}.")
        return Run(open_to_read(self._rules.run_folder(run_id)))

    def status(self, run: sa.Row) -> Json:
        if self.has_journal(run.id):
            opened, lock = self._kept(run.id)
            with lock:
                status = opened.status()
        else:
            job = Job.model_validate(processes.runnable_job(self._rules, run.id, ledger.job_of(self._engine, run.id)))
            state = RunState(job=job.model_dump(mode="json"), created=run.submitted, updated=run.submitted)
            status = status_of(open_store(self._rules.run_folder(run.id)), state, Progress(), supervised=False)
        # A run shows as ended only once it has been charged, so a client that sees the end also sees the refund.
        waits_for_scheduler = run.state == "running" and status["state"] == "queued"
        state_name = "queued" if waits_for_scheduler else run.state
        return status | entry_of(run) | {"state": state_name}

    def logs(self, run: sa.Row, cursor: dict[str, int]) -> Iterator[Json]:
        yield from logs_after(self.open(run.id), cursor) if self.has_journal(run.id) else ()
        if run.state == "failed" and not cursor:
            cursor["set-up"] = 1
            yield from ({"time": run.submitted, "source": "set-up", "text": text} for text in run.message.splitlines())

    def queue(self, viewer: sa.Row, ended: bool, limit: int, offset: int) -> list[Json]:
        """The viewer's unfinished runs in order of turn; or with `ended` all of them, newest first."""
        unfinished = ledger.unfinished(self._engine)
        places = {run.id: place for place, run in enumerate(sharing.in_turn(unfinished), 1)}
        if ended:
            rows = ledger.newest(self._engine, viewer, limit, offset)
        else:
            own = (run for run in unfinished if viewer.admin or run.user_id == viewer.id)
            rows = sorted(own, key=lambda run: places.get(run.id, 0))[offset : offset + limit]
        return [entry_of(run) | {"position": places.get(run.id) if run.state in LIVE else None} for run in rows]


def entry_of(run: sa.Row) -> Json:
    copied = ("name", "user", "state", "message", "ranks", "submitted", "cancelled")
    seconds = {"reserved_seconds": run.reserved / 1000, "charged_seconds": run.charged / 1000}
    return {"run": run.id, **{name: getattr(run, name) for name in copied}, **seconds}


class Visible(Mapping[str, str]):
    """The folders of one user's runs, by id, newest first. Asking for one reads one row."""

    def __init__(self, rules: Rules, engine: sa.Engine, viewer: sa.Row) -> None:
        self._rules, self._engine, self._viewer = rules, engine, viewer

    @cached_property
    def _ids(self) -> dict[str, None]:
        return dict.fromkeys(run.id for run in ledger.newest(self._engine, self._viewer))

    def __getitem__(self, run_id: str) -> str:
        listed = run_id in vars(self).get("_ids", ())
        if not listed and not (is_run_id(run_id) and ledger.find(self._engine, run_id, self._viewer)):
            raise KeyError(run_id)
        return str(self._rules.run_folder(run_id))

    def __iter__(self) -> Iterator[str]:
        return iter(self._ids)

    def __len__(self) -> int:
        return len(self._ids)
