"""What an eval is prepared with, what it is once its files are read, and what it returns."""

import math
import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

import xxhash

from outlast.job.directions import Mode
from outlast.job.resolved import DataSpec


class Scorer(Protocol):
    """The job's objective on some examples, which the `loss` eval is handed."""

    metrics: tuple[str, ...]
    lower_is_better: tuple[str, ...]
    log_perplexity: str | None

    def before_loading(self, precision: str, device: Any) -> None: ...

    def score(self, model: Any, kernels: str, batch_size: int | None) -> list[dict[str, float]]:
        """For each example its sums. A metric's mean is its total over the total of "weight"."""


@dataclass(frozen=True)
class Inputs:
    data: DataSpec
    tokenizer: Any
    config: Any
    scorer: Callable[[Any], Scorer]
    workdir: str | None
    places: dict[str, str]


@dataclass
class Scored:
    metrics: dict[str, float] = field(default_factory=dict)
    spread: dict[str, dict[str, Any]] = field(default_factory=dict)
    """For each metric its `rows` and `stderr` (None for one row), and `lower_is_better` where that is so."""
    rows: list[dict[str, Any]] = field(default_factory=list)
    """Each row's prediction, under an `id` that is the same for every model."""
    notes: list[str] = field(default_factory=list)

    def add(self, metric: str, value: float, rows: int, stderr: float | None, lower_is_better: bool = False) -> None:
        self.metrics[metric] = value
        self.spread[metric] = {"rows": rows, "stderr": stderr if stderr is None or math.isfinite(stderr) else None}
        if lower_is_better:
            self.spread[metric]["lower_is_better"] = True

    def add_mean(self, metric: str, values: Sequence[float], lower_is_better: bool = False) -> None:
        stderr = ratio_stderr(values, [1] * len(values))
        self.add(metric, statistics.fmean(values), len(values), stderr, lower_is_better)

    def include(self, prefix: str, part: "Scored") -> None:
        self.metrics |= {f"{prefix}/{metric}": value for metric, value in part.metrics.items()}
        self.spread |= {f"{prefix}/{metric}": spread for metric, spread in part.spread.items()}
        self.rows += [row | {"id": f"{prefix}/{row['id']}"} for row in part.rows]
        self.notes += [f"{prefix}: {note}" for note in part.notes]


@dataclass(frozen=True)
class Prepared:
    """An eval whose settings and files have been checked. One reading serves the check and the scoring."""

    metrics: list[str]
    """What `score` will report. A name that ends in `/*` stands for any below it."""
    digest: str
    """A hash of the content that is scored."""
    warnings: list[str]
    score: Callable[[Any, str], Scored]
    """Takes a transformers model in eval mode, and the kernel path that it may take."""
    files: list[str]
    """Where that content comes from."""
    to_keep: Callable[[], Any] = field(default=lambda: None)
    """What was read, as JSON, from which the same eval can be prepared without its files; or None."""
    before_loading: Callable[[str, Any], object] | None = None
    """Takes the precision and device, for work that needs another model and should not share memory with this one."""
    modes: dict[str, Mode] = field(default_factory=dict)
    """The direction of each metric whose name may not tell it."""


def ratio_stderr(sums: Sequence[float], weights: Sequence[float]) -> float | None:
    """The standard error of sum(sums) / sum(weights). Rows are the sample: the tokens of one are not independent."""
    count, weight = len(sums), sum(weights)
    if count < 2:
        return None
    mean = sum(sums) / weight
    residuals = [total - mean * share for total, share in zip(sums, weights, strict=True)]
    return math.hypot(*residuals) * math.sqrt(count / (count - 1)) / weight


def digest_of(value: Any) -> str:
    return xxhash.xxh3_128_hexdigest(ascii(value).encode())
