"""The fused model gives stock gradients with shared prefixes, at awkward sizes and on any number of threads."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support.gradients import assert_same_gradients, gradients, random_model, random_rows, stock_losses
from support.properties import seeded

from outlast.kernels.cpu.operations import Attention
from outlast.kernels.cpu.prefixes import SharedPack
from outlast.kernels.forward import Forward
from outlast.models.sample import Sample

pytestmark = pytest.mark.filterwarnings("error:Taking the")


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


@seeded(40)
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


@seeded(40)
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
