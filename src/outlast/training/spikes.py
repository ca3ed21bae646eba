"""`train.on_spike: replay`: whether the hardware or the data made a spike, told by taking the same steps again.

Every rank sees the same gathered values and facts, so all decide alike. A decision is a fact of the run, and holds
whenever its steps are taken again.
"""

import math
import socket
from collections import deque
from collections.abc import Sequence
from itertools import count
from typing import Any, NamedTuple, NoReturn

import torch
import torch.distributed as dist
from torch import Tensor

from outlast.context import Context
from outlast.data.inspect.report import place_of
from outlast.data.training_data import TrainingData
from outlast.job.resolved import Recipe
from outlast.runs.journal.metadata import EXACTNESS, SPIKE
from outlast.text import counted
from outlast.training.objectives.base import Values
from outlast.training.parallel.strategies import ParallelStrategy, checksum
from outlast.training.recent_range import RecentRange
from outlast.training.setup import report_warnings

MOST_REPLAYS, MOST_IN_A_ROW, LOOK_BACK_STEPS = 10, 5, 10
_MOST_ROWS, _MOST_CHECKSUMS, _HOST_BYTES = 256, 4096, 64
_REPLAY = "replay"


class Bits(NamedTuple):
    """Checksums of one step's gradients, for each rank."""

    own: list[int]
    summed: list[int]


class SpikeGuard:
    def __init__(
        self, ctx: Context, train: Recipe, layout: ParallelStrategy, data: TrainingData, warnings: list[str]
    ) -> None:
        self._ctx, self._train, self._data, self._warnings = ctx, train, data, warnings
        self.range, self._own = RecentRange(watches_loss=not train.rewards), layout.keep_checksums()
        self._trace: deque[tuple[int, Bits]] = deque(maxlen=max(8, _MOST_CHECKSUMS // ctx.world_size))
        self._decisions = [fact for name, fact in ctx.facts.items() if name.startswith(SPIKE)]
        self._skipped = {step for each in self._decisions for step in each["skips"]}
        self._replay: dict[str, Any] | None = ctx.facts.get(_REPLAY)
        self._earlier: dict[int, Bits] = {}
        # A reward function may answer otherwise the second time.
        repeats = (ctx.device.type == "cpu" or train.deterministic) and not train.rewards
        if self._replay and repeats and self._replay["exactness"] == self._exactness():
            self._earlier = {step: Bits(*bits) for step, bits in self._replay["trace"]}
        warnings += [each["message"] for each in self._decisions if each["verdict"] != "replay"][-5:]

    def admits(self, step: int, positions: range, gradients: list[Tensor], metrics: Values) -> bool:
        """Whether to apply this step. It may end the attempt instead."""
        bits, loss, norm = self._gather(gradients, metrics)
        self._trace.append((step, bits))
        if self._replay and self._earlier.get(step, bits) != bits:
            self._end_replay("hardware", self._blame(self._replay, step, bits))
        if any(positions.start <= position < positions.stop for position, _ in self._data.order.stages):
            self.range.forget()
        if step in self._skipped:
            return False
        if "loss_scale" in metrics and math.isfinite(loss) and not math.isfinite(norm):  # fp16 is finding its scale
            return True
        excess, is_replayed = self.range.excess(loss, norm), bool(self._replay and self._replay["step"] == step)
        if is_replayed and not excess:
            self._end_replay("passed", f"The spike of step {step} did not return in a replay, and the run went on.")
        if excess and not self._is_borne(step, positions, excess, is_replayed):
            return False
        self.range.add(loss, norm)
        return True

    def _is_borne(self, step: int, positions: range, excess: str, is_replayed: bool) -> bool:
        in_a_row = next(n for n in count() if step - 1 - n not in self._skipped)
        earlier, found = (
            {each["verdict"] for each in self._decisions if each["step"] == step},
            f"In step {step} {excess}",
        )
        if is_replayed or ("accepted" not in earlier and 0 < in_a_row < MOST_IN_A_ROW):
            again = "with the same bits" if self._earlier else "where equal bits are not promised"
            closed = {_REPLAY: None} if is_replayed else {}
            why = f"It returned in a replay {again}" if is_replayed else "It follows a spike"
            self._decide(step, "skipped", f"{found}. {why}, so the step is skipped.", [step], positions, **closed)
            return False
        is_spent = sum(each["verdict"] in ("replay", "look back") for each in self._decisions) >= MOST_REPLAYS
        if not (in_a_row or is_spent or "accepted" in earlier):
            self._begin_replay(step, found)
        if in_a_row and not (is_spent or earlier):
            self._look_back(step, step - in_a_row, positions, found)
        if "accepted" not in earlier and sum(each["verdict"] == "accepted" for each in self._decisions) < MOST_REPLAYS:
            why = "Skipping steps did not help" if in_a_row else f"The run has had its {MOST_REPLAYS} replays"
            self._decide(step, "accepted", f"{found}. {why}, so the run goes on through it. Consider a lower train.lr.")
        self.range.forget()
        return True

    def _begin_replay(self, step: int, found: str) -> NoReturn:
        name = socket.gethostname().encode()[:_HOST_BYTES].ljust(_HOST_BYTES)
        hosts = [bytes(row).decode(errors="replace").strip() for row in self._of_each(torch.tensor(list(name)))]
        replay = {"step": step, "trace": list(self._trace), "hosts": hosts, "exactness": self._exactness()}
        self._decide(step, "replay", f"{found}. Going back to the last checkpoint.", replay=replay)
        self._ctx.rewind()

    def _look_back(self, step: int, first: int, positions: range, found: str) -> None:
        """Every batch gives the spike, so the weights do: an update before it has harmed them."""
        saved = max((checkpoint.step for checkpoint in self._ctx.checkpoints()), default=0)
        if steps := list(range(max(first - LOOK_BACK_STEPS, self._ctx.broadcast(saved) + 1), first)):
            start = positions.start - (step - steps[0]) * self._train.batch_size
            message = f"{found}, as in the {counted(step - first, 'step')} before. Going back to skip steps"
            rows = range(start, start + len(steps) * self._train.batch_size)
            self._decide(step, "look back", f"{message} {steps[0]} to {steps[-1]} too.", steps, rows)
            self._ctx.rewind()

    def _blame(self, replay: dict[str, Any], step: int, bits: Bits) -> str:
        own, summed = (
            [rank for rank, (old, new) in enumerate(zip(*pair, strict=True)) if old != new]
            for pair in zip(self._earlier[step], bits, strict=True)
        )
        ranks, size = own or summed, self._ctx.world_size
        where = ", ".join(f"rank {rank} on {replay['hosts'][rank]}" for rank in ranks[:8])
        if len(ranks) == size > 1:
            where = "no one rank, as all differ" if own else "the sum among the ranks"
        return (
            f"The replay for the spike of step {replay['step']} gave other bits in step {step}, so the hardware erred: "
            f"{where}. The run goes on from the replay."
        )

    def _end_replay(self, verdict: str, message: str) -> None:
        assert self._replay
        self._decide(self._replay["step"], verdict, message, replay=None)

    def _decide(
        self,
        step: int,
        verdict: str,
        message: str,
        skips: Sequence[int] = (),
        positions: range = range(0),
        **facts: Any,
    ) -> None:
        rows = [place_of(self._data, n) for n in self._data.indices(positions.start, positions[:_MOST_ROWS].stop)]
        rows += [f"and {len(positions) - len(rows):,} more"] * (len(positions) > len(rows))
        self._decisions.append({"step": step, "verdict": verdict, "message": message, "skips": skips, "rows": rows})
        # In one record, so that a kill leaves all of it or none.
        self._ctx.record(**{f"{SPIKE}{len(self._decisions)}": self._decisions[-1]}, **facts)
        self._skipped.update(skips)
        self._replay = self._ctx.facts.get(_REPLAY)
        if verdict != "replay":
            self._warnings.append(message)
            report_warnings(self._ctx, self._warnings)

    def _exactness(self) -> dict[str, Any]:
        return dict(self._ctx.broadcast({name: self._ctx.facts.get(name) for name in EXACTNESS}))

    def _gather(self, gradients: list[Tensor], metrics: Values) -> tuple[Bits, float, float]:
        """With the worst loss and norm, since a rank may err after the sum."""
        summed = torch.stack([checksum(gradient) for gradient in gradients]).sum()
        own = torch.stack(self._own).sum() if self._own else torch.zeros_like(summed)
        self._own.clear()
        values = self._of_each(
            torch.stack([it.double() for it in (own, summed, metrics["loss"], metrics["grad_norm"])])
        )
        owns, sums, losses, norms = zip(*values, strict=True)
        loss, norm = (max(each, key=lambda it: (math.isnan(it), it)) for each in (losses, norms))
        return Bits(list(map(int, owns)), list(map(int, sums))), loss, norm

    def _of_each(self, values: Tensor) -> list[list[Any]]:
        gathered = [values.cpu().clone() for _ in range(self._ctx.world_size)]
        if len(gathered) > 1:
            dist.all_gather(gathered, values.cpu())
        return [each.tolist() for each in gathered]
