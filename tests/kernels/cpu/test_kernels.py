"""The C kernels agree with torch at awkward sizes, on any number of threads, and are built only once."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st
from support.gradients import assert_same_gradients, gradients, random_model, random_rows, stock_losses
from support.jobs import spec_of

from outlast.devices.allocator import activations
from outlast.job.loader import read_job
from outlast.kernels.backends import choose_path
from outlast.kernels.cpu import native
from outlast.kernels.cpu.matmul import (
    down_gradient,
    grouped_gradient,
    grouped_matmul,
    matmul,
    suits_groups,
    up_gradient,
    weight_gradient,
    weight_gradients,
)
from outlast.kernels.cpu.operations import Attention
from outlast.kernels.cpu.prefixes import SharedPack
from outlast.kernels.forward import Forward
from outlast.models.sample import Sample

pytestmark = pytest.mark.filterwarnings("error:Taking the packed path")
seeded = settings(derandomize=True, deadline=None, max_examples=40)


@pytest.fixture(autouse=True, scope="module")
def threads_are_put_back():
    before = torch.get_num_threads()
    yield
    torch.set_num_threads(before)


@settings(seeded, max_examples=150)
@given(
    sizes=st.tuples(
        st.integers(1, 20) | st.sampled_from([32, 144]),
        st.sampled_from([1, 8, 33, 50, 576, 1700, 3300]),
        st.integers(1, 400),
    ),
    rank=st.sampled_from([0, 3, 8, 40]),
    dtype=st.sampled_from([torch.float32, torch.bfloat16]),
    transposed=st.tuples(st.booleans(), st.booleans()),
    add=st.booleans(),
    threads=st.integers(1, 3),
)
def test_products_are_exact_on_whole_numbers(sizes, rank, dtype, transposed, add, threads):
    def matrix(rows, columns, transposed=False):
        values = torch.randint(-1, 2, (rows, columns)).to(dtype)
        return values.T.contiguous().T if transposed else values

    torch.manual_seed(0)
    torch.set_num_threads(threads)
    m, depth, n = sizes
    left, right, onto = matrix(m, depth, transposed[0]), matrix(depth, n, transposed[1]), matrix(m, n)
    low, up = matrix(m, 2 * rank)[:, rank:], matrix(rank, n, transposed[1])
    expected = left.float() @ right.float() + low.float() @ up.float() + add * onto.float()
    assert matmul(left, right, onto if add else None, (low, up) if rank else None).float().equal(expected)


@settings(seeded, max_examples=150)
@given(
    tokens=st.sampled_from([1, 7, 16, 50, 208, 1700, 3300]),
    widths=st.tuples(*[st.integers(1, 70) | st.sampled_from([16, 48, 144])] * 2),
    dtype=st.sampled_from([torch.float32, torch.bfloat16]),
    sliced=st.booleans(),
    add=st.booleans(),
    threads=st.integers(1, 3),
)
@example(tokens=208, widths=(144, 8), dtype=torch.float32, sliced=True, add=False, threads=2)
@example(tokens=16, widths=(3, 16), dtype=torch.float32, sliced=False, add=False, threads=3)
def test_weight_gradients_are_exact_on_whole_numbers(tokens, widths, dtype, sliced, add, threads):
    torch.manual_seed(0)
    torch.set_num_threads(threads)
    d_y, x = (torch.randint(-1, 2, (tokens, width + sliced)).to(dtype)[:, int(sliced) :] for width in widths)
    onto = torch.randint(-1, 2, widths).float()
    expected = d_y.float().T @ x.float() + add * onto
    assert weight_gradient(d_y, x, onto if add else None).equal(expected)
    d_ys = d_y, x.roll(1, 0)
    for found, each in zip(weight_gradients(d_ys, x, "own"), d_ys, strict=True):
        assert found.equal(each.float().T @ x.float())


@settings(seeded, max_examples=100)
@given(
    tokens=st.sampled_from([8, 16, 50, 208]),
    width=st.sampled_from([16, 40, 48, 144]),
    rank=st.sampled_from([3, 4, 8, 24, 64, 68]),
    first=st.sampled_from([0, 8]),
    dtype=st.sampled_from([torch.float32, torch.bfloat16]),
    threads=st.integers(1, 3),
)
def test_adapters_gradients_are_exact_on_whole_numbers(tokens, width, rank, first, dtype, threads):
    torch.manual_seed(0)
    torch.set_num_threads(threads)
    shapes = (tokens, width), (width, rank), (tokens, first + rank + 4), (tokens, first + rank + 4)
    wide, up, low, d_low = (torch.randint(-1, 2, shape).to(dtype) for shape in shapes)
    own, expected = slice(first, first + rank), d_low.clone()
    expected[:, own] = wide @ up
    assert up_gradient(wide, up, 2, low, d_low, first).equal(2 * wide.float().T @ low[:, own].float())
    assert d_low.equal(expected)
    assert down_gradient(low[:, own], wide).equal(low[:, own].float().T @ wide.float())


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@seeded
@given(
    counts=st.lists(st.sampled_from([0, 2, 30, 66, 1700]), min_size=1, max_size=4).filter(any),
    widths=st.tuples(*[st.sampled_from([8, 40, 144])] * 2),
    transposed=st.booleans(),
    threads=st.integers(1, 3),
)
def test_groups_are_exact_on_whole_numbers(dtype, counts, widths, transposed, threads):
    if not suits_groups(widths, dtype):
        pytest.skip("this processor leaves them to torch")
    torch.manual_seed(0)
    torch.set_num_threads(threads)
    (depth, width), tokens, ends = widths, sum(counts), torch.tensor(counts).cumsum(0).int()
    x, low, d_y = (torch.randint(-1, 2, (tokens, size)).to(dtype) for size in (depth, 8, width))
    stack, ups = (torch.randint(-1, 2, (len(counts), size, width)).to(dtype) for size in (depth, 8))
    stack = stack.mT.contiguous().mT if transposed else stack
    xs, lows, d_ys = (each.float().split(counts) for each in (x, low, d_y))
    expected = [xs[n] @ stack[n].float() + lows[n] @ ups[n].float() for n in range(len(counts))]
    assert grouped_matmul(ends, (x, stack), (low, ups)).float().equal(torch.cat(expected))
    assert grouped_gradient(ends, x, d_y).equal(torch.stack([a.T @ b for a, b in zip(xs, d_ys, strict=True)]))


def test_activations_share_memory_only_once_every_view_has_gone():
    first = activations((300, 997), torch.float32)
    address, view = first.data_ptr(), first[1:].T
    del first
    second = activations((300, 997), torch.float32)
    assert second.data_ptr() != address
    del view
    assert activations((410, 997), torch.float32).fill_(1).data_ptr() == address
    assert activations((900, 997), torch.float32).fill_(1).sum() == 900 * 997


def branching_rows(shapes):
    """Each row begins with some of the row before it."""
    rows = []
    for seed, (length, common) in enumerate(shapes):
        (row,) = random_rows(length, seed=seed)
        if rows:
            common = min(common, length, len(rows[-1].tokens))
            row.tokens[:common] = rows[-1].tokens[:common]
        rows.append(row)
    return rows


@seeded
@given(
    shapes=st.lists(st.tuples(st.integers(3, 140), st.sampled_from([0, 1, 13, 70, 140])), min_size=1, max_size=4),
    heads=st.sampled_from([(3, 3), (4, 1), (6, 2)]),
    width=st.sampled_from([6, 32, 80]),
    window=st.sampled_from([None, 2, 37, 100]),
    threads=st.integers(1, 3),
)
def test_rows_that_share_their_beginnings_give_stock_gradients(shapes, heads, width, window, threads):
    sizes = {"num_attention_heads": heads[0], "num_key_value_heads": heads[1], "head_dim": width}
    model, rows = random_model("mistral", sliding_window=window, **sizes), branching_rows(shapes)
    torch.set_num_threads(1)
    weights = torch.arange(1.0, len(rows) + 1)
    expected = gradients(model, -stock_losses(model, rows) @ weights)
    torch.set_num_threads(threads)
    assert_same_gradients(gradients(model, Forward(model, "fp32", "fused").log_probs(rows) @ weights), expected)


@seeded
@given(
    shapes=st.lists(st.tuples(st.integers(3, 140), st.sampled_from([0, 1, 13, 70, 140])), min_size=1, max_size=4),
    width=st.sampled_from([6, 32, 80]),
    window=st.sampled_from([None, 2, 37, 100]),
)
def test_attention_in_bf16_is_that_in_fp32_but_for_rounding(shapes, width, window):
    torch.manual_seed(0)
    pack = SharedPack.of(branching_rows(shapes), 1)
    *inputs, d_out = (torch.randn(len(pack.tokens), heads, width).bfloat16() for heads in (4, 2, 2, 4))
    angles = torch.rand(len(pack.tokens), width // 2).repeat(1, 2)

    def results(dtype):
        given = [each.to(dtype, copy=True).requires_grad_() for each in inputs]
        out = Attention.apply(*given, angles.cos(), angles.sin(), pack, width**-0.5, window)
        return [each.float() for each in (out, *torch.autograd.grad(out, given, d_out.to(dtype)))]

    torch.testing.assert_close(results(torch.bfloat16), results(torch.float32), atol=0.04, rtol=0.02)


def test_a_shared_beginning_is_held_once():
    rows = [
        Sample(np.array(tokens), np.arange(len(tokens)) > 1) for tokens in ([7, 8, 9, 1], [5, 8, 9], [7, 8, 9, 2, 3])
    ]
    assert SharedPack.of(rows, 1).tokens.tolist() == [5, 8, 9, 7, 8, 9, 1, 2, 3]


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize("lora", [None, {}], ids=["full", "lora"])
@pytest.mark.parametrize("model_type", ["qwen3", "qwen3_moe"])
def test_threads_repeat_bit_for_bit(precision, lora, model_type):
    model, rows = random_model(model_type, lora), branching_rows([(150, 0), (90, 40), (120, 11), (5, 0)])
    torch.set_num_threads(3)
    first, *others = (gradients(model, Forward(model, precision, "fused").summed_loss(rows)) for _ in range(4))
    for other in others:
        assert_same_gradients(other, first, tolerance=0)


def test_a_token_outside_the_vocabulary_is_an_error():
    with pytest.raises(IndexError):
        Forward(random_model("llama"), "fp32", "fused").summed_loss(
            [Sample(np.array([1, 10**6]), np.array([False, True]))]
        )


@pytest.fixture
def no_compiler(monkeypatch):
    native.library(torch.float32)
    native.library.cache_clear()
    monkeypatch.setenv("CC", "no-such-compiler")


JOB = {"model": {"pretrained": "some/model"}, "train": {"precision": "fp32"}}


def test_a_restart_needs_no_compiler(no_compiler):
    assert choose_path(random_model("llama").config, spec_of(read_job(JOB)))[0] == "fused"


@pytest.mark.parametrize(("compiler", "reason"), [("no-such-compiler", "no C compiler"), ("false", "could not build")])
def test_without_a_working_compiler_the_packed_path_is_taken(no_compiler, monkeypatch, tmp_path, compiler, reason):
    monkeypatch.setenv("OUTLAST_CACHE", str(tmp_path))
    monkeypatch.setenv("CC", compiler)
    model, rows = random_model("llama"), random_rows(9, 20)
    path, why = choose_path(model.config, spec_of(read_job(JOB)))
    assert path == "packed" and reason in why
    with pytest.warns(UserWarning, match=reason):
        forward = Forward(model, "fp32", "fused")
    torch.testing.assert_close(forward.summed_loss(rows), stock_losses(model, rows).sum())


@pytest.mark.parametrize(
    ("model_type", "config", "job", "path", "reason"),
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
def test_what_a_path_does_not_cover_takes_the_next(model_type, config, job, path, reason):
    chosen, why = choose_path(random_model(model_type, **config).config, spec_of(read_job(JOB | job)))
    assert chosen == path and reason in why


@pytest.mark.slow
@pytest.mark.parametrize("capability", sorted({"avx2", "default"} - {torch.backends.cpu.get_cpu_capability().lower()}))
def test_the_kernels_of_older_processors_pass_too(capability):
    files = [__file__, Path(__file__).parents[1] / "test_forward.py"]
    chosen = "whole_numbers or beginnings or threads or (bf16 and qwen3) or rounding or not_finite"
    environment = os.environ | {"ATEN_CPU_CAPABILITY": capability}
    done = subprocess.run(
        [sys.executable, "-m", "pytest", "-q", *files, "-k", chosen], env=environment, text=True, capture_output=True
    )
    assert done.returncode == 0, done.stdout


@pytest.mark.slow
@pytest.mark.skipif(not torch.cpu._is_amx_tile_supported(), reason="the other tests take these kernels")
def test_the_bf16_kernels_of_processors_without_amx_pass_too():
    code = "import sys, pytest, torch; torch.cpu._init_amx = lambda: False; sys.exit(pytest.main(sys.argv[1:]))"
    command = [sys.executable, "-c", code, "-q", __file__, "-k", "whole_numbers or rounding"]
    done = subprocess.run(command, text=True, capture_output=True)
    assert done.returncode == 0, done.stdout
