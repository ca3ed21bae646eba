"""Run folders that are written entry by entry, for tests of what reads them. Nothing is trained."""

import json

from outlast.job.settings.job import Job
from outlast.runs import layout
from outlast.runs.journal.entries import (
    AttemptEnded,
    AttemptStarted,
    Cause,
    CheckpointCommitted,
    Claimed,
    RunEnded,
    TryEnded,
    TryStarted,
)
from outlast.runs.journal.journal import Journal
from outlast.storage.hashed_files import put_bytes
from outlast.storage.store import open_store
from outlast.storage.streams import StreamWriter

DEAD_HOLDER = {"host": "elsewhere", "machine": "", "pid": 1, "born": None}
FINE_TUNING = {"model": {"pretrained": "lab/model"}, "data": {"train": "rows.jsonl"}, "evals": {"val": {}}}


class WrittenRun:
    """A claimed run. Each method appends to it, and returns it."""

    def __init__(self, folder, keys=None, **job):
        self.store = open_store(folder)
        self.journal = Journal.open(self.store)
        settings = Job.model_validate({"name": folder.name} | FINE_TUNING | job).model_dump(mode="json")
        keys = {f"{kind}/{name}": "0" * 16 for kind in ("eval", "export") for name in settings[f"{kind}s"]} | (
            keys or {}
        )
        self.journal.append(Claimed(folder.name, DEAD_HOLDER, settings, {}, keys, {}))

    def attempt(self, to_step, outcome="completed", saves=True, rollouts=()):
        """Add an attempt from the last checkpoint. `rollouts` are pairs of a step and its rows."""
        state = self.journal.state
        number = len(state.attempts) + 1
        progress = {"step": to_step, "metrics": {"loss": 0.5}} if to_step > state.step else {}
        self.journal.append(AttemptStarted(number, 1, state.step))
        stream = StreamWriter(self.store, layout.rollouts(number), durable=False)
        stream.write({"step": step, "rows": rows} for step, rows in rollouts)
        if saves and progress:
            self.journal.append(CheckpointCommitted(number, to_step))
        cause = Cause.COMPLETED if outcome == "completed" else Cause.ERROR
        self.journal.append(AttemptEnded(outcome, cause, progress=progress))
        return self

    def score(self, name, step, metrics):
        """Add an eval's result: either bare metrics, or a whole `EvalResult`."""
        state = self.journal.state
        started = TryStarted(state.tries + 1, state.work("eval", name, step))
        self.journal.append(started)
        if isinstance(metrics, dict):
            score = {"metrics": metrics, "spread": {metric: {"rows": 1, "stderr": None} for metric in metrics}}
        else:
            score = {"metrics": metrics.metrics, "spread": metrics.spread}
            lines = "".join(json.dumps(row) + "\n" for row in metrics.rows)
            score["rows"] = put_bytes(self.store, layout.rows(started.path, name), lines.encode())
            details = json.dumps(metrics.details).encode()
            score["details"] = put_bytes(self.store, layout.details(started.path, name), details)
        self.journal.append(TryEnded(started.number, "completed", final=True, scores={name: score}))
        return self

    def end(self, state="completed", message=""):
        self.journal.append(RunEnded(state, message))
        return self
