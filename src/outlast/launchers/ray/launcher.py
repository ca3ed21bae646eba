"""Ranks in a placement group on a Ray cluster that is already running. `outlast run` is the supervisor."""

import logging
import os
import signal
import threading
import time
from collections.abc import Iterator
from concurrent.futures import wait
from contextlib import contextmanager

import ray
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from outlast.errors import InputError
from outlast.job.settings.evals import EvalCompute
from outlast.launchers.interface import Launcher, Request, Site, Supervision
from outlast.launchers.multinode.nodes import NodeGroup, place_ranks
from outlast.launchers.ray.actors import Actor
from outlast.launchers.ray.placement import Demand, Machine, actor_variables
from outlast.storage.records import Json
from outlast.system.signals import StoppedError
from outlast.system.threads import in_background

log = logging.getLogger("outlast")
_CONNECT_SECONDS = 30


def launch(request: Request, supervision: Supervision) -> int:
    with _connected(request):
        with request.job.locating():
            demand = Demand.of(request.job.compute, request.job.eval_compute, _machines())
        return supervision.supervise(request, lambda site: RayLauncher(site, demand))


@contextmanager
def _connected(request: Request) -> Iterator[None]:
    if ray.is_initialized():
        yield
        return
    # With no address Ray would start a cluster of its own.
    address = request.job.compute.address or os.environ.get("RAY_ADDRESS") or "auto"
    handler, deadline = signal.getsignal(signal.SIGTERM), time.monotonic() + _CONNECT_SECONDS
    connecting = in_background(lambda: ray.init(address, logging_level=logging.ERROR, log_to_driver=False))
    while not wait([connecting], timeout=0.1).done and time.monotonic() < deadline:
        if request.signals.first:
            raise StoppedError("Stopped while connecting to Ray.")
    if not connecting.done() or connecting.exception():
        cause = str(connecting.exception()).strip() if connecting.done() else f"No answer in {_CONNECT_SECONDS} s."
        problem = f"The Ray cluster at {address} cannot be used. {cause} Set compute.address to its head's HOST:PORT."
        raise request.job.located(InputError(problem, "compute.address"))
    if threading.current_thread() is threading.main_thread():
        signal.signal(signal.SIGTERM, handler)  # Ray's own would end the process without a save.
    try:
        yield
    finally:
        ray.shutdown()


def _machines() -> list[Machine]:
    alive = (node["Resources"] for node in ray.nodes() if node["Alive"])
    return [Machine(int(has.get("CPU", 0)), int(has.get("GPU", 0))) for has in alive]


class _Placement:
    """A placement group with an actor in each bundle, one bundle a node. It lasts over attempts, until one is lost."""

    def __init__(self, site: Site, counts: list[int], bundles: list[Machine], variables: dict[str, str]) -> None:
        self.counts, self.bundles = counts, bundles
        shapes = [{"CPU": bundle.cpus} | ({"GPU": bundle.gpus} if bundle.gpus else {}) for bundle in bundles]
        self._group = ray.util.placement_group(shapes, strategy="STRICT_SPREAD")
        self.actors = [Actor(site, self._options(index), variables) for index in range(len(bundles))]
        self.nodes = [actor.node for actor in self.actors]

    def _options(self, index: int) -> Json:
        place = PlacementGroupSchedulingStrategy(self._group, placement_group_bundle_index=index)
        bundle = self.bundles[index]
        return {"num_cpus": bundle.cpus, "num_gpus": bundle.gpus, "scheduling_strategy": place}

    def close(self) -> None:
        wait([actor.close() for actor in self.actors], timeout=5)
        ray.util.remove_placement_group(self._group)


class RayLauncher(Launcher):
    def __init__(self, site: Site, demand: Demand) -> None:
        self._site, self._compute, self._demand = site, site.job.compute, demand
        self._placed: _Placement | None = None
        self._evals: dict[Actor, Machine] = {}
        self._machines, self._looked = _machines(), time.monotonic()
        self._short_since: float | None = None
        self._waiting_since: float | None = None

    def reserve_ranks(self) -> int:
        placed = self._keep_up(may_grow=True)
        if all(node.report for node in placed.nodes):
            self._waiting_since = None
            return sum(placed.counts)
        self._waiting_since = self._waiting_since or time.monotonic()
        if time.monotonic() - self._waiting_since > 30 and not self._short_since:
            log.warning("Waiting for the Ray cluster to free room for %d ranks.", sum(placed.counts))
            self._waiting_since = float("inf")
        return 0

    def start_ranks(self, path: str, count: int) -> NodeGroup:
        assert self._placed
        return NodeGroup(self._site, path, "rank", place_ranks(self._placed.nodes, self._placed.counts))

    def start_worker(self, path: str, role: str, *, label: str, compute: EvalCompute | None) -> NodeGroup:
        placed = self._placed or self._keep_up()
        if any(node.is_lost for node in placed.nodes[:1]):
            placed = self._keep_up()
        node, need = placed.nodes[0], compute and Machine(compute.cpus, compute.gpus)
        # Once training is over, a worker beside rank 0 has the CPUs of all that node's ranks.
        threads = self._compute.env.get("OMP_NUM_THREADS", str(placed.bundles[0].cpus))
        added = {} if need else {"OMP_NUM_THREADS": threads}
        # On a cluster that has shrunk, an eval must not wait for room which the ranks hold while they wait for it.
        if compute and need and need.fits_beside(placed.bundles, self._machines):
            options = {"name": f"{label}.{path.rpartition('/')[2]}", "num_cpus": need.cpus, "num_gpus": need.gpus}
            image = {"runtime_env": {"image_uri": compute.image}} if compute.image else {}
            variables = actor_variables(self._compute, need.cpus, need.gpus, self._machines)
            actor = Actor(self._site, options | image, variables, for_one_task=True)
            self._evals[actor], node = need, actor.node
        return NodeGroup(self._site, path, role, {node: {0: added}})

    def tend_waiting_worker(self) -> None:
        """The cluster can lose the room that it waits for."""
        self._keep_up()

    def close(self) -> None:
        closing = [actor.close() for actor in self._evals]
        if self._placed:
            self._placed.close()
        wait(closing, timeout=5)

    def _keep_up(self, may_grow: bool = False) -> _Placement:
        """The placement group, made anew if it has lost a node, or does not suit the cluster as it is now."""
        placed = self._placed
        for actor in (*self._evals, *(placed.actors if placed else ())):
            if actor.problem:
                raise actor.problem
        is_whole = placed and not any(node.is_lost for node in placed.nodes)
        if not is_whole or time.monotonic() - self._looked > 1:
            self._machines, self._looked = _machines(), time.monotonic()
        is_placed = placed and is_whole and all(node.report for node in placed.nodes)
        if not (is_placed and not may_grow):
            counts = self._counts()
            if not placed or not is_whole or counts != placed.counts:
                if placed:
                    placed.close()
                bundles = [self._demand.bundle(count) for count in counts]
                variables = actor_variables(self._compute, self._demand.threads, bundles[0].gpus, self._machines)
                placed = self._placed = _Placement(self._site, counts, bundles, variables)
                self.has_spare_device = bundles[0].gpus > counts[0]
        assert placed
        self._evals = {actor: need for actor, need in self._evals.items() if not actor.has_ended}
        for actor, need in self._evals.items():
            if not actor.node.report and not need.fits_beside(placed.bundles, self._machines):
                actor.close()
        return placed

    def _counts(self) -> list[int]:
        """With too few nodes left, all that was first asked for: an autoscaler answers a group that is waiting."""
        demand, limit = self._demand, self._compute.setup_timeout
        if sum(counts := demand.counts(self._machines)) >= demand.fewest:
            self._short_since = None
            return counts
        problem = f"The Ray cluster has lost a node, and has room for {sum(counts)} of {demand.ranks} ranks."
        if not self._short_since:
            log.warning("%s Waiting up to %s for another.", problem, limit)
            self._short_since = time.monotonic()
        if time.monotonic() - self._short_since > limit.amount:
            raise InputError(f"{problem} None came in {limit} (compute.setup_timeout). Set compute.min_ranks.")
        return demand.full_counts
