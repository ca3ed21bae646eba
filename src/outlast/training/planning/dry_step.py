"""One training step of the whole model without its weights, so that what would fail in a run fails in `check`."""

import warnings
from contextlib import nullcontext
from importlib.metadata import version
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch._ops import OpOverload
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from outlast.devices.failures import mentions_gpu
from outlast.devices.hardware import choose_precision
from outlast.errors import InputError
from outlast.job.resolved import ModelSpec
from outlast.kernels.forward import Forward
from outlast.models.configs import first_line, load_config
from outlast.models.loading.loader import build_model, trained_weights
from outlast.models.loading.slices import replace_weights
from outlast.models.parts import expert_weights
from outlast.models.sample import Sample
from outlast.storage.cache import cached_text

_SMALL_MODEL_PARAMETERS = 2**24
_SMALL_TENSOR_ELEMENTS = 2**16
# These operations can make a large tensor from small ones.
_GROWING_OPERATIONS = {
    *("mm", "bmm", "addmm", "baddbmm", "mul", "zeros", "new_zeros"),
    *("select_backward", "slice_backward", "embedding_dense_backward"),
}


def try_step(spec: ModelSpec, tokenizer: PreTrainedTokenizerBase) -> list[str]:
    """Take one forward and backward pass with dummy weights, and raise InputError if the model cannot be trained.

    Where the trial itself may be at fault, a warning is returned instead. This machine's cache remembers a success.
    """
    config = load_config(spec, tokenizer)
    precision = choose_precision(spec.precision, "cpu")
    model_key = [config.to_json_string(), spec.model_dump(mode="json"), precision]
    versions = [version(package) for package in ("outlast", "torch", "transformers", "peft")]
    try:
        cached_text("trials", [model_key, *versions], lambda: _take_step(spec, tokenizer, precision))
    except InputError:
        raise
    except Exception as error:  # A model is a program, and can raise anything.
        reason = f"{type(error).__name__}: {first_line(error)[:200]}"
        cause = f"a trial step of this {config.model_type} model fails ({reason})"
        # Code of its own, or kernels that only a GPU runs, may need what the trial lacks.
        if spec.trust_remote_code or mentions_gpu(error):
            return [f"Without its weights and on the CPU, {cause}. The run may fail too."]
        fix = "Try other model.lora.targets, or another model." if spec.lora else "Give another model."
        raise InputError(f"{cause}. {fix}", "model.pretrained" if spec.pretrained else "model.architecture") from error
    return []


def _take_step(spec: ModelSpec, tokenizer: PreTrainedTokenizerBase, precision: str) -> str:
    """Compute a loss and its gradients on two short samples, and return a word for the cache to remember.

    A small model is computed in full. Of a large model's large tensors only the shapes are computed.
    """
    with torch.random.fork_rng(devices=[]), warnings.catch_warnings(action="ignore"):
        model: PreTrainedModel = build_model(spec, tokenizer, precision, "meta")
        is_small = sum(weight.numel() for weight in model.parameters()) <= _SMALL_MODEL_PARAMETERS
        dummies = {
            weight: nn.Parameter(_dummy_like(weight, is_small), weight.requires_grad) for weight in model.parameters()
        }
        replace_weights(model, lambda _, weight: dummies[weight])
        if not is_small and expert_weights(model):
            model.set_experts_implementation("eager")
        with nullcontext() if is_small else _ShapesOnlyIfLarge():
            samples = [Sample(np.arange(3, 3 + length), np.arange(length) > 1) for length in (7, 4)]
            loss = Forward(model, precision, "plain").summed_loss(samples)
            torch.autograd.grad(loss, list(trained_weights(model).values()), allow_unused=True)
    return "passed"


def _dummy_like(tensor: Tensor, always_allocate: bool = False) -> Tensor:
    """Return a constant tensor with the shape and type of `tensor`. A large one is a view that takes no memory."""
    dummy = torch.tensor(0.01).to(tensor.dtype).expand(tensor.shape)
    return dummy.contiguous() if always_allocate or not _is_large(tensor) else dummy


def _is_large(tensor: Tensor) -> bool:
    return tensor.numel() > _SMALL_TENSOR_ELEMENTS


class _ShapesOnlyIfLarge(TorchDispatchMode):
    """Within this mode, an operation that takes or gives a large tensor returns a dummy of the right shape.

    Operations on small tensors are really computed, so a model can still look at its own values.
    """

    def __torch_dispatch__(self, operation: OpOverload, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        has_large_input = any(isinstance(leaf, Tensor) and _is_large(leaf) for leaf in tree_leaves((args, kwargs)))
        if operation._schema.is_mutable and (has_large_input or 0 in args[0].stride()):
            return args[0]  # A dummy cannot be written to.
        may_be_large = has_large_input or operation.overloadpacket.__name__ in _GROWING_OPERATIONS
        if operation.is_view or not may_be_large:
            try:
                return operation(*args, **kwargs)
            except RuntimeError:
                # A view of a large dummy may need real strides. Its shape can still be found below.
                if not has_large_input:
                    raise
        shapes = _run_on_meta(operation, args, kwargs)
        if not has_large_input and not _is_large(shapes):
            return operation(*args, **kwargs)
        return tree_map_only(Tensor, _dummy_like, shapes)


def _run_on_meta(operation: OpOverload, args: Any, kwargs: Any) -> Any:
    """Return the operation's result on the `meta` device, where tensors have shapes and types but no values."""

    def on_meta(tensor: Tensor) -> Tensor:
        return torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")

    meta_args, meta_kwargs = tree_map_only(Tensor, on_meta, (args, kwargs))
    if "device" in meta_kwargs:
        meta_kwargs["device"] = "meta"
    return operation(*meta_args, **meta_kwargs)
