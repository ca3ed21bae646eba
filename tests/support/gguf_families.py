"""A tiny model of each family that a GGUF can hold: its type, its tokenizer and its config."""

from outlast.models.chat.byte_level import bytes_tokenizer
from support import tokenizers

LLAMA_3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
LONG = {"rope_type": "longrope", "short_factor": [1.0 + n / 4 for n in range(12)], "long_factor": [4.0] * 12}
GEMMA = {"query_pre_attn_scalar": 32, "sliding_window": 16}
GEMMA["rope_parameters"] = {
    "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 5e4},
    "sliding_attention": {"rope_type": "default", "rope_theta": 500.0},
}


def rope(original=None, **settings):
    original = {"original_max_position_embeddings": original} if original else {}
    return {"rope_parameters": {"rope_theta": 5e3, **settings, **original}, "max_position_embeddings": 2048}


FAMILIES = {
    "Llama 3": (
        "llama",
        tokenizers.llama_3,
        rope(64, **LLAMA_3) | {"num_attention_heads": 4, "head_dim": 16, "attention_bias": True},
    ),
    "Llama 2": ("llama", tokenizers.llama_2, {"tie_word_embeddings": True}),
    "Mistral": ("mistral", tokenizers.mistral, {"sliding_window": None}),
    "Mistral Nemo": ("mistral", tokenizers.tekken, {"sliding_window": None, "head_dim": 64}),
    "SmolLM2": ("llama", tokenizers.smollm, {"tie_word_embeddings": True}),
    "SmolLM3": ("smollm3", tokenizers.llama_3, {"num_attention_heads": 4}),
    "Qwen2": ("qwen2", lambda: tokenizers.qwen("qwen2_5"), rope(512, rope_type="yarn", factor=4.0)),
    "Qwen3": ("qwen3", tokenizers.qwen, {"num_attention_heads": 4, "tie_word_embeddings": True}),
    "Qwen3 MoE": ("qwen3_moe", tokenizers.qwen, {"norm_topk_prob": True}),
    "Gemma 3": ("gemma3_text", tokenizers.gemma, GEMMA),
    "Gemma 3 with a tower": ("gemma3", tokenizers.gemma, {"text_config": GEMMA}),
    "Phi-3": (
        "phi3",
        tokenizers.phi_3,
        rope(1024, **LONG, partial_rotary_factor=0.75) | {"original_max_position_embeddings": 1024},
    ),
    "Phi-4": ("llama", tokenizers.phi_4, {}),
    "bytes": ("qwen3", bytes_tokenizer, {}),
}
