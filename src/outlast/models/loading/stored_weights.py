"""Reading a model's files by the model's own names: transformers renames, fuses and splits tensors as it loads them."""

import copy
import zipfile
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Self

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor
from transformers import PreTrainedModel
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import (
    WeightConverter,
    WeightRenaming,
    dot_natural_key,
    rename_source_key,
    revert_weight_conversion,
)

from outlast.errors import InputError
from outlast.models.hub.files import WEIGHT_FILES, weight_files

Shape = tuple[int, ...]


class StoredTensors(Mapping[str, Tensor]):
    """The tensors in a model's folder, by the keys that they are stored under. Each is read when it is asked for."""

    def __init__(self, folder: Path) -> None:
        self._file_of_key: dict[str, Path] = {}
        self.shapes: dict[str, Shape] = {}
        for file in _first_complete_weight_files(folder):
            try:
                shapes = _shapes_in(file)
            except SafetensorError as error:
                raise unreadable_weights_error(str(folder), error) from error
            self.shapes |= shapes
            self._file_of_key |= dict.fromkeys(shapes, file)

    def __getitem__(self, key: str) -> Tensor:
        # The file is opened anew for each tensor, so that the pages that were read leave the process with the tensor.
        file = self._file_of_key[key]
        if file.suffix == ".bin":
            return _load_torch_file(file)[key]
        with safe_open(file, "pt") as opened:
            return opened.get_tensor(key)

    def __contains__(self, key: object) -> bool:
        return key in self._file_of_key

    def __iter__(self) -> Iterator[str]:
        return iter(self._file_of_key)

    def __len__(self) -> int:
        return len(self._file_of_key)


def unreadable_weights_error(model_name: str, error: Exception) -> InputError:
    fix = "Copy or download them again; in a git clone, run git lfs pull."
    return InputError(f"{model_name}: its weights cannot be read ({error}). {fix}", "model.pretrained")


def _first_complete_weight_files(folder: Path) -> list[Path]:
    """Return the folder's safetensors files if they are all there, or else its torch files, or else nothing."""
    for single_file_name in WEIGHT_FILES:
        files = [folder / name for name in weight_files(folder, single_file_name)]
        if all(file.exists() for file in files):
            return files
    return []


def _shapes_in(file: Path) -> dict[str, Shape]:
    if file.suffix == ".bin":
        return {key: tuple(tensor.shape) for key, tensor in _load_torch_file(file).items()}
    with safe_open(file, "pt") as opened:
        return {key: tuple(opened.get_slice(key).get_shape()) for key in opened.offset_keys()}


def _load_torch_file(file: Path) -> dict[str, Tensor]:
    """Read a `pytorch_model.bin` without running any code in it, and by mapping it where its format allows."""
    return dict(torch.load(file, "cpu", weights_only=True, mmap=zipfile.is_zipfile(file)))


@dataclass
class WeightGroup:
    """Stored tensors that together become one or more of the model's weights. Most often, one tensor becomes one."""

    converter: WeightConverter | None
    """How transformers fuses or splits the tensors, or None if it only renames one."""
    keys: dict[str, str | None] = field(default_factory=dict)
    """The key of each stored tensor, with the converter's pattern that the key matched."""
    shapes: dict[str, Shape] = field(default_factory=dict)
    """The shape of each weight that the tensors become, by its name in the model."""


class WeightMapping:
    """The mapping, in both directions, between the tensors in a model's files and the weights of the loaded model.

    Here a "key" is a tensor's name in the files, and a "name" is a weight's name in the model.
    """

    def __init__(self, model: PreTrainedModel, shapes: Mapping[str, Shape]) -> None:
        """`shapes` has the shape of each stored tensor, by key. The model need have no weights."""
        self._model = model
        self._transforms = get_model_conversion_mapping(model)
        self.shapes = shapes
        self.groups: dict[str, WeightGroup] = {}
        """Each group, by the name of the first weight that it becomes."""
        self.unused: list[str] = []
        """The keys that the model has no weight for, such as multi-token prediction layers that other runtimes read."""
        self._sort_keys_into_groups()
        self._group_name_of_weight: dict[str, str] = {}
        for group_name, group in self.groups.items():
            placeholders = {key: torch.empty(shapes[key], device="meta") for key in group.keys}
            weights = self._convert_group(group_name, placeholders)
            group.shapes = {name: tuple(weight.shape) for name, weight in weights.items()}
            self._group_name_of_weight |= dict.fromkeys(weights, group_name)

    @classmethod
    def as_saved(cls, model: PreTrainedModel, tensors: Mapping[str, Tensor]) -> Self:
        """Return the mapping for files that `save_pretrained` would write from these weights of the model.

        In such files a stack of experts is most often stored as one tensor for each expert.
        """
        stored = revert_weight_conversion(model, {name: tensor.to("meta") for name, tensor in tensors.items()})
        return cls(model, {key: tuple(tensor.shape) for key, tensor in stored.items()})

    def __contains__(self, name: str) -> bool:
        """Return whether the files hold the model's weight of that name."""
        return name in self._group_name_of_weight

    def group_of(self, name: str) -> WeightGroup:
        return self.groups[self._group_name_of_weight[name]]

    def read(self, name: str, files: Mapping[str, Tensor]) -> Tensor:
        """Return the model's weight of that name, made from the stored tensors as transformers would make it."""
        return self._convert_group(self._group_name_of_weight[name], files)[name]

    def as_stored(self, group: WeightGroup, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        """Convert the model's weights of one group, given by name, back into the tensors of the files, by key."""
        if not group.converter:
            (tensor,) = tensors.values()
            return dict.fromkeys(group.keys, tensor)
        stored = revert_weight_conversion(self._model_as_if_loaded, tensors)
        if stored.keys() == group.keys.keys():
            return dict(stored)
        # The keys can differ only by a prefix that the files lack, so their order pairs them up.
        in_order = [stored[key] for key in sorted(stored, key=dot_natural_key)]
        return dict(zip(group.keys, in_order, strict=True))

    def _sort_keys_into_groups(self) -> None:
        """Fill `groups` and `unused`, by asking transformers which weight each stored tensor goes to."""
        weights = self._model.state_dict()
        renamings = [transform for transform in self._transforms if isinstance(transform, WeightRenaming)]
        converters = [transform for transform in self._transforms if isinstance(transform, WeightConverter)]
        converter_of_pattern = {pattern: converter for converter in converters for pattern in converter.source_patterns}
        for key in sorted(self.shapes, key=dot_natural_key):
            name, pattern = rename_source_key(key, renamings, converters, self._model.base_model_prefix, weights)
            if name not in weights and key in weights:  # The key needed no renaming.
                name = key
                pattern = None
            if name in weights:
                group = self.groups.setdefault(name, WeightGroup(converter_of_pattern.get(pattern)))
                group.keys[key] = pattern
            else:
                self.unused.append(key)

    @cached_property
    def _model_as_if_loaded(self) -> PreTrainedModel:
        """A shallow copy of the model that remembers the conversions that these files need, as a loaded model does."""
        model = copy.copy(self._model)
        model._weight_conversions = [transform for transform in self._transforms if transform.was_used()]
        return model

    def _convert_group(self, group_name: str, files: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Read one group's stored tensors, and return the model's weights that they become, by name."""
        group = self.groups[group_name]
        if not group.converter:
            return {group_name: files[next(iter(group.keys))]}
        converter = copy.deepcopy(group.converter)
        for key, pattern in group.keys.items():
            converter.add_tensor(group_name, key, pattern, files[key])
        converted = converter.convert(group_name, model=self._model, config=self._model.config)
        return {name: weight[0] if isinstance(weight, list) else weight for name, weight in converted.items()}
