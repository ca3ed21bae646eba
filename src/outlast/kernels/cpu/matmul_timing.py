"""Timing our matmul against torch's and oneDNN's, once for each machine and each version of torch or of our kernels."""

import platform
import time
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from statistics import median

import torch

from outlast.devices.hardware import processor_name
from outlast.kernels.cpu.matmul import matmul, weight_gradient
from outlast.kernels.cpu.native import compiler_flags, source_texts
from outlast.storage.cache import cached_text

MIN_TIMED_WIDTH = 256
"""The least width of a model that is worth timing for. A narrower one spends too little of its time in matmuls."""
_ROUNDS = 5
# Timings drift, so an earlier library is kept unless a later one is ahead by this factor.
_FP32_MARGIN = 1.05
# In bf16 a step costs torch more than these timings show: it generates code for each new number of tokens, and an
# adapter is a second matmul. Where the two tied here, on AMX, LoRA steps were 1.4 times as fast with our kernel.
_BF16_MARGIN = 1.3


def fastest_matmuls(dtype: torch.dtype, width: int) -> str:
    """Return the fastest library for each field of `MatmulLibraries`, with spaces between, for a model of that width.

    The answer is kept in the machine's cache. For a narrow model it is empty, which stands for our own kernel.
    """
    if width < MIN_TIMED_WIDTH:
        return ""
    margin = _FP32_MARGIN if dtype == torch.float32 else _BF16_MARGIN

    def time_and_choose() -> str:
        return " ".join(_first_near_the_fastest(seconds, margin) for seconds in time_libraries(dtype))

    machine = [platform.node(), processor_name(), torch.get_num_threads()]
    versions = [torch.__version__, compiler_flags(dtype), source_texts()]
    return cached_text("matmuls", machine + versions, time_and_choose)


def _first_near_the_fastest(seconds_by_library: dict[str, float], margin: float) -> str:
    """Return the first library that takes at most `margin` times as long as the fastest."""
    limit = margin * min(seconds_by_library.values())
    return next(library for library, seconds in seconds_by_library.items() if seconds <= limit)


def time_libraries(dtype: torch.dtype) -> list[dict[str, float]]:
    """Time the matmuls of an MLP. Return, for each field of `MatmulLibraries`, each library's median seconds."""
    libraries = ["own", "torch"]
    if dtype == torch.float32 and torch.backends.mkldnn.is_available():  # In bf16, torch itself calls oneDNN.
        libraries.append("onednn")
    matmuls_by_kind = _mlp_matmuls(dtype)
    timings: list[dict[str, list[float]]] = [defaultdict(list) for _ in matmuls_by_kind]
    # The libraries take turns, so that a busy moment slows them all.
    for _ in range(_ROUNDS):
        for matmuls, seconds_by_library in zip(matmuls_by_kind, timings, strict=True):
            for library in libraries:
                seconds_by_library[library].append(_seconds(matmuls, library))
    return [{library: median(timing[library]) for library in libraries} for timing in timings]


def _mlp_matmuls(dtype: torch.dtype) -> list[list[Callable[..., object]]]:
    """Return, for each field of `MatmulLibraries`, that kind of matmul for the two layers of a typical MLP."""
    tokens, width, inner_width = 768, 640, 1792
    narrow = torch.full((tokens, width), 0.37, dtype=dtype)
    wide = torch.full((tokens, inner_width), 0.37, dtype=dtype)
    up_weight = torch.full((inner_width, width), 0.37, dtype=dtype)
    down_weight = torch.full((width, inner_width), 0.37, dtype=dtype)
    return [
        [partial(matmul, narrow, up_weight.T), partial(matmul, wide, down_weight.T)],
        [partial(matmul, wide, up_weight), partial(matmul, narrow, down_weight)],
        [partial(weight_gradient, wide, narrow), partial(weight_gradient, narrow, wide)],
    ]


def _seconds(matmuls: list[Callable[..., object]], library: str) -> float:
    start = time.perf_counter()
    for multiply in matmuls:
        multiply(library=library)
    return time.perf_counter() - start
