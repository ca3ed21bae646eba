"""What a run has taken of each source, so that a branch onto another mix goes on to the examples not yet seen."""

from collections import Counter
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np

from outlast.data.sampling.order import Order, Stream
from outlast.data.tokenize.examples import Conversations, Part, Windows, chunks, passing_over
from outlast.data.training_data import TrainingData
from outlast.storage.cache import digest

Saved = dict[str, Any]
_NONE = np.empty(0, np.int64)
_ARRAYS = ("withheld", "dropped")


@dataclass(frozen=True, eq=False)
class Member:
    """One source, as a run numbers its training examples."""

    id: str
    """From its content, so a source may be moved or listed in another place."""
    path: str
    size: int
    withheld: np.ndarray
    """The examples that are held out."""
    window: int
    """`seq_len` for running text, and 0 for rows."""
    dropped: np.ndarray
    """The rows that `seq_len` leaves out."""

    def is_numbered_as(self, other: "Member") -> bool:
        same = (self.id, self.size, self.window) == (other.id, other.size, other.window)
        return same and np.array_equal(self.withheld, other.withheld) and np.array_equal(self.dropped, other.dropped)

    def among_all(self, seen: np.ndarray) -> np.ndarray:
        """From a flag for each training example to one for each row or window."""
        return np.insert(np.insert(seen, passing_over(self.withheld), False), passing_over(self.dropped), False)

    def saved(self) -> Saved:
        return vars(self) | {name: getattr(self, name) if len(getattr(self, name)) else None for name in _ARRAYS}

    @classmethod
    def load(cls, saved: Saved) -> Self:
        absent: Saved = {name: _NONE for name in _ARRAYS if saved[name] is None}
        return cls(**saved | absent)


@dataclass(frozen=True)
class Track:
    """A stream, and the sources whose examples it runs over, end to end."""

    members: list[Member]
    stream: Stream

    def seen(self, drawn: int) -> list[np.ndarray]:
        """For each member, which examples the pass that is under way has given after that many draws."""
        stream, start = self.stream, drawn - drawn % self.stream.size
        seen = np.zeros(stream.size, bool)
        if stream.gaps is not None and not start:
            start = len(stream.gaps)
            seen[stream.gaps + np.arange(start)] = True
        for draws in chunks(drawn - start):
            seen[stream.at(start + draws)] = True
        return np.split(seen, np.cumsum([member.size for member in self.members])[:-1])

    def draws(self, drawn: int) -> Counter[str]:
        """How many of those draws fell on each member."""
        if len(self.members) == 1:
            return Counter({self.members[0].id: drawn})
        passes, pairs = drawn // self.stream.size, zip(self.members, self.seen(drawn), strict=True)
        return Counter({member.id: passes * member.size + int(seen.sum()) for member, seen in pairs})

    def is_read_as(self, other: "Track") -> bool:
        same = (self.stream.seed, self.stream.shuffle) == (other.stream.seed, other.stream.shuffle)
        same &= len(self.members) == len(other.members)
        return same and all(map(Member.is_numbered_as, self.members, other.members))

    def saved(self) -> Saved:
        stream, seen = self.stream, None
        if stream.gaps is not None:
            flags = np.zeros(stream.size, bool)
            flags[stream.gaps + np.arange(len(stream.gaps))] = True
            seen = np.packbits(flags)
        members = [each.saved() for each in self.members]
        return {"members": members, "stream": vars(stream) | {"gaps": None}, "seen": seen}

    @classmethod
    def load(cls, saved: Saved) -> Self:
        members = list(map(Member.load, saved["members"]))
        stream = Stream(**saved["stream"])
        if saved["seen"] is not None:
            stream = replace(stream, gaps=passing_over(np.flatnonzero(np.unpackbits(saved["seen"]))))
        return cls(members, stream)


@dataclass(frozen=True)
class Mix:
    """A run's order, with what its ancestors took. It is the same at every step, and every checkpoint holds it."""

    tracks: list[Track]
    weights: list[float]
    origin: int = 0
    past: list[Track] = field(default_factory=list)
    """Of sources that are no longer read, and may come back. The latest is first."""
    trained: Counter[str] = field(default_factory=Counter)
    """Examples of each source that were trained on before this run's own steps."""
    stages: list[tuple[int, list[float]]] = field(default_factory=list)

    @classmethod
    def of(cls, data: TrainingData) -> Self:
        """From the start of the data."""
        members, order = _members(data), data.order
        groups = [[member] for member in members] if len(order.sizes) > 1 else [members]
        return cls(list(map(Track, groups, order.streams)), order.weights)

    @property
    def members(self) -> list[Member]:
        return [member for track in self.tracks for member in track.members]

    @property
    def order(self) -> Order:
        streams = [track.stream for track in self.tracks]
        sizes = [stream.size for stream in streams]
        return Order(sizes, self.weights, streams[0].seed, streams[0].shuffle, self.origin, streams, self.stages)

    def is_read_as(self, other: "Mix") -> bool:
        return self.weights == other.weights and all(map(Track.is_read_as, self.tracks, other.tracks))

    def staged(self, position: int, stages: list[tuple[int, list[float]]]) -> "Mix":
        """As it is before `position`, and from there with `stages`, of which one has begun by then."""
        kept = [stage for stage in self.stages if stage[0] < position]
        now = [weights for at, weights in stages if at <= position][-1]
        changed = [(position, now)] * (now != (kept[-1][1] if kept else self.weights))
        return replace(self, stages=kept + changed + [stage for stage in stages if stage[0] > position])

    def branch(self, data: TrainingData, start: int, stop: int) -> "Mix":
        """The mix of a run that reads `data`, after this one has trained on the positions from `start` to `stop`."""
        trained, ended = self.trained.copy(), []
        for track, before, after in zip(self.tracks, self.order.drawn(start), self.order.drawn(stop), strict=True):
            trained += track.draws(after) - track.draws(before)
            ended.append(replace(track, stream=replace(track.stream, drawn=after)))
        fresh = Mix.of(data)
        if self.is_read_as(fresh):
            return replace(self, trained=trained)

        earlier = [*ended, *self.past]
        latest = {member.id: (track, member) for track in reversed(earlier) for member in track.members}
        parts = dict(zip((member.id for member in fresh.members), data.train.parts, strict=True))
        unused, tracks = 1 + max(track.stream.number for track in earlier), []
        for number, track in enumerate(fresh.tracks, unused):
            known = [latest[member.id][0] for member in track.members if member.id in latest]
            if known and all(each is known[0] for each in known) and known[0].is_read_as(track):
                tracks.append(known[0])
                continue
            stream = replace(track.stream, number=number)
            if known:
                seen = np.flatnonzero(_seen_before(track.members, latest, parts))
                if 0 < len(seen) < stream.size:
                    stream = replace(stream, drawn=len(seen), gaps=passing_over(seen))
            tracks.append(Track(track.members, stream))
        for member in fresh.members:
            if member.window and member.id in latest:
                trained[member.id] = round(trained[member.id] * latest[member.id][1].window / member.window)
        gone = [track for source, (track, _) in latest.items() if source not in parts]
        return Mix(tracks, fresh.weights, stop, [track for track in earlier if any(track is t for t in gone)], trained)

    def warnings(self, parent: "Mix") -> list[str]:
        before = {m.id: m for track in reversed([*parent.tracks, *parent.past]) for m in track.members}
        found = []
        for member in self.members:
            if member.id not in before and any(member.path == other.path for other in parent.members):
                found.append(
                    f"{member.path} is not what the parent read there, so it counts as a new source, and rows that "
                    "both have may come again. To add rows to a run, list them as a source of their own."
                )
        return found

    def saved(self) -> Saved:
        tracks, past = ([track.saved() for track in tracks] for tracks in (self.tracks, self.past))
        return vars(self) | {"tracks": tracks, "past": past, "trained": dict(self.trained)}

    @classmethod
    def load(cls, saved: Saved) -> Self:
        tracks, past = (list(map(Track.load, saved[name])) for name in ("tracks", "past"))
        stages = [(position, weights) for position, weights in saved["stages"]]
        return cls(tracks, saved["weights"], saved["origin"], past, Counter(saved["trained"]), stages)


def _members(data: TrainingData) -> list[Member]:
    members, keys = [], [(source.prepared.content, source.prepared.key) for source in data.sources]
    for index, (source, part) in enumerate(zip(data.sources, data.train.parts, strict=True)):
        prepared, whole = source.prepared, source.whole
        # One file may be listed twice, as with other columns.
        twin = sum(key[0] == prepared.content and (key, n) < (keys[index], index) for n, key in enumerate(keys))
        if isinstance(whole, Conversations):
            extent, window, dropped = ["rows", len(prepared.records)], 0, whole.dropped
        else:
            extent, window, dropped = ["tokens", len(prepared.tokens)], whole.seq_len, _NONE
        name = digest(prepared.content, extent, twin)
        members.append(Member(name, prepared.source.path, len(part), part.left_out, window, dropped))
    return members


def _seen_before(members: list[Member], latest: dict[str, tuple[Track, Member]], parts: dict[str, Part]) -> np.ndarray:
    """A flag for each of the members' training examples: whether its source's latest pass had reached it."""
    replayed: dict[int, list[np.ndarray]] = {}
    flags = []
    for member in members:
        if member.id not in latest:
            flags.append(np.zeros(member.size, bool))
            continue
        (track, before), part = latest[member.id], parts[member.id]
        if id(track) not in replayed:
            # A pass that has just ended has reached everything.
            ended = track.stream.drawn > 0 and track.stream.drawn % track.stream.size == 0
            replayed[id(track)] = [seen | ended for seen in track.seen(track.stream.drawn)]
        seen = before.among_all(replayed[id(track)][track.members.index(before)])
        if isinstance(part.whole, Windows) and before.window != member.window:
            seen = _in_other_windows(seen, before.window, part.whole)
        flags.append(np.delete(np.delete(seen, member.dropped), part.left_out))
    return np.concatenate(flags)


def _in_other_windows(seen: np.ndarray, seq_len: int, windows: Windows) -> np.ndarray:
    """Which of `windows` have a token of the seen windows of `seq_len`."""
    flags = []
    for size in map(len, windows.streams):
        counts, seen = np.cumsum(np.insert(seen[: (count := -(-size // seq_len))], 0, False)), seen[count:]
        starts = np.arange(0, size, windows.seq_len)
        lasts = np.minimum(starts + windows.seq_len, size) - 1
        flags.append(counts[lasts // seq_len + 1] > counts[starts // seq_len])
    return np.concatenate(flags)
