"""LoRA and DoRA adapters, over a frozen model that may be held in 4 bits."""

import importlib.util
import logging
import sys
import warnings
from collections.abc import Iterator
from contextlib import AbstractContextManager
from typing import Any
from unittest.mock import patch

import torch
from peft import LoraConfig, PeftModel, get_peft_model
from torch import nn
from transformers import BitsAndBytesConfig, PreTrainedModel
from transformers.pytorch_utils import Conv1D

from outlast.errors import InputError
from outlast.job.resolved import ModelSpec
from outlast.job.training_settings import Lora
from outlast.models.configs import is_quantized
from outlast.text import did_you_mean, needs_extra

FUSED_LAYERS = {"qkv_proj": ("q_proj", "k_proj", "v_proj"), "gate_up_proj": ("gate_proj", "up_proj")}


def add_adapters(model: PreTrainedModel, lora: Lora) -> PeftModel:
    config = LoraConfig(
        task_type="CAUSAL_LM",
        r=lora.rank,
        lora_alpha=lora.alpha,
        lora_dropout=lora.dropout,
        use_dora=lora.dora,
        target_modules=_checked(model, lora.targets) if lora.targets else _every_linear_layer(model),
    )
    with warnings.catch_warnings(), bitsandbytes_only_if_quantized(model):
        # peft warns of tied embeddings, which `merged` unties, and of GPT-2's layout, which it corrects itself.
        warnings.filterwarnings("ignore", ".*(tie_word_embeddings|fan_in_fan_out)")
        return get_peft_model(model, config)


def bitsandbytes_only_if_quantized(model: PreTrainedModel) -> AbstractContextManager[Any]:
    """peft imports it wherever it is installed, which would add two seconds and a call to the hub to every start."""
    quantized = getattr(model, "is_loaded_in_4bit", False)
    checks: dict[str, Any] = dict.fromkeys(("is_bnb_available", "is_bnb_4bit_available"), lambda: quantized)
    return patch.multiple("peft.tuners.lora.model", create=True, **checks)


def name_in_adapter_file(name: str) -> str:
    return name.replace(".lora_magnitude_vector.default.weight", ".lora_magnitude_vector").replace(".default", "")


def magnitudes(model: nn.Module) -> Iterator[tuple[Any, Any, int]]:
    """Each of DoRA's, with the weight and the dimension over whose norms it begins."""
    for layer in model.modules():
        if vectors := getattr(layer, "lora_magnitude_vector", None):
            base: Any = layer.base_layer
            yield vectors["default"].weight, base.weight, int(isinstance(base, nn.Linear))


def merged(adapted: PeftModel) -> PreTrainedModel:
    """Over 4-bit weights, whose rounding would swallow them, the adapters stay in the model as layers."""
    if is_quantized(adapted.config):
        model = adapted.get_base_model()
        del model.peft_config
        return model
    ends = adapted.get_input_embeddings(), adapted.get_output_embeddings()
    if ends[0].weight is ends[1].weight and any(hasattr(end, "base_layer") for end in ends):
        # Merged into a shared matrix, the adapter of one end would change the other too.
        head = getattr(ends[1], "base_layer", ends[1])
        head.weight = nn.Parameter(head.weight.clone(), requires_grad=False)
        adapted.config.tie_word_embeddings = False
        adapted.get_base_model().all_tied_weights_keys = {}
    return adapted.merge_and_unload()


def check_nf4(spec: ModelSpec) -> None:
    if not importlib.util.find_spec("bitsandbytes"):
        raise InputError(f"model.quantize {needs_extra('qlora')}", "model.quantize")
    if spec.is_sharded:
        raise InputError("4-bit weights cannot be sharded. Use ddp, or remove model.quantize.", "model.quantize")


def nf4_config(dtype: torch.dtype) -> BitsAndBytesConfig:
    """What makes `from_pretrained` quantize each linear layer but the output as it reads it."""
    import_bitsandbytes()
    return BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=dtype)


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


def _every_linear_layer(model: PreTrainedModel) -> list[str]:
    head = model.get_output_embeddings()
    kinds = nn.Linear | Conv1D
    names = {name for name, layer in model.named_modules() if isinstance(layer, kinds) and layer is not head}
    endings = {name.rpartition(".")[2] for name in names}
    # Short names make a readable adapter_config.json, but peft also matches them against other layers and experts.
    others = {name for name, _ in model.named_modules()} - names
    has_experts = any(weight.ndim > 2 for weight in model.parameters())
    return sorted(names if has_experts or endings & {name.rpartition(".")[2] for name in others} else endings)


def _checked(model: PreTrainedModel, targets: list[str]) -> list[str]:
    """peft is content when any one target matches, and leaves the others out without a word."""
    kinds = nn.Linear | Conv1D | nn.Embedding
    modules = dict(model.named_modules())
    endings = sorted({name.rpartition(".")[2] for name, layer in modules.items() if isinstance(layer, kinds)})
    for target in targets:
        found = [layer for name, layer in modules.items() if f".{name}".endswith(f".{target}")]
        if not found or not all(isinstance(layer, kinds) for layer in found):
            fused = [name for name in endings if target in FUSED_LAYERS.get(name, ())]
            hint = f" It is part of {fused[0]} here." if fused else did_you_mean(target, endings)
            cause = f"LoRA target {target} matches no linear layer of this {model.config.model_type} model."
            raise InputError(f"{cause}{hint} Choose from {', '.join(endings)}.", "model.lora.targets")
    return targets
