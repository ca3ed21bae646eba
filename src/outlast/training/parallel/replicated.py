"""Data parallelism with the whole model on each rank (DDP)."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import torch.distributed as dist
from torch import Tensor
from transformers import PreTrainedModel

from outlast.data.sampling.batches import Batch
from outlast.models.loading.loader import trained_weights
from outlast.training.parallel.tensors import checksum

BUCKET_ELEMENTS = 2**23
# A small model still gets this many buckets, so that summing overlaps its backward pass.
_FEWEST_BUCKETS = 4
# Fused kernels want aligned memory, so each gradient begins at a multiple of this many elements.
_ALIGNMENT = 16


class _Bucket(NamedTuple):
    """The gradients of some neighbouring weights, which are summed over ranks in one call."""

    gradients: Tensor
    weight_count: int


class Replicated:
    """Holds the whole model on each rank, and sums the gradients over ranks.

    The gradients are views of one buffer, which is summed in buckets that never change. torch's DistributedDataParallel
    reorders its buckets after the first step, so on three ranks a resumed run would add in another order.
    """

    def __init__(self, model: PreTrainedModel, rank: int, ranks: int) -> None:
        self.model = model
        self.rank = rank
        self.ranks = ranks
        self.weights = trained_weights(model)
        # The last layers' gradients are ready first, so they come first in the buffer.
        last_first = list(self.weights.values())[::-1]
        self._buffer = last_first[0].new_zeros(sum(map(_aligned_size, last_first)))
        self._buckets = self._assign_buckets(last_first)
        self._pending: list[int] = []
        """For each bucket, how many gradients the step's last backward pass has yet to give. Empty in other passes."""
        self._sums: list[dist.Work] = []
        """The all-reduces that this step has started, one for each of the first buckets."""
        self._checksums: list[Tensor] | None = None

    def keep_checksums(self) -> list[Tensor]:
        """Return a list to which each step adds checksums of this rank's gradients, from before the sum over ranks."""
        self._checksums = []
        return self._checksums

    def own_micro_batches(self, by_rank: list[list[Batch]]) -> list[Batch]:
        """Return the micro-batches that this rank runs, given those of every rank."""
        return by_rank[self.rank]

    def call(self, compute: Callable[[], Tensor]) -> Tensor:
        """Return the result of `compute`, which may use the model's weights."""
        return compute()

    def zero_gradients(self) -> None:
        self._buffer.zero_()

    def backward(self, loss: Tensor, last: bool) -> None:
        """Add the gradients of one micro-batch's loss. In the step's `last` one, the sums over ranks begin too."""
        self._pending = [bucket.weight_count for bucket in self._buckets] if last else []
        loss.backward()

    def gradients(self) -> list[Tensor]:
        """Return the step's gradients, summed over ranks, in the order of `weights`."""
        if self.ranks > 1:
            # Some sums have not begun if this rank had no example, or if a weight took no part.
            self._pending = [0] * len(self._buckets)
            self._start_ready_sums()
            for work in self._sums:
                work.wait()
            self._pending = []
            self._sums = []
        return [weight.grad for weight in self.weights.values() if weight.grad is not None]

    def sum_over_shards(self, values: Tensor) -> Tensor:
        """Return `values`: each rank has whole gradients, so what it computes from them is complete already."""
        return values

    def _assign_buckets(self, weights: Sequence[Tensor]) -> list[_Bucket]:
        """Give each weight a view of the buffer as its gradient, and return the buffer's division into buckets."""
        bucket_size = min(BUCKET_ELEMENTS, len(self._buffer) // _FEWEST_BUCKETS)
        buckets: list[_Bucket] = []
        start = stop = weight_count = 0
        for weight in weights:
            weight.grad = self._buffer[stop : stop + weight.numel()].view_as(weight)
            if self.ranks > 1:
                weight.register_post_accumulate_grad_hook(partial(self._on_gradient, len(buckets)))
            stop += _aligned_size(weight)
            weight_count += 1
            if stop - start >= bucket_size or stop == len(self._buffer):
                buckets.append(_Bucket(self._buffer[start:stop], weight_count))
                start = stop
                weight_count = 0
        return buckets

    def _on_gradient(self, bucket_index: int, _weight: Tensor) -> None:
        """Note that the backward pass has given one more gradient of a bucket, and start any sums that are ready."""
        if self._pending:
            self._pending[bucket_index] -= 1
            self._start_ready_sums()

    def _start_ready_sums(self) -> None:
        """Start to sum over ranks each bucket whose gradients are complete, in the one order that all ranks keep."""
        for index in range(len(self._sums), len(self._buckets)):
            if self._pending[index]:
                return
            gradients = self._buckets[index].gradients
            if self._checksums is not None:
                self._checksums.append(checksum(gradients))
            self._sums.append(dist.all_reduce(gradients, async_op=True))


def _aligned_size(weight: Tensor) -> int:
    return math.ceil(weight.numel() / _ALIGNMENT) * _ALIGNMENT
