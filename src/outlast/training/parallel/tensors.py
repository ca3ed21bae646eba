"""Looking at a tensor that may be sharded over ranks: its local part, and a checksum of its bits."""

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor


def local_part(tensor: Tensor) -> Tensor:
    """Return this rank's shard of a sharded tensor, and any other tensor as it is."""
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


def checksum(tensor: Tensor) -> Tensor:
    """Return the sum of the tensor's bit patterns, as a 32-bit integer that wraps round.

    Any one flipped bit changes this sum, and the order of adding does not.
    """
    integer_type = torch.int32 if tensor.element_size() == 4 else torch.int16
    return tensor.detach().reshape(-1).view(integer_type).sum(dtype=torch.int32)
