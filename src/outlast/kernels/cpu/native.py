"""Compiling and calling the C kernels. A library is built once for each kind of processor, and kept in the cache."""

import ctypes
import os
import platform
import shutil
import subprocess
from collections.abc import Callable
from contextvars import ContextVar
from functools import cache, partial
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from outlast.devices.hardware import CPU, hardware_of
from outlast.errors import OutlastError
from outlast.storage.cache import cached_folder

# There is no -ffast-math: it would drop the handling of NaN and infinity, on which masks and skipped steps rely.
FLAGS = "-O3 -shared -fPIC -fopenmp -fno-math-errno -fno-trapping-math -ffp-contract=fast"
_FLAGS_BY_CAPABILITY = {
    "AVX2": "-mavx2 -mfma",
    "AVX512": "-mavx512f -mavx512bw -mavx512dq -mavx512vl -mfma -mprefer-vector-width=512",
}
_SOURCE_FOLDER = Path(__file__).with_name("csrc")
_LIBRARY_NAME = "kernels.so"


class NotCompiled(OutlastError):
    """The kernels cannot be built or loaded on this machine."""


def compiler_flags(dtype: torch.dtype) -> list[str]:
    """Return the flags that build the kernels for tensors of `dtype` on this processor."""
    flags = FLAGS.split() + _FLAGS_BY_CAPABILITY.get(torch.backends.cpu.get_cpu_capability(), "").split()
    if dtype == torch.bfloat16:
        flags.append("-DBF16")
        if hardware_of(CPU).has_bf16():
            flags.append("-mavx512bf16")
            if torch.cpu._init_amx():  # Linux lets a process use AMX only once it has asked, which this call does.
                flags += ["-mamx-tile", "-mamx-bf16"]
    return flags


def source_texts() -> list[str]:
    """Return the text of each C file and header, so that a cache can tell when the kernels have changed."""
    return [file.read_text() for file in sorted(_SOURCE_FOLDER.glob("*.[ch]"))]


@cache
def library(dtype: torch.dtype) -> ctypes.CDLL:
    """Load the kernels for tensors of `dtype`, compiling them first if the cache lacks them. May raise NotCompiled."""
    flags = compiler_flags(dtype)
    folder = cached_folder("kernels", [platform.machine(), flags, *source_texts()], partial(_compile, flags))
    try:
        return ctypes.CDLL(str(folder / _LIBRARY_NAME))
    except OSError as error:
        raise NotCompiled(f"the CPU kernels cannot be loaded ({error})") from error


def why_not_compiled(dtype: torch.dtype) -> str | None:
    """Try to build and load the kernels for `dtype`. Return why that failed, or None if they are ready."""
    try:
        library(dtype)
    except NotCompiled as error:
        return str(error)
    return None


def _compile(flags: list[str], folder: Path) -> None:
    compiler = shutil.which(os.environ.get("CC") or "cc")
    if not compiler:
        raise NotCompiled("no C compiler was found for the CPU kernels (install gcc, or set CC)")
    sources = sorted(_SOURCE_FOLDER.glob("*.c"))
    result = subprocess.run(
        [compiler, *flags, *sources, "-lm", "-o", folder / _LIBRARY_NAME], capture_output=True, text=True
    )
    if result.returncode:
        errors = [line for line in result.stderr.splitlines() if "error" in line]
        cause = errors[0] if errors else f"status {result.returncode}"
        raise NotCompiled(f"{compiler} could not build the CPU kernels ({cause})")


def call(name: str, dtype: torch.dtype, *arguments: Tensor | float | None) -> None:
    """Run the C function `name` of the library for `dtype`, on as many threads as torch uses.

    The number of threads is passed first. Then an int is passed as a long, a float as a float, a tensor by its address,
    and None as a null pointer. Nothing checks them against the function's parameters.
    """
    c_arguments: list[object] = []
    for argument in (torch.get_num_threads(), *arguments):
        if isinstance(argument, Tensor):
            assert argument.is_contiguous() and argument.is_cpu
            c_arguments.append(ctypes.c_void_p(argument.data_ptr()))
        elif argument is None:
            c_arguments.append(None)
        elif isinstance(argument, float):
            c_arguments.append(ctypes.c_float(argument))
        else:
            c_arguments.append(ctypes.c_long(argument))
    kernel = getattr(library(dtype), name)
    kernel(*c_arguments)
    recording = _current_recording.get()
    if recording is not None:
        recording.calls.append(_RecordedCall(kernel, c_arguments, arguments))


class _RecordedCall(NamedTuple):
    kernel: Callable[..., None]
    c_arguments: list[object]
    arguments: object
    """The Python arguments, which are kept so that the tensors behind the addresses stay alive."""


class Recording:
    """Records the kernels that are called within its `with` block, so that they can run again without the Python."""

    def __init__(self) -> None:
        self.calls: list[_RecordedCall] = []

    def __enter__(self) -> None:
        _current_recording.set(self)

    def __exit__(self, *_: object) -> None:
        _current_recording.set(None)

    def replay(self) -> None:
        """Run the recorded kernels again on the same tensors, whose contents may have changed."""
        for kernel, c_arguments, _ in self.calls:
            kernel(*c_arguments)


_current_recording: ContextVar[Recording | None] = ContextVar("recording", default=None)
