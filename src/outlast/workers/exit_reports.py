"""From the exception that ended a rank or worker, to what it tells its supervisor."""

import errno
import re
import sys
import traceback
from collections.abc import Callable
from contextlib import suppress

from outlast.errors import DamagedError, InputError, MissingRankError, OutlastError, StorageError
from outlast.runs.journal.entries import Cause
from outlast.runs.journal.messages import ExitReport

# How allocators' own messages begin, where their errors have no type of their own.
_ALLOCATION_FAILED = re.compile(
    r"(\[enforce fail at alloc_cpu\.cpp:\d+\] [^\n]*)?DefaultCPUAllocator: (can't allocate|not enough) memory"
    r"|(CUDA|HIP) (out of memory\.|error: out of memory|error: (CU|HIP)BLAS_STATUS_ALLOC_FAILED)"
    r"|CUDA driver error: out of memory|cuDNN error: CUDNN_STATUS_ALLOC_FAILED|Triton Error \[CUDA\]: out of memory"
    r"|MPS backend out of memory \(|RESOURCE_EXHAUSTED: Out of memory|std::bad_alloc$"
)
_PEER_LEFT = re.compile(
    r"Connection (closed|reset|was likely closed)|Broken pipe|Failed to recv|Read error"
    r"|NCCL (error|communicator was aborted)"
)


def ending_of(error: BaseException, run: str, mask: Callable[[str], str], quiet: bool) -> ExitReport:
    """`run` is the run folder's URL."""
    if isinstance(error, SystemExit) and isinstance(cause := getattr(error, "cause", None), Cause):
        return ExitReport(cause)
    is_ours = isinstance(error, OutlastError)
    with suppress(OSError):
        sys.stderr.write(mask(f"{error}\n" * (not quiet) if is_ours else "".join(traceback.format_exception(error))))
    message = mask(str(error) if is_ours else f"{type(error).__name__}: {error}")[:4000]
    match error:
        case DamagedError():
            return ExitReport(Cause.DAMAGED, message, damaged=error.location.removeprefix(f"{run}/"))
        case InputError():
            return ExitReport(Cause.INPUT, message, key=error.key)
        case OutlastError():
            return ExitReport(Cause.ERROR if isinstance(error, StorageError) else Cause.FATAL, message)
        case _ if is_out_of_memory(error):
            return ExitReport(Cause.OUT_OF_MEMORY, message)
        case RuntimeError() if _PEER_LEFT.search(str(error)):
            return ExitReport(Cause.PEER, message)
    return ExitReport(Cause.HUNG if isinstance(error, MissingRankError) else Cause.ERROR, message)


def is_out_of_memory(error: BaseException) -> bool:
    """By its type or an allocator's exact words, or those of the error that it was raised from."""
    torch = sys.modules.get("torch")
    return (
        isinstance(error, (MemoryError, torch.OutOfMemoryError) if torch else MemoryError)
        or (isinstance(error, OSError) and error.errno == errno.ENOMEM)
        or (isinstance(error, RuntimeError) and bool(_ALLOCATION_FAILED.match(str(error))))
        or (error.__cause__ not in (None, error) and is_out_of_memory(error.__cause__ or error))
    )
