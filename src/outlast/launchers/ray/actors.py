"""Agents as Ray actors."""

import os
import threading
from concurrent.futures import Future
from contextlib import suppress
from typing import Any

import ray

from outlast.errors import InputError
from outlast.job.settings.job import Job
from outlast.launchers.interface import Site
from outlast.launchers.multinode.nodes import Agent, Node, Order, Report
from outlast.launchers.process.spawner import Spawner
from outlast.runs.lease import LEASE_SECONDS
from outlast.storage.records import Json
from outlast.storage.store import open_store
from outlast.system.threads import in_background


class OutlastNode:
    """The actor. Its children outlive `ray.kill`, but see their lifeline close, and exit."""

    def begin(self, url: str, job: Json, variables: dict[str, str]) -> None:
        # Secrets are among them. Ray stores and shows a constructor's arguments, and a runtime environment.
        os.environ.update(variables)
        os.environ.setdefault("OUTLAST_HOST", ray.util.get_node_ip_address())
        settings = Job.model_validate(job)
        self._spawner = Spawner(settings)
        self._agent = Agent(open_store(url), settings, self._spawner, threading.Event())

    def exchange(self, orders: dict[str, Order]) -> Report:
        return self._agent.exchange(orders)

    def close(self) -> None:
        self._agent.close()
        self._spawner.close()


class Actor:
    """An agent that Ray places by `options`, and that adds `variables` to its environment.

    Its node has no report while it waits for room.
    """

    def __init__(self, site: Site, options: Json, variables: dict[str, str], for_one_task: bool = False) -> None:
        self.node, self._site, self._variables, self._for_one_task = Node(), site, variables, for_one_task
        self.node.wake = site.wake
        self.problem: InputError | None = None
        """Why Ray could not start it."""
        self._closing = False
        self._thread = in_background(lambda: self._serve(options))

    @property
    def has_ended(self) -> bool:
        return self._thread.done()

    def close(self) -> Future:
        self._closing = True
        self.node.changed.set()
        return self._thread

    def _serve(self, options: Json) -> None:
        # Older releases of Ray empty CUDA_VISIBLE_DEVICES for an actor that asks for no GPU, unless told not to.
        runtime = options.get("runtime_env", {}) | {"env_vars": {"RAY_ACCEL_ENV_VAR_OVERRIDE_ON_ZERO": "0"}}
        options = options if options["num_gpus"] else options | {"runtime_env": runtime}
        actor = ray.remote(OutlastNode).options(enable_task_events=False, **options).remote()
        try:
            self._exchange_with(actor)
        except (ray.exceptions.RayError, TimeoutError) as error:
            is_setup = isinstance(error, ray.exceptions.RayTaskError | ray.exceptions.RuntimeEnvSetupError)
            if is_setup or getattr(error, "actor_init_failed", False):
                cause = str(error).strip().splitlines()[-1]
                fix = "Every node needs it installed."
                self.problem = InputError(f"Ray could not run outlast on a node: {cause}. {fix}")
        finally:
            self.node.lose()
            with suppress(ray.exceptions.RayError):
                ray.kill(actor)

    def _exchange_with(self, actor: Any) -> None:
        node, job = self.node, self._site.job
        secrets = {name: os.environ[name] for name in job.compute.secrets}
        begun = actor.begin.remote(self._site.store.url, job.model_dump(mode="json"), self._variables | secrets)
        while not ray.wait([begun], timeout=0.2)[0]:
            if self._is_over():
                return
        ray.get(begun)
        while not self._is_over():
            node.changed.clear()
            node.hear(_answer(actor.exchange.remote(node.orders)))
            node.changed.wait(0.1)
        _answer(actor.close.remote())

    def _is_over(self) -> bool:
        was_given_its_task = self.node.changed.is_set() or self.node.report
        return self._closing or bool(self._for_one_task and was_given_its_task and not self.node.orders)


def _answer(call: Any) -> Any:
    """Ray takes a minute to notice a cut link. The wait is counted in slices, so a pause of ours loses no node."""
    for _ in range(int(LEASE_SECONDS)):
        with suppress(ray.exceptions.GetTimeoutError):
            return ray.get(call, timeout=1)
    raise TimeoutError
