"""Something else has started `outlast run` once for each rank (torchrun, Azure ML, SageMaker) or pod (Kubeflow).

torchrun kills its workers' process groups 30 s after a signal, which a save may outlast. So the process that was
started only passes signals on. The work is done by `main`, in a session of its own, for which the
death of the first is one more signal to save and stop.
"""

import json
import logging
import os
import signal
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import asdict
from functools import partial

from outlast.errors import InputError, OutlastError
from outlast.job.settings.evals import EvalCompute
from outlast.launchers import torchrun_places as places
from outlast.launchers.interface import Launcher, Request, Site, Supervision
from outlast.launchers.multinode.mailbox import START_SKEW_SECONDS, Leader, follow
from outlast.launchers.multinode.nodes import NodeGroup
from outlast.launchers.scheduler import handover
from outlast.launchers.scheduler.handover import Handover, Outcome
from outlast.launchers.torchrun_places import Place, Process
from outlast.runs import lease
from outlast.runs.journal.journal import Journal
from outlast.storage.store import to_json
from outlast.system.signals import Signals, StoppedError
from outlast.system.threads import in_background

log = logging.getLogger("outlast")


def launch(request: Request, supervision: Supervision) -> int:
    place = places.own_place(os.environ)
    with request.job.locating():
        places.check_ranks(place, request.job.compute.ranks)
    environment = places.passed_on(os.environ)
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}
    with subprocess.Popen(handover.command("platform"), env=environment, start_new_session=True, **pipes) as process:  # type: ignore[call-overload]
        answer = in_background(process.stdout.read)
        told: tuple[int | None, bool] = (None, False)
        with suppress(BrokenPipeError):
            process.stdin.write(to_json([Handover.of(request), place]).encode() + b"\n")
            while process.poll() is None:
                if told != (told := (request.signals.first, request.signals.at_once)):
                    process.stdin.write(json.dumps(told).encode() + b"\n")
                time.sleep(0.05)
        if process.wait():
            raise OutlastError(f"The process of rank {place.index} died with status {process.returncode}.")
        return Outcome.load(json.loads(answer.result().splitlines()[-1])).result()


class PlatformLauncher(Launcher):
    """The leader outlives it, to pass on the exit status."""

    def __init__(self, leader: Leader, size: int, site: Site) -> None:
        self._leader, self._size, self._site = leader, size, site
        self._waiting_since: float | None = None
        self._has_said = False

    def reserve_ranks(self) -> int:
        self._nodes = self._leader.nodes()
        if not (missing := [str(rank) for rank in range(self._size) if rank not in self._nodes]):
            self._waiting_since, self._has_said = None, False
            reports = [node.report for node in self._nodes.values() if node.report]
            processes = [Process(Place(**each.place or {}), each.host, each.gpus) for each in reports]
            self._variables = places.ranks_of(processes, self._site.job.compute.ranks)
            return sum(map(len, self._variables))
        self._waiting_since = self._waiting_since or time.monotonic()
        waited, limit = time.monotonic() - self._waiting_since, self._site.job.compute.hang_timeout
        problem = f"No word from rank {', '.join(missing)} in {self._site.store.url}"
        if waited > limit.amount + self._site.store.stale_seconds():
            raise InputError(
                f"{problem} for {limit} (compute.hang_timeout). Either it is not running, or its machine does not see "
                "the run folder. Use a shared file system or an s3:// URL."
            )
        if waited > 20 and not self._has_said:
            log.warning("%s so far. Waiting for up to %s.", problem, limit)
            self._has_said = True
        return 0

    def start_ranks(self, path: str, count: int) -> NodeGroup:
        return NodeGroup(self._site, path, "rank", dict(zip(self._nodes.values(), self._variables, strict=True)))

    def start_worker(self, path: str, role: str, *, label: str, compute: EvalCompute | None) -> NodeGroup:
        return NodeGroup(self._site, path, role, {self._leader.home: {0: {}}})


def _take_part(request: Request, supervision: Supervision, place: Place) -> int:
    journal = supervision.open_journal(request.store)
    if place.index:
        return follow(request, place.index, place.count, asdict(place)).result()
    leader, began = Leader(request, place.count, asdict(place)), time.monotonic()

    def lead() -> int:
        wait_for_last_supervisor(request, journal)
        return supervision.supervise(request, partial(PlatformLauncher, leader, place.count))

    outcome = Outcome.of(lead)
    leader.close(outcome, wait_for_all_seconds=began + START_SKEW_SECONDS - time.monotonic())
    return outcome.result()


def wait_for_last_supervisor(request: Request, journal: Journal) -> None:
    """A platform may start us again while the supervisor of its last start is still saving."""
    state, deadline = journal.state, time.monotonic() + request.job.compute.hang_timeout.amount
    if not request.take_over and lease.is_supervised(request.store, state):
        log.warning("Waiting for process %s on %s to leave the run.", state.holder["pid"], state.holder["host"])
        while lease.is_supervised(request.store, state) and time.monotonic() < deadline:
            if request.signals.first:
                raise StoppedError("Stopped while waiting for the run.")
            time.sleep(0.2 if request.store.is_local else 1)
            journal.refresh()


def _take_signals(lines: Iterator[tuple[int, bool]], signals: Signals) -> None:
    for first, signals.at_once in lines:
        signals.first = signal.Signals(first)
    signals.first = signals.first or signal.SIGTERM


def main(arguments: Sequence[str], supervision: Supervision) -> int:
    # Not sys.stdin, whose lock the reading thread would hold when Python exits.
    lines = map(json.loads, os.fdopen(os.dup(0)))
    handed, place = next(lines)
    with Handover.load(handed).taken() as request:
        in_background(partial(_take_signals, lines, request.signals))
        outcome = Outcome.of(partial(_take_part, request, supervision, Place(**place)))
    with suppress(BrokenPipeError):
        os.write(sys.stdout.fileno(), f"\n{to_json(outcome)}\n".encode())
    return 0
