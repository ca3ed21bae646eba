"""Estimates of how much memory training, its rollouts and its evals take, in bytes."""

from torch import nn

from outlast.devices.base import Hardware
from outlast.devices.hardware import DTYPES
from outlast.evals.drift_prompts import QUESTIONS
from outlast.evals.generate import DEFAULT_MAX_NEW_TOKENS
from outlast.inference.batch_memory import GenerationCosts
from outlast.job.resolved import ModelJob, ModelSpec
from outlast.job.settings.training import Train
from outlast.kernels.backends import Backend
from outlast.models.loading.placement import NF4_BYTES
from outlast.models.parts import blocks_of
from outlast.models.sizes import ModelSizes
from outlast.training.optim.optimizer import OPTIMIZERS

PROCESS_BYTES = 600 * 2**20
"""What any process takes: Python with torch and transformers, or on a GPU the driver's and libraries' workspaces."""
FP32_BYTES = 4
# What an eval holds for each logit of its longest example.
_SCORING_BYTES_PER_LOGIT = 12
# The tokens of one of the drift eval's questions in its chat template, and of an answer, generously.
_DRIFT_TOKENS = 64


def optimizer_values_per_weight(train: Train, spec: ModelSpec, sizes: ModelSizes) -> float:
    """Return how many values the optimizer keeps for a trained weight, on average.

    Muon keeps one for each weight, and AdamW beside it a second for each embedding.
    """
    rule = OPTIMIZERS[train.optimizer]
    if not rule.uses_muon:
        return len(rule.buffer_names(train))
    return 1 if spec.lora else 1 + sizes.embedding_parameters / sizes.trained_parameters


def checkpoint_bytes(sizes: ModelSizes, optimizer_values: float) -> int:
    """Return the size of a checkpoint, which is also that of the buffers in main memory that it is written from."""
    return int(sizes.trained_parameters * FP32_BYTES * (1 + optimizer_values))


def gradient_bytes(sizes: ModelSizes) -> int:
    return FP32_BYTES * sizes.trained_parameters


def state_bytes(spec: ModelSpec, sizes: ModelSizes, precision: str, optimizer_values: float) -> int:
    """Return the size of all weights, gradients and optimizer state, before any sharding."""
    if spec.lora:
        unquantized = sizes.parameters - sizes.nf4_parameters
        frozen = unquantized * DTYPES[precision].itemsize + sizes.nf4_parameters * NF4_BYTES
    else:  # Only a vision or audio tower is frozen.
        frozen = FP32_BYTES * (sizes.parameters - sizes.trained_parameters)
    return checkpoint_bytes(sizes, optimizer_values) + gradient_bytes(sizes) + int(frozen)


def replicated_step_bytes(sizes: ModelSizes, precision: str, activations: int) -> int:
    """Return a step's peak beyond the state, without sharding: the activations, and any 16-bit copies of weights."""
    if precision == "fp32":
        return activations
    return activations + 2 * sizes.trained_parameters


def sharded_step_bytes(
    spec: ModelSpec, sizes: ModelSizes, precision: str, activations: int, late_gradients: int
) -> int:
    """Return a step's peak beyond the state, with sharding: the activations, and the weights that are gathered.

    `late_gradients` is the size of those shards of gradients that are counted in the state, but come into being only as
    the backward pass frees the activations.
    """
    itemsize = DTYPES[precision].itemsize
    # A whole gradient is made in the precision of the matmuls, and copied to fp32 to be summed.
    gradient_itemsize = 0 if spec.lora else itemsize + FP32_BYTES
    # Whole throughout the backward pass: the embeddings and the output layer, with the output layer's gradient.
    embeddings = sizes.embedding_parameters * itemsize * (1 if spec.lora else 1.5)
    # Whole at any one time: the present block with its gradient, and the next block.
    block_parameters = (sizes.parameters - sizes.embedding_parameters) / sizes.layers
    blocks = block_parameters * (2 * itemsize + gradient_itemsize)
    during_backward = embeddings + blocks + max(activations - late_gradients, 0)
    at_the_end = sizes.embedding_parameters * gradient_itemsize
    return int(max(during_backward, at_the_end))


def gathered_frozen_bytes(model: nn.Module) -> int:
    """Return what a rank holds whole of a sharded model that is not trained: all outside its blocks, and two blocks."""
    blocks = [sum(weight.nbytes for weight in block.parameters()) for block in blocks_of(model)]
    outside_blocks = sum(weight.nbytes for weight in model.parameters()) - sum(blocks)
    return outside_blocks + 2 * max(blocks, default=0)


def activation_bytes(
    spec: ModelSpec,
    sizes: ModelSizes,
    backend: Backend,
    precision: str,
    tokens: int,
    longest_example: int,
    checkpointing: bool,
    on_gpu: bool,
) -> int:
    """Return what one micro-batch of `tokens` holds at its peak. The factors are fitted to what autograd saves."""
    itemsize = DTYPES[precision].itemsize
    has_stock_layers = spec.quantize or (spec.lora and spec.lora.dora)
    if backend.saves_few_activations and not has_stock_layers:
        block = tokens * 1.4 * itemsize * sizes.layer_outputs
    else:
        # On a CPU, attention keeps fp32 copies.
        layer_outputs = (2 if on_gpu else 3) * itemsize * sizes.layer_outputs
        # Sharded on GPUs, the residual stream has the precision of the matmuls.
        residual_stream = 6 * (itemsize if on_gpu and spec.is_sharded else FP32_BYTES) * sizes.width
        attention_scores = 12 * sizes.heads_with_scores * longest_example
        block = tokens * (layer_outputs + residual_stream + attention_scores)
    expert_copies = itemsize * sizes.adapted_expert_parameters / sizes.layers if backend.copies_adapted_experts else 0.0
    block += expert_copies + FP32_BYTES * tokens * sizes.scan_values

    kept_per_block = tokens * FP32_BYTES * sizes.width if checkpointing else block
    backward_of_one_block = 2 * block
    logits = backend.logits_bytes(tokens, sizes.vocab_size, itemsize, on_gpu)
    # On a GPU these two take turns in the same memory. malloc seldom has the one's memory at hand for the other.
    passing = max(backward_of_one_block, logits) if on_gpu else backward_of_one_block + logits
    return int(sizes.layers * kept_per_block + passing)


def rollout_bytes(sequence_bytes: int, answers: int, hardware: Hardware, room: float) -> int:
    """Return the memory for a batch of a rank's `answers` in a step: all of them, halved until they fit in `room`."""
    rows = min(answers, hardware.generation_batch_rows) if hardware.is_gpu else answers
    while rows > 1 and rows * sequence_bytes > room:
        rows //= 2
    return int(min(rows * sequence_bytes, hardware.generation_batch_bytes))


def eval_batch_bytes(
    job: ModelJob, sizes: ModelSizes, costs: GenerationCosts, longest_example: int, hardware: Hardware, budget: int
) -> int:
    """Return the most that one batch of any eval holds beside the model. `budget` is what generating may take.

    An eval's prompts are taken to be as long as the longest training example.
    """
    batches = [_SCORING_BYTES_PER_LOGIT * longest_example * sizes.vocab_size]
    for settings in job.model_evals.values():
        if settings.type == "generate":
            sequence = costs.sequence_bytes(longest_example, settings.max_new_tokens or DEFAULT_MAX_NEW_TOKENS)
            rows = settings.batch_size or max(1, min(budget // sequence, hardware.generation_batch_rows))
            prompts = len(settings.prompts) if settings.prompts else settings.limit
            batches.append(sequence * min(rows, prompts * settings.samples if prompts else rows))
        elif settings.type == "icl" and settings.icl_task_type == "generation_task_with_answers":
            batches.append(budget)
        elif settings.type == "drift":
            questions = len(settings.prompts or QUESTIONS)
            batches.append(min(budget, questions * costs.sequence_bytes(_DRIFT_TOKENS, _DRIFT_TOKENS)))
    return max(batches)
