"""What a device needs in order to repeat its results: its random state, and deterministic kernels."""

from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from outlast.devices.failures import nondeterministic_operation
from outlast.devices.gpus import is_gpu_available
from outlast.devices.hardware import hardware_of, is_gpu
from outlast.errors import InputError, OutlastError
from outlast.job.settings.training import Deterministic
from outlast.runs.journal.fallbacks import Fallback, FallbackError

_GPU_KEY = "cuda"  # Checkpoints store the state under this key.
# On an H100 or a B200 torch would prefer cuDNN's attention. That builds a plan for each new length, and so for every
# decoded token, and is reported to corrupt greedy output (pytorch/pytorch#193893).
_ATTENTION_BACKENDS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


def capture_gpu_rng_state(device: torch.device) -> dict[str, torch.Tensor | None]:
    """Return the entry that a checkpoint's random state has for the GPU's generator. On a CPU its value is None."""
    return {_GPU_KEY: torch.cuda.get_rng_state(device) if is_gpu(device) else None}


def restore_gpu_rng_state(saved: Mapping[str, Any]) -> None:
    """Restore the current GPU's generator from a checkpoint's random state, if both runs have a GPU."""
    if saved[_GPU_KEY] is not None and is_gpu_available():
        torch.cuda.set_rng_state(saved[_GPU_KEY])


def are_kernels_repeatable(device: torch.device) -> bool:
    """Return whether every kernel that may now run on `device` repeats its result bit for bit."""
    if hardware_of(device).is_always_deterministic:
        return True
    return torch.are_deterministic_algorithms_enabled() and not torch.is_deterministic_algorithms_warn_only_enabled()


@contextmanager
def dependable_kernels(
    device: torch.device, deterministic: Deterministic, fallbacks: Collection[Fallback]
) -> Iterator[None]:
    """Within the block, choose attention's kernels and hold all kernels to the setting `train.deterministic`.

    Under `auto`, an operation with no deterministic kernel raises FallbackError. Once `fallbacks` has that fallback,
    such an operation runs, while the others stay deterministic. All that is set here is put back afterwards.
    """
    with sdpa_kernel(_ATTENTION_BACKENDS):
        if not deterministic or hardware_of(device).is_always_deterministic:
            yield
            return
        # Only in strict mode does the backward pass of flash or memory-efficient attention repeat its bits.
        is_strict = deterministic is True or Fallback.DETERMINISM not in fallbacks
        try:
            with _deterministic_algorithms(is_strict):
                yield
        except RuntimeError as error:
            operation = nondeterministic_operation(error)
            if not operation:
                raise
            raise _refusal_of(operation, may_fall_back=deterministic == "auto") from error


def _refusal_of(operation: str, may_fall_back: bool) -> OutlastError:
    """Return the error for an operation that has no deterministic kernel."""
    cause = f"torch has no deterministic kernel for {operation}"
    if may_fall_back:
        effect = "a repeat or a resume takes the same rows, but its bits may differ"
        return FallbackError(Fallback.DETERMINISM, f"{cause}, so that now runs as it is: {effect}.")
    fix = "To let it run, start a run with another name and train.deterministic=auto."
    return InputError(f"train.deterministic is true, and {cause}. {fix}", "train.deterministic")


@contextmanager
def _deterministic_algorithms(is_strict: bool) -> Iterator[None]:
    """Turn on torch's deterministic kernels, and with them the mode in which its compiler chooses nothing by timing."""
    was_on = torch.are_deterministic_algorithms_enabled()
    was_warn_only = torch.is_deterministic_algorithms_warn_only_enabled()
    was_filling = torch.utils.deterministic.fill_uninitialized_memory  # type: ignore[attr-defined]
    torch.use_deterministic_algorithms(True, warn_only=not is_strict)
    # Filling every new tensor with NaN only helps to find reads of unwritten memory, and costs a kernel each time.
    torch.utils.deterministic.fill_uninitialized_memory = False  # type: ignore[attr-defined]
    try:
        yield
    finally:
        torch.utils.deterministic.fill_uninitialized_memory = was_filling  # type: ignore[attr-defined]
        torch.use_deterministic_algorithms(was_on, warn_only=was_warn_only)
