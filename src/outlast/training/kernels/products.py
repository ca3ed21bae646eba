"""Matrix products, by the fastest routine for their type."""

import torch
from torch import Tensor


def product(left: Tensor, right: Tensor, onto: Tensor | None = None) -> Tensor:
    """`left @ right`, added to `onto` if given, which may be overwritten. Not differentiable."""
    if left.dtype == torch.float32 and left.is_cpu and left.is_contiguous() and _is_large(left, right):
        # torch gives fp32 products to MKL, which on AMD processors reaches two thirds of oneDNN's rate.
        if onto is None:
            return torch.ops.mkldnn._linear_pointwise(left, right.T, None, "none", [], "")
        return torch.ops.mkldnn._linear_pointwise.binary(left, onto, right.T, None, "add")
    return left @ right if onto is None else onto.addmm_(left, right)


def _is_large(left: Tensor, right: Tensor) -> bool:
    return min(*left.shape, right.shape[1]) >= 64 and torch.backends.mkldnn.is_available()
