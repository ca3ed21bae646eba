"""Matrix products on the fused path: our own kernel where it beats torch's libraries, and theirs elsewhere."""

from functools import cache

import torch
from torch import Tensor

from outlast.training.hardware import choose_precision
from outlast.training.kernels.native import call

# The kernel's panels are at most 64 wide, and a block of them has to stay in the second-level cache.
BLOCK_WORDS = 3 * 2**15
DEEPEST_WORDS = 1600


def product(
    left: Tensor, right: Tensor, onto: Tensor | None = None, adapter: tuple[Tensor, Tensor] | None = None
) -> Tensor:
    """`left @ right`, plus the product of the two in `adapter`, added in place to `onto`. Not differentiable."""
    if _has_kernel(left.dtype) and right.shape[1] >= 32 and _is_worth_transposing(left):
        rows, left = left.T, left.new_empty(left.shape)
        call("transpose", left.dtype, *rows.shape, rows, left)
    deepest = DEEPEST_WORDS * 4 // left.itemsize
    if len(right) > deepest and left.dtype == torch.float32 and left.is_contiguous():
        # In bf16 each partial sum would be rounded.
        for start in range(0, len(right), deepest):
            part = slice(start, start + deepest)
            onto, adapter = product(left[:, part], right[part], onto, adapter), None
        assert onto is not None
        return onto
    terms = [(left, right), adapter] if adapter else [(left, right)]
    if not _has_kernel(left.dtype) or right.shape[1] < 32 or not all(_suits(*term, deepest) for term in terms):
        for term in reversed(terms):
            onto = term[0] @ term[1] if onto is None else onto.addmm_(*term)
        assert onto is not None
        return onto
    out = left.new_empty(len(left), right.shape[1]) if onto is None else onto
    room = max(BLOCK_WORDS, 64 * sum(len(b) for _, b in terms) * left.itemsize // 4)
    described = [value for a, b in terms for value in (a.data_ptr(), b.data_ptr(), len(b), a.stride(0), *b.stride())]
    scratch = torch.empty(torch.get_num_threads(), room)
    call(
        "product",
        left.dtype,
        *out.shape,
        onto is not None,
        out,
        scratch,
        room,
        *described,
        *[0] * (12 - len(described)),
    )
    return out


@cache
def _has_kernel(dtype: torch.dtype) -> bool:
    if dtype == torch.bfloat16:
        return choose_precision("auto", "cpu") == "bf16" and not torch.cpu._is_amx_tile_supported()
    return torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")


def _is_worth_transposing(left: Tensor) -> bool:
    """As a weight's gradient needs, with the tokens along its rows."""
    fits = len(left) % 16 == 0 and left.shape[1] % 2 == 0 and min(left.shape) >= 32
    return fits and left.T.is_contiguous()


def _suits(left: Tensor, right: Tensor, deepest: int) -> bool:
    assert left.dtype == right.dtype and left.shape[1] == len(right)
    in_words = left.dtype == torch.float32 or not (len(right) % 2 or left.stride(0) % 2 or left.storage_offset() % 2)
    return in_words and left.stride(1) == 1 and 1 in right.stride() and 0 < len(right) <= deepest
