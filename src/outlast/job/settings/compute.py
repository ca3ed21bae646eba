"""The `compute` section."""

import re
from typing import Annotated, Literal, Self

from pydantic import ConfigDict, JsonValue, NonNegativeInt, PositiveInt, StringConstraints, model_validator

from outlast.errors import InputError
from outlast.job.durations import Duration, Time
from outlast.job.settings.section import Section

Variable = Annotated[str, StringConstraints(pattern=r"^[A-Za-z_][A-Za-z0-9_]*$")]


class Resources(Section):
    """What every launcher is asked for."""

    model_config = ConfigDict(coerce_numbers_to_str=True)

    launcher: Literal["local", "slurm", "ray", "kubernetes", "modal", "platform"] = "local"
    """What starts the ranks. `platform` is for torchrun and others that start one process for each rank."""
    ranks: PositiveInt | Literal["auto"] = "auto"
    """Training processes, over all nodes. `auto` takes every GPU, or one rank a node where there are none."""
    parallelism: Literal["auto", "ddp", "fsdp", "hsdp"] = "auto"
    """`ddp` keeps the whole model on each rank, `fsdp` shards it over all, and `hsdp` over each `shard_ranks` of them.
    `auto` is `ddp` if the model fits, and else shards."""
    shard_ranks: PositiveInt | None = None
    """`hsdp`: the ranks that share one copy of the model. By default a node's."""
    nodes: PositiveInt = 1
    """The machines to spread the ranks over. Left at 1, Ray uses as few as hold them."""
    gpus_per_node: NonNegativeInt | None = None
    """GPUs to ask for on each machine."""
    threads: PositiveInt | None = None
    """CPU threads for each rank. By default `OMP_NUM_THREADS`, or the rank's share of the cores."""
    max_failures: NonNegativeInt = 3
    """Restarts after failures, for one `outlast run`. Preemptions never count, and kills only until the next commit."""
    hang_timeout: Time = Duration(600, "seconds")
    """An attempt is restarted when no step ends for this long."""
    setup_timeout: Time = Duration(3600, "seconds")
    """The longest that a rank may take to reach its first step."""
    eval_backlog: PositiveInt = 4
    """Ranks wait before a save while this many checkpoints still have evals to run."""
    env: dict[Variable, str] = {}
    """Environment variables for ranks and workers. They are recorded in the run."""
    secrets: list[Variable] = []
    """Names of variables to forward. Their values are never recorded, and are masked in logs."""

    @property
    def asks_for_gpus(self) -> bool:
        return bool(self.gpus_per_node)

    @property
    def ranks_per_node(self) -> int:
        """On the fullest node of a scheduler's job."""
        return (self.gpus_per_node or 1) if self.ranks == "auto" else -(-self.ranks // self.nodes)

    @model_validator(mode="after")
    def _has_gpus(self) -> Self:
        gpus = self.nodes * (self.gpus_per_node or 0)
        if self.launcher in ("slurm", "kubernetes", "modal") and self.ranks != "auto" and 0 < gpus < self.ranks:
            raise InputError(f"{self.ranks} ranks need a GPU each, and compute asks for {gpus}", "compute.ranks")
        return self

    @model_validator(mode="after")
    def _fills_nodes(self) -> Self:
        if self.ranks != "auto" and self.ranks < self.nodes:
            raise InputError(f"{self.ranks} ranks cannot fill compute.nodes, which is {self.nodes}", "compute.ranks")
        if self.shard_ranks and self.ranks != "auto" and self.ranks % self.shard_ranks:
            raise InputError(
                f"{self.ranks} ranks do not divide into groups of {self.shard_ranks}", "compute.shard_ranks"
            )
        return self


class Slurm(Resources):
    partition: str | None = None
    """Slurm: the partition."""
    account: str | None = None
    """Slurm: the account."""
    qos: str | None = None
    """Slurm: the quality of service."""
    time_limit: Time | None = None
    """Slurm: the length of one allocation. The run continues in the next."""
    sbatch: list[str] = []
    """Slurm: further arguments for `sbatch`, such as `--mem=200G`. They override what the other keys ask for."""

    @property
    def asks_for_gpus(self) -> bool:
        by_hand = any(re.match(r"-G|--gpus|--gres=(\S*,)?gpu|gpu:", argument) for argument in self.sbatch)
        return super().asks_for_gpus or (by_hand and self.launcher == "slurm")


class Ray(Resources):
    min_ranks: PositiveInt | None = None
    """Ray: go on with as few ranks as this when a node is lost."""
    address: str | None = None
    """Ray: the cluster's address. By default `RAY_ADDRESS`, or the cluster on this machine."""

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.address == "local":
            raise InputError("compute.address must name a cluster that is running, as HOST:PORT", "compute.address")
        if self.ranks != "auto" and (self.min_ranks or 0) > self.ranks:
            raise InputError(f"compute.min_ranks is more than the {self.ranks} ranks", "compute.min_ranks")
        return self


class Container(Resources):
    image: str | None = None
    """Kubernetes and Modal: a container image that has outlast. Without one, Modal builds it."""
    memory: Annotated[str, StringConstraints(pattern=r"^\d{1,6}(\.\d{1,3})? ?[MGT]i?B?$")] | None = None
    """Kubernetes and Modal: the main memory of each machine, such as `64Gi` or `200GB`."""

    @property
    def memory_bytes(self) -> int | None:
        if not (found := re.match(r"([\d.]+) ?([MGT])(i?)", self.memory or "")):
            return None
        return int(float(found[1]) * (1024 if found[3] else 1000) ** (2 + "MGT".index(found[2])))


class Kubernetes(Container):
    context: str | None = None
    """Kubernetes: the kubeconfig's context. By default the current one."""
    namespace: str | None = None
    """Kubernetes: the namespace. By default the context's."""
    queue: str | None = None
    """Kubernetes: a Kueue LocalQueue, which starts all pods together."""
    volumes: dict[Annotated[str, StringConstraints(pattern="^/.")], str] = {}
    """Kubernetes: PersistentVolumeClaims, by where to mount them, as in `{/shared: team-disk}`."""
    pod: dict[str, JsonValue] = {}
    """Kubernetes: a patch for the pods' template, with `metadata` and `spec`. Our container's name is `outlast`."""

    @model_validator(mode="after")
    def _is_complete(self) -> Self:
        if self.launcher == "kubernetes" and not self.image:
            raise InputError("Kubernetes needs compute.image, an image that has outlast", "compute.launcher")
        if unknown := self.pod.keys() - {"metadata", "spec"}:
            raise InputError(f"compute.pod has metadata and spec. Put {min(unknown)} under one of them", "compute.pod")
        return self


class Modal(Container):
    gpu: Annotated[str, StringConstraints(pattern=r"^[\w!+-]+$")] | None = None
    """Modal: the kind of GPU, such as `H100`. There are `gpus_per_node` of them, or else one for each rank."""

    @property
    def asks_for_gpus(self) -> bool:
        return super().asks_for_gpus or bool(self.gpu and self.launcher == "modal")

    @model_validator(mode="after")
    def _is_one_machine(self) -> Self:
        if self.launcher == "modal" and self.nodes > 1:
            raise InputError("a job on Modal has one machine. Raise compute.gpus_per_node instead", "compute.nodes")
        if self.launcher == "modal" and self.gpus_per_node and not self.gpu:
            raise InputError("say which GPUs, as in compute.gpu: H100", "compute.gpus_per_node")
        return self


class Compute(Modal, Kubernetes, Ray, Slurm):
    """A job may hold every launcher's keys, so that one override moves it to another."""
