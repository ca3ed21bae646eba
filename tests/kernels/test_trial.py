"""A tuned kernel that fails is found before the first step, and left out."""

import pytest
import torch
from support.gradients import random_model
from support.jobs import spec_of
from support.models import tiny_model
from transformers import modeling_utils

from outlast.job.loader import read_job
from outlast.kernels import packing, plain
from outlast.kernels.cpu import operations
from outlast.kernels.cuda import kernels
from outlast.kernels.failures import failure_of
from outlast.kernels.trial import backend_after_trial, small_model_loss
from outlast.models.chat.byte_level import bytes_tokenizer
from outlast.models.families import FAMILIES
from outlast.models.loading.loader import build_model

CPU = torch.device("cpu")


def spec(folder="any", **model):
    return spec_of(read_job({"model": {"pretrained": str(folder), **model}, "data": {"train": "text.txt"}}))


def fail(*_, **__):
    raise RuntimeError("no kernel image is available\nfor this device")


@pytest.mark.parametrize("model_type", FAMILIES)
def test_the_trial_runs_on_every_family(model_type):
    assert small_model_loss(spec(lora={}), random_model(model_type).config, "packed", "fp32", CPU).isfinite()


@pytest.mark.parametrize(
    "message",
    [
        "CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`",
        "Triton Error [CUDA]: out of memory",
    ],
)
def test_a_lack_of_memory_is_not_held_against_a_kernel(message):
    def trial():
        raise RuntimeError(message)

    with pytest.raises(RuntimeError, match="CUDA"):
        failure_of(trial)


def test_a_backend_that_fails_gives_way_to_the_next_and_says_why(monkeypatch):
    def tried():
        choice = backend_after_trial(spec(), random_model("llama").config, "fused", "fp32", CPU)
        return choice.backend.name, choice.warnings

    assert tried() == ("fused", [])
    monkeypatch.setattr(operations.Attention, "backward", fail)
    said = "Going on without the fused backend, which failed its trial: RuntimeError: no kernel image is available."
    assert tried() == ("packed", [said])
    monkeypatch.setattr(packing, "_attend_in_sample", fail)
    backend, warnings = tried()
    assert backend == "plain" and len(warnings) == 2
    # When the model's own forward pass fails as well, no backend is to blame.
    monkeypatch.setattr(plain, "token_losses", fail)
    assert tried() == ("fused", [])


def test_attention_kernels_are_left_out_where_they_cannot_run(monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (8, 9))
    names, warnings = kernels.working_kernels(random_model("gemma", head_dim=16).eval(), torch.bfloat16, CPU)
    assert not names
    assert "without flash attention" in warnings[0] and "without memory-efficient attention" in warnings[1]


def test_no_kernel_is_fetched_from_the_hub(tmp_path, monkeypatch):
    monkeypatch.setattr(modeling_utils, "kernelize", fail)
    assert not build_model(spec(tiny_model(tmp_path)), bytes_tokenizer(), "fp32", "cpu").use_kernels
