"""Building the model that a job names: to train it, with a checkpoint's weights, or from an export's folder."""

import io
import logging
import warnings
from collections.abc import Mapping
from contextlib import redirect_stderr
from pathlib import Path

import torch
from accelerate import dispatch_model
from peft import PeftModel
from torch import Tensor, nn
from transformers import PretrainedConfig, PreTrainedModel, PreTrainedTokenizerBase

from outlast.devices.hardware import DTYPES, Device
from outlast.job.resolved import ModelSpec
from outlast.models.configs import is_quantized, load_config, new_tokens, read_stored_config
from outlast.models.families import family_of
from outlast.models.hub.files import base_of_adapter, is_adapter
from outlast.models.hub.origins import PRETRAINED_KEY, origin_of
from outlast.models.loading import adapters
from outlast.models.loading.merge import for_inference
from outlast.models.loading.nf4 import without_importing_bitsandbytes
from outlast.models.loading.placement import DeviceMap, Placement, Target, choose_placement
from outlast.models.loading.starting_model import empty_model, starting_model
from outlast.models.loading.stored_weights import StoredTensors, WeightMapping
from outlast.models.parts import tower_weights
from outlast.models.rounding import nearest_loses_update, round_keeping_update

Weights = Mapping[str, Tensor] | None
"""The trained weights of a checkpoint, by the names of `trained_weights`. None stands for the starting model."""


def build_model(spec: ModelSpec, tokenizer: PreTrainedTokenizerBase, precision: str, device: Device) -> nn.Module:
    """Return the job's model at step 0, in training mode. Trained weights are fp32, and frozen ones in `precision`.

    On the `meta` device no weights are loaded, though buffers hold their real values.
    """
    device = torch.device(device)
    config = load_config(spec, tokenizer)
    dtype = DTYPES[precision] if spec.lora else torch.float32
    torch.manual_seed(spec.seed)
    if device.type == "meta":
        model = empty_model(spec, config, dtype)
    else:
        model = starting_model(spec, config, dtype, {"": device})
    return prepare_for_training(spec, model, tokenizer)


def prepare_for_training(
    spec: ModelSpec, model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase | None
) -> nn.Module:
    """Choose the weights that the job trains, convert those to fp32, and return the model in training mode."""
    model = choose_trained_weights(spec, model, tokenizer)
    for weight in trained_weights(model).values():
        weight.data = weight.data.float()
    return model.train()


def choose_trained_weights(
    spec: ModelSpec, model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase | None
) -> PreTrainedModel | PeftModel:
    """Change the model so that only the weights that the job trains require a gradient, and return it.

    With `model.lora`, those are adapters, and the result is peft's wrapper. Otherwise they are all weights but a
    pretrained model's vision or audio tower, which gets no gradient from text but which weight decay would change.
    """
    if spec.lora:
        tokens = new_tokens(spec, tokenizer, model.config) if spec.pretrained else []
        torch.default_generator.manual_seed(spec.seed)
        return adapters.add_adapters(model, spec.lora, tokens, adapters.continued_adapter(spec))
    if spec.pretrained and not spec.text_only:
        for name in tower_weights(model):
            model.get_parameter(name).requires_grad = False
    return model


def trained_weights(model: nn.Module) -> dict[str, nn.Parameter]:
    """Return the weights that require a gradient, by transformers' names or, for adapters, those in peft's file."""
    weights = {name: weight for name, weight in model.named_parameters() if weight.requires_grad}
    if hasattr(model, "peft_config"):
        return {adapters.name_in_adapter_file(name): weight for name, weight in weights.items()}
    return weights


def load_trained(
    spec: ModelSpec,
    tokenizer: PreTrainedTokenizerBase,
    weights: Weights,
    precision: str,
    device: Device | Placement,
    merge: bool = True,
) -> nn.Module:
    """Return the job's model in eval mode, with a checkpoint's `weights`, or with None as it was before training.

    With `merge`, adapters are merged or kept beside their layers as `for_inference` decides. Without it, the result is
    peft's own model. Under `model.quantize` the frozen weights have the values that training saw, but they stay in 4
    bits only if a `Placement` says so. torch's random state is left as it was.
    """
    placement = device if isinstance(device, Placement) else Placement({"": torch.device(device)})
    config = load_config(spec, tokenizer)
    dtype = DTYPES[precision]
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.default_generator.manual_seed(spec.seed)

        uses_main_memory = any(str(target) == "cpu" for target in placement.device_map.values())
        if weights is not None and not spec.pretrained and not uses_main_memory:
            # The checkpoint has every weight, so there is no need to draw a starting model in main memory first.
            model = fill_empty_model(empty_model(spec, config, dtype), weights, placement)
            _keep_updated_norms_in_fp32(spec, model, weights)
            return model.eval()

        model = starting_model(spec, config, dtype, placement.device_map)
        if spec.quantize and not placement.in_4_bits:
            model = model.dequantize(dtype)
        if weights is None and merge and not adapters.continued_adapter(spec):
            return model.eval()  # New adapters start at zero, and would change nothing.

        model = choose_trained_weights(spec, model, tokenizer)
        if weights is not None:
            for name, weight in trained_weights(model).items():
                weight.copy_(weights[name])
            _keep_updated_norms_in_fp32(spec, model, weights)
        if spec.lora and merge:
            model = for_inference(model)
        return model.eval()


def _keep_updated_norms_in_fp32(spec: ModelSpec, model: PreTrainedModel, weights: Mapping[str, Tensor]) -> None:
    """Give a norm layer the checkpoint's fp32 weights wherever rounding them would take them back to their start.

    Training never rounds a norm's weights unless the model is sharded, so this scores the model that was trained.
    """
    if spec.lora or spec.is_sharded or not family_of(model.config).packs:
        return
    dtype = model.dtype
    for path, layer in model.named_modules():
        if "Norm" not in type(layer).__name__:
            continue
        norm_weights = dict(layer.named_parameters(prefix=path))
        if any(name in weights and nearest_loses_update(weights[name], dtype) for name in norm_weights):
            for name, weight in norm_weights.items():
                weight.data = weights[name].to(weight.device, torch.float32)
            layer.register_forward_pre_hook(lambda _, inputs: (inputs[0].float(), *inputs[1:]))
            layer.register_forward_hook(lambda _, inputs, output: output.to(dtype))


def fill_empty_model(model: PreTrainedModel, weights: Mapping[str, Tensor], placement: Placement) -> PreTrainedModel:
    """Fill a model that has no weights from `weights`, which must have all of them, and return it.

    Each weight goes straight to its device in the placement, so that main memory never holds the whole model.
    """
    for name, placeholder in trained_weights(model).items():
        weight = weights[name].to(_device_of(name, placement.device_map), placeholder.dtype)
        module_name, _, attribute = name.rpartition(".")
        setattr(model.get_submodule(module_name), attribute, nn.Parameter(weight))
    model.tie_weights()
    return dispatch_model(model, placement.device_map)


def _device_of(weight_name: str, device_map: DeviceMap) -> Target:
    """Return the device of the first entry in `device_map` that is the weight itself or a module that contains it."""
    return next(target for name, target in device_map.items() if not name or f"{weight_name}.".startswith(f"{name}."))


def load_model(
    spec: ModelSpec, tokenizer: PreTrainedTokenizerBase, weights: Weights, precision: str, device: Device
) -> PreTrainedModel:
    """Load a model to score or generate with, as `load_trained` does, but in a placement that it fits in.

    A model that is too large for `device` is spread over several GPUs, held in 4 bits or offloaded. It may also be a
    model that is stored quantized.
    """
    device = torch.device(device)
    config = load_config(spec, tokenizer)
    with torch.random.fork_rng(devices=[]):
        model_without_weights = empty_model(spec, config, DTYPES[precision])
    # An offloaded weight is read again from its file, so only a model that is just as it is stored can be offloaded.
    is_as_stored = bool(spec.pretrained) and weights is None and not spec.quantize
    placement = choose_placement(
        model_without_weights, device, may_quantize=bool(spec.quantize), may_offload=is_as_stored
    )
    if not is_quantized(config):
        return load_trained(spec, tokenizer, weights, precision, placement)
    # compressed-tensors draws four progress bars that have no switch, and unpacks its weights in the first pass.
    with redirect_stderr(io.StringIO()), torch.no_grad():
        model = load_trained(spec, tokenizer, weights, precision, placement)
        model(input_ids=torch.zeros((1, 1), dtype=torch.long, device=device), use_cache=False)
    return model


def load_folder(
    spec: ModelSpec, folder: Path, tokenizer: PreTrainedTokenizerBase, precision: str, device: Device
) -> PreTrainedModel:
    """Load the model in `folder`, such as an export, with stock transformers, or with peft over its base model."""
    logging.getLogger("transformers.generation.configuration_utils").addFilter(_is_not_about_greedy_temperature)
    whole_spec = whole_model_of(spec, folder)
    model = load_model(whole_spec, tokenizer, None, precision, device)
    if not is_adapter(folder):
        _round_again_keeping_updates(model, folder, read_stored_config(whole_spec, PRETRAINED_KEY))
        return model
    with without_importing_bitsandbytes(), warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*Unsupported layer")
        return for_inference(PeftModel.from_pretrained(model, folder, torch_device="cpu")).eval()


def _is_not_about_greedy_temperature(record: logging.LogRecord) -> bool:
    """Filter out transformers' warning that `temperature` is unused. An export sets it to 0 for vLLM's sake."""
    return "may be ignored: ['temperature']" not in record.getMessage()


@torch.no_grad()
def _round_again_keeping_updates(model: PreTrainedModel, folder: Path, stored_config: PretrainedConfig) -> None:
    """If the model was loaded in a coarser type than its files have, read its weights again and round them our way.

    transformers takes the nearest values, which lose the small update that the finer type was chosen to keep.
    """
    stored_dtype = stored_config.dtype
    if model.dtype in (torch.float32, stored_dtype) or stored_dtype == torch.bfloat16 or is_quantized(stored_config):
        return
    stored = StoredTensors(folder)
    naming = WeightMapping(model, stored.shapes)
    for name, weight in model.named_parameters():
        if name in naming and not weight.is_meta:
            weight.copy_(round_keeping_update(name, naming.read(name, stored), weight.dtype))


def whole_model_of(spec: ModelSpec, folder: Path) -> ModelSpec:
    """Return the spec of the model in `folder` or, if the folder holds an adapter, of the adapter's base model."""
    if not is_adapter(folder):
        return spec.for_other_model(str(folder))
    base = spec.for_other_model(*base_of_adapter(folder))
    # Adapters are right only over the weights that they were trained on: dequantized, grown, and perhaps in 4 bits.
    is_the_jobs_model = spec.pretrained and origin_of(spec).folder.resolve() == origin_of(base).folder.resolve()
    return base.changed(trains=True, quantize=spec.quantize if is_the_jobs_model else None)
