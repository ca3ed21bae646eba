"""Stored weights that cannot be trained as they are, written once into the cache in a form that can.

Loading, sharding and exporting then meet only plain checkpoints.
"""

from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

import torch
from torch import Tensor
from transformers import PretrainedConfig, PreTrainedModel

from outlast.models.configs import is_quantized
from outlast.models.hub.files import model_digest
from outlast.models.hub.origins import ModelOrigin
from outlast.models.loading.dequantize import dequantized
from outlast.models.loading.stored_weights import StoredTensors, WeightMapping
from outlast.models.loading.weight_files import write_weights
from outlast.storage.cache import cached_folder


def folder_matching_config(
    origin: ModelOrigin,
    stored_config: PretrainedConfig,
    config: PretrainedConfig,
    make_empty_model: Callable[[], PreTrainedModel],
) -> Path:
    """Return a folder with the weights of the model as `config` describes it.

    That is the model's own folder, unless `config` asks for unquantized weights or more tokens than `stored_config`.
    The weights are then dequantized or grown into a folder in the cache.
    """
    must_dequantize = is_quantized(stored_config) and not is_quantized(config)
    vocab_size = config.get_text_config().vocab_size
    stored_vocab_size = stored_config.get_text_config().vocab_size
    if not must_dequantize and vocab_size == stored_vocab_size:
        return origin.folder

    def write(folder: Path) -> None:
        stored = StoredTensors(origin.folder)
        tensors: Iterable[tuple[str, Tensor]] = stored.items()
        if must_dequantize:
            dtype = stored_config.dtype if stored_config.dtype in (torch.float16, torch.float32) else torch.bfloat16
            tensors = dequantized(stored, stored_config.quantization_config, dtype)
        tensors = _with_rows_for_new_tokens(tensors, make_empty_model(), stored_vocab_size)
        write_weights(({key: tensor} for key, tensor in tensors), folder)
        config.save_pretrained(folder)

    return cached_folder("models", [model_digest(origin.name, origin.commit), vocab_size], write)


def _with_rows_for_new_tokens(
    tensors: Iterable[tuple[str, Tensor]], empty_model: PreTrainedModel, stored_vocab_size: int
) -> Iterator[tuple[str, Tensor]]:
    """Yield the stored tensors, with those that have a row for each token grown to the vocabulary of `empty_model`."""
    vocab_size = empty_model.config.get_text_config().vocab_size
    model_weights = empty_model.state_dict()
    for key, tensor in tensors:
        if stored_vocab_size < vocab_size and tensor.shape[:1] == (stored_vocab_size,):
            # Another weight may have that many rows by chance, but it has not grown in the model.
            names_in_model = WeightMapping(empty_model, {key: tuple(tensor.shape)}).groups
            if any(len(model_weights[name]) == vocab_size for name in names_in_model):
                tensor = torch.cat([tensor, _new_rows(tensor, vocab_size - stored_vocab_size)])
        yield key, tensor


def _new_rows(table: Tensor, count: int) -> Tensor:
    """Return rows that lie close around the table's mean row, so that the model's predictions stay nearly the same."""
    noise = torch.randn((count, *table.shape[1:]), generator=torch.Generator().manual_seed(0))
    rows = table.float().mean(0) + 0.01 * table.float().std() * noise
    return rows.to(table.dtype)
