"""Tiny models of every type on a tuned path, and the stock forward pass that the paths are compared with."""

import numpy as np
import torch
from transformers import CONFIG_MAPPING, AutoConfig

from outlast.job.settings.training import Lora
from outlast.models.chat.byte_level import bytes_tokenizer
from outlast.models.loading.adapters import add_adapters
from outlast.models.sample import Sample
from support.families import stock_class, tiny_config

VOCABULARY = 101
SIZES = {
    "vocab_size": VOCABULARY,
    "hidden_size": 48,
    "intermediate_size": 72,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 12,
    "max_position_embeddings": 256,
    "initializer_range": 0.2,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "pad_token_id": None,
}
ALTERNATING = {"sliding_window": 9, "layer_types": ["sliding_attention", "full_attention"]}
HYBRID = {
    "layer_types": ["linear_attention", "full_attention"],
    "head_dim": 16,
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 1e4,
        "partial_rotary_factor": 0.5,
        "mrope_section": [2, 1, 1],
    },
    **{"linear_key_head_dim": 8, "linear_value_head_dim": 8, "linear_num_key_heads": 2, "linear_num_value_heads": 4},
}
# What sets each type apart is turned on, and made strong enough to show.
FEATURES = {
    "cohere": {"logit_scale": 0.0625, "use_qk_norm": True},
    "gemma2": {
        **ALTERNATING,
        "attn_logit_softcapping": 1.5,
        "final_logit_softcapping": 2.0,
        "query_pre_attn_scalar": 9,
    },
    "gemma3_text": {**ALTERNATING, "final_logit_softcapping": 2.0, "query_pre_attn_scalar": 9},
    "gemma4_text": {
        **{"sliding_window": 9, "layer_types": ALTERNATING["layer_types"] * 2, "num_hidden_layers": 4},
        **{"final_logit_softcapping": 2.0, "global_head_dim": 24, "num_kv_shared_layers": 2},
        **{"vocab_size_per_layer_input": VOCABULARY, "hidden_size_per_layer_input": 8, "pad_token_id": 0},
        # Its attention is unscaled: with larger weights, stock fp32 is itself 1e-4 from fp64.
        "initializer_range": 0.1,
    },
    "gpt_oss": {**ALTERNATING, "num_local_experts": 4, "num_experts_per_tok": 2},
    "gpt2": {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0, "scale_attn_by_inverse_layer_idx": True},
    "granite": {"logits_scaling": 8.0, "attention_multiplier": 0.2, "residual_multiplier": 0.5},
    "llama": {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True},
    "mistral": {"sliding_window": 9},
    "mixtral": {"num_local_experts": 4, "num_experts_per_tok": 2, "sliding_window": 9},
    "phi3": {"sliding_window": 40, "partial_rotary_factor": 0.5},
    "qwen2": {**ALTERNATING, "use_sliding_window": True},
    "qwen3": {**ALTERNATING, "use_sliding_window": True, "head_dim": 40},
    "qwen3_5_moe_text": {
        **HYBRID,
        **{"num_experts": 4, "num_experts_per_tok": 2},
        **{"moe_intermediate_size": 16, "shared_expert_intermediate_size": 16},
    },
    "qwen3_5_text": HYBRID,
    "qwen3_moe": {
        **{"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16},
        **{"use_sliding_window": True, "sliding_window": 9},
    },
    "smollm3": {**ALTERNATING, "use_sliding_window": True, "no_rope_layers": [0, 1]},
}


def random_model(model_type, lora: dict | None = None, tower=None, **settings):
    """In training mode, with every weight away from its starting value: B at zero would hide A's gradient."""
    torch.manual_seed(0)
    config = AutoConfig.for_model(model_type, **SIZES | FEATURES.get(model_type, {}) | settings)
    if tower:
        config = tiny_config(CONFIG_MAPPING[tower], bytes_tokenizer())
        config.text_config = AutoConfig.for_model(model_type, **SIZES | FEATURES.get(model_type, {}) | settings)
    model = stock_class(config).from_config(config, dtype=torch.float32, attn_implementation="eager")
    if lora is not None:
        model = add_adapters(model, Lora(rank=3, alpha=5, **lora))
    with torch.no_grad():
        for weight in model.parameters():
            weight += 0.05 * torch.randn_like(weight)
    return model.train()


def random_rows(*lengths, seed=0):
    generator = np.random.default_rng(seed)
    rows = [Sample(generator.integers(0, VOCABULARY, n), generator.random(n) < 0.6) for n in lengths]
    for row in rows:
        row.loss_mask[-1], row.loss_mask[0] = True, False
    return rows


def stock_losses(model, rows):
    """Each row's summed loss, from transformers' own forward pass and loss, one row at a time."""
    losses = []
    for row in rows:
        tokens = torch.tensor(row.tokens, device=model.device)[None]
        labels = tokens.masked_fill(~torch.tensor(row.loss_mask, device=model.device), -100)
        losses.append(model(input_ids=tokens, labels=labels, num_items_in_batch=1).loss)
    return torch.stack(losses)


def gradients(model, loss):
    weights = {name: weight for name, weight in model.named_parameters() if weight.requires_grad}
    return {"loss": loss.detach()} | dict(zip(weights, torch.autograd.grad(loss, [*weights.values()]), strict=True))


def assert_same_gradients(found, expected, tolerance=1e-4):
    """Each tensor is compared with its own size. The floor is for those that are zero but for rounding."""
    floor = 1e-3 * max(value.norm() for name, value in expected.items() if name != "loss")
    errors = {
        name: float((found[name] - value).norm() / value.norm().clamp(min=floor)) for name, value in expected.items()
    }
    wrong = {name: error for name, error in errors.items() if not error <= tolerance}
    assert not wrong, wrong
