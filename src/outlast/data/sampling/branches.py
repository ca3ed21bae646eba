"""What a run has taken of each source, so that a branch onto another mix goes on to the examples not yet seen.

Checkpoints store the fields of these classes by name.
"""

from collections import Counter
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Self

import numpy as np

from outlast.data.sampling.order import Order, Stage, Stream
from outlast.data.sampling.training_data import TrainingData
from outlast.data.tokenize.examples import ConversationExamples, SourceSubset, TextWindows, chunks, skip_table
from outlast.storage.cache import hash_values

Saved = dict[str, Any]
"""An object's fields as a checkpoint holds them: plain values and arrays."""

_NO_INDICES = np.empty(0, np.int64)
_ARRAY_FIELDS = ("withheld", "dropped")


@dataclass(frozen=True, eq=False)
class TrackedSource:
    """One source of a run, with all that decides how the run numbers that source's training examples."""

    id: str
    """A hash of the source's content, so that a source may be moved, or listed in another place."""
    path: str
    size: int
    """The number of its training examples."""
    withheld: np.ndarray
    """The indices of the examples that are held out."""
    window: int
    """The length of a window for running text, and 0 for rows."""
    dropped: np.ndarray
    """The indices of the records that `seq_len` leaves out."""

    def is_numbered_as(self, other: "TrackedSource") -> bool:
        """Return whether each index stands for the same training example in both."""
        return (
            (self.id, self.size, self.window) == (other.id, other.size, other.window)
            and np.array_equal(self.withheld, other.withheld)
            and np.array_equal(self.dropped, other.dropped)
        )

    def flags_for_all_records(self, flags: np.ndarray) -> np.ndarray:
        """Expand a flag for each training example to one for each record or window. Those not trained on get False."""
        with_withheld = np.insert(flags, skip_table(self.withheld), False)
        return np.insert(with_withheld, skip_table(self.dropped), False)

    def saved(self) -> Saved:
        """Return the fields for a checkpoint, with None for an empty array."""
        return vars(self) | {name: None for name in _ARRAY_FIELDS if not len(getattr(self, name))}

    @classmethod
    def load(cls, saved: Saved) -> Self:
        empty_arrays: Saved = {name: _NO_INDICES for name in _ARRAY_FIELDS if saved[name] is None}
        return cls(**saved | empty_arrays)


@dataclass(frozen=True)
class Track:
    """A stream, and the sources whose examples it draws from, laid end to end."""

    members: list[TrackedSource]
    stream: Stream

    def seen_in_current_pass(self, draws: int) -> list[np.ndarray]:
        """Return, for each source, a flag for each example: whether the pass under way after `draws` has given it."""
        stream = self.stream
        pass_start = draws - draws % stream.size
        seen = np.zeros(stream.size, bool)
        if stream.gaps is not None and pass_start == 0:
            seen = self._seen_by_parent()
            pass_start = len(stream.gaps)
        for offsets in chunks(draws - pass_start):
            seen[stream.at(pass_start + offsets)] = True
        return np.split(seen, np.cumsum([member.size for member in self.members])[:-1])

    def draws_by_source(self, draws: int) -> Counter[str]:
        """Count how many of the stream's first `draws` fell on each source, by the source's id."""
        if len(self.members) == 1:
            return Counter({self.members[0].id: draws})
        whole_passes = draws // self.stream.size
        counts = Counter[str]()
        for member, seen in zip(self.members, self.seen_in_current_pass(draws), strict=True):
            counts[member.id] = whole_passes * member.size + int(seen.sum())
        return counts

    def is_read_as(self, other: "Track") -> bool:
        """Return whether both tracks have the same examples, and the same settings for shuffling them."""
        return (
            (self.stream.seed, self.stream.shuffle) == (other.stream.seed, other.stream.shuffle)
            and len(self.members) == len(other.members)
            and all(map(TrackedSource.is_numbered_as, self.members, other.members))
        )

    def _seen_by_parent(self) -> np.ndarray:
        """Return a flag for each example: whether it is among the stream's `gaps`, which must be set."""
        gaps = self.stream.gaps
        assert gaps is not None
        flags = np.zeros(self.stream.size, bool)
        flags[gaps + np.arange(len(gaps))] = True
        return flags

    def saved(self) -> Saved:
        """Return the fields for a checkpoint. The stream's `gaps` are stored as one bit for each example."""
        return {
            "members": [member.saved() for member in self.members],
            "stream": vars(self.stream) | {"gaps": None},
            "seen": None if self.stream.gaps is None else np.packbits(self._seen_by_parent()),
        }

    @classmethod
    def load(cls, saved: Saved) -> Self:
        stream = Stream(**saved["stream"])
        if saved["seen"] is not None:
            stream = replace(stream, gaps=skip_table(np.flatnonzero(np.unpackbits(saved["seen"]))))
        return cls(list(map(TrackedSource.load, saved["members"])), stream)


class _LastUse(NamedTuple):
    """How a source was last read, by a run or by one of its ancestors."""

    track: Track
    member: TrackedSource


@dataclass(frozen=True)
class Mix:
    """A run's order of examples, with what its ancestors took. It is the same in each of the run's checkpoints."""

    tracks: list[Track]
    weights: list[float]
    origin: int = 0
    """The position at which the run began to read these tracks."""
    past: list[Track] = field(default_factory=list)
    """The tracks of sources that are no longer read, and may come back in a later branch. The latest is first."""
    trained: Counter[str] = field(default_factory=Counter)
    """How many examples of each source were trained on before this run's own steps, by the source's id."""
    stages: list[Stage] = field(default_factory=list)

    @classmethod
    def of(cls, data: TrainingData) -> Self:
        """Return the mix of a run that reads `data` from its start."""
        members = _members_of(data)
        has_stream_for_each_source = len(data.order.sizes) > 1
        groups = [[member] for member in members] if has_stream_for_each_source else [members]
        return cls(list(map(Track, groups, data.order.streams)), data.order.weights)

    @property
    def members(self) -> list[TrackedSource]:
        return [member for track in self.tracks for member in track.members]

    @property
    def order(self) -> Order:
        streams = [track.stream for track in self.tracks]
        sizes = [stream.size for stream in streams]
        return Order(sizes, self.weights, streams[0].seed, streams[0].shuffle, self.origin, streams, self.stages)

    def is_read_as(self, other: "Mix") -> bool:
        """Return whether both mixes have the same examples, weights and settings for shuffling."""
        return self.weights == other.weights and all(map(Track.is_read_as, self.tracks, other.tracks))

    def with_stages(self, position: int, stages: list[Stage]) -> "Mix":
        """Return a mix that keeps this one's weights before `position`, and from there follows `stages`.

        One of `stages` must have begun by `position`.
        """
        merged = [(start, weights) for start, weights in self.stages if start < position]
        weights_before = merged[-1][1] if merged else self.weights
        weights_now = [weights for start, weights in stages if start <= position][-1]
        if weights_now != weights_before:
            merged.append((position, weights_now))
        merged += [(start, weights) for start, weights in stages if start > position]
        return replace(self, stages=merged)

    def branch(self, data: TrainingData, start: int, stop: int) -> "Mix":
        """Return the mix of a branch that reads `data`, after this run has trained on the positions `start` to `stop`.

        A source that this run or an ancestor has read goes on with the examples that its last pass had not reached.
        """
        trained = self.trained.copy()
        stopped_tracks = []
        for track, at_start, at_stop in zip(self.tracks, self.order.drawn(start), self.order.drawn(stop), strict=True):
            trained += track.draws_by_source(at_stop) - track.draws_by_source(at_start)
            stopped_tracks.append(replace(track, stream=replace(track.stream, drawn=at_stop)))
        fresh = Mix.of(data)
        if self.is_read_as(fresh):
            return replace(self, trained=trained)

        earlier_tracks = [*stopped_tracks, *self.past]
        last_uses = {
            member.id: _LastUse(track, member) for track in reversed(earlier_tracks) for member in track.members
        }
        parts = {member.id: part for member, part in zip(fresh.members, data.train.parts, strict=True)}
        first_free_number = 1 + max(track.stream.number for track in earlier_tracks)
        tracks = [
            _continued_track(track, number, last_uses, parts)
            for number, track in enumerate(fresh.tracks, first_free_number)
        ]
        for member in fresh.members:
            if member.window and member.id in last_uses:
                # What was trained on is counted in windows of the new length.
                trained[member.id] = round(trained[member.id] * last_uses[member.id].member.window / member.window)
        left_behind = [use.track for source_id, use in last_uses.items() if source_id not in parts]
        past = [track for track in earlier_tracks if any(track is other for other in left_behind)]
        return Mix(tracks, fresh.weights, stop, past, trained)

    def warnings(self, parent: "Mix") -> list[str]:
        """Return a warning for each source whose path the parent run read too, but with other content."""
        known_ids = {member.id for track in [*parent.tracks, *parent.past] for member in track.members}
        parent_paths = {member.path for member in parent.members}
        return [
            f"{member.path} is not what the parent read there, so it counts as a new source, and rows that "
            "both have may come again. To add rows to a run, list them as a source of their own."
            for member in self.members
            if member.id not in known_ids and member.path in parent_paths
        ]

    def saved(self) -> Saved:
        """Return the fields for a checkpoint."""
        return vars(self) | {
            "tracks": [track.saved() for track in self.tracks],
            "past": [track.saved() for track in self.past],
            "trained": dict(self.trained),
        }

    @classmethod
    def load(cls, saved: Saved) -> Self:
        return cls(
            tracks=list(map(Track.load, saved["tracks"])),
            weights=saved["weights"],
            origin=saved["origin"],
            past=list(map(Track.load, saved["past"])),
            trained=Counter(saved["trained"]),
            stages=[(position, weights) for position, weights in saved["stages"]],
        )


def _members_of(data: TrainingData) -> list[TrackedSource]:
    """Describe each training source of `data`, under an id that follows from its content."""
    members = []
    for index, (source, part) in enumerate(zip(data.sources, data.train.parts, strict=True)):
        prepared = source.prepared
        path = prepared.source.path
        examples = source.all_examples
        # One file may be listed twice, as with other columns. The listings are ranked by how they are read.
        listings_before = sum(
            other.prepared.content == prepared.content and (other.prepared.key, other_index) < (prepared.key, index)
            for other_index, other in enumerate(data.sources)
        )
        if isinstance(examples, ConversationExamples):
            source_id = hash_values(prepared.content, ["rows", len(prepared.records)], listings_before)
            members.append(TrackedSource(source_id, path, len(part), part.held_out, 0, examples.dropped))
        else:
            source_id = hash_values(prepared.content, ["tokens", len(prepared.tokens)], listings_before)
            members.append(TrackedSource(source_id, path, len(part), part.held_out, examples.seq_len, _NO_INDICES))
    return members


def _continued_track(
    fresh: Track, number: int, last_uses: dict[str, _LastUse], parts: dict[str, SourceSubset]
) -> Track:
    """Return the track with which a branch reads the sources of `fresh`.

    If an earlier track read just these sources in the same way, it simply goes on. Otherwise a new stream, with the
    given `number`, begins with the examples that have not been seen. `last_uses` and `parts` are by the source's id.
    """
    earlier = [last_uses[member.id].track for member in fresh.members if member.id in last_uses]
    if earlier and all(track is earlier[0] for track in earlier) and earlier[0].is_read_as(fresh):
        return earlier[0]
    stream = replace(fresh.stream, number=number)
    if earlier:
        seen = np.flatnonzero(_seen_by_ancestors(fresh.members, last_uses, parts))
        if 0 < len(seen) < stream.size:
            stream = replace(stream, drawn=len(seen), gaps=skip_table(seen))
    return Track(fresh.members, stream)


def _seen_by_ancestors(
    members: list[TrackedSource], last_uses: dict[str, _LastUse], parts: dict[str, SourceSubset]
) -> np.ndarray:
    """Return a flag for each training example of `members`: whether the last pass over its source had reached it."""
    seen_by_track: dict[int, list[np.ndarray]] = {}
    flags = []
    for member in members:
        if member.id not in last_uses:
            flags.append(np.zeros(member.size, bool))
            continue
        track, old_member = last_uses[member.id]
        if id(track) not in seen_by_track:
            drawn = track.stream.drawn
            pass_just_ended = drawn > 0 and drawn % track.stream.size == 0  # and so has reached everything
            seen_by_track[id(track)] = [seen | pass_just_ended for seen in track.seen_in_current_pass(drawn)]
        seen = old_member.flags_for_all_records(seen_by_track[id(track)][track.members.index(old_member)])
        part = parts[member.id]
        if isinstance(part.all_examples, TextWindows) and old_member.window != member.window:
            seen = _seen_in_new_windows(seen, old_member.window, part.all_examples)
        flags.append(np.delete(np.delete(seen, member.dropped), part.held_out))
    return np.concatenate(flags)


def _seen_in_new_windows(old_flags: np.ndarray, old_seq_len: int, windows: TextWindows) -> np.ndarray:
    """Return a flag for each of `windows`: whether it shares a token with a flagged window of length `old_seq_len`."""
    flags = []
    for stream in windows.streams:
        old_count = -(-len(stream) // old_seq_len)
        flagged_before = np.cumsum(np.insert(old_flags[:old_count], 0, False))
        old_flags = old_flags[old_count:]
        first_tokens = np.arange(0, len(stream), windows.seq_len)
        last_tokens = np.minimum(first_tokens + windows.seq_len, len(stream)) - 1
        flags.append(flagged_before[last_tokens // old_seq_len + 1] > flagged_before[first_tokens // old_seq_len])
    return np.concatenate(flags)
