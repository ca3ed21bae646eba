"""A model's files, by the model's own names: transformers renames, fuses and splits some tensors as it loads them."""

import copy
import zipfile
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor
from transformers import core_model_loading as loading
from transformers.conversion_mapping import get_model_conversion_mapping

from outlast.errors import InputError
from outlast.models.hub.files import WEIGHT_FILES, weight_files


class Files(Mapping[str, Tensor]):
    """The stored tensors, each read when it is asked for."""

    def __init__(self, folder: Path) -> None:
        kinds = [[folder / name for name in weight_files(folder, whole)] for whole in WEIGHT_FILES]
        self._places: dict[str, Path] = {}
        self.shapes: dict[str, tuple[int, ...]] = {}
        for file in next((files for files in kinds if all(map(Path.exists, files))), []):
            try:
                shapes = _shapes_in(file)
            except SafetensorError as error:
                raise unreadable(str(folder), error) from error
            self.shapes |= shapes
            self._places |= dict.fromkeys(shapes, file)

    def __getitem__(self, key: str) -> Tensor:
        # Opened for each tensor, so that the pages that were read leave the process with it.
        if (file := self._places[key]).suffix == ".bin":
            return _pickled(file)[key]
        with safe_open(file, "pt") as opened:
            return opened.get_tensor(key)

    def __contains__(self, key: object) -> bool:
        return key in self._places

    def __iter__(self) -> Any:
        return iter(self._places)

    def __len__(self) -> int:
        return len(self._places)


def unreadable(name: str, error: Exception) -> InputError:
    fix = "Copy or download them again; in a git clone, run git lfs pull."
    return InputError(f"{name}: its weights cannot be read ({error}). {fix}", "model.pretrained")


def _shapes_in(file: Path) -> dict[str, tuple[int, ...]]:
    if file.suffix == ".bin":
        return {key: tuple(tensor.shape) for key, tensor in _pickled(file).items()}
    with safe_open(file, "pt") as opened:
        return {key: tuple(opened.get_slice(key).get_shape()) for key in opened.offset_keys()}


def _pickled(file: Path) -> dict[str, Tensor]:
    return dict(torch.load(file, "cpu", weights_only=True, mmap=zipfile.is_zipfile(file)))


@dataclass
class Group:
    """Stored tensors that become some of the model's together: most often one for one."""

    converter: Any
    keys: dict[str, Any] = field(default_factory=dict)
    """Each with the converter's pattern that it matched."""
    shapes: dict[str, tuple[int, ...]] = field(default_factory=dict)
    """Of what they become, by the model's names."""


class Naming:
    """How tensors that are stored with these shapes stand to a model's."""

    def __init__(self, model: Any, shapes: Mapping[str, tuple[int, ...]]) -> None:
        self._model, self.shapes, own = model, shapes, model.state_dict()
        self._transforms = get_model_conversion_mapping(model)
        renamings = [each for each in self._transforms if isinstance(each, loading.WeightRenaming)]
        converters = [each for each in self._transforms if isinstance(each, loading.WeightConverter)]
        by_pattern = {pattern: each for each in converters for pattern in each.source_patterns}
        self.groups: dict[str, Group] = {}
        self.unused: list[str] = []
        """Such as the layers for predicting several tokens, which other runtimes read."""
        for key in sorted(shapes, key=loading.dot_natural_key):
            name, pattern = loading.rename_source_key(key, renamings, converters, model.base_model_prefix, own)
            name, pattern = (key, None) if name not in own and key in own else (name, pattern)
            if name in own:
                self.groups.setdefault(name, Group(by_pattern.get(pattern))).keys[key] = pattern
            else:
                self.unused.append(key)
        for name, group in self.groups.items():
            blanks = {key: torch.empty(shapes[key], device="meta") for key in group.keys}
            group.shapes = {each: tuple(tensor.shape) for each, tensor in self._loaded(name, blanks).items()}
        self._firsts = {each: name for name, group in self.groups.items() for each in group.shapes}

    @classmethod
    def usual(cls, model: Any, tensors: Mapping[str, Tensor]) -> "Naming":
        """That of `save_pretrained`, where a stack of experts is most often stored one matrix at a time."""
        stored = loading.revert_weight_conversion(model, {name: each.to("meta") for name, each in tensors.items()})
        return cls(model, {key: tuple(tensor.shape) for key, tensor in stored.items()})

    def __contains__(self, name: str) -> bool:
        return name in self._firsts

    def group_of(self, name: str) -> Group:
        return self.groups[self._firsts[name]]

    def read(self, name: str, files: Mapping[str, Tensor]) -> Tensor:
        return self._loaded(self._firsts[name], files)[name]

    def as_stored(self, group: Group, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        """From the model's tensors of one group."""
        if not group.converter:
            return dict.fromkeys(group.keys, *tensors.values())
        stored = loading.revert_weight_conversion(self._as_if_loaded, tensors)
        if stored.keys() == group.keys.keys():
            return dict(stored)
        # A prefix that the files lack is all that can differ.
        return dict(zip(group.keys, (stored[key] for key in sorted(stored, key=loading.dot_natural_key)), strict=True))

    @cached_property
    def _as_if_loaded(self) -> Any:
        model = copy.copy(self._model)
        model._weight_conversions = [each for each in self._transforms if each.was_used()]
        return model

    def _loaded(self, name: str, files: Mapping[str, Tensor]) -> dict[str, Tensor]:
        group = self.groups[name]
        if not group.converter:
            return {name: files[next(iter(group.keys))]}
        converter = copy.deepcopy(group.converter)
        for key, pattern in group.keys.items():
            converter.add_tensor(name, key, pattern, files[key])
        converted = converter.convert(name, model=self._model, config=self._model.config)
        return {each: tensor[0] if isinstance(tensor, list) else tensor for each, tensor in converted.items()}
