"""Building the model that a job names: to describe it, to train it, or with a checkpoint's weights."""

from collections.abc import Mapping
from dataclasses import dataclass

import torch
from accelerate import init_empty_weights
from safetensors import SafetensorError
from torch import Tensor, nn
from transformers import AutoModelForCausalLM, PretrainedConfig, PreTrainedModel, PreTrainedTokenizerBase
from transformers.utils import logging

from outlast.errors import InputError
from outlast.job.settings import Job
from outlast.training import adapters
from outlast.training.configs import BAD_VALUES, first_line, load_config, read_config
from outlast.training.hardware import DTYPES, Device
from outlast.training.hub import model_folder
from outlast.training.kernels.paths import choose_path

SCORE_SETTINGS = ("attn_logit_softcapping", "attention_dropout", "attn_pdrop")


@dataclass(frozen=True)
class ModelFacts:
    model_type: str
    parameters: int
    """Of the model itself, without adapters."""
    trained_parameters: int
    flops_per_token: int
    """Of the products with weights in one token's forward and backward pass. Attention is left out."""
    kernels: str
    kernels_reason: str
    layers: int
    width: int
    heads_with_scores: int
    """Attention heads whose every score is kept for the backward pass, as under soft-capping or dropout."""
    vocab_size: int
    embedding_parameters: int
    """Of the embeddings and the output layer, which are never quantized."""
    layer_outputs: int
    """How many values the linear layers of one block produce for a token."""
    teacher_parameters: int


def describe(job: Job, tokenizer: PreTrainedTokenizerBase) -> ModelFacts:
    """Loads no weights, and raises InputError for whatever in `job.model` would fail later."""
    assert job.model
    if job.model.quantize:
        adapters.check_nf4(job)
    config = load_config(job, tokenizer)
    text = config.get_text_config()
    with torch.random.fork_rng(devices=[]):
        model = _empty(job, config, torch.float32)
        parameters = model.num_parameters()
        head = model.get_output_embeddings().weight
        ends = {module.weight for module in model.modules() if isinstance(module, nn.Embedding)} | {head}
        matrices = [weight for weight in model.parameters() if weight.ndim > 1 and weight not in ends]
        if job.model.lora:
            model = adapters.add_adapters(model, job.model.lora)
    trained = sum(weight.numel() for weight in trained_weights(model).values())

    def used(weight: Tensor) -> float:
        """A token passes through only some of a stack of experts."""
        return (
            min(1, (getattr(text, "num_experts_per_tok", None) or len(weight)) / len(weight)) if weight.ndim > 2 else 1
        )

    multiplied = head.numel() + sum(weight.numel() * used(weight) for weight in matrices)
    layers, width = getattr(text, "num_hidden_layers", 1), head.shape[1]
    outputs = sum(weight.numel() * used(weight) / weight.shape[-1] for weight in matrices)
    keeps_scores = config._attn_implementation == "eager" or any(getattr(text, key, 0) for key in SCORE_SETTINGS)
    kernels, reason = choose_path(config, job)
    return ModelFacts(
        model_type=config.model_type,
        parameters=parameters,
        trained_parameters=trained,
        flops_per_token=int(4 * multiplied + 6 * trained if job.model.lora else 6 * multiplied),
        kernels=kernels,
        kernels_reason=reason,
        layers=layers,
        width=width,
        heads_with_scores=getattr(text, "num_attention_heads", 0) if keeps_scores else 0,
        vocab_size=len(head),
        embedding_parameters=sum(weight.numel() for weight in ends),
        layer_outputs=int(outputs / layers),
        teacher_parameters=_teacher_parameters(job),
    )


def _teacher_parameters(job: Job) -> int:
    teacher = job.train.teacher and job.about(job.train.teacher).model
    return _empty(job, read_config(teacher, "train.teacher"), torch.float32).num_parameters() if teacher else 0


def build_model(job: Job, tokenizer: PreTrainedTokenizerBase, precision: str, device: Device) -> nn.Module:
    """The model at step 0, in training mode. Trained weights are fp32, and frozen ones in `precision`.

    On the `meta` device no weights are loaded, though buffers hold their real values.
    """
    assert job.model
    device, config = torch.device(device), load_config(job, tokenizer)
    dtype = DTYPES[precision] if job.model.lora else torch.float32
    torch.manual_seed(job.seed)
    model = _empty(job, config, dtype) if device.type == "meta" else _starting(job, config, dtype, device)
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


def _empty(job: Job, config: PretrainedConfig, dtype: torch.dtype) -> PreTrainedModel:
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
