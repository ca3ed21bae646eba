"""One rank's slices of the starting model, made without ever holding more than one whole weight."""

import os
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor, nn
from torch.nn.modules.module import register_module_parameter_registration_hook as on_new_parameter
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from outlast.job.resolved import ModelSpec
from outlast.models.configs import load_config
from outlast.models.hub.files import weight_files
from outlast.models.loading.adapters import continued_adapter, token_rows
from outlast.models.loading.loader import trainable, with_what_is_trained
from outlast.models.loading.starting_model import empty_model, from_config, starting_model, weights_folder
from outlast.models.loading.stored_weights import Files, Naming

Cut = Callable[[Tensor], Tensor]
"""From a weight to the view of it that is this rank's."""
Slices = dict[nn.Parameter, Tensor]


def sliced_model(
    spec: ModelSpec, tokenizer: Any, dtype: torch.dtype, cut: Cut, draws: bool = True
) -> tuple[nn.Module, dict[str, Tensor]]:
    """The model of `build_model` with its weights on the `meta` device, and their slices by name.

    Without `draws`, a model from scratch gets no slices: a checkpoint is about to fill it.
    """
    config = load_config(spec, tokenizer)
    model = empty_model(spec, config, dtype)
    if not (spec.pretrained or draws):
        return model.train(), {}
    torch.manual_seed(spec.seed)
    source, found = _read(spec, config, dtype, cut) if spec.pretrained else _drawn(spec, config, cut)
    stored = source.state_dict()
    for name, buffer in model.named_buffers():
        buffer.copy_(stored.get(name, buffer))
    # peft puts its adapters, which have real values, on the device of their layers.
    blanks = {each: _stand_in(torch.zeros((), dtype=_dtype(each, dtype)), each.shape) for each in found}
    replace_weights(model, lambda name, _: blanks[source.get_parameter(name)])
    slices = {blanks[weight]: part for weight, part in found.items()}
    model = trainable(spec, model, tokenizer) if spec.lora else with_what_is_trained(spec, model, tokenizer).train()
    if spec.lora and not continued_adapter(spec):
        _copy_token_rows(model, source, spec, config)
    named = {name: slices[each] if each in slices else cut(each.detach()) for name, each in model.named_parameters()}
    empty = {
        each: nn.Parameter(torch.empty_like(each, device="meta"), each.requires_grad) for each in model.parameters()
    }
    replace_weights(model, lambda _, weight: empty[weight])
    return model, named


def _copy_token_rows(adapted: Any, source: nn.Module, spec: ModelSpec, config: Any) -> None:
    """peft began the rows that are trained from a stand-in."""
    for name, path in token_rows(adapted).items():
        files, layer = Files(weights_folder(spec, config)), adapted.get_submodule(path)
        naming, weight = Naming(source, files.shapes), source.get_parameter(name)
        names = [each for each, same in source.named_parameters(remove_duplicate=False) if same is weight]
        rows = naming.read(next(each for each in names if each in naming), files)[layer.token_indices["default"]]
        layer.trainable_tokens_delta["default"].data.copy_(rows.to(layer.base_layer.weight.dtype))


def _dtype(loaded: Tensor, wanted: torch.dtype) -> torch.dtype:
    """Some families keep a few weights in fp32, whatever is asked for."""
    return torch.float32 if loaded.dtype == torch.float32 else wanted


def _stand_in(value: Tensor, shape: torch.Size) -> nn.Parameter:
    """A weight that takes no memory."""
    return nn.Parameter(value.expand(shape))


def replace_weights(model: nn.Module, new: Callable[[str, nn.Parameter], nn.Parameter]) -> None:
    for name, weight in list(model.named_parameters(remove_duplicate=False)):
        module, _, key = name.rpartition(".")
        setattr(model.get_submodule(module), key, new(name, weight))


def _read(spec: ModelSpec, config: Any, dtype: torch.dtype, cut: Cut) -> tuple[nn.Module, Slices]:
    """transformers maps the files into memory, so of a weight that needs no conversion only the slice is read."""
    slices: Slices = {}

    def keep_slice(_module: nn.Module, _name: str, weight: nn.Parameter | None) -> Any:
        if weight is None or weight.is_meta or weight in slices:
            return None
        # Its value tells transformers whether an output layer that the config ties is really the embeddings.
        stand_in: Any = _stand_in(weight.detach().reshape(-1)[-64:].sum(), weight.shape)
        stand_in._is_hf_initialized = True
        slices[stand_in] = cut(weight.detach()).clone()
        return stand_in

    # Its threads would convert all the weights at once.
    with on_new_parameter(keep_slice), patch.dict(os.environ, HF_DEACTIVATE_ASYNC_LOAD="1"):
        as_stored = _stored_dtype(weights_folder(spec, config)) if dtype == torch.float32 else None
        model = starting_model(spec, config, as_stored or dtype, {"": "cpu"})
    return model, {weight: slices[weight] for weight in model.parameters()}


def _stored_dtype(folder: Path) -> torch.dtype | None:
    """The 16-bit type that every stored weight has, if there is one."""
    found = set[str]()
    try:
        for name in weight_files(folder, "model.safetensors"):
            with safe_open(folder / name, "pt") as file:
                found |= {file.get_slice(key).get_dtype() for key in file.offset_keys()}
    except (OSError, SafetensorError):  # Pickled weights, or damage that loading will name.
        return None
    return {"BF16": torch.bfloat16, "F16": torch.float16}.get(found.pop()) if len(found) == 1 else None


def _drawn(spec: ModelSpec, config: Any, cut: Cut) -> tuple[nn.Module, Slices]:
    pager = _Pager(cut)
    with on_new_parameter(pager.add), pager:
        model = from_config(spec, config, torch.float32)
    pager.keep_only(())
    saved = pager.slices
    return model, {
        each: saved[_key(each)] if _key(each) in saved else cut(each.detach()) for each in model.parameters()
    }


def _key(tensor: Tensor) -> int:
    return tensor.untyped_storage()._cdata


class _Pager(TorchDispatchMode):
    """Lets a model draw its weights as ever, so a seed gives the same ones. Only those in use have their memory."""

    def __init__(self, cut: Cut) -> None:
        super().__init__()
        self._cut, self._weights, self._whole = cut, dict[int, Tensor](), set[int]()
        self.slices: dict[int, Tensor] = {}

    def add(self, _module: nn.Module, _name: str, weight: nn.Parameter | None) -> None:
        if weight is not None and weight.ndim > 1 and weight.is_contiguous() and _key(weight) not in self._weights:
            self._weights[_key(weight)] = weight.detach()
            self._whole.add(_key(weight))

    def keep_only(self, keys: Iterable[int]) -> None:
        for key in self._whole - set(keys):
            self.slices[key] = self._cut(self._weights[key]).clone()
            self._weights[key].untyped_storage().resize_(0)
        for key in set(keys) - self._whole:
            self._weights[key].untyped_storage().resize_(self._weights[key].nbytes)
            self._cut(self._weights[key]).copy_(self.slices.pop(key))
        self._whole = set(keys)

    def __torch_dispatch__(self, function: Any, _types: Any, arguments: Any = (), options: Any = None) -> Any:
        tensors = (each for each in tree_leaves((arguments, options)) if isinstance(each, Tensor))
        if used := set(map(_key, tensors)) & self._weights.keys():
            self.keep_only(used)
        return function(*arguments, **options or {})
