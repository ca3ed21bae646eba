"""What a training loop sees. The names here are public, through `outlast`; the modules are private."""

from outlast.checkpoint.trees import PerRank
from outlast.context.checkpoint import Checkpoint, open_checkpoint
from outlast.context.context import Context
from outlast.context.saver import Location

__all__ = ["Checkpoint", "Context", "Location", "PerRank", "open_checkpoint"]
