"""Which backend a model gets, and why."""

import pytest
import torch
from support.gradients import random_model, random_rows, stock_losses
from support.jobs import spec_of

from outlast.job.loader import read_job
from outlast.kernels.backends import PACKED, backend_for_job, decoder_for
from outlast.kernels.cpu import native
from outlast.kernels.forward import Forward

pytestmark = pytest.mark.filterwarnings("error:Taking the")


@pytest.fixture
def no_compiler(monkeypatch):
    native.library(torch.float32)
    native.library.cache_clear()
    monkeypatch.setenv("CC", "no-such-compiler")


JOB = {"model": {"pretrained": "some/model"}, "train": {"precision": "fp32"}}


def choice_for(model, job=JOB):
    choice = backend_for_job(model.config, spec_of(read_job(job)))
    return choice.backend.name, choice.reason


def test_a_restart_needs_no_compiler(no_compiler):
    assert choice_for(random_model("llama"))[0] == "fused"


@pytest.mark.parametrize(("compiler", "reason"), [("no-such-compiler", "no C compiler"), ("false", "could not build")])
def test_without_a_working_compiler_the_packed_backend_is_taken(no_compiler, monkeypatch, tmp_path, compiler, reason):
    monkeypatch.setenv("OUTLAST_CACHE", str(tmp_path))
    monkeypatch.setenv("CC", compiler)
    model, rows = random_model("llama"), random_rows(9, 20)
    backend, why = choice_for(model)
    assert backend == "packed" and reason in why
    with pytest.warns(UserWarning, match=reason):
        forward = Forward(model, "fp32", "fused")
    assert forward.backend is PACKED
    torch.testing.assert_close(forward.summed_loss(rows), stock_losses(model, rows).sum())


@pytest.mark.parametrize(
    ("model_type", "config", "job", "backend", "reason"),
    [
        ("llama", {}, {}, "fused", "llama"),
        ("llama", {}, {"train": {"kernels": "plain"}}, "plain", "train.kernels"),
        ("llama", {}, {"compute": {"parallelism": "fsdp"}}, "packed", "sharding"),
        ("llama", {"hidden_act": "gelu"}, {}, "packed", "gelu"),
        ("llama", {"attention_dropout": 0.1}, {}, "packed", "attention_dropout"),
        ("phi3", {"resid_pdrop": 0.1}, {}, "packed", "resid_pdrop"),
        ("llama", {"is_causal": False}, {}, "plain", "is_causal"),
        ("gemma3_text", {"use_bidirectional_attention": True}, {}, "plain", "use_bidirectional_attention"),
        ("mixtral", {"output_router_logits": True}, {}, "packed", "no fused kernels"),
        ("gpt2", {}, {}, "packed", "no fused kernels"),
        ("starcoder2", {}, {}, "plain", "no gradient test"),
    ],
)
def test_what_a_backend_does_not_cover_takes_the_next(model_type, config, job, backend, reason):
    chosen, why = choice_for(random_model(model_type, **config), JOB | job)
    assert chosen == backend and reason in why


@pytest.mark.parametrize(("on_gpu", "is_sharded"), [(True, False), (False, True)])
def test_a_choice_is_narrowed_for_a_gpu_or_for_sharding_and_never_widened(on_gpu, is_sharded):
    config = random_model("llama").config
    fused = backend_for_job(config, spec_of(read_job(JOB)))
    assert fused.narrowed(on_gpu=False, is_sharded=False) is fused
    packed = fused.narrowed(on_gpu, is_sharded)
    assert packed.backend is PACKED and ("CPUs" if on_gpu else "sharding") in packed.reason
    assert packed.narrowed(on_gpu=False, is_sharded=False) is packed


@pytest.mark.parametrize(
    ("model_type", "config", "kernels", "decoder"),
    [
        ("llama", {}, "auto", "FusedDecoder"),
        ("llama", {}, "plain", "NoneType"),
        ("llama", {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}}, "auto", "NoneType"),
        ("qwen3_moe", {}, "auto", "FusedDecoder"),
        ("gemma2", {}, "auto", "PagedDecoder"),
    ],
)
def test_each_decoder_is_used_only_where_it_fits(model_type, config, kernels, decoder):
    assert type(decoder_for(random_model(model_type, **config), torch.float32, kernels)).__name__ == decoder
