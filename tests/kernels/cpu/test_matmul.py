"""Our matmuls agree with torch at awkward sizes, on any number of threads."""

import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st
from support.properties import seeded

from outlast.kernels.cpu.matmul import (
    grouped_gradient,
    grouped_kernel_suits,
    grouped_matmul,
    lora_a_gradient,
    lora_b_gradient,
    matmul,
    weight_gradient,
    weight_gradients,
)


@seeded(150)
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


@seeded(150)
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


@seeded(100)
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
    assert lora_b_gradient(wide, up, 2, low, d_low, first).equal(2 * wide.float().T @ low[:, own].float())
    assert d_low.equal(expected)
    assert lora_a_gradient(low[:, own], wide).equal(low[:, own].float().T @ wide.float())


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@seeded(40)
@given(
    counts=st.lists(st.sampled_from([0, 2, 30, 66, 1700]), min_size=1, max_size=4).filter(any),
    widths=st.tuples(*[st.sampled_from([8, 40, 144])] * 2),
    transposed=st.booleans(),
    threads=st.integers(1, 3),
)
def test_groups_are_exact_on_whole_numbers(dtype, counts, widths, transposed, threads):
    if not grouped_kernel_suits(widths, dtype):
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
