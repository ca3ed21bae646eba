"""Finding out whether a kernel works on this machine, by running it."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from outlast.devices.failures import is_out_of_memory
from outlast.models.configs import first_line

_TOLERANCES = {torch.float32: 2e-3, torch.float16: 1e-2, torch.bfloat16: 4e-2}
"""The error that a result may have, as a share of its norm. In fp32 that allows for matmuls in TF32."""


def failure_of(trial: Callable[[], Tensor]) -> str | None:
    """Call `trial` and run the backward pass of its result. Return what went wrong in one line, or None."""

    def run() -> str | None:
        total = trial().float().sum()
        total.backward()
        return "its result is not a number" if total.isnan() else None

    return _caught(run)


def difference_of(kernel: Callable[..., Tensor], plain: Callable[..., Tensor], inputs: Sequence[Tensor]) -> str | None:
    """Run `kernel` on `inputs`, and `plain` on the same numbers in fp32. Say in one line how they differ, if so."""
    dtype = inputs[0].dtype

    def compare() -> str | None:
        found = _result_and_gradients(kernel, inputs, dtype)
        expected = _result_and_gradients(plain, inputs, torch.float32)
        for index, (value, right_value) in enumerate(zip(found, expected, strict=True)):
            error = (value.float() - right_value).norm().nan_to_num(torch.inf)
            if error > _TOLERANCES[dtype] * right_value.norm():
                return f"its {'gradients' if index else 'values'} differ from those of plain torch"
        return None

    return _caught(compare)


def _result_and_gradients(
    function: Callable[..., Tensor], inputs: Sequence[Tensor], dtype: torch.dtype
) -> list[Tensor]:
    """Return the function's result, followed by the gradients of a weighted sum of that result for each input."""
    leaves = [each.detach().to(dtype).requires_grad_() for each in inputs]
    result = function(*(leaf.clone() for leaf in leaves))  # Some kernels overwrite their inputs.
    weights = torch.arange(result.numel(), device=result.device).cos().view(result.shape)
    return [result.detach(), *torch.autograd.grad((result * weights).sum(), leaves)]


def _caught(check: Callable[[], str | None]) -> str | None:
    """Return the result of `check`, which may take gradients, or in one line the error that it raised."""
    try:
        with torch.enable_grad():
            return check()
    except Exception as error:  # Compilers and drivers raise errors of every type.
        if is_out_of_memory(error):
            raise  # That says nothing of the kernel, and the run has its own way to recover from it.
        return f"{type(error).__name__}: {first_line(error)}"
