"""Stored weights that cannot be trained as they are, written once into the cache in a form that can.

Loading, sharding and exporting then meet only plain checkpoints.
"""

from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from outlast.models.hub.files import model_digest
from outlast.models.hub.origins import Origin
from outlast.models.loading.dequantize import unpacked
from outlast.models.loading.stored_weights import Files, Naming
from outlast.models.loading.weight_files import write_weights
from outlast.storage.cache import cached_folder

Stream = Iterable[tuple[str, Tensor]]


def plain_folder(origin: Origin, stored: Any, config: Any, empty: Callable[[], Any]) -> Path:
    """The weights of the model with `config`, from files whose config is `stored`."""
    packing = None if getattr(config, "quantization_config", None) else getattr(stored, "quantization_config", None)
    size = config.get_text_config().vocab_size
    if not packing and size == stored.get_text_config().vocab_size:
        return origin.folder

    def fill(folder: Path) -> None:
        files = Files(origin.folder)
        dtype = stored.dtype if stored.dtype in (torch.float16, torch.float32) else torch.bfloat16
        tensors = unpacked(files, packing, dtype) if packing else files.items()
        write_weights(({key: tensor} for key, tensor in _grown(tensors, empty(), stored)), folder)
        config.save_pretrained(folder)

    return cached_folder("models", [model_digest(origin.name, origin.commit), size], fill)


def _grown(tensors: Stream, empty: Any, stored: Any) -> Iterator[tuple[str, Tensor]]:
    """New rows lie close around the mean of the old, which leaves the model's predictions nearly as they were."""
    before, size = (config.get_text_config().vocab_size for config in (stored, empty.config))
    own = empty.state_dict()
    for key, tensor in tensors:
        if before < size and tensor.shape[:1] == (before,):
            names = Naming(empty, {key: tuple(tensor.shape)}).groups
            if any(len(own[name]) == size for name in names):
                shape, generator = (size - before, *tensor.shape[1:]), torch.Generator().manual_seed(0)
                rows = tensor.float().mean(0) + 0.01 * tensor.float().std() * torch.randn(shape, generator=generator)
                tensor = torch.cat([tensor, rows.to(tensor.dtype)])
        yield key, tensor
