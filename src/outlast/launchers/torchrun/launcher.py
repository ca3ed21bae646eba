"""Joining the processes that a platform has started into one run. The first supervises, and the others follow it.

torchrun kills its workers' process groups 30 s after a signal, and a save may take longer. So the process that the
platform started only passes signals on (`launch`). The work is done by a child in a session of its own (`main`), which
takes the death of its parent as one more signal to save and stop.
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
from typing import IO

from outlast.errors import InputError, OutlastError
from outlast.job.settings.evals import EvalCompute
from outlast.launchers import handover
from outlast.launchers.handover import Handover, Outcome, wait_for_previous_supervisor
from outlast.launchers.interface import LaunchContext, Launcher, RunRequest, Supervision
from outlast.launchers.multinode.follower import follow_leader
from outlast.launchers.multinode.leader import Leader
from outlast.launchers.multinode.nodes import Node, NodeGroup
from outlast.launchers.ranks import RankVariables, worker_variables
from outlast.launchers.torchrun import places
from outlast.launchers.torchrun.places import Place, PlatformProcess
from outlast.storage.store import to_json
from outlast.system.signals import Signals
from outlast.system.threads import in_background

log = logging.getLogger("outlast")
START_SKEW_SECONDS = 60
"""Even a run that ends at once waits this long for the platform's processes, so that each exits with its status."""
_WARN_AFTER_SECONDS = 20


def launch(request: RunRequest, supervision: Supervision) -> int:
    """Hand the request to a child process, pass stop signals on to it, and return its exit status or raise its error.

    The child reads the request and then the signals as lines of JSON, and prints its outcome as its last line.
    """
    place = places.read_place(os.environ)
    with request.job.locating_errors():
        places.check_ranks(place, request.job.compute.ranks)
    with subprocess.Popen(
        handover.command("platform"),
        env=places.environment_for_children(os.environ),
        start_new_session=True,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        bufsize=0,
    ) as child:
        assert child.stdin and child.stdout
        output = in_background(child.stdout.read)
        with suppress(BrokenPipeError):
            child.stdin.write(to_json([Handover.from_request(request), place]).encode() + b"\n")
            _send_signals(request.signals, child, child.stdin)
        if child.wait():
            raise OutlastError(f"The process of rank {place.index} died with status {child.returncode}.")
        last_line = output.result().splitlines()[-1]
        return Outcome.load(json.loads(last_line)).result()


def main(arguments: Sequence[str], supervision: Supervision) -> int:
    """Be the child that `launch` starts: take part in the run, and print the outcome for the parent."""
    # This is not sys.stdin, whose lock the reading thread would still hold when Python exits.
    from_parent = map(json.loads, os.fdopen(os.dup(0)))
    saved_handover, saved_place = next(from_parent)
    with Handover.load(saved_handover).open_request() as request:
        in_background(partial(_receive_signals, from_parent, request.signals))
        outcome = Outcome.capture(partial(_lead_or_follow, request, supervision, Place(**saved_place)))
    with suppress(BrokenPipeError):
        os.write(sys.stdout.fileno(), f"\n{to_json(outcome)}\n".encode())
    return 0


def _send_signals(signals: Signals, child: subprocess.Popen[bytes], to_child: IO[bytes]) -> None:
    """Until the child exits, send it a line whenever our record of stop signals changes."""
    sent: tuple[int | None, bool] = (None, False)
    while child.poll() is None:
        current = (signals.first, signals.at_once)
        if current != sent:
            to_child.write(json.dumps(current).encode() + b"\n")
            sent = current
        time.sleep(0.05)


def _receive_signals(from_parent: Iterator[tuple[int, bool]], signals: Signals) -> None:
    """Copy the parent's stop signals into `signals`. The input ends if the parent dies, which is a stop too."""
    for first, at_once in from_parent:
        signals.at_once = at_once
        signals.first = signal.Signals(first)
    if not signals.first:
        signals.first = signal.SIGTERM


def _lead_or_follow(request: RunRequest, supervision: Supervision, place: Place) -> int:
    """Supervise the run if this is the platform's first process, or else run ranks for it. Return the exit status."""
    journal = supervision.open_journal(request.store)
    if place.index != 0:
        return follow_leader(request, place.index, place.count, asdict(place)).result()
    leader = Leader(request, place.count, asdict(place))
    all_started_by = time.monotonic() + START_SKEW_SECONDS

    def supervise() -> int:
        wait_for_previous_supervisor(request, journal)
        return supervision.supervise(request, partial(PlatformLauncher, leader, place.count))

    outcome = Outcome.capture(supervise)
    leader.close(outcome, wait_for_latecomers_seconds=all_started_by - time.monotonic())
    return outcome.result()


class PlatformLauncher(Launcher):
    """Runs ranks in the processes that the platform started, and workers beside the supervisor.

    It does not close its `Leader`, which must live on to tell the other processes the exit status.
    """

    def __init__(self, leader: Leader, process_count: int, site: LaunchContext) -> None:
        self._leader = leader
        self._process_count = process_count
        self._site = site
        self._placement: dict[Node, RankVariables] = {}
        self._waiting_since: float | None = None
        self._has_warned = False

    def reserve_ranks(self) -> int:
        nodes = self._leader.nodes()
        if missing := [index for index in range(self._process_count) if index not in nodes]:
            self._note_missing(missing)
            return 0
        self._waiting_since = None
        self._has_warned = False
        reports = [node.report for node in nodes.values() if node.report]
        processes = [PlatformProcess(Place(**(report.place or {})), report.host, report.gpus) for report in reports]
        variables = places.assign_ranks(processes, self._site.job.compute.ranks)
        self._placement = dict(zip(nodes.values(), variables, strict=True))
        return sum(len(ranks) for ranks in variables)

    def start_ranks(self, path: str, count: int) -> NodeGroup:
        return NodeGroup(self._site, path, "rank", self._placement)

    def start_worker(self, path: str, role: str, *, label: str, compute: EvalCompute | None) -> NodeGroup:
        return NodeGroup(self._site, path, role, {self._leader.own_node: worker_variables()})

    def _note_missing(self, missing: list[int]) -> None:
        """Warn once about processes that have not joined, and raise InputError after `compute.hang_timeout`."""
        if self._waiting_since is None:
            self._waiting_since = time.monotonic()
        waited = time.monotonic() - self._waiting_since
        limit = self._site.job.compute.hang_timeout
        problem = f"No word from rank {', '.join(map(str, missing))} in {self._site.store.url}"
        if waited > limit.amount + self._site.store.stale_seconds():
            raise InputError(
                f"{problem} for {limit} (compute.hang_timeout). Either it is not running, or its machine does not see "
                "the run folder. Use a shared file system or an s3:// URL."
            )
        if waited > _WARN_AFTER_SECONDS and not self._has_warned:
            log.warning("%s so far. Waiting for up to %s.", problem, limit)
            self._has_warned = True
