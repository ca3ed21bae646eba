"""A GPU without flash attention takes packed samples too. Its two operators have stand-ins with real values."""

import pytest
import torch
from support.gradients import assert_same_gradients, gradients, random_model, random_rows, stock_losses

from outlast.kernels.cuda import attention, kernels, trials
from outlast.kernels.forward import Forward

CPU = torch.device("cpu")


@pytest.mark.parametrize(
    ("model_type", "key_heads", "checkpointing"),
    [("llama", 4, False), ("mistral", 1, True), ("qwen3", 2, False), ("phi3", 2, False), ("gemma3_text", 2, True)],
)
def test_one_call_in_each_layer_gives_stock_gradients(t4, model_type, key_heads, checkpointing):
    model, rows = random_model(model_type, head_dim=16, num_key_value_heads=key_heads), random_rows(70, 2, 33, 64)
    expected = gradients(model, stock_losses(model, rows).sum())
    forward = Forward(model, "fp32", "packed", checkpointing)
    assert kernels.EFFICIENT in forward.gpu_kernels and "attention" not in str(forward.warnings)
    t4.clear()
    assert_same_gradients(gradients(model, forward.summed_loss(rows)), expected)
    assert t4 == {"forward": 4 if checkpointing else 2, "backward": 2}


def test_a_t4_in_fp16_is_not_warned_that_it_lacks_flash_attention(t4):
    model, rows = random_model("mistral", {}, head_dim=16, initializer_range=0.02), random_rows(70, 33)
    forward = Forward(model, "fp16", "packed")
    assert kernels.EFFICIENT in forward.gpu_kernels and "attention" not in str(forward.warnings)
    found = gradients(model, forward.summed_loss(rows))
    assert_same_gradients(found, gradients(model, stock_losses(model, rows).sum()), tolerance=0.01)


def test_a_long_sample_among_many_short_ones_has_a_bounded_workspace(t4):
    lengths = [30] * 9 + [250] + [30] * 12
    model, rows = random_model("mistral", head_dim=16), random_rows(*lengths)
    found = gradients(model, Forward(model, "fp32", "packed").summed_loss(rows))
    assert_same_gradients(found, gradients(model, stock_losses(model, rows).sum()))
    spans = attention.EfficientAttention().spans(lengths, CPU)
    assert len(spans) == 2
    assert max((len(span.starts) - 1) * span.longest for span in spans) <= 4 * sum(lengths)


def test_attention_with_dropout_is_not_given_to_the_kernel(t4):
    forward = Forward(random_model("llama", head_dim=16, attention_dropout=0.1), "fp32", "packed")
    t4.clear()
    forward.summed_loss(random_rows(20, 9)).backward()
    assert not t4


def test_the_trial_refuses_torchs_own_derivative_which_forgets_the_window(t4):
    class LeftToAutograd(attention.EfficientAttention):
        def attend(self, query, key, value, span, scale, dropout, window):
            inputs = (query[None], *(each.repeat_interleave(2, dim=1)[None] for each in (key, value)), None)
            sizes = (span.starts, span.starts, span.longest, span.longest)
            operator = torch.ops.aten._efficient_attention_forward
            return operator(*inputs, *sizes, dropout, 1, True, scale=scale, window_size=window)[0][0]

    assert trials.try_attention(attention.EfficientAttention(), 16, torch.float16, CPU) is None
    failure = trials.try_attention(LeftToAutograd(), 16, torch.float16, CPU)
    assert failure == "its gradients differ from those of plain torch"


def test_trained_experts_are_multiplied_in_the_runs_precision(t4):
    model, rows = random_model("qwen3_moe", initializer_range=0.02, num_experts_per_tok=4), random_rows(70, 33)
    with torch.profiler.profile(record_shapes=True) as profiled:
        found = gradients(model, Forward(model, "bf16", "packed").summed_loss(rows))
    assert {event.input_dtypes[1] for event in profiled.events() if event.key == "aten::_grouped_mm"} == {
        "c10::BFloat16"
    }
    assert_same_gradients(found, gradients(model, stock_losses(model, rows).sum()), tolerance=0.06)


def test_a_torch_without_the_operator_takes_one_sample_at_a_time(t4, monkeypatch):
    monkeypatch.setattr(torch.ops.aten, "_efficient_attention_backward", None, raising=False)
    model, rows = random_model("mistral", head_dim=16), random_rows(30, 12)
    forward = Forward(model, "fp32", "packed")
    assert "without memory-efficient attention" in forward.warnings[0]
    found = gradients(model, forward.summed_loss(rows))
    assert_same_gradients(found, gradients(model, stock_losses(model, rows).sum()))


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")
@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
@pytest.mark.parametrize("head_width", [64, 128, 256])
def test_the_real_operators_give_the_values_and_gradients_of_plain_torch(head_width, dtype):
    assert trials.try_attention(attention.EfficientAttention(), head_width, dtype, torch.device("cuda")) is None
