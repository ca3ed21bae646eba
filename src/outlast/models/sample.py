"""What a forward pass takes."""

from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True, eq=False)
class Sample:
    tokens: np.ndarray
    loss_mask: np.ndarray
    """Whether token i is predicted from those before it. Never the first."""
