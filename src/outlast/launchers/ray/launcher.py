"""Ranks in a placement group on a Ray cluster that is already running. `outlast run` is the supervisor."""

import logging
import math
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
from outlast.launchers.interface import LaunchContext, Launcher, RunRequest, Supervision
from outlast.launchers.multinode.nodes import Node, NodeGroup, place_ranks
from outlast.launchers.ranks import worker_variables
from outlast.launchers.ray.actors import ActorLink
from outlast.launchers.ray.placement import Capacity, Demand, actor_variables, demand_of
from outlast.storage.records import Json
from outlast.system.signals import StoppedError
from outlast.system.threads import in_background

log = logging.getLogger("outlast")
_CONNECT_SECONDS = 30
_WARN_AFTER_SECONDS = 30


def launch(request: RunRequest, supervision: Supervision) -> int:
    """Connect to Ray, refuse a job that the cluster is too small for, supervise the run, and return the exit status."""
    with _connected_to_ray(request):
        with request.job.locating_errors():
            demand = demand_of(request.job.compute, request.job.eval_compute, _live_machines())
        return supervision.supervise(request, lambda site: RayLauncher(site, demand))


@contextmanager
def _connected_to_ray(request: RunRequest) -> Iterator[None]:
    """Be connected to the job's cluster during the `with` block. A connection that the caller has made is kept."""
    if ray.is_initialized():
        yield
        return
    # With no address at all, Ray would start a cluster of its own.
    address = request.job.compute.address or os.environ.get("RAY_ADDRESS") or "auto"
    our_sigterm_handler = signal.getsignal(signal.SIGTERM)
    deadline = time.monotonic() + _CONNECT_SECONDS
    connecting = in_background(lambda: ray.init(address, logging_level=logging.ERROR, log_to_driver=False))
    while not wait([connecting], timeout=0.1).done and time.monotonic() < deadline:
        if request.signals.first:
            raise StoppedError("Stopped while connecting to Ray.")
    if not connecting.done() or connecting.exception():
        cause = str(connecting.exception()).strip() if connecting.done() else f"No answer in {_CONNECT_SECONDS} s."
        problem = f"The Ray cluster at {address} cannot be used. {cause} Set compute.address to its head's HOST:PORT."
        raise request.job.located(InputError(problem, "compute.address"))
    if threading.current_thread() is threading.main_thread():
        signal.signal(signal.SIGTERM, our_sigterm_handler)  # Ray's handler would end the process without a save.
    try:
        yield
    finally:
        ray.shutdown()


def _live_machines() -> list[Capacity]:
    """Return the CPUs and GPUs of each node that is alive, whether or not they are in use."""
    all_resources = [node["Resources"] for node in ray.nodes() if node["Alive"]]
    return [Capacity(int(resources.get("CPU", 0)), int(resources.get("GPU", 0))) for resources in all_resources]


class _Placement:
    """A placement group with one bundle on each node, and an actor in each bundle. It lasts until a node is lost."""

    def __init__(
        self, site: LaunchContext, rank_counts: list[int], bundles: list[Capacity], variables: dict[str, str]
    ) -> None:
        self.rank_counts = rank_counts
        self.bundles = bundles
        self._group = ray.util.placement_group([_ray_bundle(bundle) for bundle in bundles], strategy="STRICT_SPREAD")
        self.actors = [ActorLink(site, self._actor_options(index), variables) for index in range(len(bundles))]
        self.nodes = [actor.node for actor in self.actors]

    @property
    def has_lost_a_node(self) -> bool:
        return any(node.is_lost for node in self.nodes)

    @property
    def is_placed(self) -> bool:
        """Whether Ray has found room for every bundle, and each actor has reported."""
        return all(node.report for node in self.nodes)

    def close(self) -> None:
        wait([actor.close() for actor in self.actors], timeout=5)
        ray.util.remove_placement_group(self._group)

    def _actor_options(self, bundle_index: int) -> Json:
        """Return Ray's options for an actor that takes up the whole of one bundle."""
        strategy = PlacementGroupSchedulingStrategy(self._group, placement_group_bundle_index=bundle_index)
        bundle = self.bundles[bundle_index]
        return {"num_cpus": bundle.cpus, "num_gpus": bundle.gpus, "scheduling_strategy": strategy}


def _ray_bundle(bundle: Capacity) -> dict[str, int]:
    return {"CPU": bundle.cpus, "GPU": bundle.gpus} if bundle.gpus else {"CPU": bundle.cpus}


class RayLauncher(Launcher):
    """Keeps a placement group for the ranks over all attempts, and makes a new one when the cluster changes."""

    def __init__(self, site: LaunchContext, demand: Demand) -> None:
        self._site = site
        self._compute = site.job.compute
        self._demand = demand
        self._placement: _Placement | None = None
        self._eval_actors: dict[ActorLink, Capacity] = {}
        """The actors of evals that have their own `compute`, with what each asks for."""
        self._machines = _live_machines()
        self._machines_read_at = time.monotonic()
        self._too_small_since: float | None = None
        """Since when the cluster has had too few nodes for the job."""
        self._busy_since: float | None = None
        """Since when the placement group has waited for room. It is infinite once the user has been told."""

    def reserve_ranks(self) -> int:
        placement = self._update_placement(may_resize=True)
        if placement.is_placed:
            self._busy_since = None
            return sum(placement.rank_counts)
        if self._busy_since is None:
            self._busy_since = time.monotonic()
        if time.monotonic() - self._busy_since > _WARN_AFTER_SECONDS and not self._too_small_since:
            log.warning("Waiting for the Ray cluster to free room for %d ranks.", sum(placement.rank_counts))
            self._busy_since = math.inf
        return 0

    def start_ranks(self, path: str, count: int) -> NodeGroup:
        assert self._placement
        return NodeGroup(self._site, path, "rank", place_ranks(self._placement.nodes, self._placement.rank_counts))

    def start_worker(self, path: str, role: str, *, label: str, compute: EvalCompute | None) -> NodeGroup:
        """Start a worker beside rank 0, or in an actor of its own if it has its own `compute` and there is room."""
        placement = self._placement or self._update_placement()
        if placement.nodes[0].is_lost:
            placement = self._update_placement()
        node = placement.nodes[0]
        if not compute:
            # Once training is over, a worker beside rank 0 has the CPUs of all that node's ranks.
            threads = self._compute.env.get("OMP_NUM_THREADS", str(placement.bundles[0].cpus))
            return NodeGroup(self._site, path, role, {node: {0: {"OMP_NUM_THREADS": threads}}})
        # On a cluster that has shrunk, an eval must not wait for room which the ranks hold while they wait for it.
        if Capacity(compute.cpus, compute.gpus).fits_beside(placement.bundles, self._machines):
            node = self._start_eval_actor(f"{label}.{path.rpartition('/')[2]}", compute)
        return NodeGroup(self._site, path, role, {node: worker_variables()})

    def retry_waiting_worker(self) -> None:
        """Look at the cluster again, since it may have lost the room that the worker is waiting for."""
        self._update_placement()

    def close(self) -> None:
        closing_evals = [actor.close() for actor in self._eval_actors]
        if self._placement:
            self._placement.close()
        wait(closing_evals, timeout=5)

    def _start_eval_actor(self, name: str, compute: EvalCompute) -> Node:
        """Ask Ray for an actor outside the placement group, for one eval, and return its node."""
        options: Json = {"name": name, "num_cpus": compute.cpus, "num_gpus": compute.gpus}
        if compute.image:
            options["runtime_env"] = {"image_uri": compute.image}
        variables = actor_variables(self._compute, compute.cpus, compute.gpus, self._machines)
        actor = ActorLink(self._site, options, variables, for_one_task=True)
        self._eval_actors[actor] = Capacity(compute.cpus, compute.gpus)
        return actor.node

    def _update_placement(self, may_resize: bool = False) -> _Placement:
        """Return the placement group, after making a new one if it has lost a node or no longer suits the cluster.

        A group whose actors are all running is changed for one of another size only if `may_resize`, which is so
        between attempts.
        """
        self._raise_setup_errors()
        placement = self._placement
        is_intact = placement is not None and not placement.has_lost_a_node
        if not is_intact or time.monotonic() - self._machines_read_at > 1:
            self._machines = _live_machines()
            self._machines_read_at = time.monotonic()
        if placement is None or not is_intact:
            placement = self._replace_placement(self._rank_counts_to_ask_for())
        elif may_resize or not placement.is_placed:
            rank_counts = self._rank_counts_to_ask_for()
            if rank_counts != placement.rank_counts:
                placement = self._replace_placement(rank_counts)
        self._give_up_evals_without_room(placement)
        return placement

    def _raise_setup_errors(self) -> None:
        """Raise InputError if Ray has been unable to run our code in any actor."""
        rank_actors = self._placement.actors if self._placement else []
        for actor in (*self._eval_actors, *rank_actors):
            if actor.setup_error:
                raise actor.setup_error

    def _replace_placement(self, rank_counts: list[int]) -> _Placement:
        """Close any placement group that there is, and ask for one with these numbers of ranks on its nodes."""
        if self._placement:
            self._placement.close()
        bundles = [self._demand.bundle(count) for count in rank_counts]
        variables = actor_variables(self._compute, self._demand.threads, bundles[0].gpus, self._machines)
        self._placement = _Placement(self._site, rank_counts, bundles, variables)
        self.has_spare_device = bundles[0].gpus > rank_counts[0]
        return self._placement

    def _give_up_evals_without_room(self, placement: _Placement) -> None:
        """Close each eval's actor that has not started, and that no longer fits in the cluster beside the ranks."""
        self._eval_actors = {actor: need for actor, need in self._eval_actors.items() if not actor.has_ended}
        for actor, need in self._eval_actors.items():
            if not actor.node.report and not need.fits_beside(placement.bundles, self._machines):
                actor.close()

    def _rank_counts_to_ask_for(self) -> list[int]:
        """Return the number of ranks for each node: as many as the cluster can hold now, if those are enough.

        If they are too few, return the job's full size, since an autoscaler adds nodes for a group that is waiting.
        Raise InputError once the cluster has been too small for `compute.setup_timeout`.
        """
        demand = self._demand
        rank_counts = demand.rank_counts(self._machines)
        if sum(rank_counts) >= demand.min_ranks:
            self._too_small_since = None
            return rank_counts
        limit = self._compute.setup_timeout
        problem = f"The Ray cluster has lost a node, and has room for {sum(rank_counts)} of {demand.ranks} ranks."
        if not self._too_small_since:
            log.warning("%s Waiting up to %s for another.", problem, limit)
            self._too_small_since = time.monotonic()
        if time.monotonic() - self._too_small_since > limit.amount:
            raise InputError(f"{problem} None came in {limit} (compute.setup_timeout). Set compute.min_ranks.")
        return demand.full_rank_counts
