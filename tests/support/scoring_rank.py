"""For OUTLAST_TEST_IN_RANK: a CPU rank whose evals between steps meet a fault, or too little memory.

SCORING_FAULT names what happens in the eval of step 2. With SCORING_IS_TIGHT the rank plans for a device that holds no
eval beside it, and has to move its tensors aside as it would from a GPU.
"""

import os
import signal
import time

import torch

from outlast.devices import offload
from outlast.runs.journal.journal import Journal
from outlast.training.planning import execution
from outlast.workers import rank_scoring

FAULTS = {
    "kill": lambda: signal.raise_signal(signal.SIGKILL),
    "preemption": lambda: signal.raise_signal(signal.SIGTERM),
    "crash": lambda: os._exit(3),
    "memory": lambda: torch.empty(1 << 50),
    "hang": lambda: time.sleep(3600),
}
lent = []


def run_eval(assignment, usual=rank_scoring.run_eval):
    (started,) = (each for each in Journal.open(assignment.store).state.running if each.path == assignment.path)
    if started.work.step == 2 and "SCORING_FAULT" in os.environ:
        FAULTS[os.environ["SCORING_FAULT"]]()
    if "SCORING_IS_TIGHT" in os.environ:
        assert lent and not any(tensor.untyped_storage().nbytes() for tensor in lent)
    return usual(assignment)


def room_for(_needed_bytes, _device, resident):
    lent[:] = offload.whole_storages(resident)
    return offload.offloaded(lent)


def plan(self, *arguments, usual=execution._Estimator.plan):
    return execution.ExecutionPlan(**vars(usual(self, *arguments)) | {"evals_fit": False})


rank_scoring.run_eval = run_eval
if "SCORING_IS_TIGHT" in os.environ:
    rank_scoring._room_for = room_for
    execution._Estimator.plan = plan
