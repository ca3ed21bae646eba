"""The one thread that uses the models. It steps the engines, and takes new work between their steps."""

import asyncio
import logging
import threading
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import AbstractContextManager
from queue import SimpleQueue
from typing import TypeVar

from outlast.devices.failures import is_out_of_memory
from outlast.inference.engine import Engine
from outlast.inference.pending import PendingCompletion

log = logging.getLogger("outlast")
Result = TypeVar("Result")
OnFailure = Callable[[], None]


class EngineThread:
    """Runs from its creation until `stop`. Any thread may call its methods."""

    def __init__(self, context: AbstractContextManager[object]) -> None:
        """The thread does all its work within `context`."""
        self._tasks: SimpleQueue[Callable[[], None] | None] = SimpleQueue()
        self._busy_engines: list[Engine] = []
        self._on_failure: dict[PendingCompletion, OnFailure] = {}
        self._thread = threading.Thread(target=self._run, args=(context,), name="outlast engine", daemon=True)
        self._thread.start()

    def call(self, function: Callable[[], Result]) -> Future[Result]:
        """Run a function between two steps."""
        future: Future[Result] = Future()

        def task() -> None:
            if future.set_running_or_notify_cancel():
                try:
                    future.set_result(function())
                except Exception as error:
                    future.set_exception(error)

        self._tasks.put(task)
        return future

    async def submit(self, engine: Engine, completion: PendingCompletion, on_failure: OnFailure) -> None:
        """Give a request to an engine. `on_failure` is called if a step fails while the request is in it."""

        def add() -> None:
            engine.add(completion)
            self._on_failure[completion] = on_failure
            if engine not in self._busy_engines:
                self._busy_engines.append(engine)

        await asyncio.wrap_future(self.call(add))

    def stop(self) -> None:
        self._tasks.put(None)
        self._thread.join()

    def _run(self, context: AbstractContextManager[object]) -> None:
        with context:
            while self._run_tasks():
                for engine in self._busy_engines:
                    self._step(engine)
                self._busy_engines = [engine for engine in self._busy_engines if not engine.is_idle]
                self._on_failure = {each: call for each, call in self._on_failure.items() if not each.is_finished}

    def _run_tasks(self) -> bool:
        """Run the tasks that are there, and wait for more while no engine has work. Returns False at `stop`."""
        while not self._busy_engines or not self._tasks.empty():
            task = self._tasks.get()
            if task is None:
                return False
            task()
            del task  # It may hold the last reference to a model that has been replaced.
        return True

    def _step(self, engine: Engine) -> None:
        try:
            engine.step()
        except Exception as error:
            dropped = engine.reset()
            log.exception("Generating failed for %d requests.", len(dropped))
            if is_out_of_memory(error):
                engine.batch_size = max(1, len(dropped) // 2)
            for completion in dropped:
                if not completion.is_finished:
                    self._on_failure.pop(completion)()
