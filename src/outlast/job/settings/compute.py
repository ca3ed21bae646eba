"""The `compute` section: where a job runs, and on what. Each launcher adds its own keys in a class of its own."""

import re
from typing import Annotated, Literal, Self

from pydantic import (
    ConfigDict,
    JsonValue,
    NonNegativeInt,
    PositiveInt,
    StringConstraints,
    field_validator,
    model_validator,
)

from outlast.errors import InputError
from outlast.job.durations import Duration, Time
from outlast.job.settings.section import Section

Variable = Annotated[str, StringConstraints(pattern=r"^[A-Za-z_][A-Za-z0-9_]*$")]
_SBATCH_GPU_ARGUMENT = re.compile(r"-G|--gpus|--gres=(\S*,)?gpu|gpu:")
_POWERS_OF_PREFIXES = {"M": 2, "G": 3, "T": 4}


class Resources(Section):
    """The settings that every launcher reads."""

    model_config = ConfigDict(coerce_numbers_to_str=True)

    launcher: Literal["local", "slurm", "ray", "kubernetes", "modal", "platform"] = "local"
    """The launcher that starts the ranks. Use `platform` under torchrun or any tool that starts one process a rank."""
    ranks: PositiveInt | Literal["auto"] = "auto"
    """The number of training processes over all nodes. `auto` is one for each GPU, or one a node without GPUs."""
    parallelism: Literal["auto", "ddp", "fsdp", "hsdp"] = "auto"
    """How ranks share the model. `ddp` keeps all of it on each rank, `fsdp` shards it over all ranks, and `hsdp` shards
    it within groups of `shard_ranks`. `auto` uses `ddp` if the model fits, and otherwise shards it."""
    shard_ranks: PositiveInt | None = None
    """Under `hsdp`, the number of ranks that share one copy of the model. The default is the ranks of one node."""
    nodes: PositiveInt = 1
    """The number of machines to spread the ranks over. If it is left at 1, Ray uses as few as can hold the ranks."""
    gpus_per_node: NonNegativeInt | None = None
    """The number of GPUs to ask for on each machine."""
    threads: PositiveInt | None = None
    """The number of CPU threads for each rank. The default is `OMP_NUM_THREADS`, or the rank's share of the cores."""
    max_failures: NonNegativeInt = 3
    """How many times one `outlast run` restarts after a failure. A preemption never counts, and a killed process counts
    only until the next checkpoint is committed."""
    hang_timeout: Time = Duration(600, "seconds")
    """Training is restarted from its last checkpoint when no step ends for this long."""
    setup_timeout: Time = Duration(3600, "seconds")
    """The longest time that a rank may take to reach its first step."""
    eval_backlog: PositiveInt = 4
    """Training waits before a save while this many checkpoints still have evals to run."""
    score_on: Literal["auto", "ranks", "workers"] = "auto"
    """Who runs the built-in evals during training. With `auto`, the ranks do so
    [between steps](guarantees.md#scoring-between-steps) if no worker fits beside them."""
    env: dict[Variable, str] = {}
    """Environment variables to set for training, evals and exports. They are recorded in the run."""
    secrets: list[Variable] = []
    """The names of environment variables to pass on. Their values are never recorded, and are masked in logs."""

    @property
    def asks_for_gpus(self) -> bool:
        return bool(self.gpus_per_node)

    @property
    def gpus_ordered(self) -> int:
        """The number of GPUs that each node of a scheduler's job must have, or 0 if that is not known."""
        return self.gpus_per_node or 0

    @property
    def ranks_per_node(self) -> int:
        """The number of ranks on the fullest node of a scheduler's job."""
        if self.ranks == "auto":
            return self.gpus_per_node or 1
        return (self.ranks + self.nodes - 1) // self.nodes

    @model_validator(mode="after")
    def _check_gpu_for_each_rank(self) -> Self:
        gpus = self.nodes * (self.gpus_per_node or 0)
        if self.launcher in ("slurm", "kubernetes", "modal") and self.ranks != "auto" and 0 < gpus < self.ranks:
            raise InputError(f"{self.ranks} ranks need a GPU each, and compute asks for {gpus}", "compute.ranks")
        return self

    @model_validator(mode="after")
    def _check_ranks_divide(self) -> Self:
        if self.ranks != "auto" and self.ranks < self.nodes:
            raise InputError(f"{self.ranks} ranks cannot fill compute.nodes, which is {self.nodes}", "compute.ranks")
        if self.shard_ranks and self.ranks != "auto" and self.ranks % self.shard_ranks:
            raise InputError(
                f"{self.ranks} ranks do not divide into groups of {self.shard_ranks}", "compute.shard_ranks"
            )
        return self


class Slurm(Resources):
    """The settings of the `slurm` launcher."""

    partition: str | None = None
    """The Slurm partition to submit to."""
    account: str | None = None
    """The Slurm account to charge."""
    qos: str | None = None
    """The Slurm quality of service to ask for."""
    time_limit: Time | None = None
    """The length of one Slurm allocation. A run that needs longer continues in another allocation."""
    sbatch: list[str] = []
    """Further arguments for Slurm's `sbatch`, such as `--mem=200G`. They override what the other keys ask for."""

    @property
    def asks_for_gpus(self) -> bool:
        return super().asks_for_gpus or self._sbatch_asks_for_gpus

    @property
    def gpus_ordered(self) -> int:
        return 0 if self._sbatch_asks_for_gpus else super().gpus_ordered

    @property
    def _sbatch_asks_for_gpus(self) -> bool:
        return self.launcher == "slurm" and any(_SBATCH_GPU_ARGUMENT.match(argument) for argument in self.sbatch)


class Ray(Resources):
    """The settings of the `ray` launcher."""

    min_ranks: PositiveInt | None = None
    """On Ray, the fewest ranks with which training goes on when a node is lost."""
    address: str | None = None
    """The address of the Ray cluster. The default is `RAY_ADDRESS`, or else the cluster on this machine."""

    @model_validator(mode="after")
    def _check_ray_settings(self) -> Self:
        if self.address == "local":
            raise InputError("compute.address must name a cluster that is running, as HOST:PORT", "compute.address")
        if self.ranks != "auto" and (self.min_ranks or 0) > self.ranks:
            raise InputError(f"compute.min_ranks is more than the {self.ranks} ranks", "compute.min_ranks")
        return self


class Container(Resources):
    """The settings that the launchers which run containers share."""

    image: str | None = None
    """On Kubernetes and Modal, a container image that has outlast installed. Without one, Modal builds an image."""
    image_secret: Annotated[str, StringConstraints(pattern=r"^[A-Za-z0-9_.-]+$")] | None = None
    """For a private image, the name of the Kubernetes or Modal Secret that holds its registry's credentials."""
    memory: Annotated[str, StringConstraints(pattern=r"^\d{1,6}(\.\d{1,3})? ?[MGT]i?B?$")] | None = None
    """On Kubernetes and Modal, the main memory to ask for on each machine, such as `64Gi` or `200GB`."""

    @property
    def memory_bytes(self) -> int | None:
        """The `memory` setting in bytes, or None if it is not set."""
        match = re.match(r"([\d.]+) ?([MGT])(i?)", self.memory or "")
        if not match:
            return None
        number, prefix, binary_mark = match.groups()
        base = 1024 if binary_mark else 1000
        return int(float(number) * base ** _POWERS_OF_PREFIXES[prefix])


class Kubernetes(Container):
    """The settings of the `kubernetes` launcher."""

    context: str | None = None
    """The context of your kubeconfig to use. The default is the current one."""
    namespace: str | None = None
    """The Kubernetes namespace to run in. The default is that of the context."""
    queue: str | None = None
    """On Kubernetes, the Kueue LocalQueue to submit to, which starts all pods together."""
    volumes: dict[Annotated[str, StringConstraints(pattern="^/.")], str] = {}
    """Kubernetes PersistentVolumeClaims to mount, each under its path, as in `{/shared: team-disk}`."""
    pod: dict[str, JsonValue] = {}
    """A patch for the Kubernetes pod template, with `metadata` and `spec`. The job's container is named `outlast`."""

    @model_validator(mode="after")
    def _check_kubernetes_settings(self) -> Self:
        if self.launcher == "kubernetes" and not self.image:
            raise InputError("Kubernetes needs compute.image, an image that has outlast", "compute.launcher")
        if unknown := self.pod.keys() - {"metadata", "spec"}:
            raise InputError(f"compute.pod has metadata and spec. Put {min(unknown)} under one of them", "compute.pod")
        return self


class Modal(Container):
    """The settings of the `modal` launcher."""

    gpu: Annotated[str, StringConstraints(pattern=r"^[\w!+-]+$")] | None = None
    """On Modal, the kind of GPU, such as `H100`. The job gets `gpus_per_node` of them, or else one for each rank."""

    @property
    def asks_for_gpus(self) -> bool:
        return super().asks_for_gpus or bool(self.gpu and self.launcher == "modal")

    @property
    def gpus_ordered(self) -> int:
        if self.gpu and self.launcher == "modal" and self.gpus_per_node is None:
            return self.ranks_per_node
        return super().gpus_ordered

    @field_validator("gpu", mode="before")
    @classmethod
    def _refuse_count_in_gpu(cls, gpu: object) -> object:
        if match := re.fullmatch(r"(\w+):(\d+)", str(gpu)):
            raise InputError(f"give the count apart: gpu: {match[1]} and gpus_per_node: {match[2]}", "compute.gpu")
        return gpu

    @model_validator(mode="after")
    def _check_modal_settings(self) -> Self:
        if self.launcher == "modal" and self.nodes > 1:
            raise InputError("a job on Modal has one machine. Raise compute.gpus_per_node instead", "compute.nodes")
        if self.launcher == "modal" and self.gpus_per_node and not self.gpu:
            raise InputError("say which GPUs, as in compute.gpu: H100", "compute.gpus_per_node")
        return self


class Compute(Modal, Kubernetes, Ray, Slurm):
    """The whole `compute` section. It takes every launcher's keys, so that one override moves a job to another."""
