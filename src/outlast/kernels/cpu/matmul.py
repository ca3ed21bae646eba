"""The matmuls of the fused backend: by our own kernel where it suits the operands, or by the library that is asked for.

The "depth" of a matmul is the dimension that it sums over. None of these functions is differentiable.
"""

import math
from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor

from outlast.devices.allocator import empty_activations, scratch
from outlast.kernels.cpu.native import call, has_matmul
from outlast.system import machine

_MAX_DEPTH_WORDS = 1600
"""The greatest depth, in 32-bit words, that the kernel sums in one call. Its panels must fit the second-level cache."""
_FEW_TOKENS = 64
_MAX_NARROW_RANK = 64
# The layouts of a result, as matmul.c numbers them: in the operands' dtype, in fp32, and in fp32 and transposed.
_STORED = 0
_FLOATS = 1
_TRANSPOSED_FLOATS = 2

Term = tuple[Tensor, Tensor]
"""The left and the right side of one product in a sum of products."""


class MatmulLibraries(NamedTuple):
    """Which of `own`, `torch` and `onednn` computes each kind of large matmul. The choice changes the last bits."""

    forward: str = "own"
    input_gradient: str = "own"
    weight_gradient: str = "own"


ALL_OWN = MatmulLibraries()


def matmul(
    left: Tensor, right: Tensor, add_to: Tensor | None = None, adapter: Term | None = None, library: str = "own"
) -> Tensor:
    """Return `left @ right`, plus the product of the two matrices in `adapter`.

    If `add_to` is given, the result is added to it in place. `library` is one of the values of `MatmulLibraries`.
    """
    uses_kernel = library == "own" and _kernel_suits(left, right) and not _is_for_accelerate(left)
    if adapter and uses_kernel:
        uses_kernel = _kernel_suits(*adapter, max_depth=_MAX_DEPTH_WORDS)
    if not uses_kernel:
        if adapter:
            add_to = _library_matmul(*adapter, add_to, "torch")
        return _library_matmul(left, right, add_to, library)

    terms = [(left, right), adapter] if adapter else [(left, right)]
    depth, width = right.shape
    shape = (left.shape[0], width)
    if left.dtype == torch.float32 or depth <= 2 * _MAX_DEPTH_WORDS:
        out = empty_activations(shape, left.dtype) if add_to is None else add_to
        return _kernel_matmul(terms, out, _STORED, add=add_to is not None)
    # A deep matmul is summed in chunks. They are added up in fp32, because bf16 would round each one.
    sums = _kernel_matmul(terms, empty_activations(shape, torch.float32), _FLOATS, add=False)
    return sums.to(left.dtype) if add_to is None else add_to.add_(sums)


def linear(x: Tensor, weight: Tensor, adapter: Term | None = None, bias: Tensor | None = None) -> Tensor:
    """Return `x @ weight.T + low_rank @ lora_b.T + bias`, where `adapter` is `(low_rank, lora_b)`.

    This is for generating, and is quick even for a few tokens. In fp32 a token's result has the same bits whatever the
    number of tokens.
    """
    if len(x) == 1 and x.dtype == torch.float32:
        low_rank, lora_b = adapter or (None, None)
        rank = 0 if lora_b is None else lora_b.shape[1]
        y = x.new_empty(1, len(weight))
        call("linear_one_token", x.dtype, *weight.shape, _depth_chunk(x), rank, weight, x, lora_b, low_rank, bias, y)
        return y
    if len(x) <= _FEW_TOKENS and x.dtype == torch.float32 and _kernel_suits(weight, x.T):
        # The kernel copies its right side, and copying the weight would take longer than using it. So the two sides
        # change places, and the result is stored transposed.
        terms = [(weight, x.T)]
        if adapter:
            terms.append((adapter[1], adapter[0].T))
        y = _kernel_matmul(terms, torch.empty(len(x), len(weight)), _TRANSPOSED_FLOATS, add=False)
    else:
        y = matmul(x, weight.T, adapter=(adapter[0], adapter[1].T) if adapter else None)
    return y if bias is None else y.add_(bias)


def linear_is_only_kernels(tokens: int, dtype: torch.dtype, has_bias: bool) -> bool:
    """Return whether `linear` would compute nothing in torch for such an input, so that a `Recording` can replay it."""
    if dtype != torch.float32:
        return False
    return tokens == 1 or (tokens <= _FEW_TOKENS and has_matmul(dtype) and not has_bias)


def weight_gradient(d_y: Tensor, x: Tensor, add_to: Tensor | None = None, library: str = "own") -> Tensor:
    """Return `d_y.T @ x` in fp32, which is the gradient of a linear layer's weight. `add_to` is as for `matmul`."""
    if library == "own" and has_matmul(x.dtype):
        # The kernel's left side must be transposed in memory first, so that role goes to the narrower of the two.
        if x.shape[1] < d_y.shape[1]:
            term = (_transposed(x), d_y)
            layout = _TRANSPOSED_FLOATS
        else:
            term = (_transposed(d_y), x)
            layout = _FLOATS
        if _kernel_suits(*term):
            out = torch.empty(d_y.shape[1], x.shape[1]) if add_to is None else add_to
            return _kernel_matmul([term], out, layout, add=add_to is not None)
    return _library_matmul(d_y.T, x, add_to, library).float()


def weight_gradients(d_ys: Sequence[Tensor], x: Tensor, library: str) -> list[Tensor]:
    """Return the `weight_gradient` of each layer that has the input `x`, and transpose `x` only once for all."""
    if len(d_ys) > 1 and library == "own" and has_matmul(x.dtype):
        x_transposed = _transposed(x)
        if _kernel_suits(x_transposed, d_ys[0]):
            outs = [torch.empty(d_y.shape[1], x.shape[1]) for d_y in d_ys]
            for d_y, out in zip(d_ys, outs, strict=True):
                _kernel_matmul([(x_transposed, d_y)], out, _TRANSPOSED_FLOATS, add=False)
            return outs
    return [weight_gradient(d_y, x, library=library) for d_y in d_ys]


def lora_a_gradient(d_low_rank: Tensor, x: Tensor) -> Tensor:
    """Return `d_low_rank.T @ x` in fp32, which is the gradient of an adapter's A."""
    tokens, rank = d_low_rank.shape
    width = x.shape[1]
    if not _adapter_kernel_suits(x, rank):
        return weight_gradient(d_low_rank, x)
    out = torch.empty(rank, width)
    sizes = (tokens, rank, width, 0, rank)
    inputs = (d_low_rank.contiguous(), x.contiguous(), None)
    call("adapter_gradients", x.dtype, *sizes, 1.0, *inputs, scratch(2 * rank * width), None, out)
    return out


def lora_b_gradient(
    d_y: Tensor, scaled_b: Tensor, scale: float, low_rank: Tensor, d_low_rank: Tensor, first_column: int
) -> Tensor:
    """Return the gradient of an adapter's B in fp32, and fill in the adapter's columns of `d_low_rank`.

    `scaled_b` is B times the adapter's `scale`. `low_rank` and `d_low_rank` hold several adapters side by side, and
    this adapter's columns begin at `first_column`.
    """
    width, rank = scaled_b.shape
    tokens, all_ranks = low_rank.shape
    if not _adapter_kernel_suits(d_y, rank):
        columns = slice(first_column, first_column + rank)
        d_low_rank[:, columns] = matmul(d_y, scaled_b)
        return weight_gradient(d_y, low_rank[:, columns]).mul_(scale)
    out = torch.empty(width, rank)
    sizes = (tokens, rank, width, first_column, all_ranks)
    inputs = (low_rank, d_y, scaled_b)
    call("adapter_gradients", d_y.dtype, *sizes, float(scale), *inputs, scratch(2 * rank * width), d_low_rank, out)
    return out


def grouped_kernel_suits(matrix_shape: Sequence[int], dtype: torch.dtype) -> bool:
    """Return whether `grouped_matmul` can multiply by matrices of that shape. It sums their whole depth at once."""
    return has_matmul(dtype) and max(matrix_shape) * dtype.itemsize <= 8 * _MAX_DEPTH_WORDS


def grouped_matmul(ends: Tensor, *terms: Term) -> Tensor:
    """Multiply each group of rows by its own matrix, and return the sum of that over one or two terms.

    A term is `(rows, stack)`. Group n has the rows from `ends[n - 1]` up to `ends[n]`, and its matrix is `stack[n]`.
    """
    assert all(_kernel_suits(rows, stack[0]) for rows, stack in terms)
    rows, first_stack = terms[0]
    _, last_stack = terms[-1]
    width = first_stack.shape[2]
    out = empty_activations((len(rows), width), rows.dtype)
    group_strides = (first_stack.stride(0), last_stack.stride(0))
    call("grouped_matmul", rows.dtype, len(ends), ends, width, out, *_term_arguments(terms), *group_strides)
    return out


def grouped_gradient(ends: Tensor, x: Tensor, d_y: Tensor) -> Tensor:
    """Return a stack with `x.T @ d_y` in fp32 for each group of rows. Every group must have an even number of rows."""
    if d_y.shape[1] < x.shape[1]:
        left, right = _transposed(d_y), x
        layout = _TRANSPOSED_FLOATS
    else:
        left, right = _transposed(x), d_y
        layout = _FLOATS
    out = torch.zeros(len(ends), x.shape[1], d_y.shape[1])
    sizes = (_MAX_DEPTH_WORDS, len(left), right.shape[1])
    call("grouped_gradient", x.dtype, len(ends), ends, *sizes, layout, out, left, len(x), right)
    return out


def _library_matmul(left: Tensor, right: Tensor, add_to: Tensor | None, library: str) -> Tensor:
    """Return `left @ right`, added in place to any `add_to`: by oneDNN if it is asked for and present, or by torch."""
    if library == "onednn" and torch.backends.mkldnn.is_available():
        product = torch.ops.mkldnn._linear_pointwise(left, right.T, None, "none", [], "")
    elif add_to is not None and add_to.dtype == left.dtype:
        return add_to.addmm_(left, right)
    else:
        product = left @ right
    return product if add_to is None else add_to.add_(product)


def _kernel_matmul(terms: list[Term], out: Tensor, layout: int, add: bool) -> Tensor:
    """Write the sum of one or two terms to `out`, or add it there, with our kernel. Return `out`.

    A deep first term takes one call for each chunk of its depth. The second term goes with the first call.
    """
    left, right = terms[0]
    rows, depth = left.shape
    chunk = _depth_chunk(left)
    if chunk >= depth:
        call("matmul", left.dtype, rows, right.shape[1], layout, add, out, *_term_arguments(terms))
        return out
    for start in range(0, depth, chunk):
        chunk_terms = [(left[:, start : start + chunk], right[start : start + chunk])]
        if start == 0:
            chunk_terms += terms[1:]
        call("matmul", left.dtype, rows, right.shape[1], layout, add or start > 0, out, *_term_arguments(chunk_terms))
    return out


def _term_arguments(terms: Sequence[Term]) -> list[int]:
    """Return the twelve arguments that matmul.c calls TWO_TERMS. Those of a missing second term are zero."""
    arguments: list[int] = []
    for left, right in terms:
        arguments += (left.data_ptr(), right.data_ptr(), left.shape[1], left.stride(0), *right.stride()[-2:])
    return arguments + [0] * (12 - len(arguments))


def _depth_chunk(left: Tensor) -> int:
    """Return how much of a matmul's depth the kernel sums in one call. Chunks are about equal, and multiples of 32."""
    depth = left.shape[1]
    limit = 4 * _MAX_DEPTH_WORDS // left.itemsize
    if depth > limit and left.dtype == torch.bfloat16:
        limit = 2048  # A shallower chunk lets more panels share each copy of the left side.
    chunks = math.ceil(depth / limit)
    return math.ceil(depth / (32 * chunks)) * 32


def _transposed(matrix: Tensor) -> Tensor:
    """Return the transpose of a matrix in contiguous memory, by our kernel if its sizes allow."""
    rows, columns = matrix.shape
    if not (matrix.is_contiguous() and rows >= 32 and rows % 2 == 0 and columns % 16 == 0):
        return matrix.T.contiguous()
    out = matrix.new_empty(columns, rows)
    call("transpose", matrix.dtype, rows, columns, matrix, out)
    return out


def _is_for_accelerate(left: Tensor) -> bool:
    """Return whether torch would give this matmul to the matrix unit of Apple's processors, which NEON cannot match."""
    return len(left) > _FEW_TOKENS and left.dtype == torch.float32 and _is_apple_silicon()


@cache
def _is_apple_silicon() -> bool:
    return machine.is_macos() and machine.is_arm64()


def _kernel_suits(left: Tensor, right: Tensor, max_depth: float = math.inf) -> bool:
    """Return whether our kernel can compute `left @ right` on this processor, as the two lie in memory."""
    depth = left.shape[1]
    row_stride, column_stride = left.stride()
    assert left.dtype == right.dtype and depth == right.shape[0]
    if not has_matmul(left.dtype) or not 0 < depth <= max_depth:
        return False
    # In bf16 the kernel reads the left side two numbers at a time, so each of its rows must be whole 32-bit words.
    if left.dtype != torch.float32 and (depth % 2 or row_stride % 2 or left.storage_offset() % 2):
        return False
    return column_stride == 1 and 1 in right.stride()


def _adapter_kernel_suits(wide: Tensor, rank: int) -> bool:
    """Return whether adapters.c can compute a gradient for an adapter of that rank from this input or output."""
    tokens, width = wide.shape
    return rank <= _MAX_NARROW_RANK and tokens % 8 == 0 and width % 16 == 0 and rank % 4 == 0
