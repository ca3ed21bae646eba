"""Holding frozen weights in 4 bits, with bitsandbytes."""

import importlib.util
import logging
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from peft.import_utils import is_bnb_4bit_available, is_bnb_available
from torch import Tensor, nn
from transformers import BitsAndBytesConfig, PretrainedConfig, PreTrainedModel
from transformers.pytorch_utils import Conv1D
from transformers.quantizers.base import HfQuantizer
from transformers.quantizers.quantizers_utils import should_convert_module

from outlast.errors import InputError
from outlast.job.resolved import ModelSpec
from outlast.models.parts import LINEAR, inner_linear_layers
from outlast.text import needs_extra


def check_nf4(spec: ModelSpec) -> None:
    """Raise InputError if `model.quantize` cannot be used on this machine, or with the job's parallelism."""
    if not importlib.util.find_spec("bitsandbytes"):
        raise InputError(f"model.quantize {needs_extra('qlora')}", "model.quantize")
    if spec.is_sharded:
        raise InputError("4-bit weights cannot be sharded. Use ddp, or remove model.quantize.", "model.quantize")


def nf4_layers(model: PreTrainedModel, spec: ModelSpec, stored_config: PretrainedConfig | None) -> list[str]:
    """Return the names of the layers that `model.quantize` holds in 4 bits. The model need have no weights.

    If the model is stored in 4 bits, the layers that its own quantization left exact stay exact.
    """
    if not spec.quantize:
        return []
    stored_quantization = getattr(stored_config, "quantization_config", None) or {}
    stored_exact = stored_quantization.get("llm_int8_skip_modules") or []
    exact = HfQuantizer.get_modules_to_not_convert(
        model, stored_exact, model._keep_in_fp32_modules, add_default_skips=True
    )
    return [
        name
        for name, layer in inner_linear_layers(model).items()
        if type(layer) in (nn.Linear, Conv1D) and should_convert_module(name, exact)
    ]


def quantization_config(model: nn.Module, layer_names: list[str], dtype: torch.dtype) -> BitsAndBytesConfig:
    """Return the config that makes `from_pretrained` quantize just those layers as it reads them.

    `model` is the same model without weights, and `dtype` is the precision of the matmuls.
    """
    import_bitsandbytes()
    linear_layers = {name for name, layer in model.named_modules() if isinstance(layer, LINEAR)}
    skipped = [f"{re.escape(name)}$" for name in sorted(linear_layers - set(layer_names))]
    return BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=dtype, llm_int8_skip_modules=skipped
    )


def quantize_and_dequantize(weight: Tensor, layer: nn.Module) -> Tensor:
    """Quantize a layer's weight to nf4 and back, which gives the values that the layer has in training."""
    import_bitsandbytes()
    from bitsandbytes import functional

    def round_trip(matrix: Tensor) -> Tensor:
        packed, state = functional.quantize_4bit(matrix, quant_type="nf4")
        return functional.dequantize_4bit(packed, state)

    if isinstance(layer, Conv1D):  # Its weight is stored transposed, and is quantized as a linear layer's.
        return round_trip(weight.T.contiguous()).T.contiguous()
    return round_trip(weight)


def keep_trainable(model: PreTrainedModel) -> None:
    """Keep bitsandbytes from repacking the model's 4-bit weights into a form that passes no gradient.

    On a processor with AVX512-BF16, it would do so in the first forward pass in eval mode.
    """
    for module in model.modules():
        if hasattr(module, "support_avx512bf16_for_cpu"):
            module.support_avx512bf16_for_cpu = False


def import_bitsandbytes() -> None:
    """Import bitsandbytes without its warnings, and without letting it reach the hub.

    If it can import the `kernels` package, it fetches and runs code from the hub that training never uses.
    """
    logging.getLogger("bitsandbytes.backends.cpu.ops").setLevel(logging.ERROR)
    with _package_hidden("kernels"):
        importlib.import_module("bitsandbytes")


@contextmanager
def without_importing_bitsandbytes() -> Iterator[None]:
    """Keep peft from importing bitsandbytes within the block. A process with a 4-bit model has imported it already.

    peft imports it wherever it is installed, which would add two seconds and a call to the hub to every start.
    """
    if "bitsandbytes" in sys.modules:
        yield
        return
    _forget_whether_peft_found_bitsandbytes()
    try:
        with _package_hidden("bitsandbytes"):
            yield
    finally:
        _forget_whether_peft_found_bitsandbytes()


def _forget_whether_peft_found_bitsandbytes() -> None:
    is_bnb_available.cache_clear()
    is_bnb_4bit_available.cache_clear()


@contextmanager
def _package_hidden(name: str) -> Iterator[None]:
    """Make a package look uninstalled within the block. Python takes None in `sys.modules` to mean that."""
    imported = sys.modules.get(name)
    sys.modules[name] = None  # type: ignore[assignment]
    try:
        yield
    finally:
        del sys.modules[name]
        if imported:
            sys.modules[name] = imported
