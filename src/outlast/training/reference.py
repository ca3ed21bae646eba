"""DPO's reference: the starting model's log-probabilities, computed once on a machine and then read from its cache."""

import json
from collections.abc import Callable, Sequence
from importlib.metadata import version

import numpy as np
import torch
import xxhash
from torch import Tensor

from outlast.job.settings import Job
from outlast.training import hub
from outlast.training.batches import Batch
from outlast.training.cache import cache_folder, replace_file
from outlast.training.data import Example, Examples

# Pairs in one file. An attempt that is stopped while it computes the reference keeps the files that it finished.
BLOCK = 256


def reference_table(
    job: Job,
    source: Examples | Sequence[Example],
    indices: Sequence[int],
    log_probs: Callable[[Batch], Tensor],
    conditions: object,
    on_all_ranks: Callable[[bool], bool] = bool,
) -> Tensor:
    """A (chosen, rejected) row for each pair of `source`, filled at `indices` and zero elsewhere.

    `conditions` is JSON for whatever else could change a bit of `log_probs`, so a hit equals a new computation.
    """
    assert job.model and job.model.pretrained
    model = hub.model_digest(job.model.pretrained, job.model.revision), job.model.quantize
    machine = torch.backends.cpu.get_cpu_capability(), torch.get_num_threads()
    key = json.dumps([model, machine, conditions, torch.__version__, version("transformers"), version("outlast")])
    folder = cache_folder("reference")
    table = torch.zeros(len(source), 2)
    for start in range(0, len(indices), BLOCK):
        batch = Batch.of(source, indices[start : start + BLOCK])
        digest = xxhash.xxh3_128(key.encode())
        for row in (row for pair in batch.examples for row in pair):
            digest.update(len(row.tokens).to_bytes(8) + row.tokens.astype(np.int64).tobytes() + row.learned.tobytes())
        path = folder / f"{digest.hexdigest()}.f32"
        stored = path.read_bytes() if path.exists() else b""
        if on_all_ranks(stored[:16] == xxhash.xxh3_128_digest(stored[16:])):
            values = torch.frombuffer(bytearray(stored[16:]), dtype=torch.float32).view(-1, 2)
        else:
            values = log_probs(batch).float().cpu()
            body = values.numpy().tobytes()
            replace_file(path, xxhash.xxh3_128_digest(body) + body)
        table[batch.indices] = values
    return table
