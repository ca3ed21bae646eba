"""Running a node's `Agent` as a Ray actor."""

import os
import threading
from concurrent.futures import Future
from contextlib import suppress
from typing import Any

import ray

from outlast.errors import InputError
from outlast.job.settings.job import Job
from outlast.launchers.credentials import secret_variables
from outlast.launchers.interface import LaunchContext
from outlast.launchers.multinode.nodes import Agent, Node, Order, Report
from outlast.launchers.process.spawner import Spawner
from outlast.runs.lease import LEASE_SECONDS
from outlast.storage.records import Json
from outlast.storage.store import open_store
from outlast.system.threads import in_background


class OutlastNode:
    """The actor, as Ray runs it on a node. Its children outlive `ray.kill`, but see their lifeline close, and exit."""

    def begin(self, run_url: str, job_settings: Json, variables: dict[str, str]) -> None:
        """Add `variables` to this process's environment, and make the agent.

        Secrets are among the variables. They come this way because Ray stores and shows both a constructor's arguments
        and a runtime environment.
        """
        os.environ.update(variables)
        os.environ.setdefault("OUTLAST_HOST", ray.util.get_node_ip_address())
        job = Job.model_validate(job_settings)
        self._spawner = Spawner(job)
        self._agent = Agent(open_store(run_url), job, self._spawner, threading.Event())

    def exchange(self, orders: dict[str, Order]) -> Report:
        return self._agent.exchange(orders)

    def close(self) -> None:
        self._agent.close()
        self._spawner.close()


class ActorLink:
    """The supervisor's end of one actor. A thread starts the actor, and carries orders and reports for `node`.

    The node has no report while the actor waits for room in the cluster.
    """

    def __init__(
        self, site: LaunchContext, options: Json, variables: dict[str, str], for_one_task: bool = False
    ) -> None:
        """Ask Ray for an actor with these `options`. With `for_one_task`, the actor ends when its first task does."""
        self.node = Node()
        self.node.wake_supervisor = site.wake
        self.setup_error: InputError | None = None
        """Why Ray could not run our code in the actor, if it could not."""
        self._site = site
        self._variables = variables
        self._for_one_task = for_one_task
        self._is_closing = False
        self._thread = in_background(lambda: self._run_actor(options))

    @property
    def has_ended(self) -> bool:
        return self._thread.done()

    def close(self) -> Future:
        """Ask the actor to end, and return a future that is done once it has."""
        self._is_closing = True
        self.node.orders_changed.set()
        return self._thread

    def _run_actor(self, options: Json) -> None:
        """Run the actor until it is closed or fails. Then mark the node lost, and kill the actor."""
        if not options["num_gpus"]:
            # Older releases of Ray hide every GPU from an actor that asks for none, unless they are told not to.
            keep_gpus_visible = {"env_vars": {"RAY_ACCEL_ENV_VAR_OVERRIDE_ON_ZERO": "0"}}
            options = options | {"runtime_env": options.get("runtime_env", {}) | keep_gpus_visible}
        actor = ray.remote(OutlastNode).options(enable_task_events=False, **options).remote()
        try:
            self._exchange_with(actor)
        except (ray.exceptions.RayError, TimeoutError) as error:
            is_our_code_failing = isinstance(error, ray.exceptions.RayTaskError | ray.exceptions.RuntimeEnvSetupError)
            if is_our_code_failing or getattr(error, "actor_init_failed", False):
                cause = str(error).strip().splitlines()[-1]
                fix = "Every node needs it installed."
                self.setup_error = InputError(f"Ray could not run outlast on a node: {cause}. {fix}")
        finally:
            self.node.mark_lost()
            with suppress(ray.exceptions.RayError):
                ray.kill(actor)

    def _exchange_with(self, actor: "ray.actor.ActorHandle") -> None:
        """Wait for the actor to be placed, and pass it the node's orders ten times a second until it should end."""
        node = self.node
        job = self._site.job
        secrets = secret_variables(job, job.compute.secrets)
        beginning = actor.begin.remote(self._site.store.url, job.model_dump(mode="json"), self._variables | secrets)
        while not ray.wait([beginning], timeout=0.2)[0]:
            if self._should_end():
                return
        ray.get(beginning)
        while not self._should_end():
            node.orders_changed.clear()
            node.receive(_result_within_lease(actor.exchange.remote(node.orders)))
            node.orders_changed.wait(0.1)
        _result_within_lease(actor.close.remote())

    def _should_end(self) -> bool:
        """Return whether the link has been closed, or the actor's only task has been given to it and taken back."""
        if self._is_closing:
            return True
        was_given_its_task = self.node.orders_changed.is_set() or self.node.report is not None
        return self._for_one_task and was_given_its_task and not self.node.orders


def _result_within_lease(call: "ray.ObjectRef") -> Any:
    """Return the result of a call to an actor, or raise TimeoutError after `LEASE_SECONDS`.

    Ray itself takes a minute to notice a cut link. The wait is counted in slices of a second, so that a pause of our
    own process does not lose a node.
    """
    for _ in range(int(LEASE_SECONDS)):
        with suppress(ray.exceptions.GetTimeoutError):
            return ray.get(call, timeout=1)
    raise TimeoutError
