"""Finding out whether a kernel works on this machine, by running it."""

from collections.abc import Callable

import torch
from torch import Tensor

from outlast.models.configs import first_line


def failure_of(trial: Callable[[], Tensor]) -> str | None:
    """Call `trial` and run the backward pass of its result. Return what went wrong in one line, or None."""
    try:
        with torch.enable_grad():
            total = trial().float().sum()
            total.backward()
        return "its result is not a number" if total.isnan() else None
    except torch.OutOfMemoryError:
        raise  # That says nothing of the kernel, and the run has its own way to recover from it.
    except Exception as error:  # Compilers and drivers raise errors of every type.
        return f"{type(error).__name__}: {first_line(error)}"
