"""Makes the hardware err once: on the path of a job's processes, it flips a bit of one rank's gradient.

FAULT is `rank,step,file`. The file is made when the fault has happened.
"""

import os
import sys
from pathlib import Path

if any("outlast.workers" in word for word in sys.orig_argv):
    import torch

    from outlast.training.learner import Learner

    rank, step, done = os.environ["FAULT"].split(",")
    sound = Learner.step

    def flipped(gradient):
        Path(done).touch()
        values = gradient.clone(memory_format=torch.contiguous_format).view(-1)
        values.view(torch.int32)[values.abs().argmax()] ^= 1 << 30
        return values.view_as(gradient)

    def faulty(self, number, *arguments):
        if (os.environ["RANK"], number) == (rank, int(step)) and not Path(done).exists():
            norm = self.strategy.model.model.norm
            compute_loss = self.objective.compute_loss

            def compute_loss_with_a_fault(*given):
                # Here a sharded model's weight is whole.
                if not Path(done).exists():
                    hook = norm.weight.register_hook(lambda gradient: (hook.remove(), flipped(gradient))[1])
                return compute_loss(*given)

            self.objective.compute_loss = compute_loss_with_a_fault
        return sound(self, number, *arguments)

    Learner.step = faulty
