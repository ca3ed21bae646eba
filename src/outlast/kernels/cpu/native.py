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

import torch
from torch import Tensor

from outlast.devices.hardware import choose_precision
from outlast.errors import OutlastError
from outlast.storage.cache import cached_folder

# No -ffast-math: it would drop the handling of NaN and infinity, on which masks and skipped steps rely.
FLAGS = "-O3 -shared -fPIC -fopenmp -fno-math-errno -fno-trapping-math -ffp-contract=fast"
PROCESSOR_FLAGS = {
    "AVX2": "-mavx2 -mfma",
    "AVX512": "-mavx512f -mavx512bw -mavx512dq -mavx512vl -mfma -mprefer-vector-width=512",
}
_LIBRARY = "kernels.so"


class NotCompiled(OutlastError):
    """The kernels cannot be built or loaded on this machine."""


def build(dtype: torch.dtype) -> tuple[list[str], list[str]]:
    """The flags and the sources that the library is made from."""
    flags = f"{FLAGS} {PROCESSOR_FLAGS.get(torch.backends.cpu.get_cpu_capability(), '')}".split()
    if dtype == torch.bfloat16:
        flags += ["-DBF16", *_bf16_flags()]
    return flags, [source.read_text() for source in sorted(Path(__file__).parent.glob("*.[ch]"))]


@cache
def library(dtype: torch.dtype) -> ctypes.CDLL:
    (flags, texts), sources = build(dtype), sorted(Path(__file__).parent.glob("*.c"))
    folder = cached_folder("kernels", [platform.machine(), flags, *texts], partial(_compile, sources, flags))
    try:
        return ctypes.CDLL(str(folder / _LIBRARY))
    except OSError as error:
        raise NotCompiled(f"the CPU kernels cannot be loaded ({error})") from error


def _bf16_flags() -> list[str]:
    if choose_precision("auto", "cpu") != "bf16":
        return []
    # Linux lets a process use AMX only once it has asked.
    return ["-mavx512bf16", "-mamx-tile", "-mamx-bf16"] if torch.cpu._init_amx() else ["-mavx512bf16"]


def _compile(sources: list[Path], flags: list[str], folder: Path) -> None:
    compiler = shutil.which(os.environ.get("CC") or "cc")
    if not compiler:
        raise NotCompiled("no C compiler was found for the CPU kernels (install gcc, or set CC)")
    done = subprocess.run([compiler, *flags, *sources, "-lm", "-o", folder / _LIBRARY], capture_output=True, text=True)
    if done.returncode:
        cause = next((line for line in done.stderr.splitlines() if "error" in line), f"status {done.returncode}")
        raise NotCompiled(f"{compiler} could not build the CPU kernels ({cause})")


def call(name: str, dtype: torch.dtype, *arguments: Tensor | float | None) -> None:
    """Runs a kernel on torch's threads. An int is passed as a long, a float as a float, and a tensor by its address."""
    values: list[object] = []
    for argument in (torch.get_num_threads(), *arguments):
        if isinstance(argument, Tensor):
            assert argument.is_contiguous() and argument.is_cpu
            values.append(ctypes.c_void_p(argument.data_ptr()))
        elif argument is None:
            values.append(None)
        else:
            values.append(ctypes.c_float(argument) if isinstance(argument, float) else ctypes.c_long(argument))
    (kernel := getattr(library(dtype), name))(*values)
    if (recording := _recording.get()) is not None:
        recording.append((kernel, values, arguments))


class Recording(list[tuple[Callable[..., None], list[object], object]]):
    """The kernels that were called in a `with` block, to run again on the same tensors without the Python between."""

    def __enter__(self) -> None:
        _recording.set(self)

    def __exit__(self, *_: object) -> None:
        _recording.set(None)

    def replay(self) -> None:
        for kernel, values, _tensors in self:
            kernel(*values)


_recording: ContextVar[Recording | None] = ContextVar("recording", default=None)


def why_not_compiled(dtype: torch.dtype) -> str | None:
    try:
        library(dtype)
    except NotCompiled as error:
        return str(error)
    return None
