"""The model that a job starts from, before any adapter: without weights, drawn at random, or read from files."""

from collections.abc import Callable, Sequence
from copy import deepcopy
from pathlib import Path
from typing import Any

import torch
from accelerate import dispatch_model, init_empty_weights
from safetensors import SafetensorError
from torch.overrides import TorchFunctionMode
from transformers import PretrainedConfig, PreTrainedModel
from transformers.utils import logging

from outlast.errors import InputError
from outlast.job.resolved import ModelSpec
from outlast.models.configs import BAD_CONFIG_ERRORS, auto_class, first_line, read_stored_config
from outlast.models.hub.files import model_digest
from outlast.models.hub.origins import PRETRAINED_KEY, origin_of
from outlast.models.loading import adapters, merge, nf4
from outlast.models.loading.placement import DeviceMap
from outlast.models.loading.rewrite import folder_matching_config
from outlast.models.loading.stored_weights import unreadable_weights_error
from outlast.storage.cache import cached_folder
from outlast.system import scratch


def empty_model(spec: ModelSpec, config: PretrainedConfig, dtype: torch.dtype) -> PreTrainedModel:
    """Return the model with its weights on the `meta` device, where they take no memory. Its buffers are real."""
    with init_empty_weights(include_buffers=False), _NoWorkForEmptyWeights():
        model = random_model(spec, config, dtype)
    model.tie_weights()
    return model


class _NoWorkForEmptyWeights(TorchFunctionMode):
    """Saves two costs of building a model whose weights go to the `meta` device.

    Large 3-D tensors, which are stacks of experts, are created there at once. accelerate allocates each weight before
    it moves the weight, and one stack can be larger than the memory. And `normal_` is skipped on a `meta` tensor, where
    it draws no random numbers but would take most of the time.
    """

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if function in (torch.empty, torch.zeros):
            meta_kwargs: dict[str, Any] = kwargs | {"device": "meta"}
            on_meta = function(*args, **meta_kwargs)
            if on_meta.ndim == 3 and on_meta.numel() > 2**22:
                return on_meta
        if getattr(function, "__name__", "") == "normal_":
            tensor = args[0] if args else kwargs["tensor"]
            if tensor.is_meta:
                return tensor
        return function(*args, **kwargs)


def random_model(spec: ModelSpec, config: PretrainedConfig, dtype: torch.dtype) -> PreTrainedModel:
    """Return the model with newly initialized weights, or raise InputError if the config makes no model."""
    try:
        return auto_class(config, spec).from_config(config, dtype=dtype, trust_remote_code=spec.trust_remote_code)
    except BAD_CONFIG_ERRORS as error:
        if "allocate memory" in str(error):
            raise
        key = "model.pretrained" if spec.pretrained else "model.architecture"
        raise InputError(f"{key} makes no {config.model_type} model: {first_line(error)}.", key) from error


def starting_model(
    spec: ModelSpec, config: PretrainedConfig, dtype: torch.dtype, device_map: DeviceMap
) -> PreTrainedModel:
    """Return the model on those devices, with pretrained weights or with weights drawn from torch's generator."""
    is_on_cpu = {str(target) for target in device_map.values()} == {"cpu"}
    if spec.pretrained:
        needs_device_map = spec.quantize or not is_on_cpu
        folder = weights_folder(spec, config)
        return _load_pretrained(spec, folder, config, dtype, device_map if needs_device_map else None)
    # The weights are drawn in fp32 on the CPU, so that a seed gives the same model everywhere.
    model = random_model(spec, config, torch.float32)
    for weight in model.parameters():  # `model.to` would round the buffers too.
        weight.data = weight.data.to(dtype)
    model.config.dtype = dtype
    return model if is_on_cpu else dispatch_model(model, device_map)


def weights_folder(spec: ModelSpec, config: PretrainedConfig) -> Path:
    """Return a folder with the files of the pretrained starting model, as `config` describes it.

    If `model.pretrained` names an adapter, the files have that adapter merged in, unless the job trains it further.
    """
    origin = origin_of(spec, weights=True)
    stored_config = read_stored_config(spec, PRETRAINED_KEY)
    base_folder = folder_matching_config(origin, stored_config, config, lambda: _throwaway_empty_model(spec, config))
    adapter = origin.adapter
    if not adapter or adapters.continued_adapter(spec):
        return base_folder

    def write_merged(folder: Path) -> None:
        with torch.random.fork_rng(devices=[]):
            dtype = stored_config.dtype or torch.float32
            model = _load_pretrained(spec.changed(quantize=None), base_folder, deepcopy(config), dtype, None)
            merge.merged(adapters.load_adapter(model, adapter)).save_pretrained(folder)

    if scratch.is_temporary_path(adapter):
        # The adapter is a temporary copy of one checkpoint, so the cache should not keep a whole model for it.
        merged_folder = adapter / "merged"
        if not merged_folder.exists():
            write_merged(merged_folder)
        return merged_folder
    made_from = [model_digest(str(spec.pretrained), spec.revision), base_folder.name, "without bias"]
    return cached_folder("models", made_from, write_merged)


def _throwaway_empty_model(spec: ModelSpec, config: PretrainedConfig) -> PreTrainedModel:
    """Return the model without weights, to look at its layers. Neither `config` nor the random state is changed."""
    with torch.random.fork_rng(devices=[]):
        return empty_model(spec, deepcopy(config), torch.float32)


def _load_pretrained(
    spec: ModelSpec, folder: Path, config: PretrainedConfig, dtype: torch.dtype, device_map: DeviceMap | None
) -> PreTrainedModel:
    """Read the model from `folder`, in 4 bits under `model.quantize`. Raise InputError if a weight is not there."""
    name = str(spec.pretrained)
    logging.disable_progress_bar()
    options = {}
    if spec.quantize:
        skeleton = _throwaway_empty_model(spec, config)
        layer_names = nf4.nf4_layers(skeleton, spec, read_stored_config(spec, PRETRAINED_KEY))
        options["quantization_config"] = nf4.quantization_config(skeleton, layer_names, dtype)
    offloads_to_disk = device_map is not None and "disk" in device_map.values()
    try:
        model, report = auto_class(config, spec).from_pretrained(
            folder,
            config=config,
            dtype=dtype,
            trust_remote_code=spec.trust_remote_code,
            output_loading_info=True,
            ignore_mismatched_sizes=True,  # They are refused below, with a clearer message.
            device_map=device_map,
            # This is used only for offloaded weights that cannot be read again from their files as they are.
            offload_folder=scratch.folder() if offloads_to_disk else None,
            # Otherwise transformers fetches kernels for the device from the hub, when it can reach the hub.
            use_kernels=False,
            **options,
        )
    except SafetensorError as error:
        raise unreadable_weights_error(name, error) from error

    lacking = {*report["missing_keys"], *(key for key, *_ in report["mismatched_keys"])}
    if lacking:
        cause = f"{name}: {len(lacking)} of the weights that its config.json needs are missing or of another shape"
        raise InputError(f"{cause}, such as {min(lacking)}. Give a whole causal language model.", PRETRAINED_KEY)
    if spec.quantize:
        nf4.keep_trainable(model)
    model.name_or_path = name
    model.config.name_or_path = name
    return model
