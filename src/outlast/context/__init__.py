"""What a training loop sees. The names here are public, through `outlast`; the modules are private."""

from outlast.context.checkpoint import Checkpoint
from outlast.context.context import Context
from outlast.context.saving import Location
from outlast.context.trees import PerRank

__all__ = ["Checkpoint", "Context", "Location", "PerRank"]
