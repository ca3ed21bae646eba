"""Choosing how a run uses its hardware: its parallelism, its micro-batch, and whether it recomputes activations."""

import math
from dataclasses import asdict, dataclass

from transformers import PretrainedConfig

from outlast.devices.gpus import ANY_GPU
from outlast.devices.hardware import CPU, DTYPES, USABLE_SHARE, hardware_of
from outlast.inference.batch_memory import GenerationCosts, generation_budget
from outlast.job.resolved import TrainingJob
from outlast.job.settings.compute import Resources
from outlast.kernels.backends import Backend, BackendChoice
from outlast.models.configs import read_stored_config
from outlast.models.loading.starting_model import empty_model
from outlast.models.sizes import ModelSizes
from outlast.runs.journal.metadata import EXACT_RESUME_FACTS
from outlast.storage.records import Json, Message
from outlast.training.objectives import frozen_models, objective_of
from outlast.training.parallel.sharded import Sharding
from outlast.training.planning import memory


@dataclass(frozen=True)
class ExecutionPlan(Message):
    """How a run uses its hardware. The run records each field as a fact, because another choice gives other bits."""

    precision: str
    micro_batch_tokens: int
    activation_checkpointing: bool
    kernels: str
    """The name of the backend."""
    expected_memory: int = 0
    """One rank's peak on its device, in bytes."""
    evals_fit: bool = True
    """Whether a process that scores checkpoints fits beside the ranks."""
    scoring_memory: int = 0
    """The peak of a process that scores checkpoints, in bytes."""
    rollout_memory: int = 0
    """The bytes that a rank generates a batch of its answers in, or 0 if the objective samples none."""
    pinned_memory: int = 0
    """The bytes of main memory that one rank on a GPU locks, to write checkpoints from."""
    parallelism: str = "ddp"
    shard_ranks: int = 1
    """How many ranks share one copy of the model. This field and the next two are those of `Sharding`."""
    mixed_precision: bool = False
    reduces_once: bool = False
    matmuls: str = ""
    """Which library computes each kind of matmul on the fused backend. With none named, our kernel computes all."""

    @property
    def exactness(self) -> Json:
        """The fields that decide the bits of a step."""
        return {name: value for name, value in asdict(self).items() if name in EXACT_RESUME_FACTS}

    @property
    def sharding(self) -> Sharding | None:
        """How the model is sharded, or None if each rank holds all of it."""
        return Sharding(self.shard_ranks, self.mixed_precision, self.reduces_once) if self.shard_ranks > 1 else None


@dataclass(frozen=True)
class RankResources:
    """The ranks of a run, and what each of them computes on."""

    precision: str
    on_gpu: bool
    ranks: int
    local_ranks: int
    """The ranks on one node."""
    free_bytes: int
    """The free memory of one GPU, or of one node if the ranks compute on its processor."""

    @property
    def ranks_per_device(self) -> int:
        """How many ranks share `free_bytes`."""
        return 1 if self.on_gpu else self.local_ranks

    @property
    def usable_bytes(self) -> float:
        """The memory that a plan may expect one rank to take."""
        return self.free_bytes * USABLE_SHARE / self.ranks_per_device


def choose_execution_plan(
    job: TrainingJob, sizes: ModelSizes, backend_choice: BackendChoice, longest_example: int, resources: RankResources
) -> ExecutionPlan:
    """Return the fastest plan that the job allows and that fits in memory, or the smallest plan if none fits.

    The model is sharded no more than it must be. `longest_example` is in tokens.
    """
    estimator = _Estimator(job, sizes, backend_choice.workload.config, longest_example, resources)
    for parallelism in _parallelisms_to_try(job, resources):
        group_ranks = shard_ranks_for(parallelism, job.compute, resources.ranks, resources.local_ranks)
        backend = backend_choice.narrowed(on_gpu=resources.on_gpu, is_sharded=group_ranks > 1).backend
        candidates = [
            estimator.plan(parallelism, group_ranks, backend, token_limit, checkpointing)
            for checkpointing in _checkpointing_to_try(job)
            for token_limit in _token_limits_to_try(job, longest_example, resources)
        ]
        fitting = [plan for plan in candidates if plan.expected_memory <= resources.usable_bytes]
        if fitting:
            return min(fitting, key=estimator.relative_time)
    return candidates[-1]


def shard_ranks_for(parallelism: str, compute: Resources, ranks: int, local_ranks: int) -> int:
    """Return how many ranks share one copy of the model. The number divides `ranks`, also after some were lost."""
    if parallelism == "hsdp":
        return math.gcd(compute.shard_ranks or local_ranks, ranks)
    return ranks if parallelism == "fsdp" else 1


def _parallelisms_to_try(job: TrainingJob, resources: RankResources) -> list[str]:
    """Return the kinds of parallelism that the job allows, from the least traffic between ranks to the least memory."""
    if resources.ranks == 1 or job.model.quantize:
        return ["ddp"]
    if job.compute.parallelism != "auto":
        return [job.compute.parallelism]
    if 1 < shard_ranks_for("hsdp", job.compute, resources.ranks, resources.local_ranks) < resources.ranks:
        return ["ddp", "hsdp", "fsdp"]
    return ["ddp", "fsdp"]


def _checkpointing_to_try(job: TrainingJob) -> list[bool]:
    """Return the values of activation checkpointing that the job allows, from the most memory to the least."""
    if job.train.activation_checkpointing == "auto":
        return [False, True]
    return [job.train.activation_checkpointing]


def _token_limits_to_try(job: TrainingJob, longest_example: int, resources: RankResources) -> list[int]:
    """Return the sizes of micro-batch that the job allows: a preferred size, halved until only one example fits."""
    if job.train.micro_batch_tokens:
        return [job.train.micro_batch_tokens]
    # Beyond these sizes, a micro-batch takes more memory and gains little. Each micro-batch adds a gradient to every
    # trained weight, so training all weights pays for a larger one. So does bf16, where a token takes half the room.
    if resources.on_gpu:
        limits = [16384]
    elif job.model.lora and resources.precision == "fp32":
        limits = [1024]
    else:
        limits = [2048]
    while limits[-1] > longest_example:
        limits.append(limits[-1] // 2)
    return limits


class _Estimator:
    """Estimates the memory and the speed of candidate plans for one job."""

    def __init__(
        self,
        job: TrainingJob,
        sizes: ModelSizes,
        config: PretrainedConfig,
        longest_example: int,
        resources: RankResources,
    ) -> None:
        self._spec = job.model_spec
        self._given_micro_batch_tokens = job.train.micro_batch_tokens
        self._sizes = sizes
        self._longest_example = longest_example
        self._resources = resources
        self._step_tokens = longest_example * math.ceil(job.train.batch_size / resources.ranks)
        """The most tokens that one rank can get in a step."""

        dtype = DTYPES[resources.precision]
        self._frozen_models = [
            empty_model(spec, read_stored_config(spec, key), dtype) for key, spec in frozen_models(job).items()
        ]
        frozen_bytes = sum(dtype.itemsize * model.num_parameters() for model in self._frozen_models)

        optimizer_values = memory.optimizer_values_per_weight(job.train, self._spec, sizes)
        self._checkpoint_bytes = memory.checkpoint_bytes(sizes, optimizer_values)
        self._state_bytes = memory.state_bytes(self._spec, sizes, resources.precision, optimizer_values) + frozen_bytes
        """What stays in memory between steps, and is divided by sharding."""
        if not resources.on_gpu:  # The buffers that checkpoints are written from then lie in the same memory.
            self._state_bytes += self._checkpoint_bytes

        hardware = hardware_of(ANY_GPU if resources.on_gpu else CPU)
        weight_bytes = sizes.parameters * dtype.itemsize
        costs = GenerationCosts.of(config, dtype.itemsize)
        budget = generation_budget(hardware, resources.free_bytes, weight_bytes)
        eval_batch = memory.eval_batch_bytes(job, sizes, costs, longest_example, hardware, budget)
        self._scoring_bytes = memory.PROCESS_BYTES + frozen_bytes + weight_bytes + eval_batch
        """What a process that scores a checkpoint takes."""

        self._rollout_bytes = 0
        """What generating takes between two steps, when no activations are held."""
        if objective_of(job).on_policy:
            # The KV cache has the precision of the weights, which is fp32 if they are trained.
            costs = GenerationCosts.of(config, dtype.itemsize if job.model.lora else memory.FP32_BYTES)
            new_tokens = job.train.max_new_tokens
            sequence_bytes = costs.sequence_bytes(max(longest_example - new_tokens, 1), new_tokens)
            answers = math.ceil(job.train.batch_size / resources.ranks) * job.train.generations
            room = resources.usable_bytes - self._replicated_peak(0)
            self._rollout_bytes = memory.rollout_bytes(sequence_bytes, answers, hardware, room)

    def plan(
        self, parallelism: str, group_ranks: int, backend: Backend, token_limit: int, checkpointing: bool
    ) -> ExecutionPlan:
        """Return the plan with these choices, and with its expected memory. `group_ranks` share a copy of the model."""
        resources = self._resources
        is_sharded = group_ranks > 1
        pass_tokens = max(self._longest_example, min(token_limit, self._step_tokens))
        activations = memory.activation_bytes(
            self._spec.changed(is_sharded=is_sharded),
            self._sizes,
            backend,
            resources.precision,
            pass_tokens,
            self._longest_example,
            checkpointing,
            resources.on_gpu,
        )
        if is_sharded:
            expected, reduces_once = self._sharded_peak(group_ranks, activations, pass_tokens < self._step_tokens)
        else:
            expected = self._replicated_peak(max(activations, self._rollout_bytes))
            reduces_once = False
        # Ranks that each hold the whole model share the writing of a checkpoint.
        writing_ranks = group_ranks if is_sharded else resources.ranks
        return ExecutionPlan(
            precision=resources.precision,
            micro_batch_tokens=self._given_micro_batch_tokens or max(token_limit, self._longest_example),
            activation_checkpointing=checkpointing,
            kernels=backend.name,
            expected_memory=expected,
            evals_fit=expected + self._scoring_bytes / resources.ranks_per_device <= resources.usable_bytes,
            scoring_memory=self._scoring_bytes,
            rollout_memory=self._rollout_bytes,
            pinned_memory=self._checkpoint_bytes // writing_ranks if resources.on_gpu else 0,
            parallelism=parallelism,
            shard_ranks=group_ranks,
            mixed_precision=is_sharded and resources.precision != "fp32",
            reduces_once=reduces_once,
        )

    def relative_time(self, plan: ExecutionPlan) -> float:
        """Return the time that a token takes under `plan`, in a unit that only serves to compare plans.

        Every pass has a fixed cost, which is counted as so many further tokens. It is higher if weights are gathered.
        """
        if not self._resources.on_gpu:
            overhead_tokens = 64
        elif plan.shard_ranks > 1:
            overhead_tokens = 2048
        else:
            overhead_tokens = 512
        # Checkpointing repeats the forward pass, which is a third of the work.
        work = 4 / 3 if plan.activation_checkpointing else 1
        return work * (1 + overhead_tokens / min(plan.micro_batch_tokens, self._step_tokens))

    def _replicated_peak(self, working_bytes: int) -> int:
        """Return the peak memory of a rank that holds the whole model, and `working_bytes` for a pass through it."""
        step_bytes = memory.replicated_step_bytes(self._sizes, self._resources.precision, working_bytes)
        return memory.PROCESS_BYTES + self._state_bytes + step_bytes

    def _sharded_peak(self, group_ranks: int, activations: int, has_several_passes: bool) -> tuple[int, bool]:
        """Return a sharded rank's peak memory, and whether it holds whole gradients to sum them only once a step.

        It does so if a step has several passes and there is room, because that saves traffic between the ranks.
        """
        gathered_frozen = sum(map(memory.gathered_frozen_bytes, self._frozen_models))
        resident = memory.PROCESS_BYTES + self._state_bytes // group_ranks + gathered_frozen
        whole_gradients = memory.gradient_bytes(self._sizes)

        def peak(late_gradients: int) -> int:
            precision = self._resources.precision
            return resident + memory.sharded_step_bytes(self._spec, self._sizes, precision, activations, late_gradients)

        first_pass = peak(late_gradients=whole_gradients // group_ranks)
        if not has_several_passes:
            return first_pass, False
        if first_pass + whole_gradients <= self._resources.usable_bytes:
            return first_pass + whole_gradients, True
        # In later passes, the shards of the gradients exist from the start.
        return peak(late_gradients=0), False
