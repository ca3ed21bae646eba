"""Reading a GGUF export back, as the weights of a transformers model."""

from collections.abc import Iterator, Mapping
from functools import lru_cache
from pathlib import Path

import gguf
import torch
from torch import Tensor
from transformers import PreTrainedModel

from outlast.exports.formats.gguf.architectures import Architecture
from outlast.models.rounding import round_keeping_update

GGUF_FILE = "model.gguf"


def open_gguf(folder: Path) -> gguf.GGUFReader:
    """Open the GGUF file of an export. The last reader is reused, since a large vocabulary takes seconds to parse."""
    file = folder / GGUF_FILE
    return _cached_reader(file, file.stat().st_mtime_ns)


@lru_cache(maxsize=1)
def _cached_reader(file: Path, _modified_ns: int) -> gguf.GGUFReader:
    return gguf.GGUFReader(file)


def stored_weights(model: PreTrainedModel, folder: Path, dtype: torch.dtype = torch.float32) -> Mapping[str, Tensor]:
    """Return the weights of the GGUF export in `folder` under the names of `model`, whose own values are not read."""
    return _DequantizedWeights(model, open_gguf(folder), dtype)


class _DequantizedWeights(Mapping[str, Tensor]):
    """A GGUF's weights, each dequantized when it is asked for. A tower's weights, which the file lacks, are zeros."""

    def __init__(self, model: PreTrainedModel, reader: gguf.GGUFReader, dtype: torch.dtype) -> None:
        self._dtype = dtype
        self._entries = Architecture(model).tensors
        self._stored = {tensor.name: tensor for tensor in reader.tensors}
        self._shapes = {name: weight.shape for name, weight in model.named_parameters()}

    def __getitem__(self, name: str) -> Tensor:
        pieces = []
        for key, entry in self._entries.items():
            if entry.weight_name == name:
                values = gguf.dequantize(self._stored[key].data, self._stored[key].tensor_type)
                pieces.append(entry.from_gguf_layout(torch.tensor(values)))
        if not pieces:
            weight = torch.zeros(self._shapes[name])
        elif len(pieces) == 1:
            weight = pieces[0]
        else:
            weight = torch.cat(pieces, -2)  # the experts' gate and up projections, which transformers joins
        return round_keeping_update(name, weight, self._dtype)

    def __iter__(self) -> Iterator[str]:
        return iter(self._shapes)

    def __len__(self) -> int:
        return len(self._shapes)
