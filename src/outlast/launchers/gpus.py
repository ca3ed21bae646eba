"""Counting this machine's GPUs without torch."""

import os
import shutil
import subprocess
from functools import cache

from outlast.job.compute_settings import Resources


@cache
def _installed_gpus() -> int:
    if not shutil.which("nvidia-smi"):
        return 0
    listing = subprocess.run(["nvidia-smi", "-L"], capture_output=True, text=True).stdout
    return sum(line.startswith("GPU ") for line in listing.splitlines())


def gpu_count(compute: Resources) -> int:
    """The GPUs that the job's processes will see on this machine, found without torch."""
    visible = (os.environ | compute.env).get("CUDA_VISIBLE_DEVICES")
    if visible is None:
        return _installed_gpus()
    return sum(name not in ("", "-1") for name in visible.split(",")) if _installed_gpus() else 0
