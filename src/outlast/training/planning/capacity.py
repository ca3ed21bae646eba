"""What fits the machine, before any rank has started: the choices that a run would make, and its longest example."""

from bisect import bisect_left
from dataclasses import dataclass
from typing import Any

import torch

from outlast.data.tokenize.source import row_lengths
from outlast.data.training_data import prepare_data
from outlast.devices.hardware import USABLE_SHARE, available_memory, choose_precision
from outlast.job.resolved import ModelJob, TrainingJob
from outlast.models.sizes import ModelSizes
from outlast.training.objectives import data_spec
from outlast.training.planning.execution import ExecutionPlan, choose_execution_plan

_NODE_GPUS = 8


@dataclass(frozen=True)
class Machine:
    gpus: int
    ranks: int
    local_ranks: int
    precision: str
    free_bytes: int

    @classmethod
    def for_job(cls, job: ModelJob, gpu_bytes: int | None = None) -> "Machine":
        """This one, or one with GPUs of that size."""
        compute = job.compute
        gpus = 1 if gpu_bytes else torch.cuda.device_count() * torch.cuda.is_available()
        device = "cuda" if gpus else "cpu"
        ranks = compute.nodes * max(compute.gpus_per_node or gpus, 1) if compute.ranks == "auto" else compute.ranks
        local_ranks = min(-(-ranks // compute.nodes), compute.gpus_per_node or (_NODE_GPUS if gpu_bytes else ranks))
        # Every GPU that is still made has bf16.
        is_bf16 = gpu_bytes and job.train.precision == "auto"
        precision = "bf16" if is_bf16 else choose_precision(job.train.precision, device)
        return cls(gpus, ranks, local_ranks, precision, gpu_bytes or available_memory(device))

    @property
    def device(self) -> str:
        return "cuda" if self.gpus else "cpu"

    def tuning(self, job: TrainingJob, sizes: ModelSizes, longest: int) -> ExecutionPlan:
        place = (self.precision, self.device, self.ranks, self.local_ranks, self.free_bytes)
        return choose_execution_plan(job, sizes, longest, *place)

    def needed_bytes(self, tuning: ExecutionPlan) -> int:
        return tuning.expected_memory * (1 if self.gpus else self.local_ranks)

    def holds(self, tuning: ExecutionPlan) -> bool:
        return self.needed_bytes(tuning) <= self.free_bytes * USABLE_SHARE


def with_lengths(job: ModelJob, tokenizer: Any, sizes: ModelSizes, context: float) -> ModelJob:
    """With no `data.seq_len`, one that fits the longest conversation. Running text keeps its usual windows."""
    if job.data.seq_len:
        return job
    usual = int(min(context, job.data.window or (2048 if job.model.pretrained else 512)))
    job = job.changed(data={"seq_len": usual})
    if not job.trains:
        return job
    spec = data_spec(job)
    train, files = prepare_data(spec, tokenizer)
    conversations = [each for each in train + files if each.kind != "text"]
    sides = 2 if spec.pairs and any(each.kind == "preference" for each in conversations) else 1
    generated = job.train.max_new_tokens if job.train.rewards else 0
    longest = max((int(row_lengths(each, sides == 2).max()) for each in conversations), default=0)
    lengths = range(usual + 1, int(min(longest, context - generated)) + 1)
    if not lengths:
        return job

    machine = Machine.for_job(job)
    smallest = TrainingJob.of(job.changed(train={"batch_size": job.train.batch_size or 1}))

    def is_too_long(length: int) -> bool:
        return not machine.holds(machine.tuning(smallest, sizes, sides * length + generated))

    # Where the ranks will have GPUs that cannot be seen from here, only the context limits the length.
    is_known = bool(machine.gpus) or not job.compute.asks_for_gpus
    fitting = bisect_left(lengths, True, key=is_too_long) if is_known and is_too_long(lengths[-1]) else len(lengths)
    return job.changed(data={"seq_len": usual + fitting, "window": usual}) if fitting else job
