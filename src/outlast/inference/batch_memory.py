"""How much memory a batch of sequences takes while it is generated, and how much a device lets it have."""

from dataclasses import dataclass
from typing import Self

from transformers import PretrainedConfig

from outlast.devices.base import Hardware

_FP32_BYTES = 4
# Sampling holds a token's logits, log-probabilities, probabilities and running sums, and for top-p a sorted copy.
_BYTES_PER_LOGIT = 48
# An attention mask is held as booleans, and again in the precision of the matmuls.
_BYTES_PER_MASK_ENTRY = 5
# Eager attention holds its scores in the precision of the matmuls, and their softmax in fp32 and again in that.
_BYTES_PER_SCORE = 10


@dataclass(frozen=True)
class GenerationCosts:
    """The bytes that one model needs for each part of a sequence. Sliding windows are not counted as a saving."""

    cache_per_token: int
    """The keys and values of all layers, and of one layer again, which is copied as it grows."""
    prefill_per_token: int
    """The activations of one layer, which a prompt's tokens all pass through at once."""
    prefill_per_pair: int
    """The attention mask, and any attention scores, for each pair of a prompt's tokens."""
    logits: int

    @classmethod
    def of(cls, config: PretrainedConfig, itemsize: int) -> Self:
        """Return the costs of a model whose weights have `itemsize` bytes each."""
        text_config = config.get_text_config()
        if getattr(text_config, "is_heterogeneous", False):
            layer_configs = list(text_config.per_layer_config)
        else:
            layer_configs = [text_config] * _size(text_config, "num_hidden_layers")
        layers = [_LayerSizes.of(layer_config) for layer_config in layer_configs]
        cached_values = [2 * layer.key_width for layer in layers]
        is_eager = config._attn_implementation == "eager"
        heads_with_scores = max(layer.heads for layer in layers) if is_eager else 0
        return cls(
            cache_per_token=itemsize * (sum(cached_values) + max(cached_values)),
            prefill_per_token=max(layer.activation_bytes(itemsize) for layer in layers),
            prefill_per_pair=_BYTES_PER_MASK_ENTRY + _BYTES_PER_SCORE * heads_with_scores,
            logits=_BYTES_PER_LOGIT * _size(text_config, "vocab_size"),
        )

    def sequence_bytes(self, prompt_tokens: int, new_tokens: int) -> int:
        """Return the most that one sequence of a padded batch takes, if its answer runs to the limit."""
        prefill = prompt_tokens * (self.prefill_per_token + self.prefill_per_pair * prompt_tokens)
        # The prompt's activations are gone by the time that the first new token is chosen.
        decoding = new_tokens * self.cache_per_token + self.logits
        return prompt_tokens * self.cache_per_token + max(prefill, decoding)


def generation_budget(hardware: Hardware, total_bytes: int, weight_bytes: int) -> int:
    """Return the bytes that a batch may take on a device with `total_bytes` of memory, beside a model's weights.

    It does not depend on what happens to be free, so that the same requests are batched alike every time, and give the
    same bits. It is a third of the room, so that an eval may fit beside a rank.
    """
    return int(min((total_bytes - weight_bytes) / 3, hardware.generation_batch_bytes))


@dataclass(frozen=True)
class _LayerSizes:
    """How many values one transformer block computes for a token."""

    width: int
    heads: int
    query_width: int
    key_width: int
    mlp_width: int

    @classmethod
    def of(cls, config: PretrainedConfig) -> Self:
        width = _size(config, "hidden_size")
        heads = _size(config, "num_attention_heads")
        head_width = _size(config, "qk_head_dim", "head_dim", default=width // heads)
        key_heads = _size(config, "num_key_value_heads", default=heads)
        dense_width = _size(config, "intermediate_size", "ffn_dim", default=4 * width)
        expert_width = _size(config, "moe_intermediate_size", default=dense_width)
        mlp_width = max(dense_width, expert_width * _size(config, "num_experts_per_tok"))
        return cls(width, heads, heads * head_width, key_heads * head_width, mlp_width)

    def activation_bytes(self, itemsize: int) -> int:
        """Return the block's peak for one token without gradients. An adapter's output is in fp32, and is copied."""
        widest = max(self.mlp_width, 2 * self.query_width)
        return (3 * itemsize + 2 * _FP32_BYTES) * widest + 4 * _FP32_BYTES * self.width


def _size(config: PretrainedConfig, *names: str, default: int = 1) -> int:
    """Return the first of the named sizes that a config states. Where it lists one for each layer, the largest."""
    for name in names:
        if value := getattr(config, name, None):
            return int(max(value) if isinstance(value, list | tuple) else value)
    return default
