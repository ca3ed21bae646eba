"""What a training loop is handed."""

import copy
import json
import os
import time
from collections.abc import Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from typing import Any, Literal, NoReturn, TypeVar

import torch

from outlast.context.checkpoint import Checkpoint
from outlast.context.reporter import held_metrics
from outlast.context.saver import Upload
from outlast.context.stepper import SaveOptions, Stepper
from outlast.errors import InputError
from outlast.runs.journal.metadata import as_journalled, as_seen_by_loop
from outlast.runs.journal.state import RunState
from outlast.storage.records import Json
from outlast.storage.store import to_json

T = TypeVar("T")


class Context:
    """Made by outlast, once on each rank. Every rank makes the same calls in the same order, from one thread."""

    name: str
    run_id: str
    """Stays the same over all attempts."""
    attempt: int
    """From 1."""
    seed: int
    """The job's. The global generators start from it on every rank."""
    params: dict[str, Any]
    rank: int
    world_size: int
    local_rank: int
    local_world_size: int
    node_rank: int
    device: torch.device
    checkpoint: Checkpoint | None
    """Where to continue from."""
    facts: dict[str, Any]
    """What set-up and earlier attempts recorded."""
    after_out_of_memory: bool
    """Whether the last attempt ran out of memory."""

    def __init__(self, stepper: Stepper) -> None:
        self._stepper, task, job = stepper, stepper.task, stepper.job
        self.name, self.run_id, self.attempt, self.seed = job.name, task.run_id, task.attempt, job.seed
        self.params, self.after_out_of_memory = job.params, task.after_out_of_memory
        self.facts = self._copy_of_facts()
        self.rank, self.world_size = stepper.rank, stepper.peers.size
        self.local_rank, self.local_world_size = int(os.environ["LOCAL_RANK"]), int(os.environ["LOCAL_WORLD_SIZE"])
        self.node_rank, self.device, self.checkpoint = int(os.environ["NODE_RANK"]), stepper.device, stepper.checkpoint

    def start(self, steps: int | None = None) -> None:
        """Say that set-up is over, and how many steps the run has. Optional: the first report says so too.

        The budget's clock and the hang timeout start here. `steps` gives the time left, and cadences in `%`.
        """
        if steps is not None:
            self._stepper.steps = self._stepper.reporter.last_step = steps
            self._journal({"steps": steps})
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
        """Whether to report a checkpoint at this step: for the cadence, an eval, a stop, or because it is the last.

        Every rank gets the same answer. Cadences in examples, tokens or epochs need that count so far, over all ranks.
        """
        counts = {"examples": examples, "tokens": tokens, "epochs": epochs}
        return self._stepper.due(int(step), last, {unit: float(n) for unit, n in counts.items() if n is not None})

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

        `checkpoint` is a tree of state, the path of a folder, or a `Location`. A folder is moved away, unless
        `keep_folder`; `upload(folder, step)` sends it yourself and returns where to. `wait` returns only after the
        commit, and `keep` keeps it for good. `evals` asks for the named evals on it, each with its parameters.

        When a stop is pending this ends the attempt, by raising SystemExit.
        """
        if checkpoint is None and (name or evals or upload):
            raise InputError("report was given name, evals or upload, but no checkpoint.")
        options = SaveOptions(name, wait, keep_folder, upload, evals or {}, keep)
        self._stepper.report(int(step), held_metrics(metrics or {}), checkpoint, options)

    def rewind(self) -> NoReturn:
        """End the attempt without saving, once what was recorded is journalled. The next one takes the last checkpoint.

        It counts as no failure, so bound how often you call it.
        """
        self._stepper.rewind()

    def checkpoints(self, wait_for: Literal["committed", "evaluated"] = "committed") -> list[Checkpoint]:
        """The kept checkpoints by rising step, once all that were reported are committed, or also evaluated."""
        if wait_for not in ("committed", "evaluated"):
            raise InputError(f"wait_for is 'committed' or 'evaluated', not {wait_for!r}.")
        stepper = self._stepper
        stepper.settle()

        def listed(state: RunState) -> list[Checkpoint]:
            return [Checkpoint(stepper.store, commit, state) for commit in state.checkpoints]

        with self.waiting():
            if wait_for == "evaluated":
                stepper.journal.wait_until(lambda state: not state.backlog() or stepper.signalled_at)
            return stepper.journal.look(listed)

    def shard(
        self,
        dataset: Iterable[T],
        *,
        name: str = "data",
        epoch: int | None = None,
        shuffle: bool = False,
        drop_last: bool = False,
    ) -> Iterator[T]:
        """This rank's items of one epoch of a sequence, an iterable or a Hugging Face dataset.

        Checkpoints hold the position, so after a restart, on any number of ranks, finished epochs give nothing and
        the open one goes on. `epoch` defaults to the number of earlier calls with this `name`. `drop_last` leaves
        out the last items where there are not enough for every rank.
        """
        return self._stepper.sharder.shard(dataset, name, epoch, shuffle, drop_last)

    def barrier(self, timeout: float | None = None) -> None:
        """Wait for every rank. After `timeout` seconds, raises a TimeoutError that names the missing ones."""
        self.broadcast(None, timeout=timeout)

    def broadcast(self, value: T, source: int = 0, timeout: float | None = None) -> T:
        """Rank `source`'s value, which JSON must be able to hold. The timeout defaults to the hang timeout."""
        if not 0 <= source < self.world_size:
            raise InputError(f"broadcast from rank {source}, but the ranks are 0 to {self.world_size - 1}.")
        return self._stepper.agreement.broadcast(value, source, timeout or self._stepper.watchdog.limit_seconds)

    def record(self, /, **facts: Any) -> None:
        """Journal choices that later attempts must repeat; they find them in `facts`. Rank 0's are kept.

        Any name is yours to use: outlast acts on none but `evals_fit`. Values come back as JSON holds them: a tuple as
        a list, and NaN or an infinity as None.
        """
        try:
            stored = json.loads(json.dumps(facts))
        except (TypeError, ValueError) as error:
            raise InputError(f"record takes what JSON can hold: {error}.") from None
        self._journal(as_journalled(stored) if self._stepper.job.entrypoint else stored)

    def _journal(self, facts: Json) -> None:
        reporter = self._stepper.reporter
        # `rewind` waits until the journal equals these, so they are in its form, and the loop gets only a copy.
        reporter.facts = reporter.facts | json.loads(to_json(facts))
        self.facts = self.facts | self._copy_of_facts()

    def _copy_of_facts(self) -> Json:
        return copy.deepcopy(as_seen_by_loop(self._stepper.task.facts | self._stepper.reporter.facts))

    def report_rollouts(self, step: int, rows: list[dict[str, Any]]) -> None:
        """Keep some of the step's sampled answers, as plain values, for the dashboard. Call it before `report`."""
        self._stepper.reporter.add_rollouts(step, json.loads(to_json(rows)))

    @contextmanager
    def phase(self, name: str) -> Iterator[None]:
        """Time a part of set-up, or add up a part of each step, such as `wait for data`, for `outlast status`."""
        began = time.monotonic()
        yield
        self._stepper.reporter.end_phase(name, time.monotonic() - began)

    def waiting(self) -> AbstractContextManager[None]:
        """Declare a long wait between steps, so that it is not taken for a hang."""
        return self._stepper.watchdog.waiting()


def stepper_of(ctx: Context) -> Stepper:
    """For outlast's own integrations. As an attribute, it would be a promise to users."""
    return ctx._stepper
