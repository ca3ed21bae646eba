"""Replacing parts of a model for the length of one pass, so that between passes it is a stock model."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from peft.tuners import lora
from torch import nn
from transformers import AttentionInterface, PreTrainedModel

_ABSENT = object()


class Patch(NamedTuple):
    """A value for one attribute of a layer, or of a Python module. A layer's class is never changed."""

    owner: object
    name: str
    value: object


@contextmanager
def patched(patches: Sequence[Patch]) -> Iterator[None]:
    """Within the block, each owner has its patch's value.

    Activation checkpointing enters this again for every layer, so it bypasses the slow `setattr` of torch's modules.
    """
    earlier_values = [vars(owner).get(name, _ABSENT) for owner, name, _ in patches]
    for owner, name, value in patches:
        vars(owner)[name] = value
    try:
        yield
    finally:
        for (owner, name, _), value in zip(patches, earlier_values, strict=True):
            if value is _ABSENT:
                del vars(owner)[name]
            else:
                vars(owner)[name] = value


@contextmanager
def replaced_attention(model: PreTrainedModel, attention: Callable[..., object]) -> Iterator[None]:
    """Within the block, the model builds no mask, and calls `attention` with any keywords that it is given."""
    name = f"outlast_{attention.__name__}"
    AttentionInterface.register(name, attention)
    config = model.config.get_text_config()
    stock_attention = config._attn_implementation
    config._attn_implementation = name
    try:
        yield
    finally:
        config._attn_implementation = stock_attention


def text_body(model: PreTrainedModel) -> nn.Module:
    """Return the part of a model that turns token ids into hidden states. Beside a tower, it is the text model."""
    return getattr(model.base_model, "language_model", model.base_model)


def uncast_adapter_inputs(model: nn.Module) -> list[Patch]:
    """Return patches that keep peft from converting each adapter's input to fp32. They are for use under autocast.

    Autocast would convert the input straight back, and keep that copy for the backward pass. The adapters' weights stay
    in fp32. DoRA is left alone: it computes its norms in its input's dtype, and bf16 would round small updates away.
    """
    layers = [layer for layer in model.modules() if type(layer) is lora.Linear and not layer.lora_variant]
    return [Patch(layer, "cast_input_dtype_enabled", False) for layer in layers]
