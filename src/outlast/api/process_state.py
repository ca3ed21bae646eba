"""Working with models in the caller's own process, such as a notebook's, and leaving that process as it was.

The packages below were written for a process of their own: they seed the global generators, enter the job's folder and
import the user's modules. Every public function that calls them does so inside `in_callers_process`.
"""

import logging
import os
import random
import sys
from collections import Counter
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, chdir, contextmanager
from pathlib import Path

from outlast.api.display import Display, is_in_notebook
from outlast.runs.journal.fallbacks import Fallback
from outlast.system.progress import reported_to
from outlast.text import strip_control_characters


class CellInterrupted(KeyboardInterrupt):
    """Ends a notebook's cell after an interrupt has stopped its work, so that the cells after it do not run."""

    def _render_traceback_(self) -> list[str]:
        """Return what IPython shows in place of a traceback."""
        return [strip_control_characters(str(self))]


@contextmanager
def interrupt_without_traceback() -> Iterator[None]:
    """In a notebook, show an interrupt of the block as one line."""
    try:
        yield
    except KeyboardInterrupt as interrupt:
        if is_in_notebook() and not isinstance(interrupt, CellInterrupted):
            raise CellInterrupted("Interrupted.") from None
        raise


@contextmanager
def in_callers_process(display: Display) -> Iterator[None]:
    """Send the block's progress to `display`, and undo its changes to the state that the whole process shares."""
    with ExitStack() as stack:
        stack.enter_context(interrupt_without_traceback())
        stack.enter_context(reported_to(display.progress))
        stack.enter_context(chdir(Path.cwd()))
        # These three come before torch and transformers, whose first import changes them too.
        stack.enter_context(_restoring_environment())
        stack.enter_context(_restoring_import_path())
        stack.enter_context(_restoring_loggers())
        stack.enter_context(_restoring_rng_state())
        stack.enter_context(_default_torch_modes())
        stack.enter_context(kernels_of_a_worker())
        stack.enter_context(_restoring_progress_bars())
        yield


@contextmanager
def _restoring_environment() -> Iterator[None]:
    before = dict(os.environ)
    try:
        yield
    finally:
        for name in os.environ.keys() - before.keys():
            del os.environ[name]
        for name, value in before.items():
            if os.environ.get(name) != value:
                os.environ[name] = value


@contextmanager
def _restoring_import_path() -> Iterator[None]:
    """Restore `sys.path`, and forget the user's files that the block imported, so the next call sees their edits."""
    path_before = list(sys.path)
    modules_before = set(sys.modules)
    try:
        yield
    finally:
        added_folders = {Path(folder) for folder in Counter(sys.path) - Counter(path_before)}
        sys.path[:] = path_before
        for name in sys.modules.keys() - modules_before:
            if added_folders and _is_file_in(name, added_folders):
                del sys.modules[name]


def _is_file_in(module_name: str, folders: set[Path]) -> bool:
    """Return whether an imported module is a single Python file that lies directly in one of the folders."""
    if "." in module_name:
        return False
    file = getattr(sys.modules[module_name], "__file__", None)
    return isinstance(file, str) and file.endswith(".py") and Path(file).parent in folders


@contextmanager
def _restoring_loggers() -> Iterator[None]:
    """Restore the root logger's handlers, and the level and filters of every logger that exists already."""
    root = logging.getLogger()
    root_handlers = list(root.handlers)
    named = [logger for logger in root.manager.loggerDict.copy().values() if isinstance(logger, logging.Logger)]
    before = [(logger, logger.level, list(logger.filters)) for logger in (root, *named)]
    try:
        yield
    finally:
        root.handlers[:] = root_handlers
        for logger, level, filters in before:
            logger.filters[:] = filters
            if logger.level != level:
                logger.setLevel(level)


@contextmanager
def _restoring_rng_state() -> Iterator[None]:
    """Restore the global generators of Python, NumPy and torch, including each GPU's."""
    python_state = random.getstate()
    import numpy as np

    numpy_state = np.random.get_state()
    import torch

    from outlast.devices.gpus import usable_gpu_count

    try:
        with torch.random.fork_rng(devices=range(usable_gpu_count())):
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)


@contextmanager
def _default_torch_modes() -> Iterator[None]:
    """Give the block the grad mode and default dtype of a new process, so that it computes what the command does."""
    import torch

    default_dtype = torch.get_default_dtype()
    torch.set_default_dtype(torch.float32)
    try:
        with torch.inference_mode(False), torch.enable_grad():
            yield
    finally:
        torch.set_default_dtype(default_dtype)


def kernels_of_a_worker() -> AbstractContextManager[None]:
    """Return a context with the kernels that a run's evals use, except that it refuses no operation."""
    from outlast.devices.hardware import default_device
    from outlast.devices.reproducibility import dependable_kernels

    return dependable_kernels(default_device(), "auto", [Fallback.DETERMINISM])


@contextmanager
def _restoring_progress_bars() -> Iterator[None]:
    """Loading a model turns off the progress bars of transformers and the hub. Turn on again those that were on."""
    from huggingface_hub import utils as hub_utils
    from transformers.utils import logging as transformers_logging

    were_on = transformers_logging.is_progress_bar_enabled()
    were_off_in_hub = hub_utils.are_progress_bars_disabled()
    try:
        yield
    finally:
        if were_on and not transformers_logging.is_progress_bar_enabled():
            transformers_logging.enable_progress_bar()
        if were_off_in_hub and not hub_utils.are_progress_bars_disabled():
            hub_utils.disable_progress_bars()
        elif not were_off_in_hub and hub_utils.are_progress_bars_disabled():
            hub_utils.enable_progress_bars()
