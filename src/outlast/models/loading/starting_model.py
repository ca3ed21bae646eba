"""The model that a job starts from, before any adapter: without weights, drawn at random, or read from files."""

from collections.abc import Collection
from contextlib import ExitStack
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
from outlast.models.configs import BAD_VALUES, auto_class, first_line, read_config
from outlast.models.hub.files import model_digest
from outlast.models.hub.origins import KEY, origin_of
from outlast.models.loading import adapters, merge, nf4
from outlast.models.loading.rewrite import plain_folder
from outlast.models.loading.stored_weights import unreadable
from outlast.storage.cache import cached_folder
from outlast.system import scratch


class _NoStacks(TorchFunctionMode):
    """accelerate makes each weight before it drops it, and one stack of experts can be larger than the memory."""

    def __torch_function__(self, function: Any, _types: Any, arguments: Any = (), options: Any = None) -> Any:
        if function in (torch.empty, torch.zeros):
            blank = function(*arguments, **(options or {}) | {"device": "meta"})
            if blank.ndim == 3 and blank.numel() > 2**22:
                return blank
        return function(*arguments, **options or {})


def empty_model(spec: ModelSpec, config: PretrainedConfig, dtype: torch.dtype) -> PreTrainedModel:
    with init_empty_weights(include_buffers=False), _NoStacks():
        model = from_config(spec, config, dtype)
    model.tie_weights()
    return model


def from_config(spec: ModelSpec, config: PretrainedConfig, dtype: torch.dtype) -> PreTrainedModel:
    try:
        return auto_class(config, spec).from_config(config, dtype=dtype, trust_remote_code=spec.trust_remote_code)
    except BAD_VALUES as error:
        if "allocate memory" in str(error):
            raise
        key = "model.pretrained" if spec.pretrained else "model.architecture"
        raise InputError(f"{key} makes no {config.model_type} model: {first_line(error)}.", key) from error


def starting_model(spec: ModelSpec, config: PretrainedConfig, dtype: torch.dtype, device_map: dict[str, Any]) -> Any:
    name, is_on_cpu = spec.pretrained, {*map(str, device_map.values())} == {"cpu"}
    if not name:
        # Drawn in fp32 on the CPU, so that a seed gives the same model everywhere. Buffers keep their precision.
        model = from_config(spec, config, torch.float32)
        for weight in model.parameters():
            weight.data = weight.data.to(dtype)
        model.config.dtype = dtype
        return model if is_on_cpu else dispatch_model(model, device_map)
    return _pretrained(
        spec, weights_folder(spec, config), config, dtype, None if is_on_cpu and not spec.quantize else device_map
    )


def weights_folder(spec: ModelSpec, config: PretrainedConfig) -> Path:
    """Files that hold the starting model as `config` describes it, without any adapter that is trained further."""
    origin, stored = origin_of(spec, weights=True), read_config(spec, KEY)
    folder = plain_folder(origin, stored, config, lambda: _shape_of(spec, config))
    if not (adapter := origin.adapter) or adapters.continued_adapter(spec):
        return folder

    def fill(target: Path) -> None:
        with torch.random.fork_rng(devices=[]):
            model = _pretrained(
                spec.changed(quantize=None), folder, deepcopy(config), stored.dtype or torch.float32, None
            )
            merge.merged(adapters.load_adapter(model, adapter)).save_pretrained(target)

    if scratch.holds(adapter):  # one checkpoint's, of which the cache should keep no copy
        if not (adapter / "merged").exists():
            fill(adapter / "merged")
        return adapter / "merged"
    made_from = [model_digest(str(spec.pretrained), spec.revision), folder.name, "without bias"]
    return cached_folder("models", made_from, fill)


def _shape_of(spec: ModelSpec, config: PretrainedConfig) -> PreTrainedModel:
    with torch.random.fork_rng(devices=[]):
        return empty_model(spec, deepcopy(config), torch.float32)


def _pretrained(spec: ModelSpec, folder: Path, config: PretrainedConfig, dtype: torch.dtype, device_map: Any) -> Any:
    name, options = str(spec.pretrained), {}
    logging.disable_progress_bar()
    with ExitStack() as stack:
        if spec.quantize:
            layers = nf4.nf4_layers(empty := _shape_of(spec, config), spec, read_config(spec, KEY))
            options["quantization_config"] = stack.enter_context(nf4.quantizing(empty, layers, dtype))
        try:
            model, report = auto_class(config, spec).from_pretrained(
                folder,
                config=config,
                dtype=dtype,
                trust_remote_code=spec.trust_remote_code,
                output_loading_info=True,
                ignore_mismatched_sizes=True,
                device_map=device_map,
                # Only for offloaded weights that cannot be read again from their files as they are.
                offload_folder=scratch.folder() if "disk" in (device_map or {}).values() else None,
                # Else it fetches kernels for the device from the hub, when it can reach it.
                use_kernels=False,
                **options,
            )
        except SafetensorError as error:
            raise unreadable(name, error) from error
    require_all(name, {*report["missing_keys"], *(entry[0] for entry in report["mismatched_keys"])})
    if spec.quantize:
        nf4.keep_trainable(model)
    model.name_or_path = model.config.name_or_path = name
    return model


def require_all(name: str, lacking: Collection[str]) -> None:
    if lacking:
        cause = f"{name}: {len(lacking)} of the weights that its config.json needs are missing or of another shape"
        raise InputError(f"{cause}, such as {min(lacking)}. Give a whole causal language model.", KEY)
