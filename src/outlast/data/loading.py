"""A job's data, ready to train on."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
from transformers import PreTrainedTokenizerBase

from outlast.cache import digest
from outlast.data.columns import Columns, listed, names_column
from outlast.data.examples import Conversations, Examples, Part, Windows
from outlast.data.holding_out import Split, each_on_its_own
from outlast.data.order import Order
from outlast.data.readers.rows import MAX_EXAMPLE_CHARS
from outlast.data.reading import Source
from outlast.data.shapes import Kind
from outlast.data.source_warnings import warnings_of
from outlast.data.token_cache import Prepared, prepare, tokenizer_digests
from outlast.errors import InputError
from outlast.job.resolved import DataSpec
from outlast.text import did_you_mean

CHARS_PER_TOKEN = 8  # more than any tokenizer averages, so that a row which fits data.seq_len is within the limit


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
    sources = [
        _load(source, data, tokenizer, exact, dates[index] if dates else None)
        for index, source in enumerate(training_sources(data))
    ]
    _require_columns([source.prepared for source in sources])
    content = {"data.train": _content(sources), "tokenizer": behaviour}
    content["chat template"] = digest(tokenizer.chat_template)
    if isinstance(data.validation, list):
        others = [_load(other_source(it, data, "data.validation"), data, tokenizer, exact) for it in data.validation]
        content["data.validation"] = _content(others)
        train, validation = _examples(sources), _examples(others)
        _common_kind(sources + others, "data.validation")
    else:
        others, splits = [], _splits(sources, data.validation)
        train = _examples(sources, [split.withheld for split in splits])
        validation = _examples(sources, [split.scored for split in splits], only=True)
    kind = _common_kind(sources, "data.train")
    weights = [source.stages[0][1] for source in data.train if source.weight]
    sizes = [len(part) for part in train.parts] if weights else [len(train)]
    order = Order(sizes, weights or [1.0], data.seed, data.shuffle)
    warnings = [warning for it in sources + others for warning in warnings_of(it.prepared, it.whole, it.kind)]
    return TrainingData(train, validation or None, kind, order, content, warnings, sources, others or sources)


def training_sources(data: DataSpec) -> Iterator[Source]:
    for index, given in enumerate(data.train):
        source = other_source(given.path, data, f"data.train.{index}")
        source.encoding = given.encoding or data.encoding
        # Among several sources, data.columns and data.format may be meant for only some.
        if given.columns is not None or given.format is not None:
            renamed, formats = given.columns or {}, given.format or {}
            source.columns = replace(source.columns, renamed=renamed, formats=formats, strict=True)
        source.columns = replace(source.columns, strict=source.columns.strict or len(data.train) == 1)
        yield source


def load_examples(paths: list[str], data: DataSpec, tokenizer: PreTrainedTokenizerBase, key: str) -> Examples:
    exact, _ = tokenizer_digests(tokenizer)
    sources = [_load(other_source(path, data, key), data, tokenizer, exact) for path in paths]
    _common_kind(sources, key)
    return _examples(sources)


def other_source(path: str, data: DataSpec, key: str) -> Source:
    """Validation and eval files may have the training files' columns, or our own names."""
    limit = max(MAX_EXAMPLE_CHARS, CHARS_PER_TOKEN * (data.seq_len or 0))
    columns = Columns(data.columns, data.format)
    is_prompts = data.prompts and key.startswith("data.")
    return Source(path, key, columns, data.on_bad_row == "skip", limit, is_prompts, data.encoding)


def _require_columns(sources: list[Prepared]) -> None:
    """A source's own settings are about its files, and the job's about any that they reach."""
    for each in sources:
        columns = each.source.columns
        found = dict.fromkeys(name for it in sources if it.source.columns == columns for name in it.columns)
        for name, setting in columns.named:
            if not any(names_column(name, column) for column in found):
                cause = f"data.{setting} names {name!r}, which no training file has."
                raise InputError(
                    f"{cause}{did_you_mean(name, found)} The columns are {listed(found)}.", f"data.{setting}"
                )


def _splits(sources: list[Loaded], share: float | None) -> list[Split]:
    """By rows: the sequences of a conversation repeat one another, so they stay on one side."""
    firsts = [_first_sequences(source) for source in sources]
    sizes = [len(source.whole) if at is None else len(at) - 1 for source, at in zip(sources, firsts, strict=True)]

    def sequences(rows: np.ndarray, at: np.ndarray) -> np.ndarray:
        return np.concatenate([rows[:0], *(np.arange(at[row], at[row + 1]) for row in rows)])

    splits = zip(each_on_its_own(sizes, share), firsts, strict=True)
    return [split if at is None else Split(*(sequences(rows, at) for rows in split)) for split, at in splits]


def _first_sequences(source: Loaded) -> np.ndarray | None:
    """Where each row's examples begin, and where the last ends. None if every row is one example."""
    whole = source.whole
    if not isinstance(whole, Conversations) or source.prepared.rows == len(whole.records):
        return None
    files, numbers = (np.delete(whole.records[name], whole.dropped) for name in ("file", "number"))
    return np.flatnonzero(np.r_[True, (np.diff(files) != 0) | (np.diff(numbers) != 0), True])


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
