"""Recognizing the errors of allocators, kernels and collectives. Importing this module does not load torch."""

import errno
import re
import sys

# How allocators' messages begin, where their errors have no type of their own.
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
_NOT_DETERMINISTIC = re.compile(r"^(.+?) does not have a deterministic implementation", re.MULTILINE)
_GPU_WORDS = re.compile("cuda|triton|gpu", re.IGNORECASE)


def is_out_of_memory(error: BaseException) -> bool:
    """Return whether the error, or one that it was raised from, says that an allocation failed on any device."""
    torch = sys.modules.get("torch")
    if isinstance(error, MemoryError) or (torch and isinstance(error, torch.OutOfMemoryError)):
        return True
    if isinstance(error, OSError) and error.errno == errno.ENOMEM:
        return True
    if isinstance(error, RuntimeError) and _ALLOCATION_FAILED.match(str(error)):
        return True
    cause = error.__cause__
    return cause is not None and cause is not error and is_out_of_memory(cause)


def is_lost_peer(error: BaseException) -> bool:
    """Return whether the error is how Gloo or NCCL says that another rank has gone away."""
    return isinstance(error, RuntimeError) and bool(_PEER_LEFT.search(str(error)))


def nondeterministic_operation(error: BaseException) -> str | None:
    """Return the name of the operation, if the error is torch's refusal to run one that has no deterministic kernel."""
    refusal = _NOT_DETERMINISTIC.search(str(error))
    return refusal[1] if refusal else None


def mentions_gpu(error: BaseException) -> bool:
    """Return whether the error's message speaks of a GPU, as when code that needs one has run on the CPU."""
    return bool(_GPU_WORDS.search(str(error)))
