"""Choosing the rows and windows to hold out. Held out means never seen: not by this run, nor by one it starts from.

Neither the seed nor the weights play a part, so that runs on the same data can be compared. A run chooses once, and
records its choice as `data.split`. A split numbers conversations by their `row_id`, and running text by its windows.
Where a function takes `share`, that is the value of `data.validation`, and None stands for the default.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import pairwise

import numpy as np

from outlast.data.sampling.order import splitmix64
from outlast.data.sampling.prompt_groups import NO_KEYS, PromptGroups, group_prompts, trained_keys, windows_within
from outlast.data.tokenize.examples import ConversationExamples, SourceSubset, TextWindows
from outlast.data.tokenize.loaded_source import LoadedSource
from outlast.errors import InputError
from outlast.job.settings.training import Split
from outlast.storage.cache import hash_values

DEFAULT_SHARE = 0.02
DEFAULT_MAX_HELD_OUT = 500
"""By default, no more rows or windows than this are held out of one source, or scored in all."""
_NO_NUMBERS = np.empty(0, np.int64)


@dataclass(frozen=True)
class Ancestry:
    """What the runs that a job starts from have trained on."""

    keys: np.ndarray = field(default_factory=lambda: NO_KEYS)
    """The `trained_keys` of their prompts, documents and token shards."""
    splits: Mapping[str, Split] = field(default_factory=dict)
    """The nearest ancestor's splits of running text, by their `content`."""


def ancestry_from(train: list[PromptGroups], splits: Sequence[Split]) -> Ancestry:
    """Return what a run with these training sources and splits trains on, for the runs that will start from it."""
    keys = []
    text_splits = {}
    for prompts, split in zip(train, splits, strict=False):
        keys.append(trained_keys(prompts, from_gaps(split.withheld)))
        if split.window:
            text_splits[split.content] = split
    return Ancestry(np.unique(np.concatenate(keys)), text_splits)


def choose_splits(
    train: list[LoadedSource], validation: list[LoadedSource], share: float | None, ancestry: Ancestry
) -> list[Split]:
    """Return a split for each source of `train`, and then for each of `validation`.

    Without validation files, a `share` of each training source is held out.
    """
    sources = group_prompts(train + validation)
    if validation:
        return _splits_for_validation_files(sources[: len(train)], sources[len(train) :], ancestry)
    counts = counts_to_hold_out([prompts.size for prompts in sources], share)
    held_out_groups = _groups_to_hold_out(sources, counts, ancestry)
    held_out = []
    for prompts, count in zip(sources, counts, strict=True):
        if isinstance(prompts.source.all_examples, TextWindows):
            held_out.append(_windows_to_hold_out(prompts, count, sources, ancestry))
        else:
            held_out.append((prompts.rows[np.isin(prompts.groups, held_out_groups)], 0))
    return make_share_splits(sources, held_out, share)


def make_share_splits(
    sources: list[PromptGroups], held_out: list[tuple[np.ndarray, int]], share: float | None
) -> list[Split]:
    """Make each source's split from `held_out`: the numbers of its withheld rows or windows, and the windows' length.

    All of those are scored, unless the share is the default and they are too many. Each source then has its part of
    the limit scored, in proportion to its size.
    """
    total_size = sum(prompts.size for prompts in sources)
    is_over_limit = share is None and sum(len(numbers) for numbers, _ in held_out) > DEFAULT_MAX_HELD_OUT
    splits = []
    for prompts, (numbers, window) in zip(sources, held_out, strict=True):
        scored_count = len(numbers)
        if is_over_limit:
            scored_count = min(scored_count, DEFAULT_MAX_HELD_OUT * prompts.size // total_size)
        scored = numbers[spaced_indices(len(numbers), scored_count)]
        splits.append(make_split(prompts.source, numbers, scored, window, share))
    return splits


def spaced_indices(size: int, count: int) -> np.ndarray:
    """Pick `count` indices below `size`: one from each of `count` equal stretches. The choice has no seed."""
    edges = np.linspace(0, size, count + 1).round().astype(np.int64)
    offsets = splitmix64(np.arange(count)) % np.diff(edges).astype(np.uint64)
    return edges[:-1] + offsets.astype(np.int64)


def counts_to_hold_out(sizes: list[int], share: float | None) -> list[int]:
    """Return how many rows or windows to hold out of sources with these sizes. Each keeps at least one to train on.

    Each source gives what it would alone, so that adding a source does not change the others' split.
    """
    counts = [min(_count_for_share(size, share), size - 1) for size in sizes]
    return counts if any(counts) else proportional_counts(sizes, share)


def proportional_counts(sizes: list[int], share: float | None) -> list[int]:
    """Divide the count that all the sources together would hold out among them, in proportion to their sizes."""
    total_size = sum(sizes)
    total_count = _count_for_share(total_size, share)
    edges = [round(total_count * size_before / total_size) for size_before in np.cumsum([0, *sizes])]
    return [min(stop - start, size - 1) for (start, stop), size in zip(pairwise(edges), sizes, strict=True)]


def _count_for_share(size: int, share: float | None) -> int:
    """Return how many of `size` rows a share stands for. A share that the user gave, unless 0, is at least one row."""
    if share is None:
        return min(round(DEFAULT_SHARE * size), DEFAULT_MAX_HELD_OUT)
    return max(round(share * size), 1) if share > 0 else 0


def _groups_to_hold_out(sources: list[PromptGroups], counts: list[int], ancestry: Ancestry) -> np.ndarray:
    """Choose groups of conversations that make up about `counts` rows of each source.

    A group is held out of every source that has it. No group that an ancestor has trained on is chosen.
    """
    conversations = [
        (prompts, count)
        for prompts, count in zip(sources, counts, strict=True)
        if isinstance(prompts.source.all_examples, ConversationExamples)
    ]
    no_groups = np.empty(0, np.uint64)
    trained = [prompts.groups[prompts.is_among(ancestry.keys)] for prompts, _ in conversations]
    trained_groups = np.concatenate([no_groups, *trained])
    held_out = no_groups
    for prompts, count in conversations:
        if count:
            held_out = np.union1d(held_out, _pick_groups(prompts, count, trained_groups))
    for prompts, _ in conversations:
        if np.isin(prompts.groups, held_out).all():  # the source must keep something to train on
            held_out = held_out[held_out != prompts.groups[0]]
    return held_out


def _pick_groups(prompts: PromptGroups, row_count: int, excluded: np.ndarray) -> np.ndarray:
    """Pick groups of one source, evenly over its files, that have about `row_count` rows in all."""
    groups, first_rows, sizes = np.unique(prompts.groups, return_index=True, return_counts=True)
    # A prompt that fills much of the file would be most of the score, and training would miss it.
    is_eligible = ~np.isin(groups, excluded) & (sizes <= max(row_count, 2 * sizes.mean()))
    eligible = groups[is_eligible][np.argsort(first_rows[is_eligible])]
    if not len(eligible):
        return eligible
    wanted = max(round(row_count / sizes[is_eligible].mean()), 1)
    return eligible[spaced_indices(len(eligible), min(wanted, len(eligible), len(groups) - 1))]


def _windows_to_hold_out(
    text: PromptGroups, count: int, all_sources: list[PromptGroups], ancestry: Ancestry
) -> tuple[np.ndarray, int]:
    """Choose up to `count` windows of running text that training will not see. Return their numbers and length."""
    windows = text.source.all_examples
    assert isinstance(windows, TextWindows)
    if not count:
        return _NO_NUMBERS, windows.seq_len
    parent_split = ancestry.splits.get(_content_digest(text.source))
    if parent_split:
        return _windows_of_parent(windows, count, parent_split), parent_split.window
    groups, copies = np.unique(np.concatenate([prompts.groups for prompts in all_sources]), return_counts=True)
    is_seen = np.isin(text.groups, groups[copies > 1]) | text.is_among(ancestry.keys)
    if not is_seen.any():
        return spaced_indices(len(windows), count), windows.seq_len
    eligible = windows_within(text, ~is_seen)
    return eligible[spaced_indices(len(eligible), min(count, len(eligible)))], windows.seq_len


def _windows_of_parent(windows: TextWindows, count: int, parent_split: Split) -> np.ndarray:
    """Choose among the windows that a parent run held out, since only those are unseen.

    They keep the parent's length, and have about as many tokens as `count` of this run's `windows`. None is chosen if
    nothing would be left to train on.
    """
    numbers = from_gaps(parent_split.withheld)
    wanted = max(round(count * windows.seq_len / parent_split.window), 1)
    numbers = numbers[spaced_indices(len(numbers), min(wanted, len(numbers)))]
    covers_everything = len(windows.overlapping(numbers, parent_split.window)) >= len(windows)
    return _NO_NUMBERS if covers_everything else numbers


def _splits_for_validation_files(
    train: list[PromptGroups], validation: list[PromptGroups], ancestry: Ancestry
) -> list[Split]:
    """Return the splits of a job that has validation files.

    Training gives up the conversations whose prompts those files have, so that the files can be scored whole. What is
    still trained on, by this run or an ancestor, is left out of the score.
    """
    validation_groups = np.concatenate([prompts.groups for prompts in validation])
    splits = []
    trained = []
    for prompts in train:
        is_withheld = np.isin(prompts.groups, validation_groups) & isinstance(
            prompts.source.all_examples, ConversationExamples
        )
        if is_withheld.all():
            raise InputError(
                f"{prompts.source.name}: data.validation has the prompt of every row, so none is left to train on. "
                "Give data.validation other rows, or a share such as 10%. To score training rows, name them in the "
                "data of an eval.",
                "data.validation",
            )
        splits.append(make_split(prompts.source, prompts.rows[is_withheld], _NO_NUMBERS))
        trained.append(prompts.groups[~is_withheld])

    trained_groups = np.concatenate(trained)
    for prompts in validation:
        unseen = unseen_numbers(prompts, np.isin(prompts.groups, trained_groups) | prompts.is_among(ancestry.keys))
        if not len(unseen):
            raise InputError(
                f"{prompts.source.name}: this run, or one that it starts from, trains on all of it, so a score on it "
                "would say nothing. Give data.validation other rows, or set it to 0.",
                "data.validation",
            )
        splits.append(make_split(prompts.source, _NO_NUMBERS, unseen))
    return splits


def unseen_numbers(prompts: PromptGroups, is_seen: np.ndarray) -> np.ndarray:
    """Return the ids of the rows not flagged by `is_seen`; for running text, the windows within such documents."""
    if isinstance(prompts.source.all_examples, TextWindows):
        return windows_within(prompts, ~is_seen)
    return prompts.rows[~is_seen]


def make_split(
    source: LoadedSource, withheld: np.ndarray, scored: np.ndarray, window: int = 0, share: float | None = 0
) -> Split:
    """Make the record of a source's split. Windows of running text have this run's length, unless `window` is set."""
    if isinstance(source.all_examples, TextWindows):
        window = window or source.all_examples.seq_len
    return Split(
        content=_content_digest(source), share=share, withheld=to_gaps(withheld), scored=to_gaps(scored), window=window
    )


def _content_digest(source: LoadedSource) -> str:
    """Hash what a split's numbers depend on. Rows keep their numbers under any tokenizer, and windows do not."""
    prepared = source.prepared
    return hash_values(prepared.content, len(prepared.tokens) if prepared.kind == "text" else None)


def splits_still_apply(splits: Sequence[Split], sources: list[LoadedSource], share: float | None) -> bool:
    """Return whether recorded splits were chosen for these sources and this share.

    A job whose split leaves nothing to score has had its share set to 0, and keeps that split.
    """
    have_same_share = all(split.share == share or (share == 0 and not split.scored) for split in splits)
    return have_same_share and [split.content for split in splits] == list(map(_content_digest, sources))


def training_part(source: LoadedSource, split: Split) -> SourceSubset:
    """Return a source's examples without those that share a row or a token with what the split withholds."""
    examples = source.all_examples
    withheld = from_gaps(split.withheld)
    if isinstance(examples, TextWindows):
        return SourceSubset(examples, examples.overlapping(withheld, split.window))
    return SourceSubset(examples, np.flatnonzero(np.isin(examples.row_ids(), withheld)))


def validation_part(source: LoadedSource, split: Split) -> SourceSubset:
    """Return the examples of a source that its split scores."""
    examples = source.all_examples
    scored = from_gaps(split.scored)
    if isinstance(examples, TextWindows):
        return SourceSubset(TextWindows(examples.streams, split.window), scored, only_held_out=True)
    return SourceSubset(examples, np.flatnonzero(np.isin(examples.row_ids(), scored)), only_held_out=True)


def to_gaps(numbers: np.ndarray) -> str:
    """Write ascending numbers as the gaps between them, which is shorter: 3, 5 and 10 become `3 2 5`."""
    return " ".join(map(str, np.diff(numbers, prepend=0).tolist()))


def from_gaps(text: str) -> np.ndarray:
    """Read numbers that were written as the gaps between them: `3 2 5` gives 3, 5 and 10."""
    return np.cumsum(np.array(text.split(), np.int64))
