"""Compiling and calling the C kernels. A library is built once for each kind of processor, and kept in the cache."""

import ctypes
import os
import platform
import shutil
import subprocess
import time
from collections.abc import Callable
from contextvars import ContextVar
from functools import cache, partial
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from outlast.devices.hardware import CPU, hardware_of
from outlast.errors import OutlastError
from outlast.storage.cache import cached_folder, hash_values, load_json, save_json, stamp_of
from outlast.system import machine

# There is no -ffast-math: it would drop the handling of NaN and infinity, on which masks and skipped steps rely.
FLAGS = "-O3 -shared -fPIC -fno-math-errno -fno-trapping-math -ffp-contract=fast"
# Apple's clang refuses a plain -fopenmp, because it has no OpenMP library. The kernels use the one that torch loads.
_MACOS_OPENMP_FLAGS = "-Xpreprocessor -fopenmp -Wl,-undefined,dynamic_lookup"
_FLAGS_BY_CAPABILITY = {
    "AVX2": "-mavx2 -mfma",
    "AVX512": "-mavx512f -mavx512bw -mavx512dq -mavx512vl -mfma -mprefer-vector-width=512",
}
_SOURCE_FOLDER = Path(__file__).with_name("csrc")
_LIBRARY_NAME = "kernels.so"
_RETRY_MINUTES = 60


class NotCompiled(OutlastError):
    """The kernels cannot be built or loaded on this machine."""


def compiler_flags(dtype: torch.dtype) -> list[str]:
    """Return the flags that build the kernels for tensors of `dtype` on this processor."""
    flags = FLAGS.split()
    flags += _MACOS_OPENMP_FLAGS.split() if machine.is_macos() else ["-fopenmp"]
    flags += _FLAGS_BY_CAPABILITY.get(torch.backends.cpu.get_cpu_capability(), "").split()
    if dtype == torch.bfloat16:
        flags += ["-DBF16", *_bf16_flags()]
    return flags


def _bf16_flags() -> list[str]:
    """Return the flags for this processor's instructions that multiply in bf16, if it has any."""
    if machine.has_arm_bf16():
        return ["-march=armv8.2-a+bf16"]
    if not hardware_of(CPU).has_bf16():
        return []
    # Linux lets a process use AMX only once it has asked, which this private function does.
    has_amx = hasattr(torch.cpu, "_init_amx") and torch.cpu._init_amx()
    return ["-mavx512bf16", "-mamx-tile", "-mamx-bf16"] if has_amx else ["-mavx512bf16"]


@cache
def has_matmul(dtype: torch.dtype) -> bool:
    """Return whether this processor has the instructions that our matmul needs for `dtype`."""
    if dtype == torch.bfloat16:
        return bool(_bf16_flags())
    return machine.is_arm64() or torch.backends.cpu.get_cpu_capability() in _FLAGS_BY_CAPABILITY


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
    """Build the library in `folder`. A failure is remembered for a while, so that not every process waits for it."""
    compiler = shutil.which(os.environ.get("CC") or "cc")
    if not compiler:
        raise NotCompiled("no C compiler was found for the CPU kernels (install gcc or clang, or set CC)")
    # The memory must expire. On macOS `cc` is the same file before and after the command line tools are installed.
    failure_name = hash_values(compiler, stamp_of(Path(compiler)), flags, source_texts())
    failure = load_json("kernels", failure_name)
    if failure and 0 <= time.time() - failure["time"] < 60 * _RETRY_MINUTES:
        raise NotCompiled(failure["message"])

    sources = sorted(_SOURCE_FOLDER.glob("*.c"))
    result = subprocess.run(
        [compiler, *flags, *sources, "-lm", "-o", folder / _LIBRARY_NAME], capture_output=True, text=True
    )
    if result.returncode:
        errors = [line for line in result.stderr.splitlines() if "error" in line]
        cause = errors[0] if errors else f"status {result.returncode}"
        retry = f"it is tried again in {_RETRY_MINUTES} minutes, or at once with another CC"
        message = f"{compiler} could not build the CPU kernels ({cause}; {retry})"
        if result.returncode > 0:  # A compiler that was killed, as by Ctrl-C, has not failed.
            save_json("kernels", failure_name, {"time": time.time(), "message": message})
        raise NotCompiled(message)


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
