import random

import pytest
import torch
from support.evals import EXPERTS, lively_model
from support.gradients import FEATURES
from transformers import AutoModelForCausalLM

from outlast.evals.likelihood import LikelihoodRequest, likelihoods
from outlast.models.families import FAMILIES

SETTINGS = {
    "gemma2": {"final_logit_softcapping": 3.0, "sliding_window": 16},
    "gemma3_text": {"sliding_window": 16},
    "mistral": {"sliding_window": 16},
    "qwen2": {"use_sliding_window": True, "sliding_window": 16, "max_window_layers": 1},
    "granite": {"logits_scaling": 8.0},
    "mixtral": EXPERTS,
    **{name: FEATURES[name] for name in ("gpt_oss", "qwen3_5_text", "qwen3_5_moe_text")},
    "qwen3_moe": EXPERTS,
    "gemma4_text": FEATURES["gemma4_text"] | {"vocab_size_per_layer_input": 257},
    "phi3": {
        "original_max_position_embeddings": 16,
        "rope_parameters": {"rope_type": "longrope", "short_factor": [1.0] * 4, "long_factor": [3.0] * 4},
    },
}


def random_rows(count):
    generator = random.Random(0)

    def tokens(most):
        return tuple(generator.randrange(3) + 97 for _ in range(generator.randint(1, most)))

    rows = []
    for number in range(count):
        shared = tokens(8) if number % 2 else tokens(8) + (120,) * 20
        rows.append([LikelihoodRequest(shared + tokens(2), tokens(4)) for _ in range(generator.randint(1, 4))])
    return rows


@pytest.mark.parametrize("model_type", [*FAMILIES, "bloom", "mamba"])
def test_shared_contexts_give_the_plain_forward_pass(tmp_path, model_type):
    model = AutoModelForCausalLM.from_pretrained(lively_model(tmp_path, model_type, **SETTINGS.get(model_type, {})))
    rows = random_rows(7)
    paths = ["plain", "fused"] if model_type in FAMILIES and FAMILIES[model_type].fuses else ["plain"]
    found = [likelihoods(model, kernels, rows, batch_size) for kernels in paths for batch_size in (1, 3, None)]
    for number, row in enumerate(rows):
        for index, (context, continuation) in enumerate(row):
            with torch.no_grad():
                logits = model(torch.tensor([context + continuation[:-1]])).logits[0, len(context) - 1 :]
            expected = logits.log_softmax(-1)[range(len(continuation)), continuation].sum().item()
            for results in found:
                assert results[number][index].log_prob == pytest.approx(expected, abs=2e-4)
                assert results[number][index].greedy_tokens == tuple(logits.argmax(-1).tolist())


def test_a_context_is_computed_once_and_logits_only_where_scored(model):
    model = AutoModelForCausalLM.from_pretrained(model)
    seen = {}
    model.model.embed_tokens.register_forward_hook(lambda _, __, output: seen.update(tokens=output.shape[:2].numel()))
    model.lm_head.register_forward_hook(lambda _, __, output: seen.update(logits=output.shape[:2].numel()))
    likelihoods(model, "plain", [[LikelihoodRequest(tuple(range(100)), (first, 7, 8)) for first in (1, 2, 3, 4)]], None)
    assert seen == {"tokens": 100 + 4 * 2, "logits": 1 + 4 * 2}
