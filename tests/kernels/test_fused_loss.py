"""The packed backend computes each logit once, and loses nothing to fp16's range."""

import pytest
import torch
from support.gradients import VOCABULARY, assert_same_gradients, gradients, random_model, random_rows, stock_losses
from torch.utils._python_dispatch import TorchDispatchMode

from outlast.kernels.cpu import losses
from outlast.kernels.forward import Forward


class Logits(TorchDispatchMode):
    """Counts the tokens whose logits are computed."""

    tokens = 0

    def __torch_dispatch__(self, function, types, arguments=(), options=None):
        result = function(*arguments, **options or {})
        if function is torch.ops.aten.mm.default and result.shape[1] == VOCABULARY:
            self.tokens += len(result)
        return result


@pytest.mark.parametrize(
    ("model_type", "lora", "summed"), [("llama", None, True), ("gemma2", None, True), ("granite", {}, False)]
)
def test_logits_are_computed_once_in_a_pass_of_several_chunks(model_type, lora, summed, monkeypatch):
    monkeypatch.setattr(losses, "LOGITS_AT_ONCE", 1)
    model, rows = random_model(model_type, lora), random_rows(250, 240)
    learned = sum(row.loss_mask.sum() for row in rows)
    assert losses.chunk_size(learned, VOCABULARY) < learned
    forward = Forward(model, "fp32", "packed")
    with Logits() as logits:
        found = gradients(model, forward.summed_loss(rows) if summed else -forward.log_probs(rows).sum())
    assert logits.tokens == learned
    assert_same_gradients(found, gradients(model, stock_losses(model, rows).sum()))


def fp16_and_exact_gradients(weight, states, targets, loss_scale):
    model = random_model("llama", vocab_size=len(weight), tie_word_embeddings=False)
    model.lm_head.weight.data = weight
    inputs = (states.requires_grad_(), model.lm_head.weight)
    loss = Forward(model, "fp16", "packed").runner.losses(states, targets, summed=True, temperature=1)
    exact = torch.nn.functional.cross_entropy(model.lm_head(states), targets, reduction="sum")
    return [dict(enumerate(torch.autograd.grad(each * loss_scale, inputs))) for each in (loss, exact)]


def test_fp16_keeps_the_gradient_of_a_great_many_unlikely_tokens():
    weight = torch.full((20_000, 48), -18 / 64)  # Each has a probability of 1.5e-8, which fp16 rounds to 0.
    weight[0] = 0
    states = torch.zeros(1, 48)
    states[0, :32] = 2
    found, exact = fp16_and_exact_gradients(weight, states, torch.tensor([0]), loss_scale=2**16)
    torch.testing.assert_close(found[0], exact[0], rtol=0.01, atol=0)


def test_fp16_sums_the_output_layers_gradient_beyond_its_own_range():
    states = torch.full((200, 48), 500.0)
    found, exact = fp16_and_exact_gradients(torch.zeros(8, 48), states, torch.zeros(200, dtype=int), loss_scale=1)
    assert exact[1].abs().max() > torch.finfo(torch.float16).max
    torch.testing.assert_close(found[1], exact[1])
