"""Every backend gives the loss and the gradients of transformers' own forward pass."""

from contextlib import nullcontext
from functools import partial

import numpy as np
import pytest
import torch
from support.gradients import assert_same_gradients, gradients, random_model, random_rows, stock_losses
from support.jobs import spec_of

from outlast.devices.hardware import choose_precision
from outlast.job.loader import read_job
from outlast.kernels import plain
from outlast.kernels.backends import backend_for_job
from outlast.kernels.cpu import losses
from outlast.kernels.cpu.projections import DropoutMask
from outlast.kernels.cuda.compiler import warming_up
from outlast.kernels.forward import Forward
from outlast.models.families import FAMILIES, WITH_TOWERS
from outlast.models.sample import Sample

pytestmark = pytest.mark.filterwarnings("error:Taking the")

BACKENDS = ["plain", "packed", "fused"]
every_backend = pytest.mark.parametrize("backend", BACKENDS)
full_and_lora = pytest.mark.parametrize("lora", [None, {}], ids=["full", "lora"])


def backends_of(model_type):
    return BACKENDS if FAMILIES[model_type].fuses else BACKENDS[:2]


@full_and_lora
@pytest.mark.parametrize("model_type", [name for name, family in FAMILIES.items() if family.packs])
def test_packed_and_unpacked_steps_give_stock_gradients(model_type, lora):
    model, rows = random_model(model_type, lora), random_rows(70, 2, 33)
    expected = gradients(model, stock_losses(model, rows).sum())
    for backend in backends_of(model_type):
        forward = Forward(model, "fp32", backend)
        assert_same_gradients(gradients(model, forward.summed_loss(rows)), expected)
        assert_same_gradients(gradients(model, sum(forward.summed_loss([row]) for row in rows)), expected)


@pytest.mark.parametrize("tied", [False, True])
def test_a_fused_embedding_adds_its_rows_to_the_gradient_that_is_there(tied):
    rows = random_rows(70, 33)
    model = random_model("llama", tie_word_embeddings=tied, pad_token_id=int(rows[0].tokens[0]))
    table = model.get_input_embeddings().weight
    (expected,) = torch.autograd.grad(stock_losses(model, rows).sum(), table)
    table.grad = kept = torch.ones_like(table)
    Forward(model, "fp32", "fused").summed_loss(rows).backward()
    assert table.grad is kept
    assert_same_gradients({"table": kept - 1}, {"table": expected})


@pytest.mark.parametrize("tower", WITH_TOWERS)
def test_a_model_with_a_tower_is_packed_and_gives_stock_gradients(tower):
    model, rows = random_model(f"{tower}_text", {}, tower), random_rows(70, 2, 33)
    assert backend_for_job(model.config, spec_of(read_job({"model": {"pretrained": "any"}}))).backend.name == "packed"
    found = gradients(model, Forward(model, "fp32", "packed", activation_checkpointing=True).summed_loss(rows))
    model.activation_checkpointing_disable()
    assert_same_gradients(found, gradients(model, stock_losses(model, rows).sum()))


@pytest.mark.parametrize("backend", BACKENDS[1:])
def test_adapted_experts_never_have_their_stack_copied_and_can_be_turned_off(backend, monkeypatch):
    model, rows = random_model("qwen3_moe", {}), random_rows(40, 9)
    with model.disable_adapter():
        without = stock_losses(model, rows).sum()
    monkeypatch.delattr("peft.tuners.lora.layer.ParamWrapper._activate_lora")
    forward = Forward(model, "fp32", backend)
    assert forward.summed_loss(rows).item() != pytest.approx(without.item(), rel=1e-3)
    for layer in model.modules():
        if hasattr(layer, "parameter_name"):
            layer.enable_adapters(False)
        elif hasattr(layer, "lora_B"):
            layer.lora_B["default"].weight.data.zero_()
    forward.weights_changed()
    torch.testing.assert_close(forward.summed_loss(rows), without)


@pytest.mark.parametrize("model_type", [name for name, family in FAMILIES.items() if family.packs])
@torch.no_grad()
def test_a_packed_row_has_the_logits_that_it_has_alone(model_type):
    model = random_model(model_type)
    (first, second), (other,) = random_rows(21, 45), random_rows(21, seed=1)
    alone = model(torch.tensor(second.tokens)[None]).logits[0, :-1][second.loss_mask[1:]]
    for backend in backends_of(model_type):
        forward = Forward(model, "fp32", backend)
        for before in (first, other):
            logits = forward.logits(forward.hidden_states([before, second]))
            torch.testing.assert_close(logits[-len(alone) :], alone, atol=1e-4, rtol=1e-4)


@every_backend
@full_and_lora
def test_each_rows_log_probability_takes_its_own_weight(backend, lora, monkeypatch):
    monkeypatch.setattr(losses, "LOGITS_AT_ONCE", 1)
    model, rows, weights = random_model("llama", lora), random_rows(250, 9, 240), torch.tensor([1.0, -2.0, 0.3])
    assert losses.chunk_size(learned := sum(row.loss_mask.sum() for row in rows), 101) < learned
    forward, stock = Forward(model, "fp32", backend), lambda: stock_losses(model, rows)
    assert_same_gradients(gradients(model, forward.log_probs(rows) @ weights), gradients(model, -stock() @ weights))
    assert_same_gradients(gradients(model, forward.summed_loss(rows) / 7), gradients(model, stock().sum() / 7))


@pytest.mark.parametrize("backend", BACKENDS[1:])
@pytest.mark.parametrize(
    "lora",
    [
        {"dora": True},
        {"targets": ["q_proj", "v_proj"]},
        {"targets": ["down_proj"]},
        {"targets": ["embed_tokens", "lm_head"]},
    ],
    ids=str,
)
def test_dora_and_chosen_targets_give_stock_gradients(backend, lora):
    model, rows = random_model("llama", lora), random_rows(30, 12)
    found = gradients(model, Forward(model, "fp32", backend).summed_loss(rows))
    assert_same_gradients(found, gradients(model, stock_losses(model, rows).sum()))


@pytest.mark.parametrize("model_type", ["qwen2", "phi3"], ids=["biases", "joined layers"])
def test_fused_dora_follows_its_weights_from_step_to_step(model_type):
    model, rows = random_model(model_type, {"dora": True}), random_rows(30, 12)
    forward = Forward(model, "fp32", "fused")
    for _ in range(2):
        found = gradients(model, forward.summed_loss(rows))
        assert_same_gradients(found, gradients(model, stock_losses(model, rows).sum()))
        for weight in (it for it in model.parameters() if it.requires_grad):
            weight.data *= 1.2
        forward.weights_changed()


@full_and_lora
@pytest.mark.parametrize("matmuls", ["torch onednn own", "onednn own torch", "own torch onednn"])
def test_any_library_gives_stock_gradients(matmuls, lora, monkeypatch):
    monkeypatch.setattr(losses, "chunk_size", lambda *_, **__: 16)
    model, rows = random_model("llama", lora), random_rows(70, 33)
    found = gradients(model, Forward(model, "fp32", "fused", matmuls=matmuls).summed_loss(rows))
    assert_same_gradients(found, gradients(model, stock_losses(model, rows).sum()))


@pytest.mark.parametrize("targets", [{}, {"targets": ["k_proj", "v_proj"]}], ids=str)
def test_fused_dropout_gives_pefts_gradients_for_the_same_masks(targets):
    model, rows = random_model("llama", {"dropout": 0.25} | targets), random_rows(32)
    # Otherwise the last layer would drop tokens, and the others would meet other rows of its masks.
    rows[0].loss_mask[1:] = True
    forward = Forward(model, "fp32", "fused")
    torch.manual_seed(1)
    found = gradients(model, forward.summed_loss(rows))
    assert forward.summed_loss(rows) != found["loss"]
    for layer in model.modules():
        if isinstance(layer, torch.nn.Dropout):
            layer.forward = lambda x: x * DropoutMask(0.25)(torch.ones(x.shape[-2:])) / 0.75
    torch.manual_seed(1)
    assert_same_gradients(found, gradients(model, stock_losses(model, rows).sum()))


def test_masks_drop_their_share_with_no_pattern():
    torch.manual_seed(0)
    first, second = (1 - DropoutMask(0.1)(torch.ones(512, 576)) for _ in range(2))
    assert first.mean() == pytest.approx(0.1, abs=0.002)
    for both in (first * second, first * first.roll(1, 0), first * first.roll(1, 1)):
        assert both.mean() == pytest.approx(0.01, abs=0.001)
    assert first.mean(0).std() == pytest.approx((0.09 / 512) ** 0.5, rel=0.15)


@pytest.mark.parametrize("backend", ["packed", "plain"])
def test_lora_dropout_draws_the_masks_that_peft_draws(backend):
    model, rows = random_model("llama", {"dropout": 0.5, "targets": ["k_proj", "v_proj"]}), random_rows(32)
    torch.manual_seed(1)
    expected = gradients(model, stock_losses(model, rows).sum())
    forward = Forward(model, "fp32", backend)
    torch.manual_seed(1)
    assert_same_gradients(gradients(model, forward.summed_loss(rows)), expected)
    assert forward.summed_loss(rows) != expected["loss"]


@every_backend
@pytest.mark.parametrize("lora", [None, {}, {"dropout": 0.3}], ids=str)
def test_activation_checkpointing_keeps_less_and_changes_no_bit(backend, lora):
    def step(checkpointing):
        model, kept = random_model("qwen3", lora, num_hidden_layers=4, layer_types=None), []
        forward = Forward(model, "fp32", backend, checkpointing)
        with torch.autograd.graph.saved_tensors_hooks(lambda t: (kept.append(t.numel()), t)[1], lambda t: t):
            loss = forward.summed_loss(random_rows(40, 25))
        return gradients(model, loss), sum(kept)

    (found, less), (expected, more) = step(True), step(False)
    assert_same_gradients(found, expected, tolerance=0)
    assert less < more / 3


@full_and_lora
@pytest.mark.parametrize("model_type", ["qwen3", "phi3", "gpt2", "mixtral", "gpt_oss", "qwen3_moe"])
def test_bf16_gives_fp32_gradients_that_are_near_the_exact_ones(model_type, lora):
    model, rows = random_model(model_type, lora, initializer_range=0.02, num_experts_per_tok=4), random_rows(70, 33)
    expected = gradients(model, stock_losses(model, rows).sum())
    for backend in backends_of(model_type):
        found = gradients(model, Forward(model, "bf16", backend).summed_loss(rows))
        assert {value.dtype for value in found.values()} == {torch.float32}
        assert_same_gradients(found, expected, tolerance=0.06)


@full_and_lora
@pytest.mark.skipif(choose_precision("auto", "cpu") != "bf16", reason="needs a processor with bf16")
def test_packed_experts_leave_torch_no_code_to_generate_in_bf16(lora):
    model, rows = random_model("gpt_oss", lora), random_rows(70, 33)
    with torch.profiler.profile() as profiled:
        Forward(model, "bf16", "packed").summed_loss(rows).backward()
    names = {event.key for event in profiled.key_averages()}
    assert "_GroupedLinearBackward" in names and "aten::_grouped_mm" not in names


@every_backend
@full_and_lora
def test_changed_weights_are_used(backend, lora):
    model, rows = random_model("llama", lora), random_rows(20)
    forward = Forward(model, "bf16", backend)
    before = forward.summed_loss(rows)
    for weight in model.parameters():
        weight.data.mul_(1.1 if weight.requires_grad else 1)
    forward.weights_changed()
    assert before != forward.summed_loss(rows) == Forward(model, "bf16", backend).summed_loss(rows)


@every_backend
@pytest.mark.parametrize(
    "rope",
    [
        {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64},
        {
            "rope_type": "longrope",
            "short_factor": [1.0] * 6,
            "long_factor": [4.0] * 6,
            "factor": 8.0,
            "original_max_position_embeddings": 32,
        },
    ],
    ids=["yarn", "longrope"],
)
def test_scaled_positions_do_not_depend_on_the_rest_of_the_micro_batch(backend, rope):
    model, rows = random_model("llama", rope_parameters={"rope_theta": 1e4, **rope}), random_rows(20, 50)
    found = gradients(model, Forward(model, "fp32", backend).summed_loss(rows))
    assert_same_gradients(found, gradients(model, stock_losses(model, rows).sum()))


@every_backend
@full_and_lora
def test_rows_with_nothing_to_learn_give_zero(backend, lora):
    model = random_model("llama", lora)
    loss = Forward(model, "fp32", backend).summed_loss([Sample(np.arange(5), np.zeros(5, bool))])
    assert not any(value.any() for value in gradients(model, loss).values())


@every_backend
@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_a_weight_that_is_not_finite_shows_in_the_loss(backend, precision):
    for name in ("layers.0.self_attn.k_proj", "layers.1.mlp.gate_proj", "layers.1.input_layernorm"):
        model = random_model("llama")
        model.model.get_submodule(name).weight.data.view(-1)[0] = torch.nan
        assert Forward(model, precision, backend).summed_loss(random_rows(40)).isnan()


@every_backend
def test_the_model_still_generates_between_steps(backend):
    model, prompt = random_model("qwen3").eval(), torch.tensor([[5, 6, 7]])
    before = model.generate(prompt, max_new_tokens=4, do_sample=False)
    Forward(model, "fp32", backend).summed_loss(random_rows(20, 9)).backward()
    assert model.generate(prompt, max_new_tokens=4, do_sample=False).equal(before)


@every_backend
def test_inputs_other_than_tokens_are_refused(backend):
    (row,) = random_rows(9)
    with_image = Sample(row.tokens, row.loss_mask, model_inputs={"pixel_values": np.zeros(3)})
    with pytest.raises(ValueError, match="pixel_values"):
        Forward(random_model("llama"), "fp32", backend).summed_loss([row, with_image])


def test_without_a_mask_the_plain_backend_reads_no_positions_and_gives_stock_gradients(monkeypatch):
    """As on a GPU, where reading them would make the host wait."""
    monkeypatch.setattr(plain, "is_gpu", lambda device: True)
    model, rows = random_model("qwen3"), random_rows(30, 12)
    with torch.profiler.profile() as profiled:
        loss = Forward(model, "fp32", "plain").summed_loss(rows)
    assert "aten::diff" not in {event.key for event in profiled.key_averages()}
    with torch.profiler.profile() as profiled:
        model(torch.tensor([[1, 2]]), use_cache=False)
    assert "aten::diff" in {event.key for event in profiled.key_averages()}
    assert_same_gradients(gradients(model, loss), gradients(model, stock_losses(model, rows).sum()))


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")
@pytest.mark.parametrize(("precision", "tolerance"), [("fp32", 1e-3), ("bf16", 0.06)])
@pytest.mark.parametrize("model_type", [name for name, family in FAMILIES.items() if family.packs])
def test_cuda_gives_stock_gradients(model_type, precision, tolerance):
    sizes = {"hidden_size": 64, "head_dim": 16, "initializer_range": 0.02, "num_experts_per_tok": 4}
    model, rows = random_model(model_type, **sizes).cuda(), random_rows(70, 2, 33)
    found = gradients(model, Forward(model, precision, "packed").summed_loss(rows))
    assert_same_gradients(found, gradients(model, stock_losses(model, rows).sum()), tolerance)


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")
@pytest.mark.parametrize("backend", ["packed", "plain"])
def test_cuda_never_waits_for_the_host(backend):
    forward = Forward(random_model("llama", head_dim=16).cuda(), "bf16", backend)
    forward.summed_loss(random_rows(70, 33)).backward()
    torch.cuda.set_sync_debug_mode("error")
    try:
        loss = forward.summed_loss(random_rows(41, 58))
        loss.backward()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert loss.isfinite()


@pytest.mark.slow
@pytest.mark.parametrize("checkpointing", [False, True])
@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.long)])
def test_the_compiled_layers_of_a_gpu_give_stock_gradients_on_a_cpu(backend, checkpointing, monkeypatch):
    """`aot_eager` traces the same graphs, forward and backward, and leaves out the minutes of the C++ compiler."""
    torch.compiler.reset()
    torch._dynamo.utils.counters.clear()
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend=backend))
    monkeypatch.setattr(losses, "LOGITS_AT_ONCE", 1)
    stock, model = (random_model("qwen3", lora={}) for _ in range(2))
    forward = Forward(model, "fp32", "packed", checkpointing)
    forward.runner.compile()
    for phase, rows in ((warming_up(513), random_rows(250, 230, 33)), (nullcontext(), random_rows(241, 199, 70))):
        with phase:
            found = gradients(model, forward.summed_loss(rows))
        assert_same_gradients(found, gradients(stock, stock_losses(stock, rows).sum()))
    frames = torch._dynamo.utils.counters["frames"]
    assert frames["ok"] == frames["total"] and not torch._dynamo.config.suppress_errors
    assert torch._dynamo.utils.counters["stats"]["unique_graphs"] >= 3
