"""Building the model that a job names: to train it, with a checkpoint's weights, or from an export's folder."""

import io
import logging
import warnings
from collections.abc import Mapping
from contextlib import redirect_stderr
from pathlib import Path
from typing import Any

import torch
from accelerate import dispatch_model
from peft import PeftModel
from torch import Tensor, nn
from transformers import PretrainedConfig, PreTrainedTokenizerBase

from outlast.devices.hardware import DTYPES, Device
from outlast.job.resolved import ModelSpec
from outlast.models.configs import is_quantized, load_config, new_tokens, read_config
from outlast.models.families import family_of
from outlast.models.hub.files import base_of_adapter, is_adapter
from outlast.models.hub.origins import KEY, origin_of
from outlast.models.loading import adapters
from outlast.models.loading import merge as merging
from outlast.models.loading.placement import Placement, place
from outlast.models.loading.starting_model import empty_model, starting_model
from outlast.models.loading.stored_weights import Files, Naming
from outlast.models.parts import tower_weights
from outlast.models.rounding import narrowed, nearest_loses_update

Weights = Mapping[str, Tensor] | None


def build_model(spec: ModelSpec, tokenizer: PreTrainedTokenizerBase, precision: str, device: Device) -> nn.Module:
    """The model at step 0, in training mode. Trained weights are fp32, and frozen ones in `precision`.

    On the `meta` device no weights are loaded, though buffers hold their real values.
    """
    device, config = torch.device(device), load_config(spec, tokenizer)
    dtype = DTYPES[precision] if spec.lora else torch.float32
    torch.manual_seed(spec.seed)
    is_empty = device.type == "meta"
    model = empty_model(spec, config, dtype) if is_empty else starting_model(spec, config, dtype, {"": device})
    return trainable(spec, model, tokenizer)


def trainable(spec: ModelSpec, model: Any, tokenizer: Any) -> nn.Module:
    model = with_what_is_trained(spec, model, tokenizer)
    for weight in trained_weights(model).values():
        weight.data = weight.data.float()
    return model.train()


def with_what_is_trained(spec: ModelSpec, model: Any, tokenizer: Any) -> Any:
    """Adapters are added; or else any tower is frozen, which weight decay would change."""
    if spec.lora:
        tokens = new_tokens(spec, tokenizer, model.config) if spec.pretrained else []
        torch.default_generator.manual_seed(spec.seed)
        return adapters.add_adapters(model, spec.lora, tokens, adapters.continued_adapter(spec))
    for name in tower_weights(model) if spec.pretrained and not spec.text_only else ():
        model.get_parameter(name).requires_grad = False
    return model


def trained_weights(model: nn.Module) -> dict[str, nn.Parameter]:
    """Under transformers' names, or for adapters the names in peft's file."""
    name_of = adapters.name_in_adapter_file if hasattr(model, "peft_config") else str
    return {name_of(name): weight for name, weight in model.named_parameters() if weight.requires_grad}


def load_trained(
    spec: ModelSpec, tokenizer: Any, weights: Weights, precision: str, device: Device | Placement, merge: bool = True
) -> nn.Module:
    """A model in eval mode with a checkpoint's `weights`, or the starting model. Generators are left alone.

    Adapters are as `merging.as_trained` leaves them, or without `merge`, in peft's own model. Under `model.quantize`
    the frozen weights have the values that training saw. Only a placement keeps them in 4 bits.
    """
    placement = device if isinstance(device, Placement) else Placement({"": torch.device(device)})
    config, dtype = load_config(spec, tokenizer), DTYPES[precision]
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.default_generator.manual_seed(spec.seed)
        if weights is not None and not spec.pretrained and "cpu" not in map(str, placement.device_map.values()):
            model = assembled(empty_model(spec, config, dtype), weights, placement)
            keep_norms_in_fp32(spec, model, weights)
            return model.eval()
        model = starting_model(spec, config, dtype, placement.device_map)
        if spec.quantize and not placement.in_4_bits:
            model = model.dequantize(dtype)
        if weights is None and merge and not adapters.continued_adapter(spec):
            return model.eval()
        model = with_what_is_trained(spec, model, tokenizer)
        if weights is not None:
            for name, weight in trained_weights(model).items():
                weight.copy_(weights[name])
            keep_norms_in_fp32(spec, model, weights)
        return (merging.as_trained(model) if spec.lora and merge else model).eval()


def keep_norms_in_fp32(spec: ModelSpec, model: Any, weights: Mapping[str, Tensor]) -> None:
    """Those that rounding would take back to their start. Unless it is sharded, training rounds no norm's weights."""
    if spec.lora or spec.is_sharded or not family_of(model.config).packs:
        return
    dtype = model.dtype
    for path, layer in model.named_modules():
        own = dict(layer.named_parameters(path)) if "Norm" in type(layer).__name__ else {}
        if any(name in weights and nearest_loses_update(weights[name], dtype) for name in own):
            for name, weight in own.items():
                weight.data = weights[name].to(weight.device, torch.float32)
            layer.register_forward_pre_hook(lambda _, given: (given[0].float(), *given[1:]))
            layer.register_forward_hook(lambda _, given, output: output.to(dtype))


def assembled(empty: Any, weights: Mapping[str, Tensor], placement: Placement) -> nn.Module:
    """A model from all its weights, one at a time, so that main memory never holds it."""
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
        model(input_ids=torch.zeros((1, 1), dtype=torch.long, device=device), use_cache=False)
    return model


def load_folder(spec: ModelSpec, folder: Path, tokenizer: Any, precision: str, device: Device) -> Any:
    """The model in `folder`, read by stock transformers, or by peft over its base model."""
    logging.getLogger("transformers.generation.configuration_utils").addFilter(_is_not_about_greedy_temperature)
    whole = whole_model_of(spec, folder)
    model = load_model(whole, tokenizer, None, precision, device)
    if not is_adapter(folder):
        _round_without_bias(model, folder, read_config(whole, KEY))
    else:
        with adapters.bitsandbytes_only_if_quantized(model), warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*Unsupported layer")
            model = merging.as_trained(PeftModel.from_pretrained(model, folder, torch_device="cpu")).eval()
    return model


def _is_not_about_greedy_temperature(record: logging.LogRecord) -> bool:
    """An export has `temperature: 0` for vLLM's sake, which transformers reports as unused."""
    return "may be ignored: ['temperature']" not in record.getMessage()


@torch.no_grad()
def _round_without_bias(model: Any, folder: Path, stored: PretrainedConfig) -> None:
    """transformers takes the nearest values, which lose the update that files of a finer type were written to keep."""
    if model.dtype in (torch.float32, stored.dtype) or stored.dtype == torch.bfloat16 or is_quantized(stored):
        return
    files = Files(folder)
    naming = Naming(model, files.shapes)
    for name, weight in model.named_parameters():
        if name in naming and not weight.is_meta:
            weight.copy_(narrowed(name, naming.read(name, files), weight.dtype))


def whole_model_of(spec: ModelSpec, folder: Path) -> ModelSpec:
    """The model in `folder` or, if that holds adapters, the model under them."""
    if not is_adapter(folder):
        return spec.about(str(folder))
    base = spec.about(*base_of_adapter(folder))
    # Adapters are right only over the weights that they were trained on: unpacked, grown, and perhaps in 4 bits.
    is_own = spec.pretrained and origin_of(spec).folder.resolve() == origin_of(base).folder.resolve()
    return base.changed(trains=True, quantize=spec.quantize if is_own else None)
