"""The starting model's log-probability of each sample, for objectives that compare with it, such as DPO.

The values are computed once on a machine, and then read from its cache, so no second model has to stay in memory.
"""

import json
from collections.abc import Callable, Sequence
from dataclasses import replace
from importlib.metadata import version

import numpy as np
import torch
import xxhash
from torch import Tensor

from outlast import __version__
from outlast.data.sampling.batches import Batch
from outlast.data.tokenize.examples import AnyExamples
from outlast.job.resolved import ModelSpec
from outlast.kernels.forward import Forward
from outlast.models.hub.files import model_digest
from outlast.models.loading.adapters import continued_adapter
from outlast.storage.cache import load_json, save_json

# Examples in one file of the cache. An attempt that is stopped while it computes keeps the files that it finished.
BLOCK_EXAMPLES = 256
_CACHE_FOLDER = "reference"


class ReferenceLogProbs:
    """A table of the starting model's log-probabilities for a set of examples. It is zero until `fill` is called."""

    def __init__(self, spec: ModelSpec, examples: AnyExamples) -> None:
        self._spec = spec
        self._examples = examples
        self.table = torch.zeros(len(examples), len(examples[0]))
        """A row for each example, and a column for each of its samples. It stays in main memory."""

    def attach(self, batch: Batch) -> Batch:
        """Return `batch` with each sample's value from the table as its `log_probs`."""
        examples = []
        for example, values in zip(batch.examples, self.table[batch.indices].numpy(), strict=True):
            samples = zip(example, values, strict=True)
            examples.append(tuple(replace(sample, log_probs=np.array([value])) for sample, value in samples))
        return replace(batch, examples=examples)

    @torch.no_grad()
    def fill(
        self,
        indices: Sequence[int],
        compute: Callable[[Batch], Tensor],
        conditions: object,
        is_true_on_all_ranks: Callable[[bool], bool] = bool,
    ) -> None:
        """Fill the table's rows at `indices` from the cache, and call `compute` for the blocks that the cache lacks.

        `conditions` is JSON for whatever could change a bit of `compute`'s result, beside the model and the machine.
        Where ranks compute together, a block is computed unless every rank has it in its cache.
        """
        key = self._cache_key(conditions)
        for start in range(0, len(indices), BLOCK_EXAMPLES):
            block = Batch.of(self._examples, indices[start : start + BLOCK_EXAMPLES])
            name = _hash_of_block(key, block)
            bits = load_json(_CACHE_FOLDER, name)
            if not is_true_on_all_ranks(bool(bits)):
                bits = compute(block).float().view(torch.int32).tolist()  # as integers, because JSON has no NaN
                save_json(_CACHE_FOLDER, name, bits)
            self.table[block.indices] = torch.tensor(bits, dtype=torch.int32).view(torch.float32)

    def _cache_key(self, conditions: object) -> str:
        """Return text that differs whenever the model, the machine, the libraries or the `conditions` do."""
        spec = self._spec
        settings = spec.model_dump(mode="json", include={"quantize", "add_tokens", "tokenizer", "text_only"})
        model = [model_digest(str(spec.pretrained), spec.revision), settings, bool(continued_adapter(spec))]
        machine = [torch.backends.cpu.get_cpu_capability(), torch.get_num_threads()]
        return json.dumps([model, machine, conditions, torch.__version__, version("transformers"), __version__])


def sample_log_probs(forward: Forward, batch: Batch) -> Tensor:
    """Return the log-probability of each sample's tokens under the loss mask, with a row for each example."""
    return forward.log_probs(batch.samples).view(len(batch.examples), -1)


def _hash_of_block(key: str, block: Batch) -> str:
    hashed = xxhash.xxh3_128(key.encode())
    for sample in block.samples:
        hashed.update(len(sample.tokens).to_bytes(8) + sample.tokens.astype(np.int64).tobytes())
        hashed.update(sample.loss_mask.tobytes())
    return hashed.hexdigest()
