"""One rank's slices of the starting model, made without ever holding more than a weight or two whole."""

import os
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from peft import PeftModel
from safetensors import SafetensorError, safe_open
from torch import Tensor, nn
from torch.nn.modules.module import register_module_parameter_registration_hook
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from transformers import PretrainedConfig, PreTrainedModel, PreTrainedTokenizerBase

from outlast.job.resolved import ModelSpec
from outlast.models.configs import load_config
from outlast.models.hub.files import weight_files
from outlast.models.loading.adapters import continued_adapter, trained_token_layers
from outlast.models.loading.loader import choose_trained_weights, prepare_for_training
from outlast.models.loading.starting_model import empty_model, random_model, starting_model, weights_folder
from outlast.models.loading.stored_weights import StoredTensors, WeightMapping

Cut = Callable[[Tensor], Tensor]
"""Takes a whole weight, and returns the view of it that is this rank's slice."""
Slices = dict[nn.Parameter, Tensor]
"""This rank's slice of each weight. The keys identify the weights, and no longer hold their values."""
_SEQUENTIAL_LOADING_VARIABLE = "HF_DEACTIVATE_ASYNC_LOAD"


def sliced_model(
    spec: ModelSpec, tokenizer: PreTrainedTokenizerBase, dtype: torch.dtype, cut: Cut, draws: bool = True
) -> tuple[nn.Module, dict[str, Tensor]]:
    """Return the model of `build_model` with its weights on the `meta` device, and this rank's slice of each by name.

    Pass `draws=False` when a checkpoint is about to fill the model. A model from scratch then gets no slices.
    """
    config = load_config(spec, tokenizer)
    model = empty_model(spec, config, dtype)
    if not (spec.pretrained or draws):
        return model.train(), {}

    torch.manual_seed(spec.seed)
    if spec.pretrained:
        source, source_slices = _read_slices(spec, config, dtype, cut)
    else:
        source, source_slices = _draw_slices(spec, config, cut)
    source_state = source.state_dict()
    for name, buffer in model.named_buffers():
        buffer.copy_(source_state.get(name, buffer))

    # peft puts adapters on the device of their layers, and they need real values. So for now the model's weights are
    # stand-ins on the CPU, and not on the `meta` device.
    stand_ins = {weight: _zero_stand_in(weight, dtype) for weight in source_slices}
    replace_weights(model, lambda name, _: stand_ins[source.get_parameter(name)])
    slices = {stand_ins[weight]: part for weight, part in source_slices.items()}
    if spec.lora:
        model = prepare_for_training(spec, model, tokenizer)
        if not continued_adapter(spec):
            _copy_trained_token_rows(model, source, spec, config)
    else:
        model = choose_trained_weights(spec, model, tokenizer).train()

    # The weights that have no slice yet are the adapters, which are whole.
    slices_by_name = {
        name: slices[weight] if weight in slices else cut(weight.detach()) for name, weight in model.named_parameters()
    }
    _move_weights_to_meta(model)
    return model, slices_by_name


def replace_weights(model: nn.Module, replacement: Callable[[str, nn.Parameter], nn.Parameter]) -> None:
    """Replace each of the model's weights with `replacement(name, weight)`. A tied weight is met under each name."""
    for name, weight in list(model.named_parameters(remove_duplicate=False)):
        module_name, _, attribute = name.rpartition(".")
        setattr(model.get_submodule(module_name), attribute, replacement(name, weight))


def _move_weights_to_meta(model: nn.Module) -> None:
    """Drop the values of the model's weights. Weights that are tied stay tied, and buffers are left alone."""
    on_meta = {
        weight: nn.Parameter(torch.empty_like(weight, device="meta"), weight.requires_grad)
        for weight in model.parameters()
    }
    replace_weights(model, lambda _, weight: on_meta[weight])


def _stand_in(value: Tensor, shape: torch.Size) -> nn.Parameter:
    """Return a weight of that shape that repeats one value, and so takes no memory."""
    return nn.Parameter(value.expand(shape))


def _zero_stand_in(weight: Tensor, dtype: torch.dtype) -> nn.Parameter:
    """Return a stand-in for `weight` in `dtype`, or in fp32 if `weight` is, as some families keep a few weights."""
    if weight.dtype == torch.float32:
        dtype = torch.float32
    return _stand_in(torch.zeros((), dtype=dtype), weight.shape)


def _copy_trained_token_rows(
    adapted: PeftModel, source: PreTrainedModel, spec: ModelSpec, config: PretrainedConfig
) -> None:
    """Set the embedding rows that peft trains to their stored values. peft copied them from a stand-in of zeros."""
    for weight_name, layer_path in trained_token_layers(adapted).items():
        stored = StoredTensors(weights_folder(spec, config))
        naming = WeightMapping(source, stored.shapes)
        # A tied weight has several names, and the files may hold it under any of them.
        weight = source.get_parameter(weight_name)
        aliases = [name for name, other in source.named_parameters(remove_duplicate=False) if other is weight]
        stored_name = next(name for name in aliases if name in naming)
        layer = adapted.get_submodule(layer_path)
        rows = naming.read(stored_name, stored)[layer.token_indices["default"]]
        layer.trainable_tokens_delta["default"].data.copy_(rows.to(layer.base_layer.weight.dtype))


def _read_slices(
    spec: ModelSpec, config: PretrainedConfig, dtype: torch.dtype, cut: Cut
) -> tuple[PreTrainedModel, Slices]:
    """Load the pretrained model, keeping only this rank's slice of each weight and a stand-in in its place.

    transformers maps the files into memory, so of a weight that needs no conversion only the slice is ever read.
    """
    slices: Slices = {}

    def keep_only_slice(_module: nn.Module, _name: str, weight: nn.Parameter | None) -> Any:
        if weight is None or weight.is_meta or weight in slices:
            return None
        # transformers compares values to see whether an output layer that the config ties is really the embeddings.
        # So the stand-in's value comes from the weight.
        stand_in: Any = _stand_in(weight.detach().reshape(-1)[-64:].sum(), weight.shape)
        stand_in._is_hf_initialized = True
        slices[stand_in] = cut(weight.detach()).clone()
        return stand_in

    with register_module_parameter_registration_hook(keep_only_slice), _loading_one_weight_at_a_time():
        # Widening a whole weight to fp32 would read all of it, so 16-bit files are loaded as they are.
        stored_dtype = _common_16_bit_dtype(weights_folder(spec, config)) if dtype == torch.float32 else None
        model = starting_model(spec, config, stored_dtype or dtype, {"": "cpu"})
    return model, {weight: slices[weight] for weight in model.parameters()}


@contextmanager
def _loading_one_weight_at_a_time() -> Iterator[None]:
    """Turn transformers' loading threads off within the block. They would convert all the weights at once."""
    earlier_value = os.environ.get(_SEQUENTIAL_LOADING_VARIABLE)
    os.environ[_SEQUENTIAL_LOADING_VARIABLE] = "1"
    try:
        yield
    finally:
        if earlier_value is None:
            del os.environ[_SEQUENTIAL_LOADING_VARIABLE]
        else:
            os.environ[_SEQUENTIAL_LOADING_VARIABLE] = earlier_value


def _common_16_bit_dtype(folder: Path) -> torch.dtype | None:
    """Return bf16 or fp16 if every weight in the folder is stored in that type, and otherwise None."""
    dtype_names: set[str] = set()
    try:
        for file_name in weight_files(folder, "model.safetensors"):
            with safe_open(folder / file_name, "pt") as file:
                dtype_names |= {file.get_slice(key).get_dtype() for key in file.offset_keys()}
    except (OSError, SafetensorError):  # The weights are in torch's own format, or damaged, which loading will report.
        return None
    if len(dtype_names) != 1:
        return None
    return {"BF16": torch.bfloat16, "F16": torch.float16}.get(dtype_names.pop())


def _draw_slices(spec: ModelSpec, config: PretrainedConfig, cut: Cut) -> tuple[PreTrainedModel, Slices]:
    """Initialize a model from scratch with torch's generator, keeping only this rank's slice of each weight."""
    pager = _WeightPager(cut)
    with register_module_parameter_registration_hook(pager.track), pager:
        model = random_model(spec, config, torch.float32)
    pager.keep_whole_only(())
    return model, {weight: pager.slice_of(weight) for weight in model.parameters()}


def _storage_id(tensor: Tensor) -> int:
    """Return a number that is the same for a tensor and all its views."""
    return tensor.untyped_storage()._cdata


class _WeightPager(TorchDispatchMode):
    """Lets a model initialize itself as usual, while only the weights of the current operation have their memory.

    Every random number is still drawn, so a seed gives the same weights as without sharding. Of a weight that is not in
    use, only this rank's slice is kept. If the weight is used again, the rest of it holds garbage, which does no harm
    since only the slice is kept in the end.
    """

    def __init__(self, cut: Cut) -> None:
        super().__init__()
        self._cut = cut
        # All three are keyed by `_storage_id`.
        self._weights: dict[int, Tensor] = {}
        self._whole: set[int] = set()
        self._slices: dict[int, Tensor] = {}

    def track(self, _module: nn.Module, _name: str, weight: nn.Parameter | None) -> None:
        """Take charge of a weight that a module has just registered. Vectors are small, and are left alone."""
        if weight is None or weight.ndim < 2 or not weight.is_contiguous():
            return
        storage_id = _storage_id(weight)
        if storage_id not in self._weights:
            self._weights[storage_id] = weight.detach()
            self._whole.add(storage_id)

    def keep_whole_only(self, storage_ids: Collection[int]) -> None:
        """Give those weights their memory back, and free all others after saving their slices."""
        needed = set(storage_ids)
        for storage_id in self._whole - needed:
            weight = self._weights[storage_id]
            self._slices[storage_id] = self._cut(weight).clone()
            weight.untyped_storage().resize_(0)
        for storage_id in needed - self._whole:
            weight = self._weights[storage_id]
            weight.untyped_storage().resize_(weight.nbytes)
            self._cut(weight).copy_(self._slices.pop(storage_id))
        self._whole = needed

    def slice_of(self, weight: Tensor) -> Tensor:
        saved = self._slices.get(_storage_id(weight))
        return self._cut(weight.detach()) if saved is None else saved

    def __torch_dispatch__(
        self, function: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        tensors = [value for value in tree_leaves((args, kwargs)) if isinstance(value, Tensor)]
        if used := {_storage_id(tensor) for tensor in tensors} & self._weights.keys():
            self.keep_whole_only(used)
        return function(*args, **(kwargs or {}))
