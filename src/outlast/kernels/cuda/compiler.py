"""torch's compiler, which may compile only during one warm-up pass before the first step.

The compiler tunes each kernel for the sizes that it first sees, and that decides the order of a sum. Left to compile
during training, it would see other sizes after a resume, and give other bits. It could also fail, or stall a step, at
any time. So after the warm-up, an input that no compiled graph accepts runs uncompiled.
"""

import importlib.util
import os
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel

COMPILER = "torch.compile"
"""The name under which a run records the compiler among its `gpu_kernels`."""
_warm_up_is_running = threading.Event()
_warm_up_has_compiled = threading.Event()


def is_compiler_available() -> bool:
    """Return whether Triton is installed, and the environment does not turn the compiler off."""
    is_turned_off = any(os.environ.get(name) == "1" for name in ("TORCH_COMPILE_DISABLE", "TORCHDYNAMO_DISABLE"))
    return importlib.util.find_spec("triton") is not None and not is_turned_off


def try_compiler(dtype: torch.dtype, device: torch.device) -> Tensor:
    """Compile and run a small function, which shows at little cost that this machine has the tools."""

    def log_softmax(x: Tensor) -> Tensor:
        return x.float().log_softmax(-1)

    optimized = torch.compile(log_softmax, fullgraph=True)
    return optimized(torch.ones(16, 64, dtype=dtype, device=device, requires_grad=True))


@contextmanager
def warming_up(tokens: int) -> Iterator[None]:
    """Within the block, `compiled` functions compile whatever they are given, and raise any error in doing so.

    `tokens` is the size of the block's passes.
    """
    from torch import _dynamo
    from torch.fx.experimental import _config as shape_config

    with (
        # The cache on disk would otherwise serve kernels that another job has tuned for its own sizes.
        torch.compiler.config.patch(cache_key_tag=f"outlast {tokens}"),  # type: ignore[attr-defined]
        _dynamo.config.patch(suppress_errors=False),
        # Two sizes that happen to be equal, such as the tokens and the width, must not be required to stay equal.
        shape_config.patch(use_duck_shape=False),  # type: ignore[attr-defined]
    ):
        _warm_up_is_running.set()
        try:
            yield
        finally:
            _warm_up_is_running.clear()


def has_compiled() -> bool:
    """Return whether a warm-up has called any `compiled` function. With Liger's kernels, a pass may call none."""
    return _warm_up_has_compiled.is_set()


def compiled(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """Return a function that uses the graphs of `function` that `warming_up` compiles, for any number of tokens."""
    optimized = torch.compile(function, dynamic=True)

    def call(*args: Any, **kwargs: Any) -> Tensor:
        if torch.compiler.is_compiling():  # as for a norm inside an MLP, which becomes a part of the MLP's graph
            return function(*args, **kwargs)
        if _warm_up_is_running.is_set():
            _warm_up_has_compiled.set()
            return optimized(*map(_not_a_view, args), **kwargs)
        with torch.compiler.set_stance("eager_on_recompile"):
            return optimized(*args, **kwargs)

    return call


def _not_a_view(value: Any) -> Any:
    """Return a copy of a contiguous tensor. A graph for a copy also accepts views, but not the other way round."""
    return value.clone() if isinstance(value, Tensor) and value.is_contiguous() else value


def compile_norms_and_mlps(model: PreTrainedModel) -> None:
    """Compile the model's norms, and its MLPs unless they are in 4 bits. All layers of a kind share one graph.

    Attention is left out, because the compiler would specialize it on the samples' lengths.
    """
    class_suffixes = ("RMSNorm",) if getattr(model, "is_loaded_in_4bit", False) else ("RMSNorm", "MLP")
    for module in model.modules():
        # The balancing loss hooks onto routers for each pass, and compiled code would not see a new hook.
        if type(module).__name__.endswith(class_suffixes) and not hasattr(module, "experts"):
            module.forward = compiled(module.forward)
