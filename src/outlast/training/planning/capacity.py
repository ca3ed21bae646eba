"""What fits the machine, before any rank has started: the choices that a run would make, and its longest example."""

import math
from bisect import bisect_left
from dataclasses import dataclass
from typing import Self

from transformers import PreTrainedTokenizerBase

from outlast.data.sampling.training_data import prepare_data
from outlast.data.tokenize.loaded_source import row_lengths
from outlast.devices.gpus import ANY_GPU, usable_gpu_count
from outlast.devices.hardware import CPU, USABLE_SHARE, available_memory
from outlast.job.resolved import ModelJob, TrainingJob
from outlast.kernels.backends import BackendChoice
from outlast.models.sizes import ModelSizes
from outlast.training.objectives import data_spec, objective_of, training_precision
from outlast.training.planning.execution import ExecutionPlan, RankResources, choose_execution_plan

# What a node is taken to have, where only the size of its GPUs is given.
_USUAL_NODE_GPUS = 8
_PRETRAINED_WINDOW_TOKENS = 2048
_FROM_SCRATCH_WINDOW_TOKENS = 512


@dataclass(frozen=True)
class Machine:
    """The hardware that a job's ranks are expected to get."""

    gpus: int
    ranks: int
    local_ranks: int
    precision: str
    free_bytes: int
    """The free memory of one GPU, or of the machine if it has none."""

    @classmethod
    def for_job(cls, job: ModelJob, gpu_bytes: int | None = None) -> Self:
        """Describe this machine, or with `gpu_bytes` an imagined one whose GPUs have that much memory."""
        compute = job.compute
        gpus = 1 if gpu_bytes else usable_gpu_count()
        device = ANY_GPU if gpus else CPU
        default_ranks = compute.nodes * max(compute.gpus_per_node or gpus, 1)
        ranks = default_ranks if compute.ranks == "auto" else compute.ranks
        max_local_ranks = compute.gpus_per_node or (_USUAL_NODE_GPUS if gpu_bytes else ranks)
        local_ranks = min(math.ceil(ranks / compute.nodes), max_local_ranks)
        assumes_bf16 = gpu_bytes and job.train.precision == "auto"  # Every GPU that is still made has it.
        precision = "bf16" if assumes_bf16 else training_precision(job, device)
        return cls(gpus, ranks, local_ranks, precision, gpu_bytes or available_memory(device))

    @property
    def device(self) -> str:
        """torch's name for the type of device that the ranks compute on."""
        return ANY_GPU.type if self.gpus else CPU.type

    def execution_plan(
        self, job: TrainingJob, sizes: ModelSizes, backend_choice: BackendChoice, longest_example: int
    ) -> ExecutionPlan:
        """Return the plan that the job's run would choose on this machine."""
        resources = RankResources(self.precision, bool(self.gpus), self.ranks, self.local_ranks, self.free_bytes)
        return choose_execution_plan(job, sizes, backend_choice, longest_example, resources)

    def needed_bytes(self, plan: ExecutionPlan) -> int:
        """Return what `plan` takes of `free_bytes`: one rank's memory on a GPU, and else that of all local ranks."""
        return plan.expected_memory * (1 if self.gpus else self.local_ranks)

    def holds(self, plan: ExecutionPlan) -> bool:
        return self.needed_bytes(plan) <= self.free_bytes * USABLE_SHARE


def with_default_seq_len(
    job: ModelJob,
    tokenizer: PreTrainedTokenizerBase,
    sizes: ModelSizes,
    backend_choice: BackendChoice,
    context_limit: float,
) -> ModelJob:
    """Return `job` with `data.seq_len` filled in, if it has none.

    The default is the usual window of running text. If a conversation is longer, it is raised as far towards that
    length as the model's `context_limit` and this machine's memory allow, and running text keeps the usual window.
    """
    if job.data.seq_len:
        return job
    window = int(min(context_limit, job.data.window or default_window(job)))
    job = job.changed(data={"seq_len": window})
    if not job.trains:
        return job
    longest, samples_per_example = _longest_conversation(job, tokenizer)
    generated = job.train.max_new_tokens if objective_of(job).on_policy else 0
    longer_lengths = range(window + 1, int(min(longest, context_limit - generated)) + 1)
    if not longer_lengths:
        return job

    machine = Machine.for_job(job)
    smallest_job = TrainingJob.of(job.changed(train={"batch_size": job.train.batch_size or 1}))

    def is_too_long(seq_len: int) -> bool:
        example_tokens = samples_per_example * seq_len + generated
        return not machine.holds(machine.execution_plan(smallest_job, sizes, backend_choice, example_tokens))

    # Where the ranks will have GPUs that cannot be seen from here, only the context limits the length.
    is_memory_known = bool(machine.gpus) or not job.compute.asks_for_gpus
    if is_memory_known and is_too_long(longer_lengths[-1]):
        longer_lengths = longer_lengths[: bisect_left(longer_lengths, True, key=is_too_long)]
    if not longer_lengths:
        return job
    return job.changed(data={"seq_len": longer_lengths[-1], "window": window})


def default_window(job: ModelJob) -> int:
    """Return the usual window of running text, which is also the least that `data.seq_len` is by default."""
    return _PRETRAINED_WINDOW_TOKENS if job.model.pretrained else _FROM_SCRATCH_WINDOW_TOKENS


def _longest_conversation(job: ModelJob, tokenizer: PreTrainedTokenizerBase) -> tuple[int, int]:
    """Return the tokens in the longest conversation of the job's data, and how many conversations make one example."""
    spec = data_spec(job)
    train, validation, test = prepare_data(spec, tokenizer)
    sources = [source for source in train + validation + test if source.kind != "text"]
    has_pairs = spec.pairs and any(source.kind == "preference" for source in sources)
    longest = max((int(row_lengths(source, has_pairs).max()) for source in sources), default=0)
    return longest, 2 if has_pairs else 1
