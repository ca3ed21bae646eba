"""Loading a job's data: its training and validation examples, and the order in which they are trained on."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
from transformers import PreTrainedTokenizerBase

from outlast.data.formats.columns import Columns, quoted_names, refers_to_column
from outlast.data.formats.conversation import RowKind
from outlast.data.formats.source import Source
from outlast.data.readers.rows import MAX_EXAMPLE_CHARS
from outlast.data.sampling.order import Order
from outlast.data.sampling.split import Ancestry, choose_splits, splits_still_apply, training_part, validation_part
from outlast.data.tokenize.examples import Examples, SourceSubset
from outlast.data.tokenize.loaded_source import LoadedSource, SourcedExamples, as_examples, length_warnings
from outlast.data.tokenize.source_warnings import source_warnings
from outlast.data.tokenize.token_cache import PreparedSource, prepare_source, tokenizer_digests
from outlast.errors import InputError
from outlast.job.resolved import DataSpec
from outlast.job.settings.training import Split
from outlast.job.stored.files import StoredFile
from outlast.storage.cache import hash_values
from outlast.text import counted, did_you_mean

CHARS_PER_TOKEN = 8  # more than any tokenizer averages, so that a row which fits data.seq_len is within the limit


@dataclass
class TrainingData:
    """A job's data, ready to train on."""

    train: Examples
    validation: SourcedExamples | None
    kind: RowKind
    order: Order
    content: dict[str, str]
    """A hash of each thing that decides the tokens, by its label. These are a part of the run's identity."""
    warnings: list[str]
    sources: list[LoadedSource]
    validation_sources: list[LoadedSource]
    """The sources of `validation`: the validation files, or without any the very list `sources`."""
    splits: list[Split]
    """The job's own `data.split` if that was chosen for these files, and else splits that were chosen now."""

    @property
    def fingerprint(self) -> str:
        """A hash of the training examples, which also changes if the same files are read in another way."""
        return hash_values([source.prepared.tokens_hash for source in self.sources], len(self.train), self.train.tokens)

    @property
    def epoch(self) -> int:
        """The number of examples in one epoch."""
        return len(self.train)

    def indices(self, start: int, stop: int) -> list[int]:
        """Return the indices in `train` of the examples at these positions. Epochs follow without a break."""
        return list(self.order.at(np.arange(start, stop)).tolist())

    def position_after(self, tokens: float, start: int = 0) -> int:
        """Return the first position at which at least `tokens` have been trained on since the position `start`."""
        are_all_equally_long = self.train.tokens == self.train.longest * len(self.train)
        if are_all_equally_long:
            return start + max(math.ceil(tokens / self.train.longest), 0)

        # Whole epochs hold the same tokens, unless sources are mixed by weight.
        can_skip_epochs = len(self.order.sizes) == 1 and start == 0
        whole_epochs = int(max(tokens, 0) // self.train.tokens) if can_skip_epochs else 0
        position = start + whole_epochs * self.epoch
        tokens_seen = whole_epochs * self.train.tokens
        stretch = 1024
        while tokens_seen < tokens:
            lengths = self.train.lengths(self.order.at(np.arange(position, position + stretch)))
            running_total = tokens_seen + np.cumsum(lengths)
            if running_total[-1] >= tokens:
                return position + int(np.searchsorted(running_total, tokens)) + 1
            position += stretch
            tokens_seen = int(running_total[-1])
            stretch = min(2 * stretch, 1 << 19)
        return position

    def check_cache(self) -> None:
        """Repair any of the sources' cache entries that has been damaged or removed since it was opened."""
        for entry in dict.fromkeys(source.prepared.entry for source in self.sources + self.validation_sources):
            entry.check()


def load_data(
    data: DataSpec,
    tokenizer: PreTrainedTokenizerBase,
    dates: Sequence[str | None] = (),
    ancestry: Callable[[list[LoadedSource]], Ancestry] = lambda _: Ancestry(),
) -> TrainingData:
    """Tokenize a job's sources or find them in the cache, hold out its validation rows, and set the order of training.

    `dates` has, for each training source, the time that the chat template was told when the run first tokenized it.
    `ancestry` tells what earlier runs have trained on. It is called with all sources, if a split must be chosen.
    """
    prepared_train, prepared_validation = prepare_data(data, tokenizer, dates)
    train_sources = [as_examples(prepared, data, tokenizer) for prepared in prepared_train]
    validation_files = [as_examples(prepared, data, tokenizer) for prepared in prepared_validation]
    all_sources = train_sources + validation_files
    kind = _common_kind(train_sources, "data.train")
    _common_kind(all_sources, "data.validation")

    splits = data.split or []
    share = 0 if isinstance(data.validation, list) else data.validation
    if not splits_still_apply(splits, all_sources, share):
        splits = choose_splits(train_sources, validation_files, share, ancestry(all_sources))
    validation_sources = validation_files or train_sources
    train = Examples(list(map(training_part, train_sources, splits)))
    scored_parts = list(map(validation_part, validation_sources, splits[-len(validation_sources) :]))
    validation = SourcedExamples(validation_sources, scored_parts)

    warnings = []
    for source in all_sources:
        warnings += source_warnings(source.prepared, source.kind)
        warnings += length_warnings(source.name, source.all_examples)
    if validation_files:
        warnings += _validation_file_warnings(train_sources, train, validation_files, validation)
    return TrainingData(
        train=train,
        validation=validation or None,
        kind=kind,
        order=_initial_order(data, train),
        content=_content_hashes(train_sources, validation_files, tokenizer),
        warnings=warnings,
        sources=train_sources,
        validation_sources=validation_sources,
        splits=splits,
    )


def prepare_data(
    data: DataSpec, tokenizer: PreTrainedTokenizerBase, dates: Sequence[str | None] = ()
) -> tuple[list[PreparedSource], list[PreparedSource]]:
    """Tokenize the sources of `data.train` and the files of `data.validation`, without fitting them to `seq_len`."""
    tokenizer_digest, _ = tokenizer_digests(tokenizer)
    train = [
        prepare_source(source, tokenizer, tokenizer_digest, dates[index] if dates else None)
        for index, source in enumerate(training_sources(data))
    ]
    _require_named_columns(train)
    paths = data.validation if isinstance(data.validation, list) else []
    validation_sources = [source_at(path, data, "data.validation") for path in paths]
    return train, [prepare_source(source, tokenizer, tokenizer_digest) for source in validation_sources]


def load_examples(paths: list[str], data: DataSpec, tokenizer: PreTrainedTokenizerBase, key: str) -> SourcedExamples:
    """Return every example in the files at `paths`, which the setting `key` names, read with the job's settings."""
    tokenizer_digest, _ = tokenizer_digests(tokenizer)
    sources = []
    for path in paths:
        prepared = prepare_source(source_at(path, data, key), tokenizer, tokenizer_digest)
        sources.append(as_examples(prepared, data, tokenizer))
    _common_kind(sources, key)
    return SourcedExamples(sources, [SourceSubset(source.all_examples) for source in sources])


def training_sources(data: DataSpec) -> Iterator[Source]:
    """Yield a `Source` for each item of `data.train`, with any settings of its own in place of the job's."""
    for index, settings in enumerate(data.train):
        # Messages call a frame by its key, and the user wrote no index for a single one.
        is_only_frame = len(data.train) == 1 and StoredFile.named_by(settings.path)
        source = source_at(settings.path, data, "data.train" if is_only_frame else f"data.train.{index}")
        source.encoding = settings.encoding or data.encoding
        if settings.columns is not None or settings.format is not None:
            source.columns = replace(
                source.columns, renamed=settings.columns or {}, formats=settings.format or {}, strict=True
            )
        else:
            # Among several sources, data.columns and data.format may be meant for only some.
            source.columns = replace(source.columns, strict=len(data.train) == 1)
        yield source


def source_at(path: str, data: DataSpec, key: str) -> Source:
    """Return a `Source` that reads `path` with the job's data settings. `key` is the setting that names the path.

    Its rows may have the columns that the job names, or our own field names, as validation and eval files may.
    """
    return Source(
        path,
        key,
        Columns.of(data),
        skip_bad_rows=data.on_bad_row == "skip",
        max_chars=max(MAX_EXAMPLE_CHARS, CHARS_PER_TOKEN * (data.seq_len or 0)),
        prompts_only=data.prompts and key.startswith("data."),
        encoding=data.encoding,
    )


def _initial_order(data: DataSpec, train: Examples) -> Order:
    """Return the order from a run's start: a stream for each source if they have weights, and else one for all."""
    weights = [source.stages[0][1] for source in data.train if source.weight]
    if weights:
        return Order([len(part) for part in train.parts], weights, data.seed, data.shuffle)
    return Order([len(train)], [1.0], data.seed, data.shuffle)


def _content_hashes(
    train_sources: list[LoadedSource], validation_files: list[LoadedSource], tokenizer: PreTrainedTokenizerBase
) -> dict[str, str]:
    """Return `TrainingData.content`."""
    _, behaviour_digest = tokenizer_digests(tokenizer)
    hashes = {
        "data.train": hash_values([source.prepared.content for source in train_sources]),
        "tokenizer": behaviour_digest,
        "chat template": hash_values(tokenizer.chat_template),
    }
    if validation_files:
        hashes["data.validation"] = hash_values([source.prepared.content for source in validation_files])
    return hashes


def _require_named_columns(sources: list[PreparedSource]) -> None:
    """Raise `InputError` if `data.columns` or `data.format` names a column that no file has which it applies to.

    A source's own settings apply to its files, and the job's settings to all sources that have none of their own.
    """
    for prepared in sources:
        columns = prepared.source.columns
        with_same_settings = [other for other in sources if other.source.columns == columns]
        present = dict.fromkeys(column for other in with_same_settings for column in other.columns)
        for key, names in (("data.columns", columns.renamed.values()), ("data.format", columns.pattern_columns)):
            for name in names:
                if not any(refers_to_column(name, column) for column in present):
                    cause = f"{key} names {name!r}, which no training file has."
                    raise InputError(
                        f"{cause}{did_you_mean(name, present)} The columns are {quoted_names(present)}.", key
                    )


def _validation_file_warnings(
    train_sources: list[LoadedSource], train: Examples, validation_files: list[LoadedSource], validation: Examples
) -> list[str]:
    """Warn of the examples that training or the score leaves out because the other side has their prompts too."""
    warnings = []
    for source, part in zip(train_sources, train.parts, strict=True):
        if len(part.held_out):
            count = counted(len(part.held_out), "example")
            warnings.append(f"{source.name}: training leaves out {count} whose prompts are in data.validation.")
    for source, part in zip(validation_files, validation.parts, strict=True):
        if len(part) < len(part.all_examples):
            count = counted(len(part.all_examples) - len(part), "example")
            warnings.append(f"{source.name}: the score leaves out {count} that the model is trained on.")
    return warnings


def _common_kind(sources: list[LoadedSource], key: str) -> RowKind:
    """Return the kind of data that these sources make together. Preference pairs cannot be mixed with other rows."""
    name_by_kind = {source.kind: source.name for source in sources}
    if "preference" in name_by_kind and len(name_by_kind) > 1:
        pairs = name_by_kind["preference"]
        other = name_by_kind.get("supervised") or name_by_kind["text"]
        cause = f"{pairs} holds preference pairs and {other} does not, and one objective cannot use both."
        raise InputError(f"{cause} Use two jobs, or set train.objective=next_token to learn the chosen replies.", key)
    return "supervised" if "supervised" in name_by_kind else next(iter(name_by_kind))
