"""Counting this machine's GPUs without torch."""

import os
import shutil
import subprocess
from functools import cache
from pathlib import Path

from outlast.job.settings.compute import Resources


@cache
def listing() -> str:
    """What nvidia-smi says of the GPUs, or of why it cannot reach them."""
    if not shutil.which("nvidia-smi"):
        return "nvidia-smi is not installed"
    return subprocess.run(["nvidia-smi", "-L"], stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True).stdout


def gpu_count(compute: Resources) -> int:
    """The GPUs that the job's processes will see on this machine."""
    return _visible(compute, sum(line.startswith("GPU ") for line in listing().splitlines()))


def has_gpus(compute: Resources) -> bool:
    """Also where a broken driver keeps them from being counted."""
    return bool(gpu_count(compute) or _visible(compute, Path("/dev/nvidia0").exists()))


def _visible(compute: Resources, installed: int) -> int:
    visible = (os.environ | compute.env).get("CUDA_VISIBLE_DEVICES")
    return installed if visible is None or not installed else sum(name not in ("", "-1") for name in visible.split(","))
