"""A checkpoint's model, adapters merged, one tensor at a time."""

from collections.abc import Iterator, Mapping
from functools import cached_property
from typing import Any

import torch
from peft.tuners.lora import LoraLayer
from torch import Tensor, nn

from outlast.devices.hardware import DTYPES, choose_precision
from outlast.errors import OutlastError
from outlast.exports.decoding import Decoding
from outlast.job.resolved import DataSpec, ModelSpec
from outlast.models.configs import load_config, read_config
from outlast.models.hub.origins import KEY, origin_of
from outlast.models.loading import nf4
from outlast.models.loading.adapters import continued_adapter, name_in_adapter_file, own_name, token_rows
from outlast.models.loading.loader import build_model
from outlast.models.loading.merge import weight_key
from outlast.models.loading.starting_model import empty_model, weights_folder
from outlast.models.loading.stored_weights import Files, Naming
from outlast.models.parts import tower_weights
from outlast.models.rounding import narrowed


def converted(name: str, tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """`name` decides how each number falls where the rounding is stochastic."""
    if dtype == torch.float16 and tensor.numel() and tensor.abs().max().float() > torch.finfo(dtype).max:
        raise OutlastError(f"{name} holds numbers too large for fp16. Export it as bf16.")
    return narrowed(name, tensor, dtype)


class ParallelStrategy:
    """The model without its weights: which tensors it has, and what training does to each."""

    def __init__(self, spec: ModelSpec, tokenizer: Any) -> None:
        with torch.random.fork_rng(devices=[]):
            self.model: Any = empty_model(spec, load_config(spec, tokenizer), torch.float32)
            self.adapted: Any = build_model(spec, tokenizer, "fp32", "meta") if spec.lora else None
        self.tower, state = tower_weights(self.model), self.model.state_dict(keep_vars=True)
        self.in_4_bits = set(nf4.nf4_layers(self.model, spec, spec.quantize and read_config(spec, KEY)))
        self.adapters: dict[str, str] = {}
        """For a weight, the path of its adapter in `adapted`."""
        for path, layer in self.adapted.named_modules() if self.adapted else ():
            if isinstance(layer, LoraLayer):
                self.adapters[f"{own_name(path)}.{weight_key(layer)}"] = path
        self.token_rows = token_rows(self.adapted) if self.adapted else {}
        sharers: dict[int, list[str]] = {}
        self.tied = {name: sharers.setdefault(id(tensor), []) for name, tensor in state.items()}
        """For each tensor, all its names."""
        for name, names in self.tied.items():
            names.append(name)
        # Merged into a shared matrix, the adapter of one end would change the other too.
        self.untied = {each for name in self.adapters for each in self.tied[name] if len(self.tied[name]) > 1}
        if self.untied:
            self.model.config.tie_word_embeddings = self.model.config.get_text_config().tie_word_embeddings = False
        self.tensors = {name: it for name, it in state.items() if self.tied[name][0] == name or name in self.untied}

    @cached_property
    def usual_naming(self) -> Naming:
        return Naming.usual(self.model, self.tensors)


class Source:
    """What is exported: a checkpoint's weights and the precision of its training, or else the starting model."""

    def __init__(
        self,
        spec: ModelSpec,
        tokenizer: Any,
        weights: Mapping[str, Tensor] | None = None,
        precision: str | None = None,
        data: DataSpec | None = None,
        converses: bool = True,
        decoding: Decoding | None = None,
    ) -> None:
        """`data` is for calibration. A model that has seen only running text does not `converse`.

        `decoding` is that of the eval that scores its answers, if the job has one.
        """
        self.decoding = decoding
        self.spec, self.tokenizer, self.weights, self.data, self.converses = spec, tokenizer, weights, data, converses
        self.config, self.origin = load_config(spec, tokenizer), origin_of(spec) if spec.pretrained else None
        # A trained model is stored in the type that it was computed in. Others keep their type.
        computed = DTYPES[precision or choose_precision(spec.precision, "cpu")]
        self.dtype: torch.dtype = computed if weights is not None else self.config.dtype or torch.float32

    @cached_property
    def layout(self) -> ParallelStrategy:
        return ParallelStrategy(self.spec, self.tokenizer)

    @cached_property
    def files(self) -> Files | None:
        """Of the starting model."""
        spec = self.spec.changed(lora=None) if self.weights is None and continued_adapter(self.spec) else self.spec
        return Files(weights_folder(spec, self.config)) if self.origin else None

    @cached_property
    def naming(self) -> Naming:
        """That of the starting model's files."""
        return Naming(self.layout.model, self.files.shapes) if self.files else self.layout.usual_naming

    def has(self, name: str) -> bool:
        """Some families have weights that their files may lack, and that no text reaches."""
        return not self.files or any(it in self.naming or it in self._trained for it in self.layout.tied[name])

    def is_trained(self, name: str) -> bool:
        layout = self.layout
        if self.weights is None:
            return False
        return name in layout.adapters or any(
            it in self._trained or it in layout.token_rows for it in layout.tied[name]
        )

    def tensor(self, name: str) -> Tensor:
        """One of the model's: in fp32 if it is trained, and else as it was saved."""
        layout, names = self.layout, [name, *self.layout.tied[name]]
        if trained := [each for each in names if each in self._trained]:
            assert self.weights
            return self.weights[trained[0]]
        tensor = self.starting_tensor(name)
        if self.weights is None or not self.is_trained(name):
            return tensor
        # Adapters were trained over the frozen weights in the type of the matmuls.
        tensor = tensor.to(self.dtype).to(torch.float32, copy=True)
        for rows in {layout.token_rows[each] for each in names if each in layout.token_rows}:
            tokens = torch.tensor(layout.adapted.get_submodule(rows).token_indices["default"])
            tensor.index_copy_(0, tokens, self.weights[f"{rows}.trainable_tokens_delta"].float())
        return self._merged(layout.adapters[name], tensor) if name in layout.adapters else tensor

    def starting_tensor(self, name: str) -> Tensor:
        """Under any adapter; with `model.quantize`, the values of its 4 bits."""
        layout = self.layout
        if not self.files:
            return layout.tensors[name]
        tensor = self.naming.read(next(each for each in (name, *layout.tied[name]) if each in self.naming), self.files)
        path = name.removesuffix(".weight")
        return (
            nf4.rounded(tensor.to(self.dtype), layout.model.get_submodule(path)) if path in layout.in_4_bits else tensor
        )

    def stream(self, naming: Naming) -> Iterator[tuple[str, str, Tensor]]:
        """Each tensor to store: the model's name for it or for what it is part of, its key in the file, and itself."""
        layout = self.layout
        named = {each for name in layout.tied if name in naming for each in {name, *layout.tied[name]} - layout.untied}
        rest = {name: tensor for name, tensor in layout.tensors.items() if name not in named and name not in naming}
        for each in (naming, Naming.usual(layout.model, rest)):
            for first, group in each.groups.items():
                if all(map(self.has, group.shapes)):
                    # A tower keeps its names in every format: other runtimes may know no newer ones.
                    own = self.naming if first in layout.tower and first in self.naming else each
                    stored = own.as_stored(own.group_of(first), {name: self.tensor(name) for name in group.shapes})
                    yield from ((first, key, tensor) for key, tensor in stored.items())

    @cached_property
    def _trained(self) -> set[str]:
        return set() if self.weights is None or self.spec.lora else set(self.weights)

    @torch.no_grad()
    def _merged(self, path: str, weight: Tensor) -> Tensor:
        """By peft's own merge, which knows DoRA, embeddings and experts. `weight` may be overwritten."""
        assert self.weights
        layer = self.layout.adapted.get_submodule(path)
        own = [key for key, _ in layer.named_parameters() if key.startswith("lora_")]
        saved = {key: self.weights[name_in_adapter_file(f"{path}.{key}")] for key in own}
        layer.load_state_dict(saved, strict=False, assign=True)
        base, key = layer.get_base_layer(), weight_key(layer)
        setattr(base, key, nn.Parameter(weight, requires_grad=False))
        layer.merge()
        merged: Tensor = getattr(base, key).data
        layer.merged_adapters.clear()
        layer.to("meta")
        return merged
