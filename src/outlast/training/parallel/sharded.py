"""Data parallelism with a shard of the model on each rank: FSDP2, and HSDP where there are several replicas."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor
from transformers import PreTrainedTokenizerBase

from outlast.data.sampling.batches import Batch
from outlast.devices.hardware import DTYPES
from outlast.job.resolved import ModelSpec
from outlast.models.loading.adapters import dora_magnitudes
from outlast.models.loading.loader import trained_weights
from outlast.models.loading.slices import sliced_model
from outlast.models.parts import blocks_of
from outlast.training.parallel.tensors import checksum, local_part


@dataclass(frozen=True)
class Sharding:
    """How a model is sharded over ranks."""

    group_ranks: int
    """How many neighbouring ranks share one copy of the model."""
    mixed_precision: bool
    """Whether weights are gathered in the precision of the matmuls. Gradients are always summed in fp32."""
    reduces_once: bool
    """Whether whole gradients are held through a step's micro-batches, and summed over ranks only after the last."""


class _Root(nn.Module):
    """Wraps the model. FSDP gathers the embeddings around its root's forward pass, so this one spans the whole loss."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, compute: Callable[[], Tensor]) -> Tensor:
        return compute()


class Sharded:
    """Holds a shard of every weight on each rank, with FSDP2. No rank ever holds the whole model."""

    def __init__(
        self,
        spec: ModelSpec,
        tokenizer: PreTrainedTokenizerBase,
        precision: str,
        mesh: DeviceMesh,
        sharding: Sharding,
        draws: bool,
        is_frozen: bool = False,
    ) -> None:
        """Build this rank's shard of the starting model.

        `draws` is whether to draw the weights of a model from scratch, which is wasted if a checkpoint replaces them.
        """
        self.rank = dist.get_rank()
        self.ranks = mesh.size()
        self._mesh = mesh
        self._sharding = sharding
        dtype = DTYPES[precision] if is_frozen or spec.lora else torch.float32
        self.model, shards = sliced_model(spec, tokenizer, dtype, self._own_rows, draws)
        if is_frozen:
            self.model.requires_grad_(False).eval()
        if sharding.mixed_precision and not is_frozen:
            policy = MixedPrecisionPolicy(DTYPES[precision], torch.float32, cast_forward_inputs=False)
        else:
            policy = MixedPrecisionPolicy(cast_forward_inputs=False)
        self._root: Any = _Root(self.model)  # `fully_shard` adds FSDP's methods to its class.
        for module in (*blocks_of(self.model), self._root):
            fully_shard(module, mesh=mesh, mp_policy=policy)
        self._materialize(shards)
        self.weights = trained_weights(self.model)

    def shard_frozen_model(self, spec: ModelSpec, tokenizer: PreTrainedTokenizerBase, precision: str) -> "Sharded":
        """Load a frozen model, such as a teacher, and shard it over the ranks as this model is."""
        return Sharded(spec, tokenizer, precision, self._mesh, self._sharding, draws=True, is_frozen=True)

    def keep_checksums(self) -> list[Tensor]:
        """Return a list to which each step adds checksums of this rank's gradients, from before the sum over ranks."""
        checksums: list[Tensor] = []
        hooked: dict[int, Tensor] = {}

        def add_checksum(weight: Any) -> None:
            checksums.append(checksum(weight.grad))

        def hook_whole_weights(module: nn.Module, _inputs: object) -> None:
            # FSDP's own hook has just put the whole weights in the shards' places.
            for weight in module.parameters():
                if weight.requires_grad and not isinstance(weight, DTensor) and id(weight) not in hooked:
                    hooked[id(weight)] = weight
                    weight.register_post_accumulate_grad_hook(add_checksum)

        for module in (*blocks_of(self.model), self._root):
            module.register_forward_pre_hook(hook_whole_weights)
        return checksums

    def own_micro_batches(self, by_rank: list[list[Batch]]) -> list[Batch]:
        """Return the micro-batches that this rank runs, given those of every rank.

        Every pass is a collective, so a rank with fewer micro-batches than another adds fillers.
        """
        micro_batches = by_rank[self.rank]
        lacking = max(map(len, by_rank)) - len(micro_batches)
        model_batch = by_rank[0][-1]
        filler = Batch(model_batch.examples[-1:], model_batch.indices[-1:], is_filler=True)
        return micro_batches + [filler] * lacking

    def call(self, compute: Callable[[], Tensor]) -> Tensor:
        """Return the result of `compute`, during which the model gathers each weight that it uses."""
        result: Tensor = self._root(compute)
        # A frozen model keeps its output layer whole: it is used again in the other model's backward pass.
        if self.weights and not torch.is_grad_enabled():
            self._root.reshard()
        return result

    def zero_gradients(self) -> None:
        for weight in self.weights.values():
            weight.grad = None

    def backward(self, loss: Tensor, last: bool) -> None:
        """Add the gradients of one micro-batch's loss. The step's `last` one completes the sum over ranks."""
        self._root.set_requires_gradient_sync(last or not self._sharding.reduces_once)
        self._root.set_requires_all_reduce(last)
        # FSDP takes the mean over ranks, and we want the sum.
        (loss * self.ranks).backward()

    @torch.no_grad()
    def gradients(self) -> list[Tensor]:
        """Return this rank's shard of the step's gradients, summed over ranks, in the order of `weights`."""
        return [
            local_part(torch.zeros_like(weight) if weight.grad is None else weight.grad)
            for weight in self.weights.values()
        ]

    def sum_over_shards(self, values: Tensor) -> Tensor:
        """Sum `values` in place over the ranks that share one copy of the model, and return them."""
        dist.all_reduce(values, group=self._mesh.get_group("shard"))
        return values

    def _own_rows(self, whole: Tensor) -> Tensor:
        """Return the rows of a whole weight that FSDP gives to this rank."""
        rows = math.ceil(len(whole) / self._sharding.group_ranks)
        start = self.rank % self._sharding.group_ranks * rows
        return whole[start : start + rows]

    def _materialize(self, shards: dict[str, Tensor]) -> None:
        """Give the sharded model memory on its device, and move this rank's `shards` of the weights into it."""
        buffers = dict(self.model.named_buffers())
        self._root.to_empty(device=self._mesh.device_type)
        with torch.no_grad():
            for name, buffer in self.model.named_buffers():
                buffer.copy_(buffers[name])
            for name, weight in self.model.named_parameters():
                local_part(weight).copy_(shards.pop(name) if name in shards else torch.zeros(()))
            # DoRA's magnitudes start as the norms of whole weights, which no rank has had until now.
            for magnitude, weight, dim in dora_magnitudes(self.model):
                norms = torch.linalg.norm(weight.full_tensor(), dim=dim)
                local_part(magnitude).copy_(self._own_rows(norms))
