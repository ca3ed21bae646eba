"""Building the model that a job names: to train it, with a checkpoint's weights, or from an export's folder."""

import io
import json
from collections.abc import Mapping
from contextlib import redirect_stderr
from pathlib import Path
from typing import Any

import torch
from accelerate import dispatch_model, init_empty_weights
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
from outlast.models.placement import Placement, place
from outlast.runs import scratch

ADAPTER_CONFIG = "adapter_config.json"
Weights = Mapping[str, Tensor] | None


def build_model(spec: ModelSpec, tokenizer: PreTrainedTokenizerBase, precision: str, device: Device) -> nn.Module:
    """The model at step 0, in training mode. Trained weights are fp32, and frozen ones in `precision`.

    On the `meta` device no weights are loaded, though buffers hold their real values.
    """
    device, config = torch.device(device), load_config(spec, tokenizer)
    dtype = DTYPES[precision] if spec.lora else torch.float32
    torch.manual_seed(spec.seed)
    is_empty = device.type == "meta"
    return trainable(
        spec, empty_model(spec, config, dtype) if is_empty else starting_model(spec, config, dtype, {"": device})
    )


def trainable(spec: ModelSpec, model: Any) -> nn.Module:
    if spec.lora:
        torch.default_generator.manual_seed(spec.seed)
        model = adapters.add_adapters(model, spec.lora)
    for weight in trained_weights(model).values():
        weight.data = weight.data.float()
    return model.train()


def trained_weights(model: nn.Module) -> dict[str, nn.Parameter]:
    """Under transformers' names, or for adapters the names in peft's file."""
    name_of = adapters.name_in_adapter_file if hasattr(model, "peft_config") else str
    return {name_of(name): weight for name, weight in model.named_parameters() if weight.requires_grad}


def load_trained(
    spec: ModelSpec, tokenizer: Any, weights: Weights, precision: str, device: Device | Placement, merge: bool = True
) -> nn.Module:
    """A stock model in eval mode with a checkpoint's `weights`, or the starting model. Generators are left alone.

    Under `model.quantize` the frozen weights have the values that training saw. Only a placement keeps them in 4 bits,
    and the adapters then stay apart.
    """
    placement = device if isinstance(device, Placement) else Placement({"": torch.device(device)})
    config, dtype = load_config(spec, tokenizer), DTYPES[precision]
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.default_generator.manual_seed(spec.seed)
        if weights is not None and not spec.pretrained and "cpu" not in map(str, placement.device_map.values()):
            return _assembled(empty_model(spec, config, dtype), weights, placement).eval()
        model = starting_model(spec, config, dtype, placement.device_map)
        if spec.quantize and not placement.in_4_bits:
            model = model.dequantize(dtype)
        lora = spec.lora if weights is not None or not merge else None
        if lora:
            torch.default_generator.manual_seed(spec.seed)
            model = adapters.add_adapters(model, lora)
        if weights is not None:
            for name, weight in trained_weights(model).items():
                weight.copy_(weights[name])
        return (adapters.merged(model) if lora and merge else model).eval()


def _assembled(empty: Any, weights: Mapping[str, Tensor], placement: Placement) -> nn.Module:
    """A model that was trained from scratch, one weight at a time, so that main memory never holds it."""
    for name, blank in trained_weights(empty).items():
        device = next(at for unit, at in placement.device_map.items() if f"{name}.".startswith(unit and f"{unit}."))
        module, _, key = name.rpartition(".")
        setattr(empty.get_submodule(module), key, nn.Parameter(weights[name].to(device, blank.dtype)))
    empty.tie_weights()
    return dispatch_model(empty, placement.device_map)


def load_model(spec: ModelSpec, tokenizer: Any, weights: Weights, precision: str, device: Device) -> Any:
    """`load_trained` where it fits, also for a model that is stored quantized."""
    config, device = load_config(spec, tokenizer), torch.device(device)
    with torch.random.fork_rng(devices=[]):
        empty = empty_model(spec, config, DTYPES[precision])
    is_as_stored = bool(spec.pretrained) and weights is None and not spec.quantize
    placement = place(empty, device, may_quantize=bool(spec.quantize), may_offload=is_as_stored)
    if not is_quantized(config):
        return load_trained(spec, tokenizer, weights, precision, placement)
    # compressed-tensors draws four progress bars that have no switch, and unpacks its weights in the first pass.
    with redirect_stderr(io.StringIO()), torch.no_grad():
        model = load_trained(spec, tokenizer, weights, precision, placement)
        model(input_ids=torch.zeros((1, 1), dtype=torch.long, device=device))
    return model


def load_folder(spec: ModelSpec, folder: Path, tokenizer: Any, precision: str, device: Device) -> Any:
    """The model in `folder`, read by stock transformers, or by peft over its base model."""
    model = load_model(whole_model_of(spec, folder), tokenizer, None, precision, device)
    if (folder / ADAPTER_CONFIG).is_file():
        with adapters.bitsandbytes_only_if_quantized(model):
            model = adapters.merged(PeftModel.from_pretrained(model, folder, torch_device="cpu")).eval()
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
        model = from_config(spec, config, dtype)
    model.tie_weights()
    return model


def from_config(spec: ModelSpec, config: PretrainedConfig, dtype: torch.dtype) -> PreTrainedModel:
    try:
        return AutoModelForCausalLM.from_config(config, dtype=dtype, trust_remote_code=spec.trust_remote_code)
    except BAD_VALUES as error:
        if "allocate memory" in str(error):
            raise
        key = "model.pretrained" if spec.pretrained else "model.architecture"
        raise InputError(f"{key} makes no {config.model_type} model: {first_line(error)}.", key) from error


def starting_model(spec: ModelSpec, config: PretrainedConfig, dtype: torch.dtype, device_map: dict[str, Any]) -> Any:
    name, key, is_on_cpu = spec.pretrained, "model.pretrained", {*map(str, device_map.values())} == {"cpu"}
    if not name:
        # Drawn in fp32 on the CPU, so that a seed gives the same model everywhere. Buffers keep their precision.
        model = from_config(spec, config, torch.float32)
        for weight in model.parameters():
            weight.data = weight.data.to(dtype)
        model.config.dtype = dtype
        return model if is_on_cpu else dispatch_model(model, device_map)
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
            device_map=None if is_on_cpu and not spec.quantize else device_map,
            # Only for offloaded weights that cannot be read again from their files as they are.
            offload_folder=scratch.folder() if "disk" in device_map.values() else None,
            # Else it fetches kernels for the device from the hub, when it can reach it.
            use_kernels=False,
            **({"quantization_config": adapters.nf4_config(dtype)} if spec.quantize else {}),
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
    return model
