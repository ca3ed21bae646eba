"""Building the model that a job names: to train it, or with a checkpoint's weights."""

from collections.abc import Mapping

import torch
from accelerate import init_empty_weights
from safetensors import SafetensorError
from torch import Tensor, nn
from transformers import AutoModelForCausalLM, PretrainedConfig, PreTrainedModel, PreTrainedTokenizerBase
from transformers.utils import logging

from outlast.errors import InputError
from outlast.job.settings import Job
from outlast.training import adapters
from outlast.training.configs import BAD_VALUES, first_line, load_config
from outlast.training.hardware import DTYPES, Device
from outlast.training.hub import model_folder


def build_model(job: Job, tokenizer: PreTrainedTokenizerBase, precision: str, device: Device) -> nn.Module:
    """The model at step 0, in training mode. Trained weights are fp32, and frozen ones in `precision`.

    On the `meta` device no weights are loaded, though buffers hold their real values.
    """
    assert job.model
    device, config = torch.device(device), load_config(job, tokenizer)
    dtype = DTYPES[precision] if job.model.lora else torch.float32
    torch.manual_seed(job.seed)
    model = empty_model(job, config, dtype) if device.type == "meta" else _starting(job, config, dtype, device)
    if job.model.lora:
        torch.manual_seed(job.seed)
        model = adapters.add_adapters(model, job.model.lora)
    for weight in trained_weights(model).values():
        weight.data = weight.data.float()
    return model.train()


def trained_weights(model: nn.Module) -> dict[str, nn.Parameter]:
    """Under transformers' names, or for adapters the names in peft's file."""
    name_of = adapters.name_in_adapter_file if hasattr(model, "peft_config") else str
    return {name_of(name): weight for name, weight in model.named_parameters() if weight.requires_grad}


def load_trained(
    job: Job,
    tokenizer: PreTrainedTokenizerBase,
    weights: Mapping[str, Tensor] | None,
    precision: str,
    device: Device,
    merge: bool = True,
) -> nn.Module:
    """A stock model in eval mode with a checkpoint's `weights`, or the starting model. Generators are left alone.

    Under `model.quantize` the frozen weights have the values that training saw, but are no longer held in 4 bits.
    """
    assert job.model
    device, dtype = torch.device(device), DTYPES[precision]
    with torch.random.fork_rng(devices=[device] if device.type == "cuda" else []), torch.no_grad():
        torch.manual_seed(job.seed)
        model = _starting(job, load_config(job, tokenizer), dtype, device)
        if job.model.quantize:
            model = model.dequantize(dtype)
        lora = job.model.lora if weights is not None or not merge else None
        if lora:
            torch.manual_seed(job.seed)
            model = adapters.add_adapters(model, lora)
        if weights is not None:
            for name, weight in trained_weights(model).items():
                weight.copy_(weights[name])
        return (adapters.merged(model) if lora and merge else model).eval()


def empty_model(job: Job, config: PretrainedConfig, dtype: torch.dtype) -> PreTrainedModel:
    with init_empty_weights(include_buffers=False):
        model = _from_config(job, config, dtype)
    model.tie_weights()
    return model


def _from_config(job: Job, config: PretrainedConfig, dtype: torch.dtype) -> PreTrainedModel:
    assert job.model
    try:
        return AutoModelForCausalLM.from_config(config, dtype=dtype, trust_remote_code=job.model.trust_remote_code)
    except BAD_VALUES as error:
        if "allocate memory" in str(error):
            raise
        key = "model.pretrained" if job.model.pretrained else "model.architecture"
        raise InputError(f"{key} makes no {config.model_type} model: {first_line(error)}.", key) from error


def _starting(job: Job, config: PretrainedConfig, dtype: torch.dtype, device: torch.device) -> PreTrainedModel:
    assert job.model
    name, key = job.model.pretrained, "model.pretrained"
    if not name:
        # Drawn in fp32 on the CPU, so that a seed gives the same model everywhere. Buffers keep their precision.
        model = _from_config(job, config, torch.float32)
        for weight in model.parameters():
            weight.data = weight.data.to(dtype)
        model.config.dtype = dtype
        return model.to(device)
    folder, _ = model_folder(name, job.model.revision, weights=True, key=key)
    logging.disable_progress_bar()
    try:
        model, report = AutoModelForCausalLM.from_pretrained(
            folder,
            config=config,
            dtype=dtype,
            trust_remote_code=job.model.trust_remote_code,
            output_loading_info=True,
            ignore_mismatched_sizes=True,
            **(adapters.nf4_options(dtype, device) if job.model.quantize else {}),
        )
    except SafetensorError as error:
        cause = f"{name}: its weights cannot be read ({error})"
        raise InputError(f"{cause}. Copy or download them again; in a git clone, run git lfs pull.", key) from error
    if lacking := sorted({*report["missing_keys"], *(entry[0] for entry in report["mismatched_keys"])}):
        cause = f"{name}: {len(lacking)} of the weights that its config.json needs are missing or of another shape"
        raise InputError(f"{cause}, such as {lacking[0]}. Give a whole causal language model.", key)
    if job.model.quantize:
        adapters.keep_trainable(model)
    model.name_or_path = model.config.name_or_path = name
    return model.to(device)
