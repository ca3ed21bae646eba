"""Running a function in a thread that ends with the process."""

import threading
from collections.abc import Callable
from concurrent.futures import Future


def in_background(function: Callable[[], object]) -> Future:
    """Call `function` in a daemon thread, and return a future for its result or its exception.

    Unlike an executor's thread, a daemon thread cannot keep the process from exiting.
    """
    future: Future = Future()

    def run() -> None:
        try:
            future.set_result(function())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return future
