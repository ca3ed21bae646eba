"""Recognizing the quantized formats that a pretrained model may be stored in, and which of them can be trained."""

from collections.abc import Mapping
from importlib.util import find_spec
from typing import Any, Literal

from outlast.errors import InputError
from outlast.text import needs_extra

QuantizationConfig = Mapping[str, Any]
"""The `quantization_config` of a model's config.json."""
TrainableFormat = Literal["nf4", "fp8", "mxfp4"]


def trainable_format(quantization: QuantizationConfig) -> TrainableFormat | None:
    """Return the format of the stored weights if we can dequantize it for training, and otherwise None."""
    method = quantization.get("quant_method")
    is_compressed_fp8 = method == "compressed-tensors" and quantization.get("format") == "float-quantized"
    if method in ("fp8", "fbgemm_fp8") or is_compressed_fp8:
        return "fp8"
    if is_in_4_bits(quantization):
        return "nf4"
    if method == "mxfp4":
        return "mxfp4"
    return None


def is_in_4_bits(quantization: QuantizationConfig) -> bool:
    """Return whether the weights are stored in the 4-bit format of bitsandbytes."""
    return bool(quantization.get("load_in_4bit"))


def check_can_dequantize(model_name: str, quantization: QuantizationConfig) -> None:
    """Raise InputError unless the model's stored weights can be turned into plain numbers on this machine."""
    if not trainable_format(quantization):
        method = quantization.get("quant_method")
        cause = f"{model_name} is stored quantized ({method}), and only nf4, fp8 and mxfp4 can be trained."
        raise InputError(f"{cause} Give the unquantized model; model.quantize holds it in 4 bits.", "model.pretrained")
    if is_in_4_bits(quantization) and not find_spec("bitsandbytes"):
        message = f"{model_name} is stored in 4 bits, and reading it {needs_extra('qlora')}"
        raise InputError(message, "model.pretrained")
