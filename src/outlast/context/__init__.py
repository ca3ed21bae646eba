"""What a training loop sees of its run: `Context`, and the `Checkpoint` that it resumes from.

Begin with `context`, the public interface, and `stepper`, which does its work at each step and at each save. Ranks
decide together through `agreement` and `peers`. `saver` and `reporter` write in the background, and `watchdog` ends a
rank that hangs. The classes here are public through `outlast`; the modules are private.
"""

from outlast.checkpoint.trees import PerRank
from outlast.context.checkpoint import Checkpoint, open_checkpoint
from outlast.context.context import Context
from outlast.context.payload import Location

__all__ = ["Checkpoint", "Context", "Location", "PerRank", "open_checkpoint"]
