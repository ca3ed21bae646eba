"""The balancing loss of a mixture of experts, against the one that transformers computes for a single row."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from support.families import stock_class, tiny_config
from support.gradients import assert_same_gradients, gradients, random_model, random_rows, stock_losses
from support.training import CPU
from transformers import CONFIG_MAPPING

from outlast.data.sampling.batches import Batch
from outlast.job.settings.training import DpoSettings, NextTokenSettings
from outlast.kernels.forward import Forward
from outlast.models import balancing
from outlast.models.chat.byte_level import bytes_tokenizer
from outlast.models.sample import Sample
from outlast.training.learner import Learner
from outlast.training.objectives import Dpo, NextToken
from outlast.training.parallel.strategies import Replicated
from outlast.training.planning.execution import ExecutionPlan

COEFFICIENT = 0.5


def rows_with_a_shared_start():
    first, second, third = random_rows(23, 9, 14)
    second.tokens[:5] = first.tokens[:5]
    return [first, second, third]


def stock_balancing_losses(model, rows):
    outputs = [model(input_ids=torch.tensor(row.tokens)[None], output_router_logits=True) for row in rows]
    return torch.stack([output.aux_loss for output in outputs])


def step(model, examples, kernels, objective=None, micro_batch_tokens=4096, checkpointing=False):
    """The gradients of one step by their weights' names, with its metrics."""
    strategy = Replicated(model, 0, 1)
    forward = Forward(model, "fp32", kernels, checkpointing)
    plan = ExecutionPlan("fp32", micro_batch_tokens, checkpointing, kernels)
    learner = Learner(strategy, forward, objective or NextToken(NextTokenSettings()), plan, CPU, seed=0)
    found, metrics = learner.gradients(Batch(examples, list(range(len(examples)))))
    return {name: gradient.clone() for name, gradient in zip(strategy.weights, found, strict=True)} | metrics


def tiny(model_type, **settings):
    torch.manual_seed(0)
    config = tiny_config(CONFIG_MAPPING[model_type], bytes_tokenizer(), **settings)
    return stock_class(config).from_config(config, dtype=torch.float32)


@pytest.mark.parametrize(
    ("model_type", "kernels"),
    [("qwen3_moe", "fused"), ("qwen3_moe", "packed"), ("qwen3_moe", "plain"), ("gpt_oss", "packed")],
)
def test_each_row_gets_its_own_balancing_loss_however_the_step_is_divided(model_type, kernels):
    model = random_model(model_type, router_aux_loss_coef=COEFFICIENT)
    rows = rows_with_a_shared_start()
    weights = torch.tensor([row.loss_mask.sum() for row in rows])
    loss = stock_losses(model, rows).sum() / weights.sum()
    balancing_loss = (stock_balancing_losses(model, rows) * weights).sum() / weights.sum()
    expected = gradients(model, loss + COEFFICIENT * balancing_loss)
    expected |= {"loss": loss.detach(), "balancing_loss": balancing_loss.detach()}
    examples = [(row,) for row in rows]
    assert_same_gradients(step(model, examples, kernels), expected)
    assert_same_gradients(step(model, examples, kernels, micro_batch_tokens=1, checkpointing=True), expected)


def test_a_pair_counts_the_mean_of_its_sides_balancing_losses():
    rows = [replace(row, log_probs=np.zeros(1)) for row in random_rows(12, 7)]
    objective = Dpo(DpoSettings(beta=0.1))
    without = step(random_model("mixtral", router_aux_loss_coef=0.0), [tuple(rows)], "packed", objective)
    model = random_model("mixtral", router_aux_loss_coef=COEFFICIENT)
    found = step(model, [tuple(rows)], "packed", objective)

    router = model.model.layers[0].mlp.gate.weight
    (added,) = torch.autograd.grad(COEFFICIENT * stock_balancing_losses(model, rows).mean(), router)
    name = "model.layers.0.mlp.gate.weight"
    torch.testing.assert_close(found[name], without[name] + added, atol=1e-5, rtol=1e-4)
    assert found["loss"] == without["loss"] and "balancing_loss" not in without


def test_a_loss_that_is_only_measured_has_no_balancing_loss():
    model = random_model("mixtral", router_aux_loss_coef=COEFFICIENT, output_router_logits=True)
    rows = random_rows(12, 7)
    found = Forward(model, "fp32", "packed").summed_loss(rows)
    model.config.output_router_logits = False
    torch.testing.assert_close(found, stock_losses(model, rows).sum())


def test_only_routers_that_are_trained_are_balanced():
    assert balancing.balancing_of(random_model("qwen3")) is None
    assert balancing.balancing_of(random_model("qwen3_moe", lora={}).get_base_model()) is None
    model = tiny("hunyuan_v1_moe", head_dim=32).requires_grad_(False)
    assert balancing.balancing_of(model) is None
    model.model.layers[0].mlp.gate.requires_grad_(True)
    assert balancing.balancing_of(model).coefficient == balancing.DEFAULT_COEFFICIENT


def test_a_coefficient_is_found_under_its_familys_name():
    assert balancing.balancing_of(tiny("jetmoe", aux_loss_coef=0.25)).coefficient == 0.25
    assert balancing.balancing_of(tiny("deepseek_v2", aux_loss_alpha=0.125)).coefficient == 0.125


def test_a_model_with_code_of_its_own_is_asked_for_its_routers_logits(monkeypatch):
    model = random_model("mixtral", router_aux_loss_coef=COEFFICIENT)
    examples = [(row,) for row in random_rows(12, 7)]
    expected = step(model, examples, "plain")
    monkeypatch.setattr(balancing, "_routers", lambda model: [])
    monkeypatch.setattr(type(model.config), "__module__", "transformers_modules.own")
    assert_same_gradients(step(model, examples, "plain"), expected)


@pytest.mark.parametrize(
    ("model_type", "settings"),
    [
        ("deepseek_v3", {}),
        ("doge", {"is_moe": True}),
        ("gemma4_text", {"enable_moe_block": True}),
        ("jetmoe", {}),
        ("llama4_text", {}),
    ],
)
def test_every_kind_of_router_learns_to_spread_its_tokens(model_type, settings):
    model = tiny(model_type, **settings)
    forward = Forward(model, "fp32", "plain")
    rows = [Sample(np.arange(3, 3 + length), np.arange(length) > 0) for length in (24, 9)]
    with forward.balancing_losses() as passes:
        forward.hidden_states(rows)
    ((_, losses),) = passes
    # Two experts for each token give 2 when they are evenly spread, and at most 4 of 4 experts.
    assert losses.shape == (2,) and ((losses > 1.5) & (losses < 4)).all()
    routers = [weight for router in forward.balancing.routers for weight in router.parameters() if weight.requires_grad]
    assert any(
        each is not None and each.any() for each in torch.autograd.grad(losses.sum(), routers, allow_unused=True)
    )
