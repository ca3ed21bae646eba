"""Which rows and windows are held out. Held out means never seen: not by this run, nor by one that it starts from.

Neither the seed nor the weights play a part, so that runs on the same data can be compared. A run chooses once, and
records its choice as `data.split`.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import pairwise

import numpy as np

from outlast.data.sampling.order import scramble
from outlast.data.sampling.prompt_groups import NO_KEYS, Prompts, group_prompts, trained_keys, windows_within
from outlast.data.tokenize.examples import Conversations, Part, Windows
from outlast.data.tokenize.source import Loaded
from outlast.errors import InputError
from outlast.job.settings.training import Split
from outlast.storage.cache import digest

DEFAULT_SHARE = 0.02
DEFAULT_MOST = 500
_NONE = np.empty(0, np.int64)


@dataclass(frozen=True)
class Ancestry:
    """What the runs that a job starts from have trained on."""

    keys: np.ndarray = field(default_factory=lambda: NO_KEYS)
    """Of their prompts, documents and token shards, from `trained_keys`."""
    splits: Mapping[str, Split] = field(default_factory=dict)
    """The nearest one's splits of running text, by their `content`."""


def ancestry_from(train: list[Prompts], splits: Sequence[Split]) -> Ancestry:
    """What a run with these sources and splits trains on."""
    pairs = list(zip(train, splits, strict=False))
    keys = [trained_keys(prompts, from_gaps(split.withheld)) for prompts, split in pairs]
    return Ancestry(np.unique(np.concatenate(keys)), {split.content: split for _, split in pairs if split.window})


def choose_splits(train: list[Loaded], validation: list[Loaded], share: float | None, before: Ancestry) -> list[Split]:
    """One for each source of `train` and then of `validation`. `share` is used where there are no validation files."""
    prompts = group_prompts(train + validation)
    if validation:
        return _around_files(prompts[: len(train)], prompts[len(train) :], before)
    counts = counts_to_hold_out([each.size for each in prompts], share)
    groups = _held_groups(prompts, counts, before)
    held = []
    for each, count in zip(prompts, counts, strict=True):
        if isinstance(each.source.whole, Windows):
            held.append(_held_windows(each, count, prompts, before))
        else:
            held.append((each.rows[np.isin(each.groups, groups)], 0))
    return splits_of_share(prompts, held, share)


def splits_of_share(prompts: list[Prompts], held: list[tuple[np.ndarray, int]], share: float | None) -> list[Split]:
    """`held` has each source's withheld rows or windows, with the windows' length. By default only some are scored."""
    total = sum(each.size for each in prompts)
    is_too_many = share is None and sum(len(numbers) for numbers, _ in held) > DEFAULT_MOST
    splits = []
    for each, (numbers, window) in zip(prompts, held, strict=True):
        scored = min(len(numbers), DEFAULT_MOST * each.size // total) if is_too_many else len(numbers)
        splits.append(split_of(each.source, numbers, numbers[spread_over(len(numbers), scored)], window, share))
    return splits


def spread_over(size: int, count: int) -> np.ndarray:
    """One index from each of `count` equal stretches."""
    edges = np.linspace(0, size, count + 1).round().astype(np.int64)
    return edges[:-1] + (scramble(np.arange(count)) % np.diff(edges).astype(np.uint64)).astype(np.int64)


def counts_to_hold_out(sizes: list[int], share: float | None) -> list[int]:
    """Each source gives what it would alone, so that adding a source does not move the others' split."""
    counts = [min(_wanted(size, share), size - 1) for size in sizes]
    return counts if any(counts) else shared_out(sizes, share)


def shared_out(sizes: list[int], share: float | None) -> list[int]:
    """For sources that are each too small: their parts of what they would give together."""
    total = sum(sizes)
    edges = [round(_wanted(total, share) * before / total) for before in np.cumsum([0, *sizes])]
    return [min(stop - start, size - 1) for (start, stop), size in zip(pairwise(edges), sizes, strict=True)]


def _wanted(size: int, share: float | None) -> int:
    return min(round(DEFAULT_SHARE * size), DEFAULT_MOST) if share is None else max(round(share * size), share > 0)


def _held_groups(prompts: list[Prompts], counts: list[int], before: Ancestry) -> np.ndarray:
    """The groups of rows to hold out. A group is held out of every source that has it."""
    conversations = [each for each in prompts if isinstance(each.source.whole, Conversations)]
    seen = np.concatenate(
        [np.empty(0, np.uint64), *(each.groups[each.is_among(before.keys)] for each in conversations)]
    )
    held = np.empty(0, np.uint64)
    for each, count in zip(prompts, counts, strict=True):
        if not count or isinstance(each.source.whole, Windows):
            continue
        groups, firsts, sizes = np.unique(each.groups, return_index=True, return_counts=True)
        # A prompt that fills much of the file would be most of the score, and training would miss it.
        is_free = ~np.isin(groups, seen) & (sizes <= max(count, 2 * sizes.mean()))
        free = groups[is_free][np.argsort(firsts[is_free])]
        if len(free):
            wanted = max(round(count / sizes[is_free].mean()), 1)
            held = np.union1d(held, free[spread_over(len(free), min(wanted, len(free), len(groups) - 1))])
    for each in conversations:
        if np.isin(each.groups, held).all():
            held = held[held != each.groups[0]]
    return held


def _held_windows(text: Prompts, count: int, prompts: list[Prompts], before: Ancestry) -> tuple[np.ndarray, int]:
    """The windows to hold out, and their length."""
    windows = text.source.whole
    assert isinstance(windows, Windows)
    if not count:
        return _NONE, windows.seq_len
    inherited = before.splits.get(content_of(text.source))
    if inherited:
        # Only the parent's own windows are unseen. They keep their length, whatever this run's is.
        numbers = from_gaps(inherited.withheld)
        count = min(max(round(count * windows.seq_len / inherited.window), 1), len(numbers))
        numbers = numbers[spread_over(len(numbers), count)]
        covered = windows.overlapping(*Windows(windows.streams, inherited.window).spans(numbers))
        return numbers if len(covered) < len(windows) else _NONE, inherited.window
    groups, copies = np.unique(np.concatenate([each.groups for each in prompts]), return_counts=True)
    is_seen = np.isin(text.groups, groups[copies > 1]) | text.is_among(before.keys)
    if not is_seen.any():
        return spread_over(len(windows), count), windows.seq_len
    free = windows_within(text, ~is_seen)
    return free[spread_over(len(free), min(count, len(free)))], windows.seq_len


def _around_files(train: list[Prompts], validation: list[Prompts], before: Ancestry) -> list[Split]:
    """Training gives up the rows whose prompts the validation files have, so that those files are scored whole."""
    asked = np.concatenate([each.groups for each in validation])
    splits = []
    trained = []
    for each in train:
        is_asked = np.isin(each.groups, asked) & isinstance(each.source.whole, Conversations)
        if is_asked.all():
            source = each.source.prepared.source
            raise InputError(
                f"{source.path}: data.validation has the prompt of every row, so none is left to train on. Give "
                "data.validation other rows, or a share such as 10%. To score training rows, name them in the "
                "data of an eval.",
                "data.validation",
            )
        splits.append(split_of(each.source, each.rows[is_asked], _NONE))
        trained.append(each.groups[~is_asked])
    for each in validation:
        unseen = unseen_in(each, np.isin(each.groups, np.concatenate(trained)) | each.is_among(before.keys))
        if not len(unseen):
            source = each.source.prepared.source
            raise InputError(
                f"{source.path}: this run, or one that it starts from, trains on all of it, so a score on it would "
                "say nothing. Give data.validation other rows, or set it to 0.",
                "data.validation",
            )
        splits.append(split_of(each.source, _NONE, unseen))
    return splits


def unseen_in(prompts: Prompts, is_seen: np.ndarray) -> np.ndarray:
    """The source's rows that are not seen, or its windows that lie in documents that are not."""
    return windows_within(prompts, ~is_seen) if isinstance(prompts.source.whole, Windows) else prompts.rows[~is_seen]


def split_of(
    source: Loaded, withheld: np.ndarray, scored: np.ndarray, window: int = 0, share: float | None = 0
) -> Split:
    if isinstance(source.whole, Windows):
        window = window or source.whole.seq_len
    return Split(
        content=content_of(source), share=share, withheld=to_gaps(withheld), scored=to_gaps(scored), window=window
    )


def content_of(source: Loaded) -> str:
    """Rows keep their numbers under any tokenizer. Windows do not."""
    prepared = source.prepared
    return digest(prepared.content, len(prepared.tokens) if prepared.kind == "text" else None)


def is_split_of(splits: Sequence[Split], sources: list[Loaded], share: float | None) -> bool:
    """A job whose split leaves nothing to score has its share set to 0, and keeps that split."""
    is_of_share = all(split.share == share or (share == 0 and not split.scored) for split in splits)
    return is_of_share and [split.content for split in splits] == list(map(content_of, sources))


def training_part(source: Loaded, split: Split) -> Part:
    whole = source.whole
    numbers = from_gaps(split.withheld)
    if isinstance(whole, Windows):
        return Part(whole, whole.overlapping(*Windows(whole.streams, split.window).spans(numbers)))
    return Part(whole, np.flatnonzero(np.isin(whole.row_ids(), numbers)))


def validation_part(source: Loaded, split: Split) -> Part:
    whole = source.whole
    numbers = from_gaps(split.scored)
    if isinstance(whole, Windows):
        return Part(Windows(whole.streams, split.window), numbers, only=True)
    return Part(whole, np.flatnonzero(np.isin(whole.row_ids(), numbers)), only=True)


def to_gaps(numbers: np.ndarray) -> str:
    return " ".join(map(str, np.diff(numbers, prepend=0).tolist()))


def from_gaps(text: str) -> np.ndarray:
    return np.cumsum(np.array(text.split(), np.int64))
