"""Rows that ask the same, and documents that say the same, across all of a job's sources."""

from dataclasses import dataclass

import numpy as np

from outlast.data.formats.prompt_keys import KEYS
from outlast.data.tokenize.examples import Conversations, Windows
from outlast.data.tokenize.source import Loaded

NO_KEYS = np.empty(0, np.uint32)
_NAMES = KEYS.names or ()
# An opening that more rows than this share is a greeting or an instruction, and what follows it tells them apart.
_COMMON_SHARE = 0.1
_COMMON_ROWS = 10
# Short documents, such as headings, recur in any corpus. A window may have this share of its tokens in them.
_TOLERATED_SHARE = 0.1


@dataclass(frozen=True)
class Prompts:
    """One source's rows; or for running text, its documents and then its token shards."""

    source: Loaded
    rows: np.ndarray
    """The id of each row. Running text has the number of each document."""
    keys: np.ndarray
    groups: np.ndarray
    """Equal for rows that must stay on one side of the split."""

    @property
    def size(self) -> int:
        """The rows or windows that a share is taken of."""
        return len(self.source.whole) if isinstance(self.source.whole, Windows) else len(self.rows)

    def is_among(self, trained: np.ndarray) -> np.ndarray:
        """For each row, whether `trained_keys` has its prompt."""
        keys = [self.groups, self.keys["prompt"], self.keys["cells"], self.keys["row"]]
        return np.asarray(np.isin(_short(np.stack(keys)), trained).any(axis=0))


def group_prompts(sources: list[Loaded]) -> list[Prompts]:
    found = [_rows_and_keys(source) for source in sources]
    openings = np.concatenate([keys["opening"] for _, keys in found])
    distinct, counts = np.unique(openings, return_counts=True)
    common = distinct[counts > max(_COMMON_SHARE * len(openings), _COMMON_ROWS)]
    return [
        Prompts(source, rows, keys, np.where(np.isin(keys["opening"], common), keys["prompt"], keys["opening"]))
        for source, (rows, keys) in zip(sources, found, strict=True)
    ]


def trained_keys(prompts: Prompts, withheld: np.ndarray) -> np.ndarray:
    """What a run stores of a source, so that no run which starts from it holds out what it trained on."""
    keys = prompts.keys
    if isinstance(prompts.source.whole, Conversations):
        keys = keys[~np.isin(prompts.rows, withheld)]
    return np.unique(_short(np.stack([keys[name] for name in _NAMES])))


def windows_within(text: Prompts, is_chosen: np.ndarray) -> np.ndarray:
    """The windows that lie in the chosen documents and shards."""
    prepared = text.source.prepared
    windows = text.source.whole
    assert isinstance(windows, Windows)
    sizes = np.concatenate([prepared.records["length"], np.array(list(map(len, prepared.shards)), np.int64)])
    edges = np.cumsum(np.insert(sizes, 0, 0))
    others_before = np.cumsum(np.insert(sizes * ~is_chosen, 0, 0))
    starts, stops = windows.spans(np.arange(len(windows)))
    others = np.interp(stops, edges, others_before) - np.interp(starts, edges, others_before)
    return np.flatnonzero(others <= _TOLERATED_SHARE * (stops - starts))


def _rows_and_keys(source: Loaded) -> tuple[np.ndarray, np.ndarray]:
    prepared = source.prepared
    keys = np.empty(len(prepared.keys), KEYS)
    for name in _NAMES:
        keys[name] = prepared.keys[name]
    if isinstance(source.whole, Conversations):
        rows, firsts = np.unique(source.whole.row_ids(), return_index=True)
        return rows, keys[source.whole.record_numbers(firsts)]
    hashes = [int(shard.file.content.hash[:16], 16) for shard in prepared.shards]
    keys = np.concatenate([keys, np.array([(each,) * len(_NAMES) for each in hashes], KEYS)])
    return np.arange(len(keys)), keys


def _short(keys: np.ndarray) -> np.ndarray:
    """Half of each key is stored. A chance match only keeps a row from being held out."""
    return keys.astype(np.uint32)
