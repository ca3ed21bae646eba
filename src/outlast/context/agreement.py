"""How ranks agree: a signal or the clock only sets a flag, and flags take effect at a step that all ranks share."""

import json
import time
from collections.abc import Callable
from typing import Any

from outlast.context.peers import Exchange, Peers, encode
from outlast.context.watchdog import Watchdog
from outlast.errors import InputError

_PLACES = ("a step", "a save", "a barrier or broadcast")
_BOTH_ENDS = ("step", "place", "structure")
_LONGEST_STRIDE = 50
_OF_A_SAVE = ("hold", "has", "lacks", "folder")
FIELDS = (*_BOTH_ENDS, *(f"-{name}" for name in _BOTH_ENDS), "stride", "finished", "working", *_OF_A_SAVE)


class Agreement:
    def __init__(self, peers: Peers, watchdog: Watchdog, own_flags: Callable[[], set[str]], timeout: float) -> None:
        self._peers, self._watchdog, self._own_flags, self._timeout = peers, watchdog, own_flags, timeout
        self._in_flight: Exchange | None = None
        self._steps_left, self._stride, self._sent_at = 1, 1, time.monotonic()
        self.flags: set[str] = set()
        """Those that every rank knows of."""

    def at_step(self, step: int) -> None:
        """Exchange flags about once a second. Between short steps the answer is collected a step later."""
        if self._peers.size == 1:
            self.flags |= self._own_flags()
            return
        self._collect()
        self._steps_left -= 1
        if self._steps_left <= 0:
            seconds, self._sent_at = (time.monotonic() - self._sent_at) / self._stride, time.monotonic()
            stride = max(1, min(int(1 / seconds), 2 * self._stride, _LONGEST_STRIDE))
            self._in_flight = self._send(f"step {step}", {"place": 0, "step": step, "stride": -stride})
            if self._stride == 1:
                self._collect()

    def at_save(self, step: int, values: dict[str, int]) -> dict[str, int]:
        return self._together(f"the save at step {step}", {"place": 1, "step": step, **values}, self._timeout)

    def within_save(self, step: int) -> None:
        """A barrier among ranks that have all come to the save. One may be copying a folder of any size."""
        self._together(f"the save at step {step}", {"place": 1, "step": step}, float("inf"))

    def broadcast(self, value: Any, source: int, timeout: float) -> Any:
        data = encode(value) if self._peers.rank == source else b""
        agreed = self._together("the barrier or broadcast", {"place": 2, "length": len(data)}, timeout)
        return json.loads(self._peers.share(data, agreed["length"], source) if self._peers.size > 1 else data)

    def finish(self) -> None:
        """Answer the others' exchanges until they have returned too: some may have a step more."""
        if self._peers.size > 1:
            self._collect()
            with self._watchdog.waiting():
                finished = {"finished": self._peers.rank}
                while "working" in self._peers.receive(self._peers.send("its end", finished), float("inf")):
                    pass

    def _together(self, what: str, values: dict[str, int], timeout: float) -> dict[str, int]:
        if self._peers.size == 1:
            self.flags |= self._own_flags()
            return values
        self._collect()
        agreed = self._receive(self._send(what, values), timeout)
        if "finished" in agreed:
            fix = "Every rank must report the same steps."
            raise InputError(f"Rank {agreed['finished']} returned before {what}. {fix}")
        return agreed

    def _send(self, what: str, values: dict[str, int]) -> Exchange:
        negated = {f"-{name}": -values[name] for name in _BOTH_ENDS if name in values}
        flags = {f"flag {name}": 1 for name in self._own_flags()}
        return self._peers.send(what, values | negated | flags | {"working": 1})

    def _collect(self) -> None:
        if self._in_flight:
            exchange, self._in_flight = self._in_flight, None
            self._steps_left = self._stride = -self._receive(exchange, self._timeout)["stride"]

    def _receive(self, exchange: Exchange, timeout: float) -> dict[str, int]:
        with self._watchdog.waiting():
            agreed = self._peers.receive(exchange, timeout)
        self.flags |= {name.removeprefix("flag ") for name in agreed if name.startswith("flag ")}
        spans = {name: (-agreed[f"-{name}"], agreed[name]) for name in _BOTH_ENDS if name in agreed}
        differ = {name: span for name, span in spans.items() if span[0] != span[1]}
        if "step" in differ:
            problem = "the step: one is at {} and another at {}".format(*differ["step"])
        elif "place" in differ:
            problem = "what comes next: one is at {} and another at {}".format(*(_PLACES[i] for i in differ["place"]))
        elif "structure" in differ:
            problem = "the checkpoint's arrays. Wrap what differs between ranks in outlast.PerRank"
        else:
            return agreed
        raise InputError(f"Ranks disagree on {problem}. Every rank must make the same calls in the same order.")
