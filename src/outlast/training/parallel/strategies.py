"""Building the starting model for one rank: whole, or as a shard."""

import torch
from torch.distributed.device_mesh import init_device_mesh
from transformers import PreTrainedTokenizerBase

from outlast.job.resolved import ModelSpec
from outlast.models.loading.loader import build_model
from outlast.training.parallel.replicated import Replicated
from outlast.training.parallel.sharded import Sharded, Sharding

ParallelStrategy = Replicated | Sharded
"""One rank's model, with the way in which its gradients are summed over ranks. Both kinds have the same methods."""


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
    """Build the starting model on this rank: whole, or sharded if `sharding` is given.

    Building is seeded, so replicas agree without a broadcast. With `draws` false, a sharded model from scratch is not
    given random weights, because a checkpoint is about to replace them.
    """
    if not sharding:
        return Replicated(build_model(spec, tokenizer, precision, device), rank, ranks)
    mesh_shape = {}
    if ranks > sharding.group_ranks:
        mesh_shape["replicate"] = ranks // sharding.group_ranks
    mesh_shape["shard"] = sharding.group_ranks
    mesh = init_device_mesh(device.type, tuple(mesh_shape.values()), mesh_dim_names=tuple(mesh_shape))
    return Sharded(spec, tokenizer, precision, mesh, sharding, draws)
