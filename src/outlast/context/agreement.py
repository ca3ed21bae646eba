"""How ranks come to the same decision at the same step.

A signal or the clock only sets a flag on one rank. Flags travel in exchanges among all ranks, and take effect once an
exchange has delivered them, which is at the same step everywhere. An exchange gives each rank the maximum of each named
number. Where the minimum is needed too, the number is also sent negated, under its name with a `-` in front.
"""

import json
import math
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from outlast.context.peers import Exchange, Peers
from outlast.context.watchdog import Watchdog
from outlast.errors import InputError

# The values of `place`, which says what kind of call a rank is in.
_AT_STEP, _AT_SAVE, _AT_BROADCAST = range(3)
_PLACE_NAMES = ("a step", "a save", "a barrier or broadcast")
_MUST_BE_EQUAL = ("step", "place", "structure")
_MAX_STRIDE = 50
_FLAG_PREFIX = "flag "


def exchanged_names(flags: Iterable[str]) -> list[str]:
    """Return the names of all numbers that an `Agreement` with these flags sends, for the constructor of `Peers`."""
    return [
        *_MUST_BE_EQUAL,
        *(f"-{name}" for name in _MUST_BE_EQUAL),
        *("-stride", "finished", "working", "length"),
        *("must wait", "-rank with checkpoint", "lacks tree", "has folder"),
        *(_FLAG_PREFIX + flag for flag in flags),
    ]


@dataclass(frozen=True)
class SaveOffer:
    """What one rank brings to a save."""

    has_checkpoint: bool
    has_folder: bool
    tree_structure: int | None
    """A checksum of the keys, dtypes and shapes of the tree's replicated arrays, or None if the rank has no tree."""


@dataclass(frozen=True)
class SaveAgreement:
    """What all ranks together bring to a save. Every rank gets the same values."""

    must_wait: bool
    """Whether any rank is not yet ready for a new save."""
    first_rank_with_checkpoint: int | None
    all_have_trees: bool
    any_has_folder: bool


class Agreement:
    """Exchanges flags among the ranks, and checks that all ranks make the same calls in the same order.

    `own_flags` returns the flags that this rank wants to raise now. `timeout` is how long to wait for another rank.
    """

    def __init__(self, peers: Peers, watchdog: Watchdog, own_flags: Callable[[], set[str]], timeout: float) -> None:
        self._peers = peers
        self._watchdog = watchdog
        self._own_flags = own_flags
        self._timeout = timeout
        self._in_flight: Exchange | None = None
        self._stride = 1
        """The number of steps from one exchange of flags to the next."""
        self._steps_until_exchange = 1
        self._sent_at = time.monotonic()
        self.flags: set[str] = set()
        """The flags that every rank knows of."""

    def at_step(self, step: int) -> None:
        """Call at every step. About once a second, this exchanges flags with the other ranks.

        When steps are short, the answer is collected a step later, so that no rank waits for it.
        """
        if self._peers.size == 1:
            self.flags |= self._own_flags()
            return
        self._collect_in_flight()
        self._steps_until_exchange -= 1
        if self._steps_until_exchange > 0:
            return
        now = time.monotonic()
        step_seconds = (now - self._sent_at) / self._stride
        self._sent_at = now
        # Each rank proposes the next stride, and the smallest proposal wins.
        stride = max(1, min(int(1 / step_seconds), 2 * self._stride, _MAX_STRIDE))
        self._in_flight = self._send(f"step {step}", {"place": _AT_STEP, "step": step, "-stride": -stride})
        if self._stride == 1:
            self._collect_in_flight()

    def at_save(self, step: int, offer: SaveOffer, must_wait: bool) -> SaveAgreement:
        """Wait for all ranks at the save at `step`, and combine their offers. Raises InputError if trees differ."""
        values = {"place": _AT_SAVE, "step": step}
        if must_wait:
            values["must wait"] = 1
        if offer.has_checkpoint:
            values["-rank with checkpoint"] = -self._peers.rank
        if offer.has_folder:
            values["has folder"] = 1
        if offer.tree_structure is None:
            values["lacks tree"] = 1
        else:
            values["structure"] = offer.tree_structure
        agreed = self._exchange(f"the save at step {step}", values, self._timeout)
        negated_rank = agreed.get("-rank with checkpoint")
        return SaveAgreement(
            must_wait="must wait" in agreed,
            first_rank_with_checkpoint=None if negated_rank is None else -negated_rank,
            all_have_trees="lacks tree" not in agreed,
            any_has_folder="has folder" in agreed,
        )

    def barrier_within_save(self, step: int) -> None:
        """Wait for every rank inside a save, with no timeout, since a rank may be copying a folder of any size."""
        self._exchange(f"the save at step {step}", {"place": _AT_SAVE, "step": step}, math.inf)

    def broadcast(self, value: Any, source: int, timeout: float) -> Any:
        """Return the value of rank `source` on every rank, after a round trip through JSON."""
        data = _to_json_bytes(value) if self._peers.rank == source else b""
        agreed = self._exchange("the barrier or broadcast", {"place": _AT_BROADCAST, "length": len(data)}, timeout)
        if self._peers.size > 1:
            data = self._peers.broadcast_bytes(data, agreed["length"], source)
        return json.loads(data)

    def finish(self) -> None:
        """After the loop has returned, answer the other ranks' exchanges until all have returned.

        Some ranks may have one step more than this rank.
        """
        if self._peers.size == 1:
            return
        self._collect_in_flight()
        with self._watchdog.waiting():
            while True:
                exchange = self._peers.send("its end", {"finished": self._peers.rank})
                if "working" not in self._peers.receive(exchange, math.inf):
                    return

    def _exchange(self, what: str, values: dict[str, int], timeout: float) -> dict[str, int]:
        """Send values, wait for every rank's, and return the maximum of each. `what` names the call in errors."""
        if self._peers.size == 1:
            self.flags |= self._own_flags()
            return values
        self._collect_in_flight()
        agreed = self._receive(self._send(what, values), timeout)
        if "finished" in agreed:
            fix = "Every rank must report the same steps."
            raise InputError(f"Rank {agreed['finished']} returned before {what}. {fix}")
        return agreed

    def _send(self, what: str, values: dict[str, int]) -> Exchange:
        """Start an exchange of `values`, together with this rank's flags."""
        negated = {f"-{name}": -values[name] for name in _MUST_BE_EQUAL if name in values}
        flags = {_FLAG_PREFIX + flag: 1 for flag in self._own_flags()}
        return self._peers.send(what, values | negated | flags | {"working": 1})

    def _collect_in_flight(self) -> None:
        """Finish the exchange that an earlier step began, if there is one, and adopt the stride that it settled on."""
        exchange = self._in_flight
        if exchange:
            self._in_flight = None
            self._stride = -self._receive(exchange, self._timeout)["-stride"]
            self._steps_until_exchange = self._stride

    def _receive(self, exchange: Exchange, timeout: float) -> dict[str, int]:
        """Wait for an exchange, add its flags to `flags`, and return its values."""
        with self._watchdog.waiting():
            agreed = self._peers.receive(exchange, timeout)
        self.flags |= {name.removeprefix(_FLAG_PREFIX) for name in agreed if name.startswith(_FLAG_PREFIX)}
        if problem := _disagreement(agreed):
            raise InputError(f"Ranks disagree on {problem}. Every rank must make the same calls in the same order.")
        return agreed


def _disagreement(agreed: dict[str, int]) -> str | None:
    """Describe the first value of an exchange that should be equal on all ranks and is not, or return None."""
    for name in _MUST_BE_EQUAL:
        if name not in agreed:
            continue
        lowest = -agreed[f"-{name}"]
        highest = agreed[name]
        if lowest == highest:
            continue
        if name == "step":
            return f"the step: one is at {lowest} and another at {highest}"
        if name == "place":
            return f"what comes next: one is at {_PLACE_NAMES[lowest]} and another at {_PLACE_NAMES[highest]}"
        return "the checkpoint's arrays. Wrap what differs between ranks in outlast.PerRank"
    return None


def _to_json_bytes(value: object) -> bytes:
    try:
        return json.dumps(value).encode()
    except TypeError as error:
        raise InputError(f"broadcast takes what JSON can hold: {error}. For tensors, use torch.distributed.") from None
