"""Sharing one step among ranks: the whole model on each (DDP), or a shard of it (FSDP2).

Every rank knows the whole step's examples, so each can weight its own without a collective. Gradients are summed.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, distribute_tensor
from transformers import PreTrainedTokenizerBase

from outlast.data.batches import Batch
from outlast.job.resolved import ModelSpec
from outlast.models.loading import build_model, trained_weights

# A small model still gets four, so that summing overlaps its backward pass.
BUCKET_ELEMENTS = 2**23


def local(tensor: Tensor) -> Tensor:
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


class Replicated:
    """The whole model on each rank.

    Gradients are views of one buffer, which is summed in buckets that never change. torch's DistributedDataParallel
    reorders its buckets after the first step, so on three ranks a resumed run adds in another order.
    """

    def __init__(self, model: nn.Module, rank: int, ranks: int) -> None:
        self.model, self.rank, self.ranks = model, rank, ranks
        self.weights = trained_weights(model)
        # The last layers' gradients are ready first. Fused kernels want 16-byte alignment.
        backwards = list(self.weights.values())[::-1]
        sizes = [-(-weight.numel() // 16) * 16 for weight in backwards]
        self._buffer = backwards[0].new_zeros(sum(sizes))
        self._buckets: list[tuple[Tensor, int]] = []
        start = stop = members = 0
        for weight, size in zip(backwards, sizes, strict=True):
            weight.grad = self._buffer[stop : stop + weight.numel()].view_as(weight)
            if ranks > 1:
                weight.register_post_accumulate_grad_hook(partial(self._arrived, len(self._buckets)))
            stop, members = stop + size, members + 1
            if stop - start >= min(BUCKET_ELEMENTS, len(self._buffer) // 4) or stop == len(self._buffer):
                self._buckets.append((self._buffer[start:stop], members))
                start, members = stop, 0
        self._missing: list[int] = []
        self._sent: list[Any] = []

    def share(self, split: list[list[Batch]]) -> list[Batch]:
        return split[self.rank]

    def call(self, measure: Callable[[], Tensor]) -> Tensor:
        return measure()

    def zero_gradients(self) -> None:
        self._buffer.zero_()

    def backward(self, loss: Tensor, last: bool) -> None:
        self._missing = [members for _, members in self._buckets] if last else []
        loss.backward()

    def gradients(self) -> list[Tensor]:
        """The step's gradients, summed over ranks."""
        if self.ranks > 1:
            # Some are still unsent if this rank had no example, or if a weight took no part.
            self._missing = [0] * len(self._buckets)
            self._send()
            for work in self._sent:
                work.wait()
            self._missing, self._sent = [], []
        return [weight.grad for weight in self.weights.values() if weight.grad is not None]

    def over_shards(self, sums: Tensor) -> Tensor:
        return sums

    def _arrived(self, bucket: int, _weight: Tensor) -> None:
        if self._missing:
            self._missing[bucket] -= 1
            self._send()

    def _send(self) -> None:
        """Start the sums of finished buckets during the backward pass, in the one order that all ranks keep."""
        while len(self._sent) < len(self._buckets) and not self._missing[len(self._sent)]:
            self._sent.append(dist.all_reduce(self._buckets[len(self._sent)][0], async_op=True))


class _Root(nn.Module):
    """FSDP gathers the embeddings around its root's forward pass, so here that pass spans the whole loss."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, measure: Callable[[], Tensor]) -> Tensor:
        return measure()


class Sharded:
    """A shard of every weight on each rank, with FSDP2. Only rank 0 ever holds the whole model, in main memory."""

    def __init__(self, build: Callable[[torch.device], nn.Module], rank: int, ranks: int, device: torch.device) -> None:
        self.model, self.rank, self.ranks = build(torch.device("meta")), rank, ranks
        self._root: Any = _Root(self.model)
        mesh = init_device_mesh(device.type, (ranks,))
        for block in _blocks(self.model):
            fully_shard(block, mesh=mesh)
        fully_shard(self._root, mesh=mesh)
        self._root.to_empty(device=device)
        whole = _tensors(build(torch.device("cpu"))) if rank == 0 else {}
        with torch.no_grad():
            for name, tensor in _tensors(self.model).items():
                source = torch.empty(tensor.shape, dtype=tensor.dtype, device=device)
                if rank == 0:
                    source.copy_(whole.pop(name))
                if isinstance(tensor, DTensor):
                    local(tensor).copy_(local(distribute_tensor(source, mesh, tensor.placements)))
                else:
                    dist.broadcast(source, 0)
                    tensor.copy_(source)
        self.weights = trained_weights(self.model)

    def share(self, split: list[list[Batch]]) -> list[Batch]:
        """Every pass is a collective, so a rank with fewer micro-batches than another adds fillers."""
        filler = Batch(split[0][-1].examples[-1:], split[0][-1].indices[-1:], counts=False)
        return split[self.rank] + [filler] * (max(map(len, split)) - len(split[self.rank]))

    def call(self, measure: Callable[[], Tensor]) -> Tensor:
        values: Tensor = self._root(measure)
        if not torch.is_grad_enabled():
            self._root.reshard()
        return values

    def zero_gradients(self) -> None:
        for weight in self.weights.values():
            weight.grad = None

    def backward(self, loss: Tensor, last: bool) -> None:
        # FSDP takes the mean over ranks.
        (loss * self.ranks).backward()

    def gradients(self) -> list[Tensor]:
        """This rank's shard of the step's gradients, summed over ranks."""
        with torch.no_grad():
            return [local(torch.zeros_like(w) if w.grad is None else w.grad) for w in self.weights.values()]

    def over_shards(self, sums: Tensor) -> Tensor:
        dist.all_reduce(sums)
        return sums


Layout = Replicated | Sharded


def lay_out(
    spec: ModelSpec, tokenizer: PreTrainedTokenizerBase, precision: str, device: torch.device, rank: int, ranks: int
) -> Layout:
    """Build the starting model. Building is seeded, so replicas agree without a broadcast."""
    build = partial(build_model, spec, tokenizer, precision)
    is_sharded = spec.is_sharded and ranks > 1
    return Sharded(build, rank, ranks, device) if is_sharded else Replicated(build(device), rank, ranks)


def _blocks(module: nn.Module) -> list[nn.Module]:
    """The members of the outermost module lists: a transformer's layers."""
    if isinstance(module, nn.ModuleList):
        return list(module)
    return [block for child in module.children() for block in _blocks(child)]


def _tensors(model: nn.Module) -> dict[str, Tensor]:
    return dict(model.named_parameters()) | dict(model.named_buffers())
