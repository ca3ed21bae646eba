"""Choosing the engine for a model, and sizing its batches and its KV cache."""

from collections.abc import Sequence

from transformers import PreTrainedModel

from outlast.devices.hardware import hardware_of
from outlast.inference.batch_memory import GenerationCosts, generation_budget
from outlast.inference.continuous_batching import ContinuousEngine
from outlast.inference.engine import Engine, EngineSettings
from outlast.inference.padded_batching import PaddedEngine
from outlast.inference.sampler import context_limit
from outlast.kernels.backends import decoder_class_for
from outlast.kernels.decoding import KvCache


def make_engine(model: PreTrainedModel, settings: EngineSettings, lengths: Sequence[int] | None = None) -> Engine:
    """Return the fastest engine for models like this one, which peft does not wrap. Add the models to it afterwards.

    `lengths` has the most tokens of each request to come, prompt included, if those are known. The cache is then no
    larger than they need, and holds the longest whatever it costs. Without them, the cache takes its memory at once.
    """
    decoder_class = decoder_class_for(model, settings.dtype, settings.backend)
    if settings.generation_options or not decoder_class:
        return PaddedEngine(model, settings)

    hardware = hardware_of(model.device)
    costs = GenerationCosts.of(model.config, settings.dtype.itemsize)
    context = context_limit(model.config)
    most_rows = max(1, min(settings.batch_bytes // (2 * costs.logits), hardware.decoder_batch_rows))
    batch_size = settings.sequences_at_once(most_rows)
    if lengths:
        batch_size = min(batch_size, len(lengths))
    pass_bytes = batch_size * costs.logits + hardware.prefill_tokens * costs.prefill_per_token
    slots = max(settings.batch_bytes - pass_bytes, settings.batch_bytes // 4) // costs.cache_per_token
    if lengths:
        longest = sorted(lengths, reverse=True)
        # The one more leaves room for a prompt whose request has ended, and whose beginning the next one may share.
        slots = max(longest[0], min(sum(longest[: batch_size + 1]), slots))
    else:
        slots = min(slots, 2 * batch_size * context)
    cache = KvCache(slots, is_resident=not lengths)
    return ContinuousEngine(
        lambda each: decoder_class(each, settings.dtype), cache, context, batch_size, hardware.prefill_tokens
    )


def default_batch_bytes(*models: PreTrainedModel) -> int:
    """Return the share of their device's memory that generating with some models takes, beside their weights."""
    device = models[0].device
    weights = {id(weight): weight for model in models for weight in model.parameters() if weight.device == device}
    hardware = hardware_of(device)
    return generation_budget(hardware, hardware.total_memory(), sum(weight.nbytes for weight in weights.values()))
