"""Seeding, saving and restoring the global random number generators of Python, NumPy and torch."""

import random
from typing import Any

import numpy as np
import torch

from outlast.devices.reproducibility import capture_gpu_rng_state, restore_gpu_rng_state

KEY = "_generators"
"""The key under which a checkpoint stores each rank's state of these generators."""


def capture(device: torch.device) -> dict[str, Any]:
    """Return the state of every global generator, including that of `device`, as a tree that can be saved."""
    version, words, next_gaussian = random.getstate()
    return {
        "python": (version, np.array(words, dtype=np.uint32), next_gaussian),
        "numpy": np.random.get_state(legacy=False),
        "torch": torch.get_rng_state(),
        **capture_gpu_rng_state(device),
    }


def restore(saved: dict[str, Any]) -> None:
    """Set every global generator to the state that `capture` returned."""
    version, words, next_gaussian = saved["python"]
    random.setstate((version, tuple(words.tolist()), next_gaussian))
    np.random.set_state(saved["numpy"])
    torch.set_rng_state(saved["torch"])
    restore_gpu_rng_state(saved)


def seed(value: int) -> None:
    """Seed the global generators of Python, NumPy and torch."""
    random.seed(value)
    np.random.seed(value)
    torch.manual_seed(value)
