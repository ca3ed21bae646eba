"""Holding frozen weights in 4 bits, with bitsandbytes."""

import importlib.util
import logging
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor, nn
from transformers import BitsAndBytesConfig, PreTrainedModel
from transformers.pytorch_utils import Conv1D
from transformers.quantizers import base
from transformers.quantizers.quantizers_utils import should_convert_module

from outlast.errors import InputError
from outlast.job.resolved import ModelSpec
from outlast.models.parts import LINEAR, hidden_layers
from outlast.text import needs_extra


def check_nf4(spec: ModelSpec) -> None:
    if not importlib.util.find_spec("bitsandbytes"):
        raise InputError(f"model.quantize {needs_extra('qlora')}", "model.quantize")
    if spec.is_sharded:
        raise InputError("4-bit weights cannot be sharded. Use ddp, or remove model.quantize.", "model.quantize")


def nf4_layers(empty: Any, spec: ModelSpec, stored: Any) -> list[str]:
    """Those that `model.quantize` rounds. What a `stored` config's own quantization left exact stays so."""
    if not spec.quantize:
        return []
    kept = (getattr(stored, "quantization_config", None) or {}).get("llm_int8_skip_modules") or []
    kept = base.HfQuantizer.get_modules_to_not_convert(empty, kept, empty._keep_in_fp32_modules, add_default_skips=True)
    layers = hidden_layers(empty)
    return [
        it for it, layer in layers.items() if type(layer) in (nn.Linear, Conv1D) and should_convert_module(it, kept)
    ]


@contextmanager
def quantizing(empty: nn.Module, layers: list[str], dtype: torch.dtype) -> Iterator[BitsAndBytesConfig]:
    """What makes `from_pretrained` quantize those layers as it reads them."""
    import_bitsandbytes()
    linear = {name for name, layer in empty.named_modules() if isinstance(layer, LINEAR)}
    kept = [f"{re.escape(name)}$" for name in sorted(linear - set(layers))]
    # It would rebuild Llama 4's experts as layers that the files do not have.
    with patch.dict(base.MODULES_TO_PATCH_FOR_QUANTIZATION, clear=True):
        yield BitsAndBytesConfig(
            load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=dtype, llm_int8_skip_modules=kept
        )


def rounded(weight: Tensor, layer: nn.Module) -> Tensor:
    """The values that the layer has in training."""
    import_bitsandbytes()
    from bitsandbytes import functional

    turn = (lambda matrix: matrix.T.contiguous()) if isinstance(layer, Conv1D) else (lambda matrix: matrix)
    return turn(functional.dequantize_4bit(*functional.quantize_4bit(turn(weight), quant_type="nf4")))


def keep_trainable(quantized: PreTrainedModel) -> None:
    """With AVX512-BF16, a forward pass in eval mode repacks 4-bit weights into a form that passes no gradient."""
    for module in quantized.modules():
        if hasattr(module, "support_avx512bf16_for_cpu"):
            module.support_avx512bf16_for_cpu = False


def import_bitsandbytes() -> None:
    """With the `kernels` package in sight, importing it fetches and runs code from the hub that training never uses."""
    logging.getLogger("bitsandbytes.backends.cpu.ops").setLevel(logging.ERROR)
    fetcher = sys.modules.get("kernels")
    sys.modules["kernels"] = None  # type: ignore[assignment]
    try:
        importlib.import_module("bitsandbytes")
    finally:
        del sys.modules["kernels"]
        if fetcher:
            sys.modules["kernels"] = fetcher
