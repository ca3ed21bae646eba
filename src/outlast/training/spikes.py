"""`train.on_spike: replay`: telling whether the hardware or the data made a spike, by taking the same steps again.

A spike is a step whose loss or gradient norm is far above those of the steps before. The guard answers it in turn:

1. It goes back to the last checkpoint, and replays the steps. If they give other bits, the hardware erred.
2. If the spike returns, it skips that step, and any spikes that follow at once.
3. If `MAX_SKIPS_IN_A_ROW` steps were skipped and the next is a spike too, an earlier update has harmed the weights. It
   goes back once more, and skips some steps before them as well.
4. If that does not help, or the run has had `MAX_REPLAYS`, it accepts the spike and trains through it.

Every rank sees the same gathered values and facts, so all decide alike. Each decision is recorded as a fact of the run,
and holds whenever its steps are taken again.
"""

import math
import socket
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, NoReturn, TypedDict

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from outlast.context import Context
from outlast.data.inspect.report import place_of
from outlast.data.sampling.training_data import TrainingData
from outlast.devices.reproducibility import are_kernels_repeatable
from outlast.job.resolved import PlannedTrain
from outlast.runs.journal.metadata import EXACT_RESUME_FACTS, SPIKE_PREFIX, SPIKE_REPLAY
from outlast.storage.records import Json
from outlast.text import counted
from outlast.training.objectives.base import Metrics
from outlast.training.parallel.strategies import ParallelStrategy
from outlast.training.parallel.tensors import checksum
from outlast.training.warning_log import WarningLog

MAX_REPLAYS = 10
MAX_SKIPS_IN_A_ROW = 5
LOOK_BACK_STEPS = 10

_HISTORY_STEPS = 32
_MIN_HISTORY_STEPS = 16
_LEVEL_STEPS = 8
_SPIKE_DEVIATIONS = 8
# However quiet the last steps were, a spike is at least this many times their level.
_MIN_LOSS_FACTOR = 1.3
_MIN_NORM_FACTOR = 4

_MAX_LISTED_ROWS = 256
_MAX_LISTED_RANKS = 8
_MAX_TRACED_CHECKSUMS = 4096
_HOST_NAME_BYTES = 64

Verdict = Literal["replay", "hardware", "passed", "skipped", "look back", "accepted"]


class Decision(TypedDict):
    """What the guard decided about one spike, as the journal stores it."""

    step: int
    verdict: Verdict
    message: str
    skips: Sequence[int]
    """The steps that are not applied."""
    rows: list[str]
    """The file and line of each row in those steps."""


class Checksums(NamedTuple):
    """Checksums of one step's gradients. Each list has an entry for each rank."""

    before_sum: list[int]
    """Of the rank's own gradients, before they were summed over ranks."""
    after_sum: list[int]


class Replay(TypedDict):
    """A replay that is under way, as the journal stores it."""

    step: int
    """The step of the spike."""
    trace: list[tuple[int, Checksums]]
    """The last steps up to the spike, with the checksums that they gave the first time."""
    hosts: list[str]
    exactness: Json
    """The facts that must be the same for a step to repeat its bits."""


@dataclass(frozen=True)
class _Spike:
    step: int
    positions: range
    """The places in the data's order that the step takes."""
    description: str


class RecentRange:
    """The losses and gradient norms of the last steps, by which a spike is recognized."""

    def __init__(self, watches_loss: bool) -> None:
        self._watches_loss = watches_loss
        self.state = torch.full((2, _HISTORY_STEPS), math.nan, dtype=torch.float64, device="cpu")
        """Logarithms of the losses and of the norms, newest last, and NaN where there is none. Checkpoints hold it."""

    def add(self, loss: float, norm: float) -> None:
        for history, value in zip(self.state.numpy(), (loss, norm), strict=True):
            if 0 < value < math.inf:
                history[:] = [*history[1:], math.log(value)]

    def forget(self) -> None:
        self.state.fill_(math.nan)

    def describe_spike(self, loss: float, norm: float) -> str:
        """Return words for how a step's loss or gradient norm is a spike, or an empty string if neither is."""
        log_losses, log_norms = self.state.numpy()
        if not self._watches_loss:
            log_losses = log_losses[:0]  # With no history, only a loss that is not finite is a spike.
        loss_spike = _describe_outlier("loss", loss, log_losses, _MIN_LOSS_FACTOR)
        return loss_spike or _describe_outlier("gradient's norm", norm, log_norms, _MIN_NORM_FACTOR)


def _describe_outlier(name: str, value: float, log_history: np.ndarray, min_factor: float) -> str:
    """Return words for how `value` is not finite or is far above its history, or else an empty string."""
    if not math.isfinite(value):
        return f"the {name} was {value}"
    logs = log_history[~np.isnan(log_history)]
    if len(logs) < _MIN_HISTORY_STEPS:
        return ""
    log_level = np.median(logs[-_LEVEL_STEPS:])
    # The standard deviation is estimated from successive differences, so that a falling loss does not count as noise.
    log_noise = np.abs(np.diff(logs)).mean() * math.sqrt(math.pi) / 2
    level = math.exp(log_level)
    limit = max(math.exp(log_level + _SPIKE_DEVIATIONS * log_noise), min_factor * level, 1.1 * math.exp(logs.max()))
    return f"the {name} was {value:.3g}, against {level:.3g} lately" if value > limit else ""


class SpikeGuard:
    """Looks at each step before its update is applied, and replays, skips or accepts a step that is a spike."""

    def __init__(
        self, ctx: Context, train: PlannedTrain, strategy: ParallelStrategy, data: TrainingData, warnings: WarningLog
    ) -> None:
        self._ctx = ctx
        self._batch_size = train.batch_size
        self._data = data
        self._warnings = warnings
        self.recent = RecentRange(watches_loss=not train.rewards)
        self._rank_checksums = strategy.keep_checksums()
        self._trace: deque[tuple[int, Checksums]] = deque(maxlen=max(8, _MAX_TRACED_CHECKSUMS // ctx.world_size))

        self._decisions: list[Decision] = [fact for name, fact in ctx.facts.items() if name.startswith(SPIKE_PREFIX)]
        self._skipped_steps = {step for decision in self._decisions for step in decision["skips"]}
        messages = [decision["message"] for decision in self._decisions if decision["verdict"] != "replay"]
        warnings.add(*messages[-5:])

        self._replay: Replay | None = ctx.facts.get(SPIKE_REPLAY)
        self._first_checksums: dict[int, Checksums] = {}
        """What each replayed step gave the first time. Empty where the same bits are not promised."""
        # A reward function may answer otherwise the second time.
        is_repeatable = are_kernels_repeatable(ctx.device) and not train.rewards
        if self._replay and is_repeatable and self._replay["exactness"] == self._exactness():
            self._first_checksums = {step: Checksums(*checksums) for step, checksums in self._replay["trace"]}

    def admits(self, step: int, positions: range, gradients: list[Tensor], metrics: Metrics) -> bool:
        """Return whether to apply this step's update. To go back to a checkpoint, it ends the attempt instead.

        `positions` are the places in the data's order that the step takes. Every rank must call this.
        """
        checksums, loss, norm = self._gather(gradients, metrics)
        self._trace.append((step, checksums))
        if self._replay and self._first_checksums.get(step, checksums) != checksums:
            self._end_replay("hardware", self._describe_hardware_fault(self._replay, step, checksums))
        if self._mix_changes_in(positions):
            self.recent.forget()
        if step in self._skipped_steps:
            return False
        is_fp16_overflow = "loss_scale" in metrics and math.isfinite(loss) and not math.isfinite(norm)
        if is_fp16_overflow:  # The optimizer skips the update itself, and lowers the loss scale.
            return True

        if description := self.recent.describe_spike(loss, norm):
            if not self._admits_spike(_Spike(step, positions, f"In step {step} {description}")):
                return False
            self.recent.forget()
        elif self._is_replaying(step):
            self._end_replay("passed", f"The spike of step {step} did not return in a replay, and the run went on.")
        self.recent.add(loss, norm)
        return True

    def _admits_spike(self, spike: _Spike) -> bool:
        """Return True to train through a spike, or False to skip its step. It may end the attempt to go back."""
        if self._is_replaying(spike.step):
            how = "with the same bits" if self._first_checksums else "where equal bits are not promised"
            self._skip(spike, f"It returned in a replay {how}", replay=None)
            return False

        earlier_verdicts = {decision["verdict"] for decision in self._decisions if decision["step"] == spike.step}
        if "accepted" in earlier_verdicts:
            return True

        skipped_before = self._skipped_in_a_row_before(spike.step)
        if 0 < skipped_before < MAX_SKIPS_IN_A_ROW:
            self._skip(spike, "It follows a spike")
            return False

        may_go_back = self._count_decisions("replay", "look back") < MAX_REPLAYS
        if may_go_back and not skipped_before:
            self._begin_replay(spike)
        if may_go_back and not earlier_verdicts:
            self._look_back(spike, skipped_before)

        if self._count_decisions("accepted") < MAX_REPLAYS:
            why = "Skipping steps did not help" if skipped_before else f"The run has had its {MAX_REPLAYS} replays"
            message = f"{spike.description}. {why}, so the run goes on through it. Consider a lower train.lr."
            self._record(spike.step, "accepted", message)
        return True

    def _is_replaying(self, step: int) -> bool:
        """Return whether a replay is under way for a spike in this very step."""
        return self._replay is not None and self._replay["step"] == step

    def _mix_changes_in(self, positions: range) -> bool:
        """Return whether a new stage of the mix of sources begins there, which may change the level of the loss."""
        return any(positions.start <= position < positions.stop for position, _ in self._data.order.stages)

    def _skipped_in_a_row_before(self, step: int) -> int:
        count = 0
        while step - 1 - count in self._skipped_steps:
            count += 1
        return count

    def _count_decisions(self, *verdicts: Verdict) -> int:
        return sum(decision["verdict"] in verdicts for decision in self._decisions)

    def _skip(self, spike: _Spike, reason: str, **other_facts: object) -> None:
        """Record that the spike's step is skipped, now and whenever it is taken again."""
        message = f"{spike.description}. {reason}, so the step is skipped."
        self._record(spike.step, "skipped", message, [spike.step], spike.positions, **other_facts)

    def _begin_replay(self, spike: _Spike) -> NoReturn:
        """Record the checksums of the last steps, and end the attempt, so that the next attempt takes them again."""
        replay = Replay(step=spike.step, trace=list(self._trace), hosts=self._host_names(), exactness=self._exactness())
        self._record(spike.step, "replay", f"{spike.description}. Going back to the last checkpoint.", replay=replay)
        self._ctx.rewind()

    def _end_replay(self, verdict: Verdict, message: str) -> None:
        assert self._replay
        self._record(self._replay["step"], verdict, message, replay=None)

    def _look_back(self, spike: _Spike, skipped_before: int) -> None:
        """End the attempt, so that the next attempt also skips some steps from before a row of spikes.

        When every batch gives a spike, the cause is in the weights: an earlier update has harmed them. This returns,
        having done nothing, only if no such update was made since the last checkpoint.
        """
        first_spike = spike.step - skipped_before
        last_saved = max((checkpoint.step for checkpoint in self._ctx.checkpoints()), default=0)
        last_saved = self._ctx.broadcast(last_saved)
        steps = list(range(max(first_spike - LOOK_BACK_STEPS, last_saved + 1), first_spike))
        if not steps:
            return
        start = spike.positions.start - (spike.step - steps[0]) * self._batch_size
        positions = range(start, start + len(steps) * self._batch_size)
        message = (
            f"{spike.description}, as in the {counted(skipped_before, 'step')} before. "
            f"Going back to skip steps {steps[0]} to {steps[-1]} too."
        )
        self._record(spike.step, "look back", message, steps, positions)
        self._ctx.rewind()

    def _describe_hardware_fault(self, replay: Replay, step: int, checksums: Checksums) -> str:
        """Return a message that names the ranks whose `checksums` in a replayed step differ from the first time."""
        first = self._first_checksums[step]
        erred_before_sum = _differing_ranks(first.before_sum, checksums.before_sum)
        ranks = erred_before_sum or _differing_ranks(first.after_sum, checksums.after_sum)
        if len(ranks) == self._ctx.world_size > 1:
            where = "no one rank, as all differ" if erred_before_sum else "the sum among the ranks"
        else:
            where = ", ".join(f"rank {rank} on {replay['hosts'][rank]}" for rank in ranks[:_MAX_LISTED_RANKS])
        return (
            f"The replay for the spike of step {replay['step']} gave other bits in step {step}, so the hardware erred: "
            f"{where}. The run goes on from the replay."
        )

    def _record(
        self,
        step: int,
        verdict: Verdict,
        message: str,
        skips: Sequence[int] = (),
        positions: range = range(0),
        **other_facts: object,
    ) -> None:
        """Journal a decision about the spike in `step`, and warn of it. `positions` are those of the skipped steps."""
        decision = Decision(step=step, verdict=verdict, message=message, skips=skips, rows=self._rows_at(positions))
        self._decisions.append(decision)
        # All in one record, so that a kill leaves all of it or none.
        self._ctx.record(**{f"{SPIKE_PREFIX}{len(self._decisions)}": decision}, **other_facts)
        self._skipped_steps.update(skips)
        self._replay = self._ctx.facts.get(SPIKE_REPLAY)
        if verdict != "replay":
            self._warnings.add(message)
            self._warnings.report()

    def _rows_at(self, positions: range) -> list[str]:
        """Return the file and line of the rows at these places in the data's order, or of the first of many."""
        listed = positions[:_MAX_LISTED_ROWS]
        rows = [place_of(self._data, index) for index in self._data.indices(listed.start, listed.stop)]
        if len(positions) > len(rows):
            rows.append(f"and {len(positions) - len(rows):,} more")
        return rows

    def _exactness(self) -> Json:
        """Return rank 0's values of the facts that decide a step's bits."""
        return dict(self._ctx.broadcast({name: self._ctx.facts.get(name) for name in EXACT_RESUME_FACTS}))

    def _host_names(self) -> list[str]:
        """Return the host name of each rank."""
        padded = socket.gethostname().encode()[:_HOST_NAME_BYTES].ljust(_HOST_NAME_BYTES)
        return [bytes(name).decode(errors="replace").strip() for name in self._all_gather(torch.tensor(list(padded)))]

    def _gather(self, gradients: list[Tensor], metrics: Metrics) -> tuple[Checksums, float, float]:
        """Return every rank's checksums of this step, with the worst loss and the worst gradient norm of any rank.

        The ranks' losses and norms should be equal, but a rank may err after the sum.
        """
        after_sum = torch.stack([checksum(gradient) for gradient in gradients]).sum()
        before_sum = torch.stack(self._rank_checksums).sum() if self._rank_checksums else torch.zeros_like(after_sum)
        self._rank_checksums.clear()
        values = [value.double() for value in (before_sum, after_sum, metrics["loss"], metrics["grad_norm"])]
        before_sums, after_sums, losses, norms = zip(*self._all_gather(torch.stack(values)), strict=True)
        checksums = Checksums(list(map(int, before_sums)), list(map(int, after_sums)))
        return checksums, _worst(losses), _worst(norms)

    def _all_gather(self, values: Tensor) -> list[list[Any]]:
        """Return each rank's `values`, as a list of numbers."""
        gathered = [values.cpu().clone() for _ in range(self._ctx.world_size)]
        if len(gathered) > 1:
            dist.all_gather(gathered, values.cpu())
        return [rank_values.tolist() for rank_values in gathered]


def _differing_ranks(first: list[int], second: list[int]) -> list[int]:
    return [rank for rank, (one, other) in enumerate(zip(first, second, strict=True)) if one != other]


def _worst(values: Sequence[float]) -> float:
    """Return NaN if any of `values` is NaN, and else the largest."""
    return math.nan if any(map(math.isnan, values)) else max(values)
