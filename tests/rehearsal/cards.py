"""The GPUs that can be rehearsed."""

from typing import NamedTuple

CONTEXT_BYTES = 500 * 10**6
"""What the driver and its libraries are taken to hold in each process, beside torch's tensors."""


class Card(NamedTuple):
    capability: tuple[int, int]
    memory: int
    """About the total that CUDA reports, which is less than the data sheet's."""


CARDS = {
    "T4": Card((7, 5), 15_600 * 10**6),
    "4090": Card((8, 9), 25_200 * 10**6),
    "H100": Card((9, 0), 85_000 * 10**6),
}
