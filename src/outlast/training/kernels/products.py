"""Matrix products."""

from torch import Tensor


def product(left: Tensor, right: Tensor) -> Tensor:
    return left @ right
