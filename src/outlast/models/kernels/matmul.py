"""Matmuls on the fused path: by our own kernel where it suits, or by the library that is asked for."""

from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor

from outlast.models.hardware import choose_precision
from outlast.models.kernels.allocating import activations, scratch
from outlast.models.kernels.native import call

# The kernel's panels are at most 64 wide, and a block of them has to stay in the second-level cache.
BLOCK_WORDS = 3 * 2**15
DEEPEST_WORDS = 1600
_FEW_TOKENS, _NARROW = 64, 32
_STORED, _FLOATS, _TURNED_FLOATS = range(3)

Term = tuple[Tensor, Tensor]


class Matmuls(NamedTuple):
    """Which of `own`, `torch` and `onednn` makes each kind of large matmul. The choice changes the last bits."""

    forward: str = "own"
    to_input: str = "own"
    to_weight: str = "own"


OWN = Matmuls()


def matmul(
    left: Tensor, right: Tensor, onto: Tensor | None = None, adapter: Term | None = None, by: str = "own"
) -> Tensor:
    """`left @ right`, plus the matmul of the two in `adapter`, added in place to `onto`. Not differentiable."""
    terms = [(left, right), adapter] if adapter else [(left, right)]
    # A deep matmul is summed in parts, each of which bf16 would round.
    is_exact = left.dtype == torch.float32 or len(right) <= 2 * DEEPEST_WORDS
    if by != "own" or not is_exact or not all(_suits(*term) for term in terms):
        for term in reversed(terms):
            onto = _in_library(*term, onto, by if term is terms[0] else "torch")
        assert onto is not None
        return onto
    out = activations((len(left), right.shape[1]), left.dtype) if onto is None else onto
    return _multiply(terms, out, _STORED, add=onto is not None)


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
    (tokens, rank), width = narrow.shape, right.shape[1]
    if onto is None and x.dtype == torch.float32 and rank <= _NARROW and tokens % 8 == width % 16 == 0 < tokens:
        out = torch.empty(rank, width)
        call("narrow_gradient", x.dtype, tokens, rank, width, narrow.contiguous(), right.contiguous(), out)
        return out.T.contiguous() if turned else out
    if by != "own" or not _has_kernel(x.dtype) or not _suits(left := _transposed(narrow), right):
        return _in_library(d_y.T, x, onto, by).float()
    out = torch.empty(d_y.shape[1], x.shape[1]) if onto is None else onto
    return _multiply([(left, right)], out, _TURNED_FLOATS if turned else _FLOATS, add=onto is not None)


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
    depth = _part(left)
    room = max(BLOCK_WORDS, 16 * left.itemsize * (depth + sum(len(up) for _, up in adapter)))
    for start in range(0, len(right), depth):
        if depth < len(right):
            terms = [(left[:, start : start + depth], right[start : start + depth]), *adapter]
        described = [n for a, b in terms for n in (a.data_ptr(), b.data_ptr(), len(b), a.stride(0), *b.stride())]
        described += [0] * (12 - len(described))
        call("matmul", left.dtype, len(left), right.shape[1], form, add, out, scratch(room), room, *described)
        adapter, add = [], True
    return out


def _part(left: Tensor) -> int:
    """How much of the depth is summed at a time."""
    parts = -(-left.shape[1] * left.itemsize // (4 * DEEPEST_WORDS))
    return -(-left.shape[1] // (32 * parts)) * 32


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
        return choose_precision("auto", "cpu") == "bf16" and not torch.cpu._is_amx_tile_supported()
    return torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")


def _suits(left: Tensor, right: Tensor) -> bool:
    assert left.dtype == right.dtype and left.shape[1] == len(right)
    in_words = left.dtype == torch.float32 or not (len(right) % 2 or left.stride(0) % 2 or left.storage_offset() % 2)
    return _has_kernel(left.dtype) and in_words and left.stride(1) == 1 and 1 in right.stride() and len(right) > 0
