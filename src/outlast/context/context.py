"""The `Context` that a training loop receives: its whole interface to the run."""

import copy
import json
import os
import time
from collections.abc import Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from typing import Any, Literal, NoReturn, TypeVar

import torch

from outlast.context.checkpoint import Checkpoint
from outlast.context.reporter import snapshot_metrics
from outlast.context.saver import Upload
from outlast.context.stepper import SaveOptions, Stepper
from outlast.errors import InputError
from outlast.runs.journal.metadata import as_journalled, as_seen_by_loop
from outlast.runs.journal.state import RunState
from outlast.storage.records import Json
from outlast.storage.store import to_json

T = TypeVar("T")


class Context:
    """A loop's interface to its run. outlast makes one on each rank, and passes it to the loop.

    Every rank must make the same calls in the same order, from one thread.
    """

    name: str
    run_id: str
    """The run's unique id, which stays the same over all attempts."""
    attempt: int
    """The number of this attempt, counted from 1."""
    seed: int
    """The job's seed. The global random generators start from it on every rank."""
    params: dict[str, Any]
    """The job's `params`, which are the loop's own settings."""
    rank: int
    world_size: int
    local_rank: int
    local_world_size: int
    node_rank: int
    device: torch.device
    checkpoint: Checkpoint | None
    """The checkpoint to continue from, or None in a run that starts afresh."""
    facts: dict[str, Any]
    """The values that set-up and earlier attempts recorded, and those that this attempt has passed to `record`."""
    after_out_of_memory: bool
    """Whether the last attempt ran out of memory."""

    def __init__(self, stepper: Stepper) -> None:
        self._stepper = stepper
        self.name = stepper.job.name
        self.run_id = stepper.task.run_id
        self.attempt = stepper.task.attempt
        self.seed = stepper.job.seed
        self.params = stepper.job.params
        self.rank = stepper.rank
        self.world_size = stepper.peers.size
        self.local_rank = int(os.environ["LOCAL_RANK"])
        self.local_world_size = int(os.environ["LOCAL_WORLD_SIZE"])
        self.node_rank = int(os.environ["NODE_RANK"])
        self.device = stepper.device
        self.checkpoint = stepper.checkpoint
        self.facts = self._copy_of_facts()
        self.after_out_of_memory = stepper.task.after_out_of_memory

    def start(self, steps: int | None = None) -> None:
        """Say that set-up is over, and how many steps the run has. This is optional: the first report ends set-up too.

        The budget's clock and the hang timeout start here. With `steps`, outlast can show the time left, and cadences
        can be given in `%`.
        """
        if steps is not None:
            self._stepper.steps = steps
            self._stepper.reporter.last_step = steps
            self._add_facts({"steps": steps})
        self._stepper.start()

    def checkpoint_due(
        self,
        step: int,
        last: bool | None = None,
        *,
        examples: float | None = None,
        tokens: float | None = None,
        epochs: float | None = None,
    ) -> bool:
        """Return whether to report a checkpoint at this step: for a cadence, an eval, a stop, or as the `last` step.

        Every rank gets the same answer. Cadences in examples, tokens or epochs need that count so far, over all ranks.
        """
        counts = {"examples": examples, "tokens": tokens, "epochs": epochs}
        given_counts = {unit: float(count) for unit, count in counts.items() if count is not None}
        return self._stepper.due(int(step), last, given_counts)

    def report(
        self,
        step: int,
        metrics: Mapping[str, Any] | None = None,
        checkpoint: Any = None,
        *,
        name: str | None = None,
        wait: bool = False,
        keep: bool = False,
        keep_folder: bool = False,
        upload: Upload | None = None,
        evals: Mapping[str, Mapping[str, Any]] | None = None,
    ) -> None:
        """Record a step's metrics (rank 0's are kept), and perhaps save a checkpoint in the background.

        `checkpoint` is a tree of state, the path of a folder, or a `Location`. A folder is moved away, or with
        `keep_folder` copied. To store the folder yourself, pass a function `upload(folder, step)` that returns where it
        put the folder. With `wait`, this returns only after the commit. With `keep`, the checkpoint is never retired.
        `evals` asks for the named evals to run on the checkpoint, each with its parameters.

        When a stop is pending this ends the attempt, by raising SystemExit.
        """
        if checkpoint is None and (name or evals or upload):
            raise InputError("report was given name, evals or upload, but no checkpoint.")
        options = SaveOptions(name, wait, keep_folder, upload, evals or {}, keep)
        self._stepper.report(int(step), snapshot_metrics(metrics or {}), checkpoint, options)

    def rewind(self) -> NoReturn:
        """End the attempt without saving, so that the next attempt starts again from the last checkpoint.

        What you have recorded is journalled first. A rewind counts as no failure, so limit how often you rewind.
        """
        self._stepper.rewind()

    def checkpoints(self, wait_for: Literal["committed", "evaluated"] = "committed") -> list[Checkpoint]:
        """Return the kept checkpoints by rising step, after waiting until all are committed, or also evaluated."""
        if wait_for not in ("committed", "evaluated"):
            raise InputError(f"wait_for is 'committed' or 'evaluated', not {wait_for!r}.")
        stepper = self._stepper
        stepper.wait_for_commit()

        def kept_checkpoints(state: RunState) -> list[Checkpoint]:
            return [Checkpoint(stepper.store, commit, state) for commit in state.checkpoints]

        with self.waiting():
            if wait_for == "evaluated":
                stepper.journal.wait_until(lambda state: not state.backlog() or stepper.signalled_at)
            return stepper.journal.query(kept_checkpoints)

    def shard(
        self,
        dataset: Iterable[T],
        *,
        name: str = "data",
        epoch: int | None = None,
        shuffle: bool = False,
        drop_last: bool = False,
    ) -> Iterator[T]:
        """Return this rank's items of one epoch of a sequence, an iterable or a Hugging Face dataset.

        Checkpoints hold the position. After a restart, on any number of ranks, a finished epoch gives no items and the
        unfinished epoch continues where it was. `epoch` defaults to the number of earlier calls with this `name`.
        `drop_last` leaves out the last items if there are not enough to give every rank one.
        """
        return self._stepper.sharder.shard(dataset, name, epoch, shuffle, drop_last)

    def barrier(self, timeout: float | None = None) -> None:
        """Wait for every rank. After `timeout` seconds, raises a TimeoutError that names the missing ones."""
        self.broadcast(None, timeout=timeout)

    def broadcast(self, value: T, source: int = 0, timeout: float | None = None) -> T:
        """Return the `value` of rank `source` on every rank. JSON must be able to hold the value.

        `timeout` is in seconds, and defaults to the hang timeout.
        """
        if not 0 <= source < self.world_size:
            raise InputError(f"broadcast from rank {source}, but the ranks are 0 to {self.world_size - 1}.")
        return self._stepper.agreement.broadcast(value, source, timeout or self._stepper.watchdog.limit_seconds)

    def record(self, /, **facts: Any) -> None:
        """Record choices that later attempts must repeat, and will find in `facts`. Only rank 0's values are kept.

        Any name is yours to use: outlast acts on none but `evals_fit`. Values come back as JSON holds them: a tuple as
        a list, and NaN or an infinity as None.
        """
        try:
            stored = json.loads(json.dumps(facts))
        except (TypeError, ValueError) as error:
            raise InputError(f"record takes what JSON can hold: {error}.") from None
        self._add_facts(as_journalled(stored) if self._stepper.job.entrypoint else stored)

    def _add_facts(self, facts: Json) -> None:
        """Add facts, under their journalled names, to those that the reporter sends, and update the loop's `facts`."""
        reporter = self._stepper.reporter
        # `rewind` waits until the journal has facts equal to the reporter's. So these go through JSON as the journal's
        # do, and the loop, which might change them, gets only a copy.
        reporter.facts = reporter.facts | json.loads(to_json(facts))
        self.facts = self.facts | self._copy_of_facts()

    def _copy_of_facts(self) -> Json:
        """Return a deep copy of the facts of earlier attempts and of this one, under the names that the loop uses."""
        return copy.deepcopy(as_seen_by_loop(self._stepper.task.facts | self._stepper.reporter.facts))

    def report_rollouts(self, step: int, rows: list[dict[str, Any]]) -> None:
        """Keep some of the step's sampled answers, as plain values, for the dashboard. Call it before `report`."""
        self._stepper.reporter.add_rollouts(step, json.loads(to_json(rows)))

    @contextmanager
    def phase(self, name: str) -> Iterator[None]:
        """Time the block for `outlast status`: a part of set-up, or a part of every step, like `wait for data`."""
        began = time.monotonic()
        yield
        self._stepper.reporter.end_phase(name, time.monotonic() - began)

    def waiting(self) -> AbstractContextManager[None]:
        """Return a context manager for a long wait between steps, so that the wait is not taken for a hang."""
        return self._stepper.watchdog.waiting()


def stepper_of(ctx: Context) -> Stepper:
    """Return a context's `Stepper`, for outlast's own integrations. As an attribute, it would be a promise to users."""
    return ctx._stepper
