"""What every type of eval is: the inputs that it is prepared from, and `PreparedEval`, which scores a model."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import xxhash
from transformers import PretrainedConfig, PreTrainedModel, PreTrainedTokenizerBase

from outlast.devices.base import Device
from outlast.grading.results import EvalResult
from outlast.job.directions import Mode
from outlast.job.resolved import DataSpec, ModelSpec


class Scorer(Protocol):
    """The job's training objective, bound to some examples. `training/` provides it to the `loss` eval."""

    @property
    def metrics(self) -> tuple[str, ...]:
        """The names of the values that `score` gives for each example."""

    @property
    def lower_is_better(self) -> tuple[str, ...]:
        """The names of the metrics for which a lower value is better."""

    @property
    def log_perplexity(self) -> str | None:
        """The name of the metric whose exponential is perplexity, or None."""

    def before_loading(self, precision: str, device: Any, /) -> None:
        """Do the work that needs another model, such as a reference's, before the scored model takes the memory."""

    def score(self, model: PreTrainedModel, backend: str, batch_size: int | None, /) -> list[dict[str, float]]:
        """Return each example's sum for every metric, and its `weight`. A metric's mean is total over total weight."""


@dataclass(frozen=True)
class EvalInputs:
    """What an eval may need to know about its job and the job's model, apart from the weights."""

    model: ModelSpec
    """The model that the job starts from."""
    data: DataSpec
    tokenizer: PreTrainedTokenizerBase
    config: PretrainedConfig
    scorer: Callable[[Any], Scorer]
    """Makes the `Scorer` for a sequence of examples."""
    workdir: str | None
    places: dict[str, str]
    """The file and line of each of the job's settings, for error messages."""


class PreparedEval(ABC):
    """An eval whose settings and files have been read and checked, so that it is ready to score models.

    A type of eval is constructed as `Type(spec, inputs, key, snapshot)`, and raises InputError for any mistake. `key`
    is the eval's setting in the job. Given an earlier `snapshot()`, it takes its rows from that and not from files.
    """

    metrics: list[str]
    """The names that `score` will report. A name that ends in `/*` stands for any name below it."""
    digest: str
    """A hash of the content that is scored. Stored results are keyed by it, so its recipe must never change."""
    files: list[str]
    """The files that the content comes from."""
    warnings: Sequence[str] = ()
    modes: Mapping[str, Mode] = {}
    """Whether higher or lower is better, for each metric whose name may not tell."""

    @abstractmethod
    def score(self, model: PreTrainedModel, backend: str) -> EvalResult:
        """Score a model that is in eval mode. `backend` names the kernels that its forward pass may use."""

    def score_start(self, model: PreTrainedModel, backend: str) -> EvalResult:
        """Score the job's starting model. An eval may add what that model needs for a fair chance."""
        return self.score(model, backend)

    def check_job_rows(self) -> list[str]:
        """Check, once before training, that the job's rows suit the eval. Raises InputError, or returns warnings."""
        return []

    def snapshot(self) -> Any:
        """Return what was read, as JSON from which the same eval can be prepared without its files, or None."""
        return None

    def before_loading(self, precision: str, device: Device) -> None:
        """Do any work that needs another model, which should not be in memory together with the scored model."""
        return None


def digest_of(value: object) -> str:
    """Return a hash of a value's `repr`, in which a list differs from a tuple, 0 from 0.0, and class names count."""
    return xxhash.xxh3_128_hexdigest(ascii(value).encode())
