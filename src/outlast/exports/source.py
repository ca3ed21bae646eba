"""What an export is written from: a checkpoint's model, read one tensor at a time with its adapters merged."""

from collections.abc import Iterator, Mapping
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor, nn
from transformers import PreTrainedTokenizerBase

from outlast.data.prompting.shared_form import prompt_form
from outlast.devices.hardware import DTYPES, choose_precision
from outlast.errors import OutlastError
from outlast.exports.decoding import Decoding
from outlast.exports.skeleton import ModelSkeleton
from outlast.job.resolved import DataSpec, ModelSpec
from outlast.models.chat.prompt_form import PromptForm
from outlast.models.configs import load_config
from outlast.models.hub.origins import origin_of
from outlast.models.loading import nf4
from outlast.models.loading.adapters import continued_adapter, name_in_adapter_file
from outlast.models.loading.merge import adapted_weight_name
from outlast.models.loading.starting_model import weights_folder
from outlast.models.loading.stored_weights import StoredTensors, WeightMapping
from outlast.models.rounding import round_keeping_update


class TensorToStore(NamedTuple):
    """One tensor of an export's files."""

    name: str
    """The model's name for the tensor, or for the fused tensor that it is a part of."""
    key: str
    """The name under which the tensor is stored."""
    tensor: Tensor


class ExportSource:
    """The model to export, with its tokenizer and settings. Tensors are read on demand, one at a time."""

    def __init__(
        self,
        spec: ModelSpec,
        tokenizer: PreTrainedTokenizerBase,
        weights: Mapping[str, Tensor] | None = None,
        precision: str | None = None,
        data: DataSpec | None = None,
        converses: bool = True,
        decoding: Decoding | None = None,
    ) -> None:
        """`weights` are a checkpoint's and `precision` is that of its training. With none, the starting model is meant.

        `data` gives the rows for calibration and the format of prompts. `converses` is false for a model that has seen
        only running text. `decoding` is that of the eval that scores the model's answers, if the job has one.
        """
        self.spec = spec
        self.tokenizer = tokenizer
        self.weights = weights
        self.data = data
        self.converses = converses
        self.decoding = decoding
        self.config = load_config(spec, tokenizer)
        self.origin = origin_of(spec) if spec.pretrained else None
        self.dtype: torch.dtype
        """The default type to store: the type that training computed in, or an untrained model's own."""
        if weights is None:
            self.dtype = self.config.dtype or torch.float32
        else:
            self.dtype = DTYPES[precision or choose_precision(spec.precision, "cpu")]

    @cached_property
    def skeleton(self) -> ModelSkeleton:
        return ModelSkeleton(self.spec, self.tokenizer)

    @cached_property
    def prompt_form(self) -> PromptForm:
        """What `data.format` puts around every prompt of the job, which the export's chat template must add too."""
        return prompt_form(self.data, self.tokenizer)

    @cached_property
    def base_files(self) -> StoredTensors | None:
        """The stored tensors of the starting model, or None for a model that is trained from scratch."""
        if not self.origin:
            return None
        spec = self.spec
        if self.weights is None and continued_adapter(spec):
            # With no checkpoint, the adapter that the job would go on training counts as part of the starting model.
            # Without `lora`, `weights_folder` merges that adapter into its base.
            spec = spec.changed(lora=None)
        return StoredTensors(weights_folder(spec, self.config))

    @cached_property
    def base_naming(self) -> WeightMapping:
        """The keys under which the starting model's files store the tensors, or the default keys if there are none."""
        if self.base_files:
            return WeightMapping(self.skeleton.model, self.base_files.shapes)
        return self.skeleton.default_naming

    def has_values(self, name: str) -> bool:
        """Return whether a tensor has values to export. Some families' files lack weights that text never reaches."""
        if not self.base_files:
            return True
        aliases = self.skeleton.tied_names[name]
        return any(alias in self.base_naming or alias in self._fully_trained_names for alias in aliases)

    def is_trained(self, name: str) -> bool:
        """Return whether training has changed a tensor: directly, by an adapter, or in the rows of added tokens."""
        skeleton = self.skeleton
        if self.weights is None:
            return False
        if name in skeleton.adapter_paths:
            return True
        aliases = skeleton.tied_names[name]
        return any(alias in self._fully_trained_names or alias in skeleton.trained_token_paths for alias in aliases)

    def tensor(self, name: str) -> Tensor:
        """Return one of the model's tensors with any adapter merged: in fp32 if it is trained, or else as stored."""
        skeleton = self.skeleton
        if self.weights is None or not self.is_trained(name):
            return self.base_tensor(name)
        aliases = [name, *skeleton.tied_names[name]]
        for alias in aliases:
            if alias in self._fully_trained_names:
                return self.weights[alias]
        # Adapters were trained on top of the frozen weights as rounded to the type of the matmuls.
        tensor = self.base_tensor(name).to(self.dtype).to(torch.float32, copy=True)
        for path in {skeleton.trained_token_paths[alias] for alias in aliases if alias in skeleton.trained_token_paths}:
            token_ids = torch.tensor(skeleton.peft_model.get_submodule(path).token_indices["default"])
            tensor.index_copy_(0, token_ids, self.weights[f"{path}.trainable_tokens_delta"].float())
        if name in skeleton.adapter_paths:
            return self._merge_adapter(skeleton.adapter_paths[name], tensor)
        return tensor

    def base_tensor(self, name: str) -> Tensor:
        """Return a tensor of the starting model. Under `model.quantize`, a weight has the values of its 4-bit form."""
        skeleton = self.skeleton
        if not self.base_files:
            return skeleton.tensors[name]
        tensor = self.read_stored(name, self.base_naming, self.base_files)
        layer_path = name.removesuffix(".weight")
        if layer_path in skeleton.nf4_layers:
            return nf4.quantize_and_dequantize(tensor.to(self.dtype), skeleton.model.get_submodule(layer_path))
        return tensor

    def read_stored(self, name: str, naming: WeightMapping, files: StoredTensors) -> Tensor:
        """Read one of the model's tensors from files, which may hold a tied tensor under another of its names."""
        stored_name = next(alias for alias in (name, *self.skeleton.tied_names[name]) if alias in naming)
        return naming.read(stored_name, files)

    def tensors_to_store(self, naming: WeightMapping) -> Iterator[TensorToStore]:
        """Yield every tensor of the export, one at a time, under the keys and in the shapes that `naming` gives.

        Tensors that `naming` does not cover, such as an output layer that has been untied, get the default keys.
        """
        skeleton = self.skeleton
        covered = set()
        for name, aliases in skeleton.tied_names.items():
            if name in naming:
                covered |= {name} | (set(aliases) - skeleton.untied)
        uncovered = {name: tensor for name, tensor in skeleton.tensors.items() if name not in covered}
        default_naming = WeightMapping.as_saved(skeleton.model, uncovered)
        yield from self._tensors_named_by(naming)
        yield from self._tensors_named_by(default_naming)

    def _tensors_named_by(self, naming: WeightMapping) -> Iterator[TensorToStore]:
        """Yield the tensors that `naming` covers and that have values, split or fused as it stores them."""
        for name, group in naming.groups.items():
            if not all(map(self.has_values, group.shapes)):
                continue
            # A tower keeps its original keys in every format, because other runtimes may know no newer ones.
            keeps_base_keys = name in self.skeleton.tower and name in self.base_naming
            group_naming = self.base_naming if keeps_base_keys else naming
            stored = group_naming.as_stored(
                group_naming.group_of(name), {member: self.tensor(member) for member in group.shapes}
            )
            for key, tensor in stored.items():
                yield TensorToStore(name, key, tensor)

    @cached_property
    def _fully_trained_names(self) -> set[str]:
        """The names of the model's tensors that the checkpoint holds whole. A checkpoint of adapters holds none."""
        if self.weights is None or self.spec.lora:
            return set()
        return set(self.weights)

    @torch.no_grad()
    def _merge_adapter(self, path: str, weight: Tensor) -> Tensor:
        """Return `weight`, which may be overwritten, with the checkpoint's adapter for the layer at `path` merged in.

        The values are lent to the skeleton's empty layer so that peft does the merge, since peft knows DoRA, embeddings
        and experts. The layer is emptied again afterwards.
        """
        assert self.weights
        layer = self.skeleton.peft_model.get_submodule(path)
        adapter_keys = [key for key, _ in layer.named_parameters() if key.startswith("lora_")]
        adapter = {key: self.weights[name_in_adapter_file(f"{path}.{key}")] for key in adapter_keys}
        layer.load_state_dict(adapter, strict=False, assign=True)
        base_layer = layer.get_base_layer()
        weight_attribute = adapted_weight_name(layer)
        setattr(base_layer, weight_attribute, nn.Parameter(weight, requires_grad=False))
        layer.merge()
        merged: Tensor = getattr(base_layer, weight_attribute).data
        layer.merged_adapters.clear()
        layer.to("meta")
        return merged


def cast_for_storage(name: str, tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """Cast a tensor to `dtype` without losing a small update. Raises OutlastError if a value overflows fp16.

    Where the rounding is stochastic, `name` seeds it, so the same tensor always gives the same bytes.
    """
    if dtype == torch.float16 and tensor.numel() and tensor.abs().max().float() > torch.finfo(dtype).max:
        raise OutlastError(f"{name} holds numbers too large for fp16. Export it as bf16.")
    return round_keeping_update(name, tensor, dtype)
