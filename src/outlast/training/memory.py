"""How much memory training takes."""

from outlast.job.resolved import ModelSpec
from outlast.models.hardware import DTYPES
from outlast.models.kernels.losses import chunk_size
from outlast.models.sizes import ModelSizes

# Python with torch and transformers, or on CUDA the context and the libraries' workspaces.
PROCESS_BYTES = 600 * 2**20


def state_bytes(spec: ModelSpec, sizes: ModelSizes, precision: str, moments: int, ranks: int, staged_here: bool) -> int:
    """Weights, gradients, optimizer state, and the copy that a checkpoint is written from."""
    size = DTYPES[precision].itemsize
    saved = 4 * (1 + moments)
    total = sizes.trained_parameters * (saved + 4 + (saved if staged_here else 0) + (2 if precision == "bf16" else 0))
    if spec.lora:
        in_layers = sizes.parameters - sizes.embedding_parameters
        # nf4 keeps an fp32 scale for each 64 weights.
        total += sizes.embedding_parameters * size + int(in_layers * (0.5 + 4 / 64 if spec.quantize else size))
    if spec.is_sharded:
        whole = sizes.embedding_parameters + 2 * (sizes.parameters - sizes.embedding_parameters) // sizes.layers
        total = total // ranks + 8 * whole
    return total


def activation_bytes(
    spec: ModelSpec, sizes: ModelSizes, precision: str, tokens: int, longest_row: int, checkpointing: bool, on_gpu: bool
) -> int:
    """What one micro-batch of `tokens` holds at its peak. The factors are fitted to what autograd saves."""
    size = DTYPES[precision].itemsize
    lora = spec.lora
    if sizes.kernels == "fused" and not (spec.quantize or (lora and (lora.dora or lora.dropout))):
        layer = tokens * 1.4 * size * sizes.layer_outputs
    else:
        scores = 12 * sizes.heads_with_scores * longest_row
        layer = tokens * (3 * size * sizes.layer_outputs + 24 * sizes.width + scores)
    kept = tokens * 4 * sizes.width if checkpointing else layer
    predicted = tokens if sizes.kernels == "plain" else chunk_size(tokens, sizes.vocab_size, on_gpu)
    per_logit = size if sizes.kernels == "fused" else 14
    return int(sizes.layers * kept + 2 * layer + per_logit * predicted * sizes.vocab_size)
