"""Telling whether NVIDIA's driver is too old for the version of CUDA that torch was built with."""

import ctypes

import torch

_LIBRARY = "libcuda.so.1"
_OLDEST_DRIVERS = {12: 525, 13: 580}
"""The oldest driver that runs each major version of CUDA."""
_TORCH_FOR_CUDA = {12: "2.10.*"}
"""For a major version of CUDA, the newest torch whose default build is known to use it."""


def why_driver_is_too_old() -> str | None:
    """Return a clause that says which driver torch needs and how to get a match, or None if the driver is no cause."""
    driver_cuda = _newest_cuda_of_driver()
    if not (torch.version.cuda and driver_cuda):
        return None
    needed_major = int(torch.version.cuda.partition(".")[0])
    major, minor = driver_cuda
    if major >= needed_major:  # A driver also runs the later minor versions.
        return None
    needed = f"NVIDIA driver {_OLDEST_DRIVERS[needed_major]} or later" if needed_major in _OLDEST_DRIVERS else None
    fix = "Update the driver"
    if major in _TORCH_FOR_CUDA:
        fix += f", or install a build for CUDA {major}, as with pip install 'torch=={_TORCH_FOR_CUDA[major]}'"
    return (
        f"torch {torch.__version__} is built for CUDA {torch.version.cuda}, which needs {needed or 'a newer driver'}, "
        f"and this machine's driver goes only up to CUDA {major}.{minor}. {fix}"
    )


def _newest_cuda_of_driver() -> tuple[int, int] | None:
    """Return the major and minor version of the newest CUDA that the driver knows, or None if there is no driver."""
    try:
        driver = ctypes.CDLL(_LIBRARY)
    except OSError:
        return None
    version = ctypes.c_int()
    if driver.cuDriverGetVersion(ctypes.byref(version)) != 0:
        return None
    return version.value // 1000, version.value % 1000 // 10
