"""The sizes of published models, as `model.architecture` takes them."""


def _sizes(model_type, width, mlp, layers, heads, shared_heads, vocabulary, tied):
    return {
        **{"model_type": model_type, "hidden_size": width, "intermediate_size": mlp, "num_hidden_layers": layers},
        **{"num_attention_heads": heads, "num_key_value_heads": shared_heads, "vocab_size": vocabulary},
        **{"tie_word_embeddings": tied, "max_position_embeddings": 8192},
    }


CONFIGS = {
    "Qwen2.5-0.5B": _sizes("qwen2", 896, 4864, 24, 14, 2, 151936, tied=True),
    "Qwen2.5-1.5B": _sizes("qwen2", 1536, 8960, 28, 12, 2, 151936, tied=True),
    "SmolLM2-1.7B": _sizes("llama", 2048, 8192, 24, 32, 32, 49152, tied=True),
    "Qwen3-4B": _sizes("qwen3", 2560, 9728, 36, 32, 8, 151936, tied=True) | {"head_dim": 128},
    "Llama-3.2-3B": _sizes("llama", 3072, 8192, 28, 24, 8, 128256, tied=True),
    "Llama-3.1-8B": _sizes("llama", 4096, 14336, 32, 32, 8, 128256, tied=False),
    "Llama-3.1-70B": _sizes("llama", 8192, 28672, 80, 64, 8, 128256, tied=False),
}
