"""From the exception that ended a rank or worker, to what it tells its supervisor."""

import errno
import re
import sys
import traceback
from collections.abc import Callable
from contextlib import suppress

from outlast.errors import DamagedError, InputError, OutlastError, StorageError
from outlast.runs.entries import Json

# How allocators' own messages begin, where their errors have no type of their own.
_ALLOCATION_FAILED = re.compile(
    r"(\[enforce fail at alloc_cpu\.cpp:\d+\] [^\n]*)?DefaultCPUAllocator: (can't allocate|not enough) memory"
    r"|(CUDA|HIP) (out of memory\.|error: out of memory|error: (CU|HIP)BLAS_STATUS_ALLOC_FAILED)"
    r"|CUDA driver error: out of memory|cuDNN error: CUDNN_STATUS_ALLOC_FAILED|Triton Error \[CUDA\]: out of memory"
    r"|MPS backend out of memory \(|RESOURCE_EXHAUSTED: Out of memory|std::bad_alloc$"
)
_PEER_LEFT = re.compile(r"Connection (closed|reset|was likely closed)|Broken pipe|NCCL error|Failed to recv|Read error")


def ending_of(error: BaseException, mask: Callable[[str], str], quiet: bool) -> Json:
    if isinstance(error, SystemExit) and hasattr(error, "cause"):
        return {"cause": error.cause}
    text, trace = str(error), "".join(traceback.format_exception(error))
    if isinstance(error, OutlastError):
        kinds = {DamagedError: "damaged", InputError: "input", StorageError: "error", OutlastError: "fatal"}
        cause, trace = (
            next(cause for kind, cause in kinds.items() if isinstance(error, kind)),
            "" if quiet else f"{text}\n",
        )
    else:
        name = type(error).__name__
        if is_out_of_memory(error):
            cause = "out_of_memory"
        elif isinstance(error, RuntimeError) and _PEER_LEFT.search(text):
            cause = "peer"
        else:
            cause = "hung" if name == "MissingRankError" else "error"
        text = f"{name}: {text}"
    with suppress(OSError):
        sys.stderr.write(mask(trace))
    return {
        "cause": cause,
        "message": mask(text)[:4000],
        "key": getattr(error, "key", None) if cause == "input" else None,
    }


def is_out_of_memory(error: BaseException) -> bool:
    """By its type or an allocator's exact words, or those of the error that it was raised from."""
    torch = sys.modules.get("torch")
    return (
        isinstance(error, (MemoryError, torch.OutOfMemoryError) if torch else MemoryError)
        or (isinstance(error, OSError) and error.errno == errno.ENOMEM)
        or (isinstance(error, RuntimeError) and bool(_ALLOCATION_FAILED.match(str(error))))
        or (error.__cause__ not in (None, error) and is_out_of_memory(error.__cause__ or error))
    )
