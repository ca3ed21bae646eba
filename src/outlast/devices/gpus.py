"""This machine's GPUs as torch sees them: counting them, selecting one, and finding why none can be used."""

import torch

ANY_GPU = torch.device("cuda")
"""A GPU with no index. Tensors go to the process's current GPU, and a model that is too large may spread over all."""


def gpu_device(index: int) -> torch.device:
    return torch.device(ANY_GPU.type, index)


def torch_supports_gpus() -> bool:
    """Return whether this build of torch has CUDA, whether or not this machine has a GPU."""
    return torch.backends.cuda.is_built()


def is_gpu_available() -> bool:
    return torch.cuda.is_available()


def visible_gpu_count() -> int:
    """Return how many GPUs torch lists, even if a broken driver keeps it from using them."""
    return torch.cuda.device_count()


def usable_gpu_count() -> int:
    return visible_gpu_count() if is_gpu_available() else 0


def select_gpu(index: int) -> torch.device:
    """Make the GPU with that index the process's current one, and return it."""
    torch.cuda.set_device(index)
    return gpu_device(index)


def gpus_for(device: torch.device) -> list[torch.device]:
    """Return the GPUs that `device` allows: itself if it has an index, and otherwise all, the current one first."""
    if device.index is not None:
        return [device]
    indices = dict.fromkeys([torch.cuda.current_device(), *range(visible_gpu_count())])
    return [gpu_device(index) for index in indices]


def limit_gpu_memory(gpu: torch.device, share: float) -> None:
    """Make this process run out of memory once it holds more than `share` of the GPU's total."""
    torch.cuda.set_per_process_memory_fraction(share, gpu)


def why_gpu_is_unusable(gpu: torch.device = ANY_GPU) -> str | None:
    """Try a small computation on the GPU. Return the reason if it fails, as a clause for a message, or else None."""
    if not torch_supports_gpus():
        return f"torch {torch.__version__} is a build without CUDA"
    try:
        # torch calls a GPU available even if this build has no kernels for it. Only a real use shows that.
        torch.ones(1, device=gpu).add_(1).item()
    except (RuntimeError, AssertionError) as error:
        return str(error).strip().partition("\n")[0].rstrip(".")
    return None


def release_cached_gpu_memory() -> None:
    """Give the memory that torch has cached but no tensor uses back to the driver. Without a GPU, do nothing."""
    torch.cuda.empty_cache()
