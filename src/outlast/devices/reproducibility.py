"""What a device needs in order to repeat its results: its random state, and deterministic kernels."""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch

from outlast.devices.gpus import is_gpu_available
from outlast.devices.hardware import is_gpu

_GPU_KEY = "cuda"  # Checkpoints store the state under this key.


def capture_gpu_rng_state(device: torch.device) -> dict[str, torch.Tensor | None]:
    """Return the entry that a checkpoint's random state has for the GPU's generator. On a CPU its value is None."""
    return {_GPU_KEY: torch.cuda.get_rng_state(device) if is_gpu(device) else None}


def restore_gpu_rng_state(saved: Mapping[str, Any]) -> None:
    """Restore the current GPU's generator from a checkpoint's random state, if both runs have a GPU."""
    if saved[_GPU_KEY] is not None and is_gpu_available():
        torch.cuda.set_rng_state(saved[_GPU_KEY])


@contextmanager
def deterministic_kernels(wanted: bool) -> Iterator[None]:
    """Within the block, and if `wanted`, let torch use only kernels that repeat their results bit for bit."""
    if not wanted or torch.are_deterministic_algorithms_enabled():
        yield
        return
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")  # cuBLAS is deterministic only with a fixed workspace.
    torch.use_deterministic_algorithms(True)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(False)
