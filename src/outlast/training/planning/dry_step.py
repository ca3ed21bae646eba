"""One training step of the whole model without its weights, so that what would fail in a run fails in `check`."""

import re
import warnings
from contextlib import nullcontext, suppress
from importlib.metadata import version
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from outlast.devices.hardware import choose_precision
from outlast.errors import InputError
from outlast.job.resolved import ModelSpec
from outlast.kernels.forward import Forward
from outlast.models.configs import first_line, load_config
from outlast.models.loading.loader import build_model, trained_weights
from outlast.models.loading.slices import replace_weights
from outlast.models.parts import expert_weights
from outlast.models.sample import Sample
from outlast.storage.cache import remembered

_SMALL_MODEL, _SMALL_TENSOR = 2**24, 2**16
# These can make a large tensor from small ones.
_GROWING = {"mm", "bmm", "addmm", "baddbmm", "mul", "zeros", "new_zeros", "select_backward", "slice_backward"}
_GROWING |= {"embedding_dense_backward"}


def try_step(spec: ModelSpec, tokenizer: Any) -> list[str]:
    """Raises InputError if the model cannot be trained. Returns a warning where the trial itself may be at fault."""
    config, precision = load_config(spec, tokenizer), choose_precision(spec.precision, "cpu")
    made_from = [config.to_json_string(), spec.model_dump(mode="json"), precision]
    try:
        remembered(
            "trials",
            [made_from, *map(version, ("outlast", "torch", "transformers", "peft"))],
            lambda: _step(spec, tokenizer, precision),
        )
    except InputError:
        raise
    except Exception as error:  # a model is a program, and can raise anything
        cause = (
            f"a trial step of this {config.model_type} model fails ({type(error).__name__}: {first_line(error)[:200]})"
        )
        # Code of its own, or kernels that only a GPU runs, may need what the trial lacks.
        if spec.trust_remote_code or re.search("cuda|triton|gpu", str(error), re.IGNORECASE):
            return [f"Without its weights and on the CPU, {cause}. The run may fail too."]
        fix = "Try other model.lora.targets, or another model." if spec.lora else "Give another model."
        raise InputError(f"{cause}. {fix}", "model.pretrained" if spec.pretrained else "model.architecture") from error
    return []


def _step(spec: ModelSpec, tokenizer: Any, precision: str) -> str:
    with torch.random.fork_rng(devices=[]), warnings.catch_warnings(action="ignore"):
        model: Any = build_model(spec, tokenizer, precision, "meta")
        is_small = sum(weight.numel() for weight in model.parameters()) <= _SMALL_MODEL
        blanks = {each: nn.Parameter(_blank(each, is_small), each.requires_grad) for each in model.parameters()}
        replace_weights(model, lambda _, weight: blanks[weight])
        if not is_small and expert_weights(model):
            model.set_experts_implementation("eager")
        with nullcontext() if is_small else _Weightless():
            rows = [Sample(np.arange(3, 3 + length), np.arange(length) > 1) for length in (7, 4)]
            loss = Forward(model, precision, "plain").summed_loss(rows)
            torch.autograd.grad(loss, list(trained_weights(model).values()), allow_unused=True)
    return "passed"


def _blank(like: Tensor, is_whole: bool = False) -> Tensor:
    """A large one takes no memory."""
    value = torch.tensor(0.01).to(like.dtype).expand(like.shape)
    return value.contiguous() if is_whole or like.numel() <= _SMALL_TENSOR else value


class _Weightless(TorchDispatchMode):
    """Gives only the shape of what is large. The rest is computed, so a model can still look at its own values."""

    def __torch_dispatch__(self, function: Any, _types: Any, arguments: Any = (), options: Any = None) -> Any:
        given, options = [each for each in tree_leaves((arguments, options)) if isinstance(each, Tensor)], options or {}
        is_large = any(each.numel() > _SMALL_TENSOR for each in given)
        if function._schema.is_mutable and (is_large or 0 in arguments[0].stride()):
            return arguments[0]
        if function.is_view or not (is_large or function.overloadpacket.__name__ in _GROWING):
            with suppress(RuntimeError) if is_large else nullcontext():  # a view that needs real strides
                return function(*arguments, **options)
        shapes, named = tree_map_only(
            Tensor, lambda each: torch.empty(each.shape, dtype=each.dtype, device="meta"), (arguments, options)
        )
        output = function(*shapes, **named | ({"device": "meta"} if "device" in named else {}))
        if not is_large and output.numel() <= _SMALL_TENSOR:
            return function(*arguments, **options)
        return tree_map_only(Tensor, _blank, output)
