"""Timing our matmul against torch's and oneDNN's, once for each machine and version of either."""

import platform
import time
from collections.abc import Callable
from functools import partial
from statistics import median

import torch

from outlast.devices.hardware import processor_name
from outlast.kernels.cpu.matmul import matmul, weight_gradient
from outlast.kernels.cpu.native import build
from outlast.storage.cache import remembered

NARROWEST = 256
"""A narrower model spends too little of its time in matmuls for the choice to matter."""
# Timings drift, and the earlier library is kept unless a later one is ahead by this much.
_MARGIN, _ROUNDS = 1.05, 5
# In bf16 a step costs torch more than these trials show: it generates code for each new number of tokens, and an
# adapter is a second matmul. Where the two tied here, on AMX, LoRA steps were 1.4 times as fast with ours.
_BF16_MARGIN = 1.3


def fastest_matmuls(dtype: torch.dtype, width: int) -> str:
    """The fields of `MatmulLibraries`, with spaces between."""
    if width < NARROWEST:
        return ""
    machine = [platform.node(), processor_name(), torch.get_num_threads(), torch.__version__, build(dtype)]
    margin = _MARGIN if dtype == torch.float32 else _BF16_MARGIN
    return remembered("matmuls", machine, lambda: " ".join(fastest(each, margin) for each in seconds_of_each(dtype)))


def fastest(seconds: dict[str, float], margin: float) -> str:
    return next(by for by, taken in seconds.items() if taken <= margin * min(seconds.values()))


def seconds_of_each(dtype: torch.dtype) -> list[dict[str, float]]:
    """For each kind of matmul, each library's median time on the two shapes of an MLP."""
    # In bf16, torch itself calls oneDNN.
    libraries = ["own", "torch"] + ["onednn"] * (dtype == torch.float32 and torch.backends.mkldnn.is_available())
    narrow, wide = (torch.full((768, width), 0.37, dtype=dtype) for width in (640, 1792))
    up, down = (torch.full(shape, 0.37, dtype=dtype) for shape in ((1792, 640), (640, 1792)))
    kinds: list[list[Callable[..., object]]] = [
        [partial(matmul, narrow, up.T), partial(matmul, wide, down.T)],
        [partial(matmul, wide, up), partial(matmul, narrow, down)],
        [partial(weight_gradient, wide, narrow), partial(weight_gradient, narrow, wide)],
    ]
    rounds = [[{by: _seconds(calls, by) for by in libraries} for calls in kinds] for _ in range(_ROUNDS)]
    return [{by: median(each[by] for each in kind) for by in libraries} for kind in zip(*rounds, strict=True)]


def _seconds(calls: list[Callable[..., object]], by: str) -> float:
    began = time.perf_counter()
    for each in calls:
        each(by=by)
    return time.perf_counter() - began
