"""Tiny random models, saved as a pretrained one would be."""

from pathlib import Path

TINY = {
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "max_position_embeddings": 4096,
}


def tiny_model(folder, model_type="qwen3", *, seed=0, chat_template=None, **config) -> Path:
    """Save a model of `model_type` with the bytes tokenizer (257 tokens; 256 is EOS). `config` is laid over TINY."""
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    from outlast.models.chat.byte_level import bytes_tokenizer

    tokenizer = bytes_tokenizer()
    tokenizer.chat_template = chat_template
    tokens = {"vocab_size": len(tokenizer), "bos_token_id": None, "eos_token_id": 256, "pad_token_id": None}
    settings = TINY | tokens | config
    if "head_dim" not in config:
        settings["head_dim"] = settings["hidden_size"] // settings["num_attention_heads"]
    with torch.random.fork_rng():
        torch.manual_seed(seed)
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model(model_type, **settings), dtype=torch.float32)
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return Path(folder)
