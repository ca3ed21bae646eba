"""What a forward pass takes."""

from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True, eq=False)
class Row:
    tokens: np.ndarray
    learned: np.ndarray
    """Whether token i is predicted from those before it. Never the first."""
