"""Building the model that a job names: to train it, with a checkpoint's weights, or from an export's folder."""

import io
import json
from collections.abc import Mapping
from contextlib import redirect_stderr
from pathlib import Path
from typing import Any

import torch
from accelerate import init_empty_weights
from peft import PeftModel
from safetensors import SafetensorError
from torch import Tensor, nn
from transformers import AutoModelForCausalLM, PretrainedConfig, PreTrainedModel, PreTrainedTokenizerBase
from transformers.utils import logging

from outlast.errors import InputError
from outlast.job.resolved import ModelSpec
from outlast.models import adapters
from outlast.models.configs import BAD_VALUES, first_line, is_quantized, load_config
from outlast.models.hardware import DTYPES, Device
from outlast.models.hub import model_folder

ADAPTER_CONFIG = "adapter_config.json"
Weights = Mapping[str, Tensor] | None


def build_model(spec: ModelSpec, tokenizer: PreTrainedTokenizerBase, precision: str, device: Device) -> nn.Module:
    """The model at step 0, in training mode. Trained weights are fp32, and frozen ones in `precision`.

    On the `meta` device no weights are loaded, though buffers hold their real values.
    """
    device, config = torch.device(device), load_config(spec, tokenizer)
    dtype = DTYPES[precision] if spec.lora else torch.float32
    torch.manual_seed(spec.seed)
    model = empty_model(spec, config, dtype) if device.type == "meta" else _starting(spec, config, dtype, device)
    if spec.lora:
        torch.manual_seed(spec.seed)
        model = adapters.add_adapters(model, spec.lora)
    for weight in trained_weights(model).values():
        weight.data = weight.data.float()
    return model.train()


def trained_weights(model: nn.Module) -> dict[str, nn.Parameter]:
    """Under transformers' names, or for adapters the names in peft's file."""
    name_of = adapters.name_in_adapter_file if hasattr(model, "peft_config") else str
    return {name_of(name): weight for name, weight in model.named_parameters() if weight.requires_grad}


def load_trained(
    spec: ModelSpec, tokenizer: Any, weights: Weights, precision: str, device: Device, merge: bool = True
) -> nn.Module:
    """A stock model in eval mode with a checkpoint's `weights`, or the starting model. Generators are left alone.

    Under `model.quantize` the frozen weights have the values that training saw, but are no longer held in 4 bits.
    """
    device, dtype = torch.device(device), DTYPES[precision]
    with torch.random.fork_rng(devices=[device] if device.type == "cuda" else []), torch.no_grad():
        torch.manual_seed(spec.seed)
        model = _starting(spec, load_config(spec, tokenizer), dtype, device)
        if spec.quantize:
            model = model.dequantize(dtype)
        lora = spec.lora if weights is not None or not merge else None
        if lora:
            torch.manual_seed(spec.seed)
            model = adapters.add_adapters(model, lora)
        if weights is not None:
            for name, weight in trained_weights(model).items():
                weight.copy_(weights[name])
        return (adapters.merged(model) if lora and merge else model).eval()


def load_model(spec: ModelSpec, tokenizer: Any, weights: Weights, precision: str, device: Device) -> Any:
    """`load_trained`, also for a model that is stored quantized."""
    if not is_quantized(load_config(spec, tokenizer)):
        return load_trained(spec, tokenizer, weights, precision, device)
    # compressed-tensors draws four progress bars that have no switch, and unpacks its weights in the first pass.
    with redirect_stderr(io.StringIO()), torch.no_grad():
        model = load_trained(spec, tokenizer, weights, precision, device)
        model(input_ids=torch.zeros((1, 1), dtype=torch.long, device=device))
    return model


def load_folder(spec: ModelSpec, folder: Path, tokenizer: Any, precision: str, device: Device) -> Any:
    """The model in `folder`, read by stock transformers, or by peft over its base model."""
    model = load_model(whole_model_of(spec, folder), tokenizer, None, precision, device)
    if (folder / ADAPTER_CONFIG).is_file():
        with adapters.bitsandbytes_only_if_quantized(model):
            model = adapters.merged(PeftModel.from_pretrained(model, folder)).eval()
    return model


def whole_model_of(spec: ModelSpec, folder: Path) -> ModelSpec:
    """The model in `folder` or, if that holds adapters, the model under them."""
    if not (folder / ADAPTER_CONFIG).is_file():
        return spec.about(str(folder))
    config = json.loads((folder / ADAPTER_CONFIG).read_bytes())
    base = spec.about(config["base_model_name_or_path"], config.get("revision"))
    # Adapters that were trained over 4-bit weights are right only over the same.
    return base.changed(quantize=spec.quantize if spec.pretrained == base.pretrained else None)


def empty_model(spec: ModelSpec, config: PretrainedConfig, dtype: torch.dtype) -> PreTrainedModel:
    with init_empty_weights(include_buffers=False):
        model = _from_config(spec, config, dtype)
    model.tie_weights()
    return model


def _from_config(spec: ModelSpec, config: PretrainedConfig, dtype: torch.dtype) -> PreTrainedModel:
    try:
        return AutoModelForCausalLM.from_config(config, dtype=dtype, trust_remote_code=spec.trust_remote_code)
    except BAD_VALUES as error:
        if "allocate memory" in str(error):
            raise
        key = "model.pretrained" if spec.pretrained else "model.architecture"
        raise InputError(f"{key} makes no {config.model_type} model: {first_line(error)}.", key) from error


def _starting(spec: ModelSpec, config: PretrainedConfig, dtype: torch.dtype, device: torch.device) -> PreTrainedModel:
    name, key = spec.pretrained, "model.pretrained"
    if not name:
        # Drawn in fp32 on the CPU, so that a seed gives the same model everywhere. Buffers keep their precision.
        model = _from_config(spec, config, torch.float32)
        for weight in model.parameters():
            weight.data = weight.data.to(dtype)
        model.config.dtype = dtype
        return model.to(device)
    folder, _ = model_folder(name, spec.revision, weights=True, key=key)
    logging.disable_progress_bar()
    try:
        model, report = AutoModelForCausalLM.from_pretrained(
            folder,
            config=config,
            dtype=dtype,
            trust_remote_code=spec.trust_remote_code,
            output_loading_info=True,
            ignore_mismatched_sizes=True,
            **(adapters.nf4_options(dtype, device) if spec.quantize else {}),
        )
    except SafetensorError as error:
        cause = f"{name}: its weights cannot be read ({error})"
        raise InputError(f"{cause}. Copy or download them again; in a git clone, run git lfs pull.", key) from error
    if lacking := sorted({*report["missing_keys"], *(entry[0] for entry in report["mismatched_keys"])}):
        cause = f"{name}: {len(lacking)} of the weights that its config.json needs are missing or of another shape"
        raise InputError(f"{cause}, such as {lacking[0]}. Give a whole causal language model.", key)
    if spec.quantize:
        adapters.keep_trainable(model)
    model.name_or_path = model.config.name_or_path = name
    return model.to(device)
