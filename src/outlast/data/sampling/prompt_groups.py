"""Grouping the rows that ask the same, and the documents that say the same, across all of a job's sources.

The rows of a group must all be on one side of the split, or the score would be on what was trained on.
"""

from dataclasses import dataclass

import numpy as np

from outlast.data.formats.prompt_keys import PROMPT_KEYS
from outlast.data.tokenize.examples import ConversationExamples, TextWindows
from outlast.data.tokenize.loaded_source import LoadedSource

NO_KEYS = np.empty(0, np.uint32)
NO_GROUPS = np.empty(0, np.uint64)
_KEY_NAMES = PROMPT_KEYS.names or ()
# An opening that more rows than this share is a greeting or an instruction, and what follows it tells them apart.
_COMMON_SHARE = 0.1
_COMMON_ROWS = 10
# Short documents, such as headings, recur in any corpus. A window may have this share of its tokens in them.
_TOLERATED_SHARE = 0.1


@dataclass(frozen=True)
class PromptGroups:
    """The hashes and the group of each row of a source. The rows of running text are its documents, then its shards."""

    source: LoadedSource
    rows: np.ndarray
    """The `row_id` of each row. For running text, the rows are simply numbered."""
    keys: np.ndarray
    """The `PROMPT_KEYS` of each row."""
    groups: np.ndarray
    """A hash for each row, which is equal for rows that must stay on one side of the split."""

    @property
    def has_conversations(self) -> bool:
        """Whether the source holds conversations or pairs, and no running text."""
        return isinstance(self.source.all_examples, ConversationExamples)

    @property
    def size(self) -> int:
        """The number of rows, or of windows for running text, of which a share is held out."""
        return len(self.source.all_examples) if isinstance(self.source.all_examples, TextWindows) else len(self.rows)

    def is_among(self, trained: np.ndarray) -> np.ndarray:
        """Return a flag for each row: whether its prompt is among `trained`, which are some runs' `trained_keys`."""
        return are_among(self.keys, self.groups, trained)


def are_among(keys: np.ndarray, groups: np.ndarray, trained: np.ndarray) -> np.ndarray:
    """Return, for rows with these `PROMPT_KEYS` and groups, whether each one's prompt is among `trained`."""
    hashes = np.stack([groups, keys["prompt"], keys["cells"], keys["row"]])
    return np.asarray(np.isin(_shortened(hashes), trained).any(axis=0))


def group_prompts(sources: list[LoadedSource]) -> list[PromptGroups]:
    """Give every row of these sources its group, as `groups_of` finds it among the rows of all of them."""
    rows_and_keys = [_rows_and_keys(source) for source in sources]
    all_groups = groups_of(np.concatenate([keys for _, keys in rows_and_keys]))
    groups_by_source = np.split(all_groups, np.cumsum([len(rows) for rows, _ in rows_and_keys])[:-1])
    return [
        PromptGroups(source, rows, keys, groups)
        for source, (rows, keys), groups in zip(sources, rows_and_keys, groups_by_source, strict=True)
    ]


def groups_of(keys: np.ndarray) -> np.ndarray:
    """Return each row's group, given all rows' `PROMPT_KEYS`: its opening, or its whole prompt if many open alike."""
    distinct_openings, counts = np.unique(keys["opening"], return_counts=True)
    common_openings = distinct_openings[counts > max(_COMMON_SHARE * len(keys), _COMMON_ROWS)]
    return np.where(np.isin(keys["opening"], common_openings), keys["prompt"], keys["opening"])


def trained_keys(prompts: PromptGroups, withheld: np.ndarray) -> np.ndarray:
    """Return the hashes of a source's rows, except the rows with the ids `withheld`. Running text gives all of them.

    A run stores these, so that no run which starts from it holds out what it has trained on.
    """
    keys = prompts.keys
    if isinstance(prompts.source.all_examples, ConversationExamples):
        keys = keys[~np.isin(prompts.rows, withheld)]
    return np.union1d(_distinct_keys(keys), asked_later([prompts]))


def asked_later(sources: list[PromptGroups]) -> np.ndarray:
    """Return the hashes, in the form of `trained_keys`, of the questions that these sources ask in later turns."""
    questions = [prompts.source.prepared.later_questions[:] for prompts in sources]
    return np.unique(_shortened(np.concatenate([NO_GROUPS, *questions])))


def held_out_keys(prompts: PromptGroups, held_out: np.ndarray) -> np.ndarray:
    """Return the hashes of the conversations with the ids `held_out`, by which a later run finds them in any file."""
    if not prompts.has_conversations:
        return NO_KEYS
    return _distinct_keys(prompts.keys[np.isin(prompts.rows, held_out)])


def groups_among(sources: list[PromptGroups], keys: np.ndarray) -> np.ndarray:
    """Return the groups of the conversations in `sources` that have one of the stored `keys`."""
    groups = [prompts.groups[prompts.is_among(keys)] for prompts in sources if prompts.has_conversations]
    return np.concatenate([NO_GROUPS, *groups])


def _distinct_keys(keys: np.ndarray) -> np.ndarray:
    return np.unique(_shortened(np.stack([keys[name] for name in _KEY_NAMES])))


def windows_within(text: PromptGroups, is_chosen: np.ndarray) -> np.ndarray:
    """Return the windows of running text that lie almost wholly in the documents and shards flagged by `is_chosen`."""
    prepared = text.source.prepared
    windows = text.source.all_examples
    assert isinstance(windows, TextWindows)
    shard_sizes = np.array([len(shard) for shard in prepared.shards], np.int64)
    sizes = np.concatenate([prepared.records["length"], shard_sizes])
    boundaries = np.cumsum(np.insert(sizes, 0, 0))
    # At each boundary between documents, how many tokens before it are of documents that are not chosen.
    unchosen_before = np.cumsum(np.insert(sizes * ~is_chosen, 0, 0))
    starts, stops = windows.spans(np.arange(len(windows)))
    unchosen_tokens = np.interp(stops, boundaries, unchosen_before) - np.interp(starts, boundaries, unchosen_before)
    return np.flatnonzero(unchosen_tokens <= _TOLERATED_SHARE * (stops - starts))


def _rows_and_keys(source: LoadedSource) -> tuple[np.ndarray, np.ndarray]:
    """Return the id and the `PROMPT_KEYS` of each row of a source. A token shard's keys are its file's hash."""
    prepared = source.prepared
    keys = np.empty(len(prepared.prompt_keys), PROMPT_KEYS)
    for name in _KEY_NAMES:
        keys[name] = prepared.prompt_keys[name]
    if isinstance(source.all_examples, ConversationExamples):
        rows, first_examples = np.unique(source.all_examples.row_ids(), return_index=True)
        return rows, keys[source.all_examples.record_indices(first_examples)]
    shard_hashes = [int(shard.file.content.hash[:16], 16) for shard in prepared.shards]
    shard_keys = np.array([(shard_hash,) * len(_KEY_NAMES) for shard_hash in shard_hashes], PROMPT_KEYS)
    keys = np.concatenate([keys, shard_keys])
    return np.arange(len(keys)), keys


def _shortened(keys: np.ndarray) -> np.ndarray:
    """Keep half of each hash, to save space. A chance match only keeps a row from being held out."""
    return keys.astype(np.uint32)
