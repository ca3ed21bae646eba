"""Tokenizing one source into this machine's cache, as a stream. Nothing here depends on `seq_len`.

A source's cache entry has these files:

- `tokens`: the token ids of all its documents and sequences, end to end.
- `learned`: the loss mask of those tokens. Running text has none.
- `records` and `keys`: a `RECORD` and a `PROMPT_KEYS` for each document, sequence or pair.
- `later_questions`: the `later_question_keys` of all its chats, end to end.
- `summary.json` and `bad_rows.txt`: what was counted and what was skipped on the way.
"""

import json
from collections import Counter
from contextlib import ExitStack, closing
from datetime import datetime
from pathlib import Path
from typing import Any, TypedDict

import numpy as np
import xxhash
from transformers import PreTrainedTokenizerBase

from outlast.data.formats.catalog import fields_read_by
from outlast.data.formats.conversation import ParsedRow, RowKind, kind_of
from outlast.data.formats.prompt_keys import LATER_QUESTION, PROMPT_KEYS, later_question_keys, prompt_keys_of
from outlast.data.formats.row_errors import DroppedByTemplate, MarkedAsBad, UnreadColumn, UnrecognisedRow
from outlast.data.formats.source import Entry, Place, Source
from outlast.data.readers.checked_file import CheckedFile
from outlast.data.readers.rows import BadRow, TextPiece
from outlast.data.tokenize.encoder import EncodedRow, Encoder, EncodeResult
from outlast.data.tokenize.encoder_pool import encoded_batches
from outlast.data.tokenize.examples import RECORD, Example
from outlast.data.tokenize.on_disk import DiskArray
from outlast.data.tokenize.shards import TokenShard
from outlast.errors import InputError
from outlast.models.chat.tokenizer import opening_tokens
from outlast.storage.cache import CacheEntry, cached_text, hash_values
from outlast.system.progress import Progress

CACHE_VERSION = 9  # raise it when the same rows would give other files
BAD_ROWS_FILE = "bad_rows.txt"
_SUMMARY_FILE = "summary.json"
_EXAMPLE_FILES = ("tokens", "learned", "records")
_MAX_LISTED_BAD_ROWS = 20
_MAX_COLUMNS = 1000
_BAD_ROW_FIX = "Fix the row, or set data.on_bad_row=skip."


class _Summary(TypedDict):
    """The content of `summary.json`. `PreparedSource` says what each value means."""

    kind: RowKind | None
    shapes: dict[str, int]
    notes: dict[str, int]
    bad_rows: int
    first_bad_rows: list[list[Any]]
    """For each row, the three parts of its `Place` and then the cause. The same content may be read at any path."""
    columns: list[str]
    verdicts: list[str]
    left_out: dict[str, int]
    dtype: str


class PreparedSource:
    """A source that has been tokenized into the cache, with its arrays and what was found in its rows."""

    def __init__(
        self, source: Source, content: str, key: str, date: str | None, entry: CacheEntry, shards: list[TokenShard]
    ) -> None:
        self.source = source
        self.content = content
        """A hash of the files alone."""
        self.key = key
        """A hash of the files and of how they are read."""
        self.date = date
        """The time that the chat template was told, if it asks for one."""
        self.entry = entry
        self.folder = entry.folder
        self.shards = shards

        summary: _Summary = json.load(CheckedFile.in_cache(entry, _SUMMARY_FILE).stream())
        self.kind: RowKind = summary["kind"] or "text"
        self.rows_by_format = summary["shapes"]
        """How many rows of each dataset format were tokenized."""
        self.rows = sum(self.rows_by_format.values())
        """There are fewer rows than records, if some conversations are learned as several sequences."""
        self.notes = summary["notes"]
        """How many rows each warning applies to."""
        self.columns = summary["columns"]
        self.verdict_columns = summary["verdicts"]
        """The columns that say which answers are good."""
        self.rows_marked_bad = summary["left_out"]
        """For each of those columns, how many rows are not learned because of it."""
        self.bad_rows = summary["bad_rows"]
        self.first_bad_rows = [f"{source.place(*place)}: {cause}" for *place, cause in summary["first_bad_rows"]]

        self.tokens = self._open_array("tokens", np.dtype(summary["dtype"]))
        self.loss_mask = self._open_array("learned", np.dtype(bool))
        self.records = self._open_array("records", RECORD)
        self.prompt_keys = DiskArray(CheckedFile.in_cache(entry, "keys"), PROMPT_KEYS)
        self.later_questions = DiskArray(CheckedFile.in_cache(entry, "later_questions"), LATER_QUESTION)
        self.tokens_hash = hash_values([entry.content(name).hash for name in _EXAMPLE_FILES])

    def _open_array(self, name: str, dtype: np.dtype) -> DiskArray:
        return DiskArray(CheckedFile.in_cache(self.entry, name, keep_open=True), dtype)

    @property
    def total_tokens(self) -> int:
        """The tokens in the source's rows and in its token shards."""
        return len(self.tokens) + sum(map(len, self.shards))

    @property
    def unused_columns(self) -> list[str]:
        """The columns that the model never sees, and that give no verdict either."""
        unused = self.source.columns.unused_columns(self.columns, fields_read_by(self.rows_by_format))
        return [name for name in unused if name not in self.verdict_columns]


def tokenizer_digests(tokenizer: PreTrainedTokenizerBase) -> tuple[str, str]:
    """Return two hashes of a tokenizer, after turning its truncation and padding off.

    The first is of its whole definition, and is for the cache. The second is of its behaviour, and is for a run's
    identity, which an upgrade of the library must not change.
    """
    backend = tokenizer.backend_tokenizer
    backend.no_truncation()
    backend.no_padding()
    special_tokens = [opening_tokens(tokenizer), tokenizer.bos_token, tokenizer.eos_token]
    definition_digest = hash_values(xxhash.xxh3_128_hexdigest(backend.to_str().encode()), special_tokens)
    sample = "It's 12,345.67\u00a0km:\r\n\n  ﬁne e\u0301 Ünïcode 数据 🙂\tend "

    def behaviour_digest() -> str:
        return hash_values(tokenizer.get_vocab(), tokenizer.encode(sample), special_tokens)

    return definition_digest, cached_text("tokenizers", definition_digest, behaviour_digest)


def prepare_source(
    source: Source, tokenizer: PreTrainedTokenizerBase, tokenizer_digest: str, date: str | None = None
) -> PreparedSource:
    """Return a source's tokens from the cache, after tokenizing it if they are not there.

    `tokenizer_digest` is the first of `tokenizer_digests`. `date` is the time to tell a chat template that asks for it.
    Raises `InputError` for a bad row, unless those are skipped, and for a source with nothing to learn from.
    """
    file_hashes = [file.checked.content.hash for file in source.files]
    made_from = _cache_key(source, tokenizer, tokenizer_digest)
    if not date and "strftime_now" in str(tokenizer.chat_template):
        # Made again tomorrow, the entry must hold the same tokens.
        date = cached_text("dates", made_from, lambda: datetime.now().isoformat())
    now = datetime.fromisoformat(date) if date else None
    entry = CacheEntry("tokens", [made_from, date], lambda folder: _write(folder, source, Encoder(tokenizer, now)))
    shards = [TokenShard(file, source.key) for file in source.files if file.file_format == "tokens"]
    prepared = PreparedSource(source, hash_values(file_hashes), hash_values(made_from), date, entry, shards)
    _require_usable_rows(prepared)
    return prepared


def _cache_key(source: Source, tokenizer: PreTrainedTokenizerBase, tokenizer_digest: str) -> list[object]:
    """List everything that decides a source's tokens, other than the date. Its path is not among that."""
    return [
        CACHE_VERSION,
        [(file.ending, file.compression, file.checked.content.hash) for file in source.files],
        source.columns.renamed,
        source.columns.strict,
        tokenizer_digest,
        tokenizer.chat_template,
        getattr(tokenizer, "model_stops", []),
        source.columns.formats,
        source.columns.ignored,
        source.columns.header,
        source.columns.spellings,
        source.max_chars,
        source.prompts_only,
        source.encoding,
    ]


def _require_usable_rows(prepared: PreparedSource) -> None:
    """Raise `InputError` if a source has bad rows that are not to be skipped, no rows at all, or a mix of kinds."""
    source = prepared.source
    # The entry may have been made by a job that skips bad rows.
    if prepared.bad_rows and not source.skip_bad_rows:
        raise InputError(f"{prepared.first_bad_rows[0]}. {_BAD_ROW_FIX}")
    if not len(prepared.records):
        no_row = f"{source.name}: no row to use"
        if prepared.rows_marked_bad:
            column = next(iter(prepared.rows_marked_bad))
            fix = f"If it means something else, set data.ignore: [{column}]."
            raise InputError(f"{no_row}, for {column!r} marks no answer as good. {fix}", source.key)
        if prepared.notes.get("same_sides"):
            fix = "Check which columns hold them."
            raise InputError(f"{no_row}, for chosen and rejected are the same in every pair. {fix}", source.key)
        if not prepared.shards and prepared.bad_rows:
            example = prepared.first_bad_rows[0]
            raise InputError(f"{no_row}. All {prepared.bad_rows:,} are bad, as in {example}.", source.key)
        if not prepared.shards:
            raise InputError(f"{no_row}. The data is empty.", source.key)
    if prepared.shards and prepared.kind != "text":
        raise InputError(f"{source.name}: token shards lie beside conversations. List each as a source.", source.key)


def _write(folder: Path, source: Source, encoder: Encoder) -> None:
    """Tokenize a whole source into the files of a new cache entry in `folder`."""
    progress = Progress(f"Preparing {source.name}", source.total_bytes)
    with ExitStack() as stack:
        writer = _EntryWriter(folder, source, stack)
        for batch in stack.enter_context(closing(encoded_batches(source, encoder))):
            for entry, result in batch:
                writer.add(entry, result)
            last_entry, _ = batch[-1]
            progress.update(last_entry.bytes_read, f"{writer.tokens_written:,} tokens")
    progress.finish(f"{writer.tokens_written:,} tokens")
    (folder / _SUMMARY_FILE).write_text(json.dumps(writer.summary(encoder.dtype)))


class _EntryWriter:
    """Appends encoded rows to the files of a cache entry, and counts what its summary reports."""

    def __init__(self, folder: Path, source: Source, stack: ExitStack) -> None:
        self._source = source
        names = (*_EXAMPLE_FILES, "keys", "later_questions", BAD_ROWS_FILE)
        self._files = {name: stack.enter_context((folder / name).open("wb")) for name in names}
        self.tokens_written = 0

        self._kind: RowKind | None = None
        self._rows_by_format = Counter[str]()
        self._notes = Counter[str]()
        self._bad_rows = 0
        self._first_bad_rows: list[list[Any]] = []
        self._rows_marked_bad = Counter[str]()
        self._columns: dict[str, None] = {}

        # The record that is being written. A long document's record spans several entries.
        self._record_start = 0
        self._record_place = Place(0, 0, 0)
        self._record_hash = xxhash.xxh3_64()

    def add(self, entry: Entry, result: EncodeResult) -> None:
        """Write an entry's tokens, or count why it has none. Raises `InputError` for a fault that ends the job."""
        if len(self._columns) < _MAX_COLUMNS:
            self._columns.update(dict.fromkeys(entry.row or ()))
        if isinstance(result, DroppedByTemplate):
            fix = "Set data.chat_template to a Jinja file that renders them."
            raise InputError(f"{self._source.place(*entry.place)}: {result}. {fix}")
        if isinstance(result, MarkedAsBad):
            self._rows_marked_bad[result.column] += 1
            return
        if isinstance(result, BadRow):
            self._add_bad_row(entry.place, result)
            return

        parsed = entry.parsed
        assert not isinstance(parsed, BadRow)
        self._kind = self._kind or kind_of(parsed)
        if kind_of(parsed) != self._kind:
            self._add_row_of_other_kind(entry)
        elif isinstance(result, EncodedRow):
            self._add_conversations(entry, parsed, result)
        else:
            assert isinstance(parsed, TextPiece)
            self._add_text_piece(entry, parsed, result)

    def summary(self, dtype: np.dtype) -> _Summary:
        return _Summary(
            kind=self._kind,
            shapes=self._rows_by_format,
            notes=self._notes,
            bad_rows=self._bad_rows,
            first_bad_rows=self._first_bad_rows,
            columns=list(self._columns),
            verdicts=self._source.verdict_columns,
            left_out=self._rows_marked_bad,
            dtype=dtype.str,
        )

    def _add_conversations(self, entry: Entry, parsed: ParsedRow, encoded: EncodedRow) -> None:
        for example in encoded.examples:
            self._begin_record(entry, parsed)
            for sample in example:
                self._write_tokens(sample.tokens)
                self._files["learned"].write(sample.loss_mask.data)
            rejected_length = len(example[1].tokens) if len(example) > 1 else 0
            self._end_record(len(example[0].tokens), rejected_length, _prompt_length(example))
        self._notes.update(encoded.notes)
        if encoded.examples:
            self._files["later_questions"].write(later_question_keys(parsed).tobytes())
            self._rows_by_format[entry.format_name] += 1

    def _add_text_piece(self, entry: Entry, piece: TextPiece, tokens: np.ndarray) -> None:
        if piece.is_first:
            self._begin_record(entry, piece)
        self._write_tokens(tokens)
        if piece.is_last:
            self._end_record(self.tokens_written - self._record_start)
            self._rows_by_format[entry.format_name] += 1

    def _add_row_of_other_kind(self, entry: Entry) -> None:
        """Treat a row as bad that is not of the first row's kind, such as a document among conversations."""
        is_later_piece_of_row = isinstance(entry.parsed, TextPiece) and not entry.parsed.is_first and entry.place.number
        if not is_later_piece_of_row:  # or a long document would be counted once for each piece
            first_format = next(iter(self._rows_by_format), "text")
            cause = f"this row's shape is {entry.format_name}, but the first row's is {first_format}"
            self._add_bad_row(entry.place, BadRow(cause))

    def _add_bad_row(self, place: Place, error: BadRow) -> None:
        """List a bad row as skipped, or raise `InputError` if the job does not skip bad rows."""
        problem = f"{self._source.place(*place)}: {error}"
        if not self._source.skip_bad_rows:
            # Skipping is no way out when the very first row fits no format, or when a whole column is at fault.
            is_first_row_unknown = isinstance(error, UnrecognisedRow) and not self._kind
            if is_first_row_unknown or isinstance(error, UnreadColumn):
                raise InputError(f"{problem}.")
            raise InputError(f"{problem}. {_BAD_ROW_FIX}")
        self._files[BAD_ROWS_FILE].write(f"{problem}\n".encode(errors="replace"))
        self._bad_rows += 1
        if self._bad_rows <= _MAX_LISTED_BAD_ROWS:
            self._first_bad_rows.append([*place, str(error)])

    def _begin_record(self, entry: Entry, parsed: ParsedRow) -> None:
        self._files["keys"].write(prompt_keys_of(parsed, entry.row, self._source.columns).tobytes())
        self._record_start = self.tokens_written
        self._record_place = entry.place
        self._record_hash.reset()

    def _write_tokens(self, tokens: np.ndarray) -> None:
        self._files["tokens"].write(tokens.data)
        self._record_hash.update(tokens.data)
        self.tokens_written += len(tokens)

    def _end_record(self, length: int, rejected_length: int = 0, prompt_length: int = 0) -> None:
        lengths = (length, rejected_length, prompt_length)
        record = np.array((self._record_start, *lengths, *self._record_place, self._record_hash.intdigest()), RECORD)
        self._files["records"].write(record.tobytes())


def _prompt_length(example: Example) -> int:
    """Count an example's tokens before the first learned one. Of a pair, count only those that both sides share."""
    length = min(int(sample.loss_mask.argmax()) for sample in example)
    if len(example) > 1:
        differing = np.flatnonzero(example[0].tokens[:length] != example[1].tokens[:length])
        if len(differing):
            return int(differing[0])
    return length
