"""Sharing one step among ranks: the whole model on each (DDP), or a shard of it (FSDP2, and HSDP with replicas).

Every rank knows the whole step's examples, so each can weight its own without a collective. Gradients are summed.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor
from transformers import PreTrainedTokenizerBase

from outlast.data.sampling.batches import Batch
from outlast.devices.hardware import DTYPES
from outlast.job.resolved import ModelSpec
from outlast.models.loading.adapters import magnitudes
from outlast.models.loading.loader import build_model, trained_weights
from outlast.models.loading.placement import blocks_of
from outlast.models.loading.slices import sliced_model

# A small model still gets four, so that summing overlaps its backward pass.
BUCKET_ELEMENTS = 2**23


def local(tensor: Tensor) -> Tensor:
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


def checksum(tensor: Tensor) -> Tensor:
    """Of the bits, as a sum that wraps round: any one flip changes it, and the order of adding does not."""
    bits = tensor.detach().reshape(-1).view(torch.int32 if tensor.element_size() == 4 else torch.int16)
    return bits.sum(dtype=torch.int32)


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
        self._checksums: list[Tensor] | None = None

    def keep_checksums(self) -> list[Tensor]:
        """A list that each step fills with those of this rank's own gradients, before they are summed with others."""
        self._checksums = []
        return self._checksums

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
            bucket, _ = self._buckets[len(self._sent)]
            if self._checksums is not None:
                self._checksums.append(checksum(bucket))
            self._sent.append(dist.all_reduce(bucket, async_op=True))


class _Root(nn.Module):
    """FSDP gathers the embeddings around its root's forward pass, so here that pass spans the whole loss."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, measure: Callable[[], Tensor]) -> Tensor:
        return measure()


@dataclass(frozen=True)
class Sharding:
    group_ranks: int
    """How many neighbouring ranks share one copy of the model."""
    mixed_precision: bool
    """Weights are gathered in the precision of the matmuls. Gradients are always summed in fp32."""
    reduces_once: bool
    """Whole gradients are held through a step's micro-batches, and summed over ranks after the last."""


class Sharded:
    """A shard of every weight on each rank, with FSDP2. No rank ever holds the whole model."""

    def __init__(
        self,
        spec: ModelSpec,
        tokenizer: Any,
        precision: str,
        mesh: DeviceMesh,
        sharding: Sharding,
        draws: bool,
        learns: bool = True,
    ) -> None:
        self.rank, self.ranks, self._mesh, self._sharding = dist.get_rank(), mesh.size(), mesh, sharding
        dtype = torch.float32 if learns and not spec.lora else DTYPES[precision]
        self.model, slices = sliced_model(spec, tokenizer, dtype, self._cut, draws)
        if not learns:
            self.model.requires_grad_(False).eval()
        gathered = DTYPES[precision] if sharding.mixed_precision and learns else None
        policy = MixedPrecisionPolicy(gathered, gathered and torch.float32, cast_forward_inputs=False)
        self._root: Any = _Root(self.model)
        for module in (*blocks_of(self.model), self._root):
            fully_shard(module, mesh=mesh, mp_policy=policy)
        buffers = dict(self.model.named_buffers())
        self._root.to_empty(device=mesh.device_type)
        with torch.no_grad():
            for name, buffer in self.model.named_buffers():
                buffer.copy_(buffers[name])
            for name, weight in self.model.named_parameters():
                local(weight).copy_(slices.pop(name) if name in slices else torch.zeros(()))
            for magnitude, weight, dim in magnitudes(self.model):
                local(magnitude).copy_(self._cut(torch.linalg.norm(weight.full_tensor(), dim=dim)))
        self.weights = trained_weights(self.model)

    def keep_checksums(self) -> list[Tensor]:
        checksums: list[Tensor] = []
        watched: dict[int, Tensor] = {}

        def watch(module: nn.Module, _inputs: Any) -> None:
            """FSDP's own hook has just put the whole weights in the shards' places."""
            for weight in module.parameters():
                if weight.requires_grad and not isinstance(weight, DTensor) and id(weight) not in watched:
                    watched[id(weight)] = weight
                    weight.register_post_accumulate_grad_hook(lambda it: checksums.append(checksum(it.grad)))

        for module in (*blocks_of(self.model), self._root):
            module.register_forward_pre_hook(watch)
        return checksums

    def _cut(self, whole: Tensor) -> Tensor:
        rows = -(-len(whole) // self._sharding.group_ranks)
        start = self.rank % self._sharding.group_ranks * rows
        return whole[start : start + rows]

    def beside(self, spec: ModelSpec, tokenizer: Any, precision: str) -> "Sharded":
        """A frozen model, such as a teacher, sharded like this one."""
        return Sharded(spec, tokenizer, precision, self._mesh, self._sharding, draws=True, learns=False)

    def share(self, split: list[list[Batch]]) -> list[Batch]:
        """Every pass is a collective, so a rank with fewer micro-batches than another adds fillers."""
        filler = Batch(split[0][-1].examples[-1:], split[0][-1].indices[-1:], counts=False)
        return split[self.rank] + [filler] * (max(map(len, split)) - len(split[self.rank]))

    def call(self, measure: Callable[[], Tensor]) -> Tensor:
        values: Tensor = self._root(measure)
        # A frozen model keeps its output layer whole: it is used again in the other model's backward pass.
        if self.weights and not torch.is_grad_enabled():
            self._root.reshard()
        return values

    def zero_gradients(self) -> None:
        for weight in self.weights.values():
            weight.grad = None

    def backward(self, loss: Tensor, last: bool) -> None:
        self._root.set_requires_gradient_sync(last or not self._sharding.reduces_once)
        self._root.set_requires_all_reduce(last)
        # FSDP takes the mean over ranks.
        (loss * self.ranks).backward()

    def gradients(self) -> list[Tensor]:
        """This rank's shard of the step's gradients, summed over ranks."""
        with torch.no_grad():
            return [local(torch.zeros_like(w) if w.grad is None else w.grad) for w in self.weights.values()]

    def over_shards(self, sums: Tensor) -> Tensor:
        dist.all_reduce(sums, group=self._mesh.get_group("shard"))
        return sums


ParallelStrategy = Replicated | Sharded


def parallelize(
    spec: ModelSpec,
    tokenizer: PreTrainedTokenizerBase,
    precision: str,
    device: torch.device,
    rank: int,
    ranks: int,
    sharding: Sharding | None = None,
    draws: bool = True,
) -> ParallelStrategy:
    """Build the starting model. Building is seeded, so replicas agree without a broadcast."""
    if not sharding:
        return Replicated(build_model(spec, tokenizer, precision, device), rank, ranks)
    sizes = {"replicate": ranks // sharding.group_ranks} if ranks > sharding.group_ranks else {}
    sizes["shard"] = sharding.group_ranks
    mesh = init_device_mesh(device.type, tuple(sizes.values()), mesh_dim_names=tuple(sizes))
    return Sharded(spec, tokenizer, precision, mesh, sharding, draws)
