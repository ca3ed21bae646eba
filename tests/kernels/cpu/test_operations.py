"""Each C kernel but the matmuls, against plain torch. It imports no transformers, which takes minutes under qemu."""

import numpy as np
import pytest
import torch
from torch.nn import functional

from outlast.devices.allocator import scratch
from outlast.kernels.cpu.losses import LinearCrossEntropy
from outlast.kernels.cpu.matmul import ALL_OWN, linear
from outlast.kernels.cpu.native import call, has_matmul
from outlast.kernels.cpu.operations import AddAndNorm, Attention, Swiglu
from outlast.kernels.cpu.prefixes import SharedPack
from outlast.models.sample import Sample

every_dtype = pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=["fp32", "bf16"])
TOKENS = 75


def noise(dtype, *shapes):
    torch.manual_seed(0)
    torch.set_num_threads(2)
    return [torch.randn(shape).to(dtype) for shape in shapes]


def assert_near(found, expected, dtype):
    assert (found.float() - expected).norm() <= (1e-5 if dtype == torch.float32 else 1e-2) * expected.norm()


def assert_same_values_and_gradients(ours, plain, inputs):
    def results(function, dtype):
        leaves = [each.to(dtype, copy=True).requires_grad_() for each in inputs]
        out = function(*leaves)
        return [out, *torch.autograd.grad(out, leaves, torch.arange(out.numel()).cos().view(out.shape).to(out.dtype))]

    for found, expected in zip(results(ours, inputs[0].dtype), results(plain, torch.float32), strict=True):
        assert_near(found, expected, inputs[0].dtype)


@every_dtype
def test_the_norm_and_swiglu_are_torchs(dtype):
    x, y, weight = noise(dtype, (5, 70), (5, 70), (70,))
    assert_same_values_and_gradients(Swiglu.apply, lambda gate, up: functional.silu(gate) * up, [x, y])
    assert_same_values_and_gradients(
        lambda x, y, weight: AddAndNorm.apply(x, y, weight, 1e-5)[1],
        lambda x, y, weight: functional.rms_norm(x + y, [70], weight, 1e-5),
        [x, y, weight],
    )


@every_dtype
def test_the_loss_is_torchs(dtype):
    states, weight = noise(dtype, (20, 32), (101, 32))
    targets = torch.arange(20) * 5
    assert_same_values_and_gradients(
        lambda x, weight: LinearCrossEntropy.apply(x, weight, weight.detach(), targets, True, True, ALL_OWN),
        lambda x, weight: functional.cross_entropy(x @ weight.T, targets, reduction="sum"),
        [states, weight / 4],
    )


def plain_attention(q, k, v, cos, sin, window):
    q, k = (x * cos[:, None] + torch.cat([-x.chunk(2, -1)[1], x.chunk(2, -1)[0]], -1) * sin[:, None] for x in (q, k))
    k, v = (x.repeat_interleave(2, dim=1) for x in (k, v))
    is_seen = torch.ones(TOKENS, TOKENS, dtype=torch.bool).tril().triu(1 - window)
    scores = torch.einsum("qhw,khw->hqk", q, k) / q.shape[2] ** 0.5
    return torch.einsum("hqk,khw->qhw", scores.masked_fill(~is_seen, -torch.inf).softmax(-1), v)


@every_dtype
@pytest.mark.parametrize(("width", "window"), [(6, 37), (64, TOKENS), (80, 9)])
def test_attention_is_torchs_in_training_and_over_a_cache(dtype, width, window):
    q, k, v = noise(dtype, *((TOKENS, heads, width) for heads in (4, 2, 2)))
    angles = torch.rand(TOKENS, width // 2).repeat(1, 2)
    rotation = (angles.cos(), angles.sin())
    pack = SharedPack.of([Sample(np.arange(TOKENS), np.arange(TOKENS) > 0)], 1)
    assert_same_values_and_gradients(
        lambda *inputs: Attention.apply(*inputs, *rotation, pack, width**-0.5, window),
        lambda *inputs: plain_attention(*inputs, *rotation, window),
        [q, k, v],
    )

    tokens = torch.arange(TOKENS)
    sizes = (TOKENS, 4, 2, width, width, window, TOKENS, TOKENS, width**-0.5)
    places = (tokens, torch.zeros_like(tokens), tokens.flip(0).int())
    caches = q.new_empty(2, 2, TOKENS, width)
    out = torch.empty_like(q)
    call("cached_attention", dtype, *sizes, *places, *rotation, q, k, v, *caches, TOKENS, tokens, scratch(TOKENS), out)
    assert_near(out, plain_attention(q.float(), k.float(), v.float(), *rotation, window), dtype)


@pytest.mark.skipif(not has_matmul(torch.float32), reason="torch's matmuls")
@pytest.mark.parametrize(("rows", "depth", "rank"), [(16, 16, 16), (37, 50, 3), (64, 3333, 8)])
def test_a_token_gets_the_same_bits_alone_among_few_and_among_many(rows, depth, rank):
    torch.manual_seed(0)
    x, weight, low, up, bias = map(torch.randn, [(70, depth), (rows, depth), (70, rank), (rows, rank), (rows,)])
    one, few, many = (linear(x[:count], weight, (low[:count], up), bias)[0] for count in (1, 5, 70))
    assert one.tolist() == few.tolist() == many.tolist()
    torch.testing.assert_close(one, weight @ x[0] + up @ low[0] + bias, atol=1e-3, rtol=0)
