"""MatmulLibraries on the fused path: by our own kernel where it suits, or by the library that is asked for."""

import math
from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor

from outlast.devices.allocator import activations, scratch
from outlast.devices.hardware import choose_precision
from outlast.kernels.cpu.native import call

# A panel of the kernel's has to stay in the second-level cache.
DEEPEST_WORDS = 1600
_FEW_TOKENS, _NARROW = 64, 64
_STORED, _FLOATS, _TURNED_FLOATS = range(3)

Term = tuple[Tensor, Tensor]


class MatmulLibraries(NamedTuple):
    """Which of `own`, `torch` and `onednn` makes each kind of large matmul. The choice changes the last bits."""

    forward: str = "own"
    to_input: str = "own"
    to_weight: str = "own"


OWN = MatmulLibraries()


def matmul(
    left: Tensor, right: Tensor, onto: Tensor | None = None, adapter: Term | None = None, by: str = "own"
) -> Tensor:
    """`left @ right`, plus the matmul of the two in `adapter`, added in place to `onto`. Not differentiable."""
    terms, (depth, width) = [(left, right), adapter] if adapter else [(left, right)], right.shape
    if by == "own" and _suits(left, right) and (not adapter or _suits(*adapter, DEEPEST_WORDS)):
        if left.dtype == torch.float32 or depth <= 2 * DEEPEST_WORDS:
            out = activations((left.shape[0], width), left.dtype) if onto is None else onto
            return _multiply(terms, out, _STORED, add=onto is not None)
        # A deep matmul is summed in parts, each of which bf16 would round.
        sums = _multiply(terms, activations((left.shape[0], width), torch.float32), _FLOATS, add=False)
        return sums.to(left.dtype) if onto is None else onto.add_(sums)
    if adapter:
        onto = _in_library(*adapter, onto, "torch")
    return _in_library(left, right, onto, by)


def linear(x: Tensor, weight: Tensor, adapter: Term | None = None, bias: Tensor | None = None) -> Tensor:
    """`x @ weight.T`, plus the same of the two in `adapter`, plus the bias.

    With few tokens, copying the weight into panels would take longer than using it. The sides then change places.
    """
    if len(x) == 1 and x.dtype == torch.float32:
        (low, up), y = adapter or (None, None), x.new_empty(1, len(weight))
        sizes = *weight.shape, _part(x), 0 if up is None else up.shape[1]
        call("one_token", x.dtype, *sizes, weight, x, up, low, bias, y)
        return y
    if len(x) > _FEW_TOKENS or x.dtype != torch.float32 or not _suits(weight, x.T):
        y = matmul(x, weight.T, adapter=adapter and (adapter[0], adapter[1].T))
    else:
        terms = [(weight, x.T), (adapter[1], adapter[0].T)] if adapter else [(weight, x.T)]
        y = _multiply(terms, torch.empty(len(x), len(weight)), _TURNED_FLOATS, add=False)
    return y if bias is None else y.add_(bias)


def is_one_kernel(tokens: int, dtype: torch.dtype, has_bias: bool) -> bool:
    """Whether `linear` leaves torch nothing to do, so that it can be recorded."""
    return dtype == torch.float32 and (tokens == 1 or (tokens <= _FEW_TOKENS and _has_kernel(dtype) and not has_bias))


def weight_gradient(d_y: Tensor, x: Tensor, onto: Tensor | None = None, by: str = "own") -> Tensor:
    """`d_y.T @ x` in fp32, added in place to `onto`. Only the narrower of the two is transposed."""
    turned = x.shape[1] < d_y.shape[1]
    narrow, right = (x, d_y) if turned else (d_y, x)
    if by != "own" or not _has_kernel(x.dtype) or not _suits(left := _transposed(narrow), right):
        return _in_library(d_y.T, x, onto, by).float()
    out = torch.empty(d_y.shape[1], x.shape[1]) if onto is None else onto
    return _multiply([(left, right)], out, _TURNED_FLOATS if turned else _FLOATS, add=onto is not None)


def weight_gradients(d_ys: Sequence[Tensor], x: Tensor, by: str) -> list[Tensor]:
    """Of layers that share their input, which is then transposed once for all."""
    if len(d_ys) < 2 or by != "own" or not _has_kernel(x.dtype) or not _suits(left := _transposed(x), d_ys[0]):
        return [weight_gradient(d_y, x, by=by) for d_y in d_ys]
    return [_multiply([(left, d_y)], torch.empty(d_y.shape[1], len(left)), _TURNED_FLOATS, add=False) for d_y in d_ys]


def down_gradient(d_low: Tensor, x: Tensor) -> Tensor:
    """Of an adapter's A."""
    (tokens, rank), width = d_low.shape, x.shape[1]
    if not _is_narrow(x, rank):
        return weight_gradient(d_low, x)
    out, given = torch.empty(rank, width), (d_low.contiguous(), x.contiguous(), None, scratch(2 * rank * width), None)
    call("adapter_gradients", x.dtype, tokens, rank, width, 0, rank, 1.0, *given, out)
    return out


def up_gradient(d_y: Tensor, up: Tensor, scale: float, low: Tensor, d_low: Tensor, first: int) -> Tensor:
    """Of an adapter's B, where `up` is B times `scale`. Its columns of `d_low`, which begin at `first`, are filled."""
    (width, rank), (tokens, ranks) = up.shape, low.shape
    if not _is_narrow(d_y, rank):
        d_low[:, first : first + rank] = matmul(d_y, up)
        return weight_gradient(d_y, low[:, first : first + rank]).mul_(scale)
    out, given = torch.empty(width, rank), (low, d_y, up, scratch(2 * rank * width), d_low)
    call("adapter_gradients", d_y.dtype, tokens, rank, width, first, ranks, float(scale), *given, out)
    return out


def suits_groups(shape: Sequence[int], dtype: torch.dtype) -> bool:
    """A grouped matmul sums its whole depth at once."""
    return _has_kernel(dtype) and max(shape) * dtype.itemsize <= 8 * DEEPEST_WORDS


def grouped_matmul(ends: Tensor, *terms: Term) -> Tensor:
    """The sum of one or two terms, in which the rows up to `ends[n]` are multiplied by `stack[n]`."""
    assert all(_suits(rows, stack[0]) for rows, stack in terms)
    (rows, stack), steps = terms[0], (terms[0][1].stride(0), terms[-1][1].stride(0))
    out = activations((len(rows), stack.shape[2]), rows.dtype)
    call("grouped_matmul", rows.dtype, len(ends), ends, stack.shape[2], out, *_described(terms), *steps)
    return out


def grouped_gradient(ends: Tensor, x: Tensor, d_y: Tensor) -> Tensor:
    """`x.T @ d_y` over each group of rows, in fp32. Every group has an even number."""
    turned = d_y.shape[1] < x.shape[1]
    left, right = (_transposed(d_y), x) if turned else (_transposed(x), d_y)
    out, form = torch.zeros(len(ends), x.shape[1], d_y.shape[1]), _TURNED_FLOATS if turned else _FLOATS
    sizes = DEEPEST_WORDS, len(left), right.shape[1], form
    call("grouped_gradient", x.dtype, len(ends), ends, *sizes, out, left, len(x), right)
    return out


def _is_narrow(wide: Tensor, rank: int) -> bool:
    tokens, width = wide.shape
    return rank <= _NARROW and tokens % 8 == width % 16 == rank % 4 == 0


def _in_library(left: Tensor, right: Tensor, onto: Tensor | None, by: str) -> Tensor:
    if by == "onednn" and torch.backends.mkldnn.is_available():
        product = torch.ops.mkldnn._linear_pointwise(left, right.T, None, "none", [], "")
    elif onto is not None and onto.dtype == left.dtype:
        return onto.addmm_(left, right)
    else:
        product = left @ right
    return product if onto is None else onto.add_(product)


def _multiply(terms: list[Term], out: Tensor, form: int, add: bool) -> Tensor:
    (left, right), *adapter = terms
    (rows, depth), part = left.shape, _part(left)
    for start in range(0, depth, part):
        if part < depth:
            terms = [(left[:, start : start + part], right[start : start + part]), *adapter]
        call("matmul", left.dtype, rows, right.shape[1], form, add, out, *_described(terms))
        adapter, add = [], True
    return out


def _described(terms: Sequence[Term]) -> list[int]:
    sizes = [n for a, b in terms for n in (a.data_ptr(), b.data_ptr(), a.shape[1], a.stride(0), *b.stride()[-2:])]
    return sizes + [0] * (12 - len(sizes))


def _part(left: Tensor) -> int:
    """How much of the depth is summed at a time."""
    depth, most = left.shape[1], 4 * DEEPEST_WORDS // left.itemsize
    if depth > most and left.dtype == torch.bfloat16:
        most = 2048  # A shallower part lets more panels share each copy of the left side.
    parts = -(-depth // most)
    return -(-depth // (32 * parts)) * 32


def _transposed(matrix: Tensor) -> Tensor:
    rows, columns = matrix.shape
    if not (matrix.is_contiguous() and rows >= 32 and rows % 2 == columns % 16 == 0):
        return matrix.T.contiguous()
    out = matrix.new_empty(columns, rows)
    call("transpose", matrix.dtype, rows, columns, matrix, out)
    return out


@cache
def _has_kernel(dtype: torch.dtype) -> bool:
    if dtype == torch.bfloat16:
        return choose_precision("auto", "cpu") == "bf16"
    return torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")


def _suits(left: Tensor, right: Tensor, deepest: float = math.inf) -> bool:
    dtype, depth, (down, along) = left.dtype, left.shape[1], left.stride()
    assert dtype == right.dtype and depth == right.shape[0]
    in_words = dtype == torch.float32 or not (depth % 2 or down % 2 or left.storage_offset() % 2)
    return _has_kernel(dtype) and in_words and along == 1 and 1 in right.stride() and 0 < depth <= deepest
