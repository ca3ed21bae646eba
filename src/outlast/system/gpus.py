"""Counting and choosing this machine's GPUs without importing torch.

`job_env` is a job's `compute.env`: the variables that its processes get on top of this process's own.
"""

import os
import shutil
import subprocess
from collections.abc import Mapping
from functools import cache
from pathlib import Path

VISIBLE_GPUS_VARIABLE = "CUDA_VISIBLE_DEVICES"
"""The environment variable that lists, with commas, the GPUs that a process may use."""
DEVICE_FOLDER = Path("/dev")


@cache
def listing() -> str:
    """Return a list of the GPUs in nvidia-smi's form, or the reason why there is no list."""
    if not shutil.which("nvidia-smi"):
        # Many images lack the program. A container has a device file only for each GPU that it was given, and a Slurm
        # job may open only those.
        usable = [file for file in DEVICE_FOLDER.glob("nvidia[0-9]*") if os.access(file, os.R_OK | os.W_OK)]
        lines = [f"GPU {index}: {file}" for index, file in enumerate(sorted(usable))]
        return "\n".join(lines) or "nvidia-smi is not installed, and no GPU has a device file"
    return subprocess.run(["nvidia-smi", "-L"], stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True).stdout


def count_gpus(job_env: Mapping[str, str]) -> int:
    """Return the number of GPUs that a job's processes will see on this machine."""
    return len(visible_gpus(job_env))


def visible_gpus(job_env: Mapping[str, str]) -> list[str]:
    """Return the ids of the GPUs that a job's processes will see, as `VISIBLE_GPUS_VARIABLE` takes them."""
    installed = sum(line.startswith("GPU ") for line in listing().splitlines())
    return _select_visible(installed, job_env)


def machine_has_gpus(job_env: Mapping[str, str]) -> bool:
    """Return whether a job is meant to see a GPU here, even if a broken driver keeps nvidia-smi from listing any."""
    if count_gpus(job_env):
        return True
    has_device_file = any(DEVICE_FOLDER.glob("nvidia[0-9]*"))
    return bool(_select_visible(int(has_device_file), job_env))


def _select_visible(installed: int, job_env: Mapping[str, str]) -> list[str]:
    """Return the GPU ids that the environment lists, or all `installed` ids if it has no list."""
    chosen = {**os.environ, **job_env}.get(VISIBLE_GPUS_VARIABLE)
    if chosen is None or not installed:
        return [str(index) for index in range(installed)]
    return [name for name in chosen.split(",") if name not in ("", "-1")]
