"""A job's data, ready to train on."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import PurePath

import numpy as np
from transformers import PreTrainedTokenizerBase

from outlast.cache import digest
from outlast.data.examples import Conversations, Examples, Part, Windows
from outlast.data.order import Order
from outlast.data.readers.hub_datasets import UNCHECKED
from outlast.data.readers.rows import MAX_EXAMPLE_CHARS
from outlast.data.reading import Source
from outlast.data.rules import RULES
from outlast.data.shapes import Kind
from outlast.data.token_cache import Prepared, prepare, tokenizer_digests
from outlast.errors import InputError
from outlast.job.resolved import DataSpec
from outlast.text import counted

CHARS_PER_TOKEN = 8  # more than any tokenizer averages, so that a row which fits data.seq_len is within the limit

_NOTES = {
    "tools_dropped": "the chat template does not show the tool definitions of {rows}. Use one that does, unless "
    "the system turn describes the tools",
    "reasoning_dropped": "the chat template leaves out the reasoning of {rows}, so it is not learned",
    "special_tokens": "the text of {rows} holds special tokens. If it is already in a chat format, set "
    "data.chat_template=none",
    "empty_turn": "a user turn is empty in {rows}",
    "same_sides": "chosen and rejected are the same in {rows}, which teaches nothing",
}


@dataclass
class Loaded:
    """One source: its cached tokens, and those as examples of at most `seq_len`."""

    prepared: Prepared
    whole: Windows | Conversations
    kind: Kind


@dataclass
class TrainingData:
    train: Examples
    validation: Examples | None
    kind: Kind
    order: Order
    content: dict[str, str]
    """Hashes of everything that decides the tokens, by label. Part of the run's identity."""
    warnings: list[str]
    sources: list[Loaded]
    validation_sources: list[Loaded]

    @property
    def epoch(self) -> int:
        return len(self.train)

    def indices(self, start: int, stop: int) -> list[int]:
        """The examples at these positions. Each epoch follows the last without a break."""
        return list(self.order.at(np.arange(start, stop)).tolist())

    def position_after(self, tokens: float, start: int = 0) -> int:
        """The first position at which that many tokens have been seen since `start`."""
        if self.train.tokens == self.train.longest * len(self.train):
            return start + max(math.ceil(tokens / self.train.longest), 0)
        # Whole epochs hold the same tokens, unless sources are mixed by weight.
        epochs = int(max(tokens, 0) // self.train.tokens) if len(self.order.sizes) == 1 and not start else 0
        start, seen, size = start + epochs * self.epoch, epochs * self.train.tokens, 1024
        while seen < tokens:
            sums = seen + np.cumsum(self.train.lengths(self.order.at(np.arange(start, start + size))))
            if sums[-1] >= tokens:
                return start + int(np.searchsorted(sums, tokens)) + 1
            start, seen, size = start + size, int(sums[-1]), min(2 * size, 1 << 19)
        return start

    def check_cache(self) -> None:
        for entry in dict.fromkeys(source.prepared.entry for source in self.sources + self.validation_sources):
            entry.check()


def load_data(data: DataSpec, tokenizer: PreTrainedTokenizerBase, dates: Sequence[str | None] = ()) -> TrainingData:
    """`dates` are those that the run's sources were first prepared with."""
    exact, behaviour = tokenizer_digests(tokenizer)
    sources = []
    for index, given in enumerate(data.train):
        source = other_source(given.path, data, f"data.train.{index}")
        source.columns = data.columns if given.columns is None else given.columns
        # Among several sources, data.columns may be meant for only some.
        source.strict = given.columns is not None or len(data.train) == 1
        sources.append(_load(source, data, tokenizer, exact, dates[index] if dates else None))
    content = {"data.train": _content(sources), "tokenizer": behaviour}
    content["chat template"] = digest(tokenizer.chat_template)
    if isinstance(data.validation, list):
        others = [_load(other_source(it, data, "data.validation"), data, tokenizer, exact) for it in data.validation]
        content["data.validation"] = _content(others)
        train, validation = _examples(sources), _examples(others)
        _common_kind(sources + others, "data.validation")
    else:
        others, splits = [], RULES[data.rules].hold_out([len(source.whole) for source in sources], data.validation)
        train = _examples(sources, [split.withheld for split in splits])
        validation = _examples(sources, [split.scored for split in splits], only=True)
    kind = _common_kind(sources, "data.train")
    weights = [source.weight for source in data.train if source.weight]
    sizes = [len(part) for part in train.parts] if weights else [len(train)]
    order = Order(sizes, weights or [1.0], data.seed, data.shuffle)
    warnings = [warning for source in sources + others for warning in _warnings(source)]
    return TrainingData(train, validation or None, kind, order, content, warnings, sources, others or sources)


def load_examples(paths: list[str], data: DataSpec, tokenizer: PreTrainedTokenizerBase, key: str) -> Examples:
    exact, _ = tokenizer_digests(tokenizer)
    sources = [_load(other_source(path, data, key), data, tokenizer, exact) for path in paths]
    _common_kind(sources, key)
    return _examples(sources)


def other_source(path: str, data: DataSpec, key: str) -> Source:
    """Validation and eval files may have the training files' columns, or our own names."""
    limit = max(MAX_EXAMPLE_CHARS, CHARS_PER_TOKEN * (data.seq_len or 0)) if RULES[data.rules].bounds_rows else None
    return Source(path, key, data.columns, skip_bad_rows=data.on_bad_row == "skip", limit=limit)


def _load(
    source: Source, data: DataSpec, tokenizer: PreTrainedTokenizerBase, tokenizer_digest: str, date: str | None = None
) -> Loaded:
    prepared, seq_len = prepare(source, tokenizer, tokenizer_digest, date), data.seq_len
    if prepared.kind == "text":
        for shard in prepared.shards:
            if shard.largest >= (vocabulary := data.vocab_size or len(tokenizer)):
                cause = f"{shard.name}: it holds token {shard.largest:,}, but the vocabulary has {vocabulary:,}."
                raise InputError(f"{cause} Set model.tokenizer to the one that made the shard.", source.key)
        windows = Windows([prepared.tokens, *prepared.shards], seq_len)
        if not len(windows):
            raise InputError(f"{source.path}: there is no text to learn from.", source.key)
        return Loaded(prepared, windows, "text")
    pairs = prepared.kind == "preference" and data.pairs
    rows = Conversations(prepared.records, prepared.tokens, prepared.learned, seq_len, pairs)
    if not len(rows):
        longest = int(np.maximum(prepared.records["length"], prepared.records["second"]).max())
        cause = f"{source.path}: cut to data.seq_len={seq_len}, no row has its answer left."
        raise InputError(f"{cause} Raise data.seq_len: the longest row has {longest:,} tokens.", "data.seq_len")
    return Loaded(prepared, rows, "preference" if pairs else "supervised")


def _content(sources: list[Loaded]) -> str:
    return digest([source.prepared.content for source in sources])


def _examples(sources: list[Loaded], held: list[np.ndarray] | None = None, only: bool = False) -> Examples:
    parts = [Part(source.whole, held[index] if held else None, only) for index, source in enumerate(sources)]
    made_from = [(each.prepared.key, each.prepared.content, each.whole.seq_len, each.kind) for each in sources]
    return Examples(parts, digest(made_from, list(map(len, parts)), only))


def _common_kind(sources: list[Loaded], key: str) -> Kind:
    paths = {source.kind: source.prepared.source.path for source in sources}
    if "preference" in paths and len(paths) > 1:
        other = paths.get("supervised") or paths["text"]
        cause = f"{paths['preference']} holds preference pairs and {other} does not, and one objective cannot use both."
        raise InputError(f"{cause} Use two jobs, or set train.objective=next_token to learn the chosen replies.", key)
    return "supervised" if "supervised" in paths else next(iter(paths))


def _warnings(source: Loaded) -> list[str]:
    prepared, whole = source.prepared, source.whole
    found = [_NOTES[note].format(rows=counted(rows, "row")) + "." for note, rows in sorted(prepared.notes.items())]
    if prepared.bad_rows:
        rest = f"\n  All are listed in {prepared.folder / 'bad_rows.txt'}" if prepared.bad_rows > 5 else ""
        listed = "".join(f"\n  {row}" for row in prepared.first_bad_rows[:5])
        found.append(f"skipped {counted(prepared.bad_rows, 'bad row')}:{listed}{rest}")
    if isinstance(whole, Conversations) and (whole.shortened or len(whole.dropped)):
        noun, lose = ("pair", "the start of the prompt") if whole.pairs else ("row", "the end, with the stop token")
        costs = [f"cuts {counted(whole.shortened, noun)} (losing {lose})"] if whole.shortened else []
        if len(whole.dropped):
            why = "a reply would be cut" if whole.pairs else "no answer would be left"
            costs.append(f"leaves out {counted(len(whole.dropped), noun)} ({why})")
        found.append(f"of {len(whole.records):,}, data.seq_len={whole.seq_len} {' and '.join(costs)}.")
    if prepared.kind != source.kind:
        found.append("the objective compares no pairs, so only the chosen reply of each pair is learned.")
    if prepared.differs_from_unsealed:
        found.append(
            "the tokens that version 0.1.0 cached were damaged, or made from a file that changed meanwhile, and were "
            "rebuilt. Steps that it took may have read them: to be sure of those, start a new run."
        )
    if copy := next((f.copy for f in prepared.source.files if f.copy and (f.copy.folder / UNCHECKED).exists()), None):
        found.append(
            "the dataset could not be fetched, so the copy that version 0.1.0 cached without a hash is used. "
            f"To fetch it anew, delete {copy.folder}."
        )
    names = [PurePath(file.name).name for file in prepared.source.files]
    held = [name for name in names if re.search(r"(^|[^a-z])(test|val|valid|validation|dev|eval)[^a-z]", name.lower())]
    if prepared.source.key.startswith("data.train") and 0 < len(held) < len(names):
        found.append(f"{held[0]} is among the training files. If it is meant to be held out, narrow the path.")
    return [f"{prepared.source.path}: {warning}" for warning in found]
