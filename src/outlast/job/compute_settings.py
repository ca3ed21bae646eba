"""The `compute` section."""

import re
from typing import Annotated, Literal, Self

from pydantic import ConfigDict, NonNegativeInt, PositiveInt, StringConstraints, model_validator

from outlast.errors import InputError
from outlast.job.durations import Duration, Time
from outlast.job.section import Section

Variable = Annotated[str, StringConstraints(pattern=r"^[A-Za-z_][A-Za-z0-9_]*$")]


class Resources(Section):
    """What every launcher is asked for."""

    model_config = ConfigDict(coerce_numbers_to_str=True)

    launcher: Literal["local", "slurm", "ray", "platform"] = "local"
    """What starts the ranks. `platform` is for torchrun and others that start one process for each rank."""
    ranks: PositiveInt | Literal["auto"] = "auto"
    """Training processes, over all nodes. `auto` takes every GPU, or one rank a node where there are none."""
    parallelism: Literal["auto", "ddp", "fsdp", "hsdp"] = "auto"
    """`ddp` keeps the whole model on each rank, `fsdp` shards it over all, and `hsdp` over each `shard_ranks` of them.
    `auto` is `ddp` if the model fits, and else shards."""
    shard_ranks: PositiveInt | None = None
    """`hsdp`: the ranks that share one copy of the model. By default a node's."""
    nodes: PositiveInt = 1
    """Slurm and Ray: the machines to spread the ranks over. Left at 1, Ray uses as few as hold them."""
    gpus_per_node: NonNegativeInt | None = None
    """Slurm and Ray: GPUs to ask for on each."""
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
        return bool(self.gpus_per_node) or (by_hand and self.launcher == "slurm")

    @model_validator(mode="after")
    def _has_gpus(self) -> Self:
        gpus = self.nodes * (self.gpus_per_node or 0)
        if self.launcher == "slurm" and self.ranks != "auto" and 0 < gpus < self.ranks:
            raise InputError(f"{self.ranks} ranks need a GPU each, and compute asks for {gpus}", "compute.ranks")
        return self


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


class Compute(Ray, Slurm):
    """A job may hold every launcher's keys, so that one override moves it to another."""
