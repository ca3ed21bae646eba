"""A checkpoint's model, adapters merged, as a stream of tensors under the names that its files use."""

from collections.abc import Iterator, Mapping
from functools import cached_property
from pathlib import Path
from typing import Any, cast

import torch
from peft.tuners.lora import LoraLayer
from safetensors import safe_open
from torch import Tensor, nn
from transformers.core_model_loading import revert_weight_conversion
from transformers.pytorch_utils import Conv1D

from outlast.job.resolved import ModelSpec
from outlast.models.adapters import import_bitsandbytes
from outlast.models.configs import load_config
from outlast.models.hardware import DTYPES, PRECISIONS, choose_precision
from outlast.models.hub import model_folder, weight_files
from outlast.models.loading import build_model, load_trained, trained_weights


class Layout:
    """The model without its weights: which tensors it has, and what they are called in a file."""

    def __init__(self, spec: ModelSpec, tokenizer: Any) -> None:
        with torch.random.fork_rng(devices=[]):
            self.adapted = cast(Any, build_model(spec, tokenizer, "fp32", "meta"))
        self.model: Any = self.adapted.get_base_model() if hasattr(self.adapted, "peft_config") else self.adapted
        self.adapters = {name: layer for name, layer in self.model.named_modules() if isinstance(layer, LoraLayer)}
        ends = self.model.get_input_embeddings(), self.model.get_output_embeddings()
        # Merged into a shared matrix, the adapter of one end would change the other too.
        untie = ends[0].weight is ends[1].weight and any(isinstance(end, LoraLayer) for end in ends)
        if untie:
            self.model.config.tie_word_embeddings = False
        self.tensors: dict[str, Tensor] = {}
        self.tied_to: dict[str, str] = {}
        first_names: dict[int, str] = {}
        for name, tensor in self.model.state_dict(keep_vars=True).items():
            if ".lora_" not in name:
                name = name.replace(".base_layer.", ".")
                self.tied_to[name] = first_names.setdefault(id(tensor), name)
                if self.tied_to[name] == name or (untie and tensor is ends[1].weight):
                    self.tensors[name] = tensor
        self.stored = self.as_stored(self.tensors)

    def as_stored(self, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        """As `save_pretrained` would name and split them: a stack of experts is stored one matrix at a time."""
        return revert_weight_conversion(self.model, tensors)

    def stored_parts(self, name: str, tensor: Tensor) -> dict[str, Tensor]:
        return {name: tensor} if name in self.stored else self.as_stored({name: tensor})


class Source:
    """What is exported: a checkpoint's weights and the precision of its training, or else the starting model."""

    def __init__(
        self, spec: ModelSpec, tokenizer: Any, weights: Mapping[str, Tensor] | None = None, precision: str | None = None
    ) -> None:
        self.spec, self.tokenizer, self.weights = spec, tokenizer, weights
        name, self.config = spec.pretrained, load_config(spec, tokenizer)
        found = model_folder(name, spec.revision, weights=False, key="model.pretrained") if name else (None, None)
        self.folder: Path | None = found[0]
        self.commit: str | None = found[1]
        # A trained model is stored as it was computed, so that loading it repeats its scores. Others keep their type.
        computed = DTYPES[precision or choose_precision(spec.precision, "cpu")]
        self.dtype: torch.dtype = computed if weights is not None else self.config.dtype or torch.float32

    @cached_property
    def layout(self) -> Layout:
        return Layout(self.spec, self.tokenizer)


class _Files:
    """The pretrained model's safetensors."""

    def __init__(self, folder: Path | None, prefix: str) -> None:
        self._places: dict[str, tuple[Path, str]] = {}
        files = [folder / name for name in weight_files(folder, "model.safetensors")] if folder else []
        for file in filter(Path.exists, files):
            with safe_open(file, "pt") as opened:
                # A base model's files, such as GPT-2's, leave the prefix out.
                names = opened.offset_keys()
                self._places |= {alias: (file, name) for name in names for alias in (name, prefix + name)}

    def __contains__(self, name: str) -> bool:
        return name in self._places

    def read(self, name: str) -> Tensor:
        file, stored_name = self._places[name]
        # Opened for each tensor, so that the pages that were read leave the process with it.
        with safe_open(file, "pt") as opened:
            return opened.get_tensor(stored_name)


def stream_tensors(source: Source) -> Iterator[tuple[str, Tensor]]:
    """Each of `layout.stored`. Merged layers are in the source's dtype; the others are as they were saved."""
    spec, tokenizer, layout, weights, dtype = source.spec, source.tokenizer, source.layout, source.weights, source.dtype
    name, folder = spec.pretrained, None
    full = weights if weights is not None and not spec.lora else {}
    if name:
        folder, _ = model_folder(name, spec.revision, weights=True, key="model.pretrained")
    files = _Files(folder, f"{layout.model.base_model_prefix}.")
    trained = set(full)
    parts = {name: layout.stored_parts(name, tensor.to("meta")) for name, tensor in layout.tensors.items()}

    def at_hand(name: str) -> bool:
        in_files = all(part in files for part in parts[layout.tied_to[name]])
        return name in trained or in_files or not (folder or isinstance(layout.tensors[name], nn.Parameter))

    shapes = {part: tensor.shape for split in parts.values() for part, tensor in split.items()}
    separable = shapes == {name: tensor.shape for name, tensor in layout.stored.items()}
    plain_adapters = all(len(parts.get(f"{name}.weight", ())) == 1 for name in layout.adapters)
    if not (separable and plain_adapters and all(map(at_hand, layout.tensors))):
        # Pickled weights, or a layout that transformers converts as it loads: only the whole model will do.
        state = load_trained(spec, tokenizer, weights, PRECISIONS.get(dtype, "fp32"), "cpu").state_dict()
        yield from layout.as_stored({name: state[name] for name in layout.tensors}).items()
        return

    saved_as = {id(weight): name for name, weight in trained_weights(layout.adapted).items()}
    for name, blank in layout.tensors.items():
        path, sources = name.removesuffix(".weight"), parts[layout.tied_to[name]]
        if name in trained or not folder:
            yield from layout.stored_parts(name, full[name] if name in trained else blank).items()
            continue
        for part, stored in zip(parts[name], sources, strict=True):
            tensor = files.read(stored)
            if spec.quantize and name.endswith(".weight"):
                tensor = _as_training_saw_it(tensor.to(dtype), layout.model, path)
            if weights is not None and path in layout.adapters:
                layer = layout.adapters[path]
                own = {key: weights[saved_as[id(w)]] for key, w in layer.named_parameters() if id(w) in saved_as}
                tensor = _merged(layer, tensor.to(dtype), own)
            yield part, tensor


@torch.no_grad()
def _merged(layer: LoraLayer, weight: Tensor, adapter: dict[str, Tensor]) -> Tensor:
    """By peft's own merge, so that DoRA and embeddings come out as they do in evals."""
    layer.load_state_dict(adapter | {"base_layer.weight": weight.clone()}, strict=False, assign=True)
    layer.merge()
    merged = layer.get_base_layer().weight.data
    layer.to("meta")
    return merged


def _as_training_saw_it(weight: Tensor, model: Any, path: str) -> Tensor:
    """Under `model.quantize`, linear layers were rounded to nf4, and the adapters learned on those values."""
    import_bitsandbytes()
    from bitsandbytes import functional

    layer = model.get_submodule(path)
    base = getattr(layer, "base_layer", layer)
    if layer is model.get_output_embeddings() or not isinstance(base, nn.Linear | Conv1D):
        return weight
    turn = (lambda matrix: matrix.T.contiguous()) if isinstance(base, Conv1D) else (lambda matrix: matrix)
    return turn(functional.dequantize_4bit(*functional.quantize_4bit(turn(weight), quant_type="nf4")))
