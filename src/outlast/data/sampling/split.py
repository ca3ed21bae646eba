"""Choosing the rows and windows to hold out. Held out means never seen: not by this run, nor by one it starts from.

Neither the seed nor the weights play a part, so that runs on the same data can be compared. A run chooses once, and
records its choice as `data.split`. A split numbers conversations by their `row_id`, and running text by its windows.
Where a function takes `share`, that is the value of `data.validation` or `data.test`, and None stands for the default.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from outlast.data.sampling.group_choice import GroupChoice
from outlast.data.sampling.order import spaced_indices
from outlast.data.sampling.prompt_groups import (
    NO_GROUPS,
    NO_KEYS,
    PromptGroups,
    asked_later,
    group_prompts,
    groups_among,
    held_out_keys,
    trained_keys,
    windows_within,
)
from outlast.data.tokenize.examples import SourceSubset, TextWindows, nth_unskipped, skip_table
from outlast.data.tokenize.loaded_source import LoadedSource
from outlast.errors import InputError
from outlast.job.settings.training import Data, Split, SplitName
from outlast.storage.cache import hash_values

DEFAULT_SHARE = 0.02
DEFAULT_MAX_HELD_OUT = 500
"""By default, no more rows or windows than this are held out of one source, or scored in all."""
_NO_NUMBERS = np.empty(0, np.int64)


@dataclass(frozen=True)
class Ancestry:
    """What the runs that a job starts from have trained on, and what they held out."""

    keys: np.ndarray = field(default_factory=lambda: NO_KEYS)
    """The `trained_keys` of their prompts, documents and token shards."""
    splits: Mapping[str, Split] = field(default_factory=dict)
    """The nearest ancestor's splits of running text, by their `content`."""
    validated: np.ndarray = field(default_factory=lambda: NO_KEYS)
    """The `held_out_keys` of their validation rows."""
    tested: np.ndarray = field(default_factory=lambda: NO_KEYS)
    """The `held_out_keys` of their test rows."""
    keeps_held_out: bool = False
    """Whether every row that they held out stays held out, even where the job's share is far smaller."""


class JobSources(NamedTuple):
    """A job's sources. `data.split` has an entry for each, in this order."""

    train: list[LoadedSource]
    validation: list[LoadedSource]
    """The files of `data.validation`. Empty if that is a share."""
    test: list[LoadedSource]
    """The files of `data.test`. Empty if that is a share."""

    @property
    def all(self) -> list[LoadedSource]:
        return self.train + self.validation + self.test


def ancestry_from(train: list[PromptGroups], splits: Sequence[Split]) -> Ancestry:
    """Return what a run with these training sources and splits trains on and holds out, for the runs after it."""
    keys = []
    validated = []
    tested = []
    text_splits = {}
    for prompts, split in zip(train, splits, strict=False):
        keys.append(trained_keys(prompts, from_gaps(split.withheld)))
        validated.append(held_out_keys(prompts, from_gaps(split.scored)))
        tested.append(held_out_keys(prompts, from_gaps(split.tested)))
        if split.window:
            text_splits[split.content] = split
    return Ancestry(_union(keys), text_splits, _union(validated), _union(tested))


def _union(arrays: list[np.ndarray]) -> np.ndarray:
    return np.unique(np.concatenate(arrays))


def choose_splits(sources: JobSources, data: Data, ancestry: Ancestry) -> list[Split]:
    """Return a split for each of the job's sources. Where the job names no files, a share of `train` is held out.

    The validation rows are chosen first, so a test share does not change them.
    """
    grouped = group_prompts(sources.all)
    first_test = len(grouped) - len(sources.test)
    train = grouped[: len(sources.train)]
    validation_files = grouped[len(train) : first_test]
    test_files = grouped[first_test:]
    _require_rows_to_train_on(train, validation_files, test_files)
    # A question that a training chat asks in a later turn counts as trained on already.
    ancestry = replace(ancestry, keys=np.union1d(ancestry.keys, asked_later(train)))
    splits = _training_splits(train, validation_files + test_files, data, ancestry)

    trained = np.concatenate(list(map(_trained_groups, train, splits)))
    test_groups = _groups_of(test_files)
    for prompts in validation_files:
        unseen = _unseen_in_file(prompts, trained, test_groups, ancestry, "validation")
        splits.append(make_split(prompts.source, _NO_NUMBERS, unseen))
    for prompts in test_files:
        unseen = _unseen_in_file(prompts, trained, NO_GROUPS, ancestry, "test")
        split = make_split(prompts.source, _NO_NUMBERS, _NO_NUMBERS)
        splits.append(split.model_copy(update={"tested": to_gaps(unseen)}))
    return splits


def _training_splits(
    train: list[PromptGroups], files: list[PromptGroups], data: Data, ancestry: Ancestry
) -> list[Split]:
    """Return the splits of the training sources, which give up both shares and the prompts of the held-out `files`."""
    sizes = [prompts.size for prompts in train]
    validation_counts = counts_to_hold_out(sizes, data.share_of("validation"))
    test_counts = counts_to_hold_out(sizes, data.share_of("test"))
    trained = groups_among(train, ancestry.keys)
    validated = groups_among(train, ancestry.validated)
    tested = groups_among(train, ancestry.tested)
    in_files = _groups_of(files)
    # A row stays in the part in which an earlier run had it, since that run may have been chosen by its validation.
    choice = GroupChoice(in_files, np.union1d(trained, tested), validated, ancestry.keeps_held_out, data.stratify)
    validation_groups = choice.choose(train, validation_counts)
    taken = np.union1d(in_files, validation_groups)
    choice = GroupChoice(taken, np.union1d(trained, validated), tested, ancestry.keeps_held_out, data.stratify)
    test_groups = choice.choose(train, test_counts)

    validation_numbers = []
    test_numbers = []
    for prompts, validation_count, test_count in zip(train, validation_counts, test_counts, strict=True):
        if prompts.has_conversations:
            validation_numbers.append((prompts.rows[np.isin(prompts.groups, validation_groups)], 0))
            test_numbers.append(prompts.rows[np.isin(prompts.groups, test_groups)])
        else:
            windows = _windows_to_hold_out(prompts, validation_count, test_count, train + files, ancestry)
            validation_numbers.append((windows.validation, windows.length))
            test_numbers.append(windows.test)
    if data.share_of("test") and not any(map(len, test_numbers)):
        raise InputError(
            "data.test: no row is left for it. It takes rows whose prompts neither this run trains or validates on, "
            "nor one that it starts from. Give data.test its own file of such rows, or remove it.",
            "data.test",
        )

    splits = []
    validation_splits = make_share_splits(train, validation_numbers, data.share_of("validation"))
    for prompts, split, numbers in zip(train, validation_splits, test_numbers, strict=True):
        given_up = prompts.rows[np.isin(prompts.groups, in_files) & prompts.has_conversations]
        withheld = _union([from_gaps(split.withheld), numbers, given_up])
        recorded = {"withheld": to_gaps(withheld), "tested": to_gaps(numbers), "test_share": data.share_of("test")}
        splits.append(split.model_copy(update=recorded))
    return splits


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


class _HeldOutWindows(NamedTuple):
    """The numbers of a text's validation and test windows, and the length of those windows."""

    validation: np.ndarray
    test: np.ndarray
    length: int


def _windows_to_hold_out(
    text: PromptGroups, validation_count: int, test_count: int, all_sources: list[PromptGroups], ancestry: Ancestry
) -> _HeldOutWindows:
    """Choose up to so many windows of running text, for validation and for the test, that training will not see."""
    windows = text.source.all_examples
    assert isinstance(windows, TextWindows)
    if not (validation_count or test_count):
        return _HeldOutWindows(_NO_NUMBERS, _NO_NUMBERS, windows.seq_len)
    parent_split = ancestry.splits.get(_content_digest(text.source))
    if parent_split:
        return _windows_of_parent(windows, validation_count, test_count, parent_split)
    groups, copies = np.unique(_groups_of(all_sources), return_counts=True)
    is_seen = np.isin(text.groups, groups[copies > 1]) | text.is_among(ancestry.keys)
    # A corpus can have billions of windows, so they are listed only if some must be passed over.
    eligible = windows_within(text, ~is_seen) if is_seen.any() else None
    size = len(windows) if eligible is None else len(eligible)
    validation = spaced_indices(size, min(validation_count, size))
    test_count = min(test_count, size - len(validation), len(windows) - len(validation) - 1)
    test = nth_unskipped(spaced_indices(size - len(validation), test_count), skip_table(validation))
    if eligible is None:
        return _HeldOutWindows(validation, test, windows.seq_len)
    return _HeldOutWindows(eligible[validation], eligible[test], windows.seq_len)


def _windows_of_parent(windows: TextWindows, validation_count: int, test_count: int, parent: Split) -> _HeldOutWindows:
    """Choose among the windows that a parent run held out for the same purpose, since only those are unseen.

    They keep the parent's length, and have about as many tokens as so many of this run's `windows`. None is chosen if
    nothing would be left to train on.
    """

    def some_of(numbers: np.ndarray, count: int) -> np.ndarray:
        wanted = max(round(count * windows.seq_len / parent.window), 1) if count else 0
        return numbers[spaced_indices(len(numbers), min(wanted, len(numbers)))]

    tested = from_gaps(parent.tested)
    validation = some_of(np.setdiff1d(from_gaps(parent.withheld), tested), validation_count)
    test = some_of(tested, test_count)
    if len(windows.overlapping(np.union1d(validation, test), parent.window)) >= len(windows):
        return _HeldOutWindows(_NO_NUMBERS, _NO_NUMBERS, parent.window)
    return _HeldOutWindows(validation, test, parent.window)


def _groups_of(sources: list[PromptGroups]) -> np.ndarray:
    return np.concatenate([NO_GROUPS, *(prompts.groups for prompts in sources)])


def _trained_groups(prompts: PromptGroups, split: Split) -> np.ndarray:
    """Return the groups of a source that training sees. Of running text, it sees a part of any document."""
    is_withheld = np.isin(prompts.rows, from_gaps(split.withheld)) & prompts.has_conversations
    return prompts.groups[~is_withheld]


def _require_rows_to_train_on(
    train: list[PromptGroups], validation_files: list[PromptGroups], test_files: list[PromptGroups]
) -> None:
    """Raise `InputError` if a source would lose every row, as training gives up the prompts of held-out files."""
    for key, files in (("data.validation", validation_files), ("data.test", validation_files + test_files)):
        for prompts in train:
            if prompts.has_conversations and np.isin(prompts.groups, _groups_of(files)).all():
                raise InputError(
                    f"{prompts.source.name}: {key} has the prompt of every row, so none is left to train on. Give "
                    f"{key} other rows, or a share such as 10%. To score training rows, name them in the data of an "
                    "eval.",
                    key,
                )


def _unseen_in_file(
    prompts: PromptGroups, trained: np.ndarray, tested: np.ndarray, ancestry: Ancestry, split: SplitName
) -> np.ndarray:
    """Return what is scored of a held-out file: what no run trains on, and is not among the groups `tested`."""
    is_trained = np.isin(prompts.groups, trained) | prompts.is_among(ancestry.keys)
    unseen = unseen_numbers(prompts, is_trained | np.isin(prompts.groups, tested))
    if len(unseen):
        return unseen
    if len(unseen_numbers(prompts, is_trained)):
        cause = "data.test has all of its rows too, and nothing may be chosen by those"
    else:
        cause = "this run, or one that it starts from, trains on all of it, so a score on it would say nothing"
    raise InputError(f"{prompts.source.name}: {cause}. Give data.{split} other rows, or set it to 0.", f"data.{split}")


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


def splits_still_apply(splits: Sequence[Split], sources: JobSources, data: Data) -> bool:
    """Return whether recorded splits were chosen for these sources and for the job's shares.

    A job whose split leaves nothing to validate on has had that share set to 0, and keeps the split.
    """
    if [split.content for split in splits] != list(map(_content_digest, sources.all)):
        return False
    share = data.share_of("validation")
    of_training = splits[: len(sources.train)]
    have_same_share = all(split.share == share or (share == 0 and not split.scored) for split in of_training)
    have_same_test_share = all(split.test_share == data.share_of("test") for split in of_training)
    tested_files = [bool(split.tested) for split in splits[len(sources.train) :]]
    return have_same_share and have_same_test_share and sum(tested_files) == len(sources.test)


def training_part(source: LoadedSource, split: Split) -> SourceSubset:
    """Return a source's examples without those that share a row or a token with what the split withholds."""
    examples = source.all_examples
    withheld = from_gaps(split.withheld)
    if isinstance(examples, TextWindows):
        return SourceSubset(examples, examples.overlapping(withheld, split.window))
    return SourceSubset(examples, np.flatnonzero(np.isin(examples.row_ids(), withheld)))


def scored_part(source: LoadedSource, split: Split, name: SplitName) -> SourceSubset:
    """Return the examples of a source that its split scores as validation rows, or as test rows."""
    examples = source.all_examples
    scored = from_gaps(split.tested if name == "test" else split.scored)
    if isinstance(examples, TextWindows):
        return SourceSubset(TextWindows(examples.streams, split.window), scored, only_held_out=True)
    return SourceSubset(examples, np.flatnonzero(np.isin(examples.row_ids(), scored)), only_held_out=True)


def to_gaps(numbers: np.ndarray) -> str:
    """Write ascending numbers as the gaps between them, which is shorter: 3, 5 and 10 become `3 2 5`."""
    return " ".join(map(str, np.diff(numbers, prepend=0).tolist()))


def from_gaps(text: str) -> np.ndarray:
    """Read numbers that were written as the gaps between them: `3 2 5` gives 3, 5 and 10."""
    return np.cumsum(np.array(text.split(), np.int64))
