"""How much memory training takes."""

from typing import Any

from outlast.devices.hardware import DTYPES
from outlast.job.resolved import ModelSpec
from outlast.job.settings.training import Train
from outlast.kernels.cpu.losses import chunk_size
from outlast.models.loading.placement import NF4_BYTES, blocks_of
from outlast.models.sizes import ModelSizes
from outlast.training.optim.optimizer import OPTIMIZERS

# Python with torch and transformers, or on CUDA the context and the libraries' workspaces.
PROCESS_BYTES = 600 * 2**20


def moments_of(train: Train, spec: ModelSpec, sizes: ModelSizes) -> float:
    """The optimizer's values for the mean trained weight. Muon has one for all but the embeddings."""
    rule = OPTIMIZERS[train.optimizer]
    if rule.orthogonalizes:
        return 1 + (0 if spec.lora else sizes.embedding_parameters / sizes.trained_parameters)
    return len(rule.moments(train))


def saved_bytes(sizes: ModelSizes, moments: float) -> int:
    """Of a checkpoint, and so of the buffers in main memory that it is written from."""
    return int(sizes.trained_parameters * 4 * (1 + moments))


def state_bytes(spec: ModelSpec, sizes: ModelSizes, precision: str, moments: float) -> int:
    """Weights, gradients and optimizer state, before any sharding."""
    size, rounded = DTYPES[precision].itemsize, sizes.rounded_parameters
    tower = 4 * (sizes.parameters - sizes.trained_parameters)
    frozen = (sizes.parameters - rounded) * size + rounded * NF4_BYTES if spec.lora else tower
    return saved_bytes(sizes, moments) + 4 * sizes.trained_parameters + int(frozen)


def whole_bytes(sizes: ModelSizes, precision: str, activations: int) -> int:
    """The peak of a step beyond the state, without sharding: activations, and trained weights in 16 bits."""
    return activations + (0 if precision == "fp32" else 2 * sizes.trained_parameters)


def sharded_bytes(spec: ModelSpec, sizes: ModelSizes, precision: str, activations: int, unmade: int) -> int:
    """The same with sharding. `unmade` is the shards of gradients that appear only as the activations go."""
    size, ends = DTYPES[precision].itemsize, sizes.embedding_parameters
    # A whole gradient is made in the precision of the matmuls, and copied to fp32 to be summed.
    gradient = 0 if spec.lora else size + 4
    # Throughout the backward pass: both ends with the output layer's gradient, this layer with its own, and the next.
    whole = ends * size * (1 if spec.lora else 1.5) + (sizes.parameters - ends) / sizes.layers * (2 * size + gradient)
    return int(max(whole + max(activations - unmade, 0), ends * gradient))


def gathered_bytes(frozen: Any) -> int:
    """What a rank holds whole of a sharded model that is not trained: its embeddings, and two layers."""
    layers = [sum(weight.nbytes for weight in block.parameters()) for block in blocks_of(frozen)]
    return sum(weight.nbytes for weight in frozen.parameters()) - sum(layers) + 2 * max(layers, default=0)


def activation_bytes(
    spec: ModelSpec, sizes: ModelSizes, precision: str, tokens: int, longest_row: int, checkpointing: bool, on_gpu: bool
) -> int:
    """What one micro-batch of `tokens` holds at its peak. The factors are fitted to what autograd saves."""
    size = DTYPES[precision].itemsize
    lora = spec.lora
    if sizes.kernels == "fused" and not (spec.quantize or (lora and lora.dora)):
        layer = tokens * 1.4 * size * sizes.layer_outputs
    else:
        scores = 12 * sizes.heads_with_scores * longest_row
        # On a CPU, attention keeps fp32 copies. Sharded, the residual stream has the precision of the matmuls.
        stream = 6 * (size if on_gpu and spec.is_sharded else 4) * sizes.width
        layer = tokens * ((2 if on_gpu else 3) * size * sizes.layer_outputs + stream + scores)
    layer += size * sizes.adapted_experts * (sizes.kernels == "plain") / sizes.layers + 4 * tokens * sizes.scan_values
    kept = tokens * 4 * sizes.width if checkpointing else layer
    itemsize, per_logit = (size, size) if sizes.kernels == "fused" else (4, 14)
    predicted = tokens if sizes.kernels == "plain" else chunk_size(tokens, sizes.vocab_size, on_gpu, itemsize)
    passing = 2 * layer, per_logit * predicted * sizes.vocab_size
    # malloc seldom has the one's memory at hand for the other.
    return int(sizes.layers * kept + (max(passing) if on_gpu else sum(passing)))
