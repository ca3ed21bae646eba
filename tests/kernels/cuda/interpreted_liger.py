"""Liger's kernels give our values and gradients. `test_liger.py` runs this file under Triton's interpreter.

It covers fp32 and fp16. The interpreter has no arithmetic in bf16.
"""

import re
from pathlib import Path

import liger_kernel
import numpy as np
import pytest
import torch
import triton.language as tl
from support.gradients import assert_same_gradients, gradients, random_model, random_rows, stock_losses
from transformers.models.llama import modeling_llama
from triton.runtime import interpreter

from outlast.kernels.cuda import kernels, liger
from outlast.kernels.forward import Forward

ALL = [kernels.EFFICIENT, kernels.LIGER, kernels.LIGER_LOSS]


@pytest.fixture(autouse=True)
def interpreted(t4, monkeypatch):
    """The interpreter lacks the `rsqrt` of CUDA's own library, and does not pass a float as fp32 as a GPU does."""

    def converted(argument, convert=interpreter._implicit_cvt):
        if not isinstance(argument, float):
            return convert(argument)
        return tl.tensor(interpreter.TensorHandle(np.array([argument], np.float32), tl.float32), tl.float32)

    monkeypatch.setattr("liger_kernel.ops.rms_norm.rsqrt", lambda x: tl.math.rsqrt(x))
    monkeypatch.setattr(interpreter, "_implicit_cvt", converted)


def with_liger(model, precision, checkpointing=False, expected=ALL):
    forward = Forward(model, precision, "packed", checkpointing)
    assert not forward.warnings and forward.gpu_kernels == expected
    return forward


@pytest.mark.parametrize(("precision", "tolerance"), [("fp32", 1e-4), ("fp16", 0.01)])
@pytest.mark.parametrize(
    ("model_type", "lora", "checkpointing"),
    [("llama", None, False), ("qwen3", None, True), ("phi3", {}, False), ("mistral", {}, True), ("qwen2", {}, False)],
)
def test_a_dense_model_gives_stock_gradients(model_type, lora, checkpointing, precision, tolerance):
    model, rows = random_model(model_type, lora, head_dim=16, initializer_range=0.05), random_rows(14, 2, 11)
    expected = gradients(model, stock_losses(model, rows).sum())
    for weight in model.parameters():
        if precision == "fp16" and not weight.requires_grad:
            weight.data = weight.data.half()
    forward = with_liger(model, precision, checkpointing)
    with torch.profiler.profile() as profiled:
        found = gradients(model, forward.summed_loss(rows))
    assert_same_gradients(found, expected, tolerance)
    operations = {event.key for event in profiled.key_averages()}
    assert {"LigerRMSNormFunction", "LigerSiLUMulFunction", "LigerRopeFunction"} <= operations
    assert not {"aten::silu", "aten::rsqrt", "aten::log_softmax"} & operations


def test_each_rows_log_probability_takes_its_own_weight_over_several_chunks(monkeypatch):
    monkeypatch.setattr("outlast.kernels.fused_loss.chunk_size", lambda *_: 5)
    model, rows, weights = random_model("gpt2", {}), random_rows(14, 9), torch.tensor([1.0, -2.0])
    forward = with_liger(model, "fp32", expected=[kernels.LIGER_LOSS])
    expected = gradients(model, -stock_losses(model, rows) @ weights)
    assert_same_gradients(gradients(model, forward.log_probs(rows) @ weights), expected)
    with torch.no_grad():
        torch.testing.assert_close(forward.log_probs(rows) @ weights, expected["loss"])
        warm = Forward(model, "fp32", "plain").token_log_probs(rows, temperature=2)
        torch.testing.assert_close(forward.token_log_probs(rows, temperature=2), warm)


def test_a_model_that_changes_its_logits_keeps_torchs_loss():
    with_liger(random_model("granite", head_dim=16), "fp32", expected=[kernels.EFFICIENT])


def test_the_loss_over_a_real_vocabulary_in_fp16_keeps_unlikely_tokens_and_reads_no_value():
    torch.manual_seed(0)
    logits, targets = (4 * torch.randn(2, 151_936)).half(), torch.tensor([7, 151_935])
    exact_logits = logits.double().requires_grad_()
    exact = torch.nn.functional.cross_entropy(exact_logits, targets, reduction="none")
    exact.sum().backward()
    with torch.profiler.profile() as profiled:
        found, d_logits = liger.cross_entropy(logits, targets, 1024.0)
    assert not {"aten::item", "aten::equal"} & {event.key for event in profiled.key_averages()}
    torch.testing.assert_close(found.double(), exact, rtol=1e-6, atol=0)
    torch.testing.assert_close(d_logits.double() / 1024, exact_logits.grad, rtol=1e-3, atol=1e-10)


def test_between_passes_transformers_and_the_model_are_as_they_were():
    model = random_model("llama", head_dim=16)
    before = dict(vars(modeling_llama))
    with_liger(model, "fp32").summed_loss(random_rows(5)).backward()
    assert vars(modeling_llama) == before
    assert not any("forward" in vars(layer) for layer in model.modules())


@pytest.mark.parametrize("name", ["rms_norm", "swiglu", "rope", "cross_entropy"])
def test_the_kernels_use_no_atomics_and_are_not_tuned_by_timing(name):
    source = (Path(liger_kernel.__file__).parent / "ops" / f"{name}.py").read_text()
    assert "@triton.jit" in source and not re.search("atomic_|autotune", source)
