"""Tokenizing one source into the cache, as a stream. Nothing here depends on `seq_len`."""

import json
from collections import Counter
from contextlib import ExitStack, closing
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path

import numpy as np
import xxhash
from transformers import PreTrainedTokenizerBase

from outlast.data.formats.catalog import fields_of
from outlast.data.formats.interpret import Kind, LeftOut, Meaning, kind_of
from outlast.data.formats.prompt_keys import KEYS, keys_of
from outlast.data.formats.row_errors import UnreadColumn, Unrecognised
from outlast.data.formats.stream import Entry, Place, Source
from outlast.data.progress import Progress
from outlast.data.readers.checked import CheckedFile
from outlast.data.readers.rows import BadRow, Piece
from outlast.data.tokenize.encoder import Encoded, Encoder, Result
from outlast.data.tokenize.encoder_pool import encoded_batches
from outlast.data.tokenize.examples import RECORD
from outlast.data.tokenize.marked_spans import Dropped
from outlast.data.tokenize.on_disk import OnDisk
from outlast.data.tokenize.shards import Shard
from outlast.errors import InputError
from outlast.models.chat.tokenizer import opening_tokens
from outlast.models.sample import Sample
from outlast.storage.cache import CacheEntry, digest, remembered

FORMAT = 8  # raise it when the same rows would give other files
LISTED = 20
_MOST_COLUMNS = 1000
_ARRAYS = ("tokens", "learned", "records")
_FIX = "Fix the row, or set data.on_bad_row=skip."


@dataclass
class Prepared:
    source: Source
    content: str
    """A hash of the files alone."""
    key: str
    """A hash of the files and of how they are read."""
    date: str | None
    """The time that the chat template was told, if it asks."""
    entry: CacheEntry
    shards: list[Shard]

    def __post_init__(self) -> None:
        self.folder = self.entry.folder
        summary = json.load(CheckedFile.in_cache(self.entry, "summary.json").stream())
        self.kind: Kind = summary["kind"] or "text"
        self.shapes: dict[str, int] = summary["shapes"]
        self.notes: dict[str, int] = summary["notes"]
        self.columns: list[str] = summary["columns"]
        self.verdicts: list[str] = summary["verdicts"]
        """The columns that say which answers are good."""
        self.left_out: dict[str, int] = summary["left_out"]
        """For each of those, the rows that are not learned because of it."""
        self.bad_rows: int = summary["bad_rows"]
        self.first_bad_rows = [f"{self.source.place(*place)}: {cause}" for *place, cause in summary["first_bad_rows"]]
        self.tokens, self.loss_mask, self.records = (
            OnDisk(CheckedFile.in_cache(self.entry, name, keep_open=True), dtype)
            for name, dtype in zip(_ARRAYS, (np.dtype(summary["dtype"]), np.dtype(bool), RECORD), strict=True)
        )
        self.keys = OnDisk(CheckedFile.in_cache(self.entry, "keys"), KEYS)
        """What tells each record's prompt from others."""
        self.tokens_hash = digest([self.entry.content(name).hash for name in _ARRAYS])
        self.rows = sum(self.shapes.values())
        """Fewer than the records, where conversations are learned as several sequences."""

    @property
    def unused_columns(self) -> list[str]:
        unused = self.source.columns.unused(self.columns, fields_of(self.shapes))
        return [name for name in unused if name not in self.verdicts]


def tokenizer_digests(tokenizer: PreTrainedTokenizerBase) -> tuple[str, str]:
    """A hash of all of the tokenizer, for the cache; and one of its behaviour, which a library upgrade leaves alone."""
    backend = tokenizer.backend_tokenizer
    backend.no_truncation()
    backend.no_padding()
    ends = [opening_tokens(tokenizer), tokenizer.bos_token, tokenizer.eos_token]
    exact = digest(xxhash.xxh3_128_hexdigest(backend.to_str().encode()), ends)
    sample = "It's 12,345.67\u00a0km:\r\n\n  ﬁne e\u0301 Ünïcode 数据 🙂\tend "

    def behaviour() -> str:
        return digest(tokenizer.get_vocab(), tokenizer.encode(sample), ends)

    return exact, remembered("tokenizers", exact, behaviour)


def prepare(
    source: Source, tokenizer: PreTrainedTokenizerBase, tokenizer_digest: str, date: str | None = None
) -> Prepared:
    hashes = [file.checked.content.hash for file in source.files]
    files = [(file.ending, file.compression, content) for file, content in zip(source.files, hashes, strict=True)]
    made_from = [
        FORMAT,
        files,
        source.columns.renamed,
        source.columns.strict,
        tokenizer_digest,
        tokenizer.chat_template,
        getattr(tokenizer, "model_stops", []),
        source.columns.formats,
        source.columns.ignored,
        source.columns.header,
        source.columns.spellings,
        source.limit,
        source.is_prompts,
        source.encoding,
    ]

    def fill(folder: Path) -> None:
        now = datetime.fromisoformat(date) if date else None
        _write(folder, source, Encoder(tokenizer, now))

    # Made again tomorrow, the entry must hold the same tokens.
    if not date and "strftime_now" in str(tokenizer.chat_template):
        date = remembered("dates", made_from, lambda: datetime.now().isoformat())
    entry = CacheEntry("tokens", [made_from, date], fill)
    shards = [Shard(file, source.key) for file in source.files if file.container == "tokens"]
    prepared = Prepared(source, digest(hashes), digest(made_from), date, entry, shards)
    if prepared.bad_rows and not source.skip_bad_rows:
        raise InputError(f"{prepared.first_bad_rows[0]}. {_FIX}")
    if prepared.left_out and not len(prepared.records):
        column = next(iter(prepared.left_out))
        fix = f"If it means something else, set data.ignore: [{column}]."
        raise InputError(f"{source.path}: no row to use, for {column!r} marks no answer as good. {fix}", source.key)
    if prepared.notes.get("same_sides") and not len(prepared.records):
        cause = f"{source.path}: no row to use, for chosen and rejected are the same in every pair."
        raise InputError(f"{cause} Check which columns hold them.", source.key)
    if not len(prepared.records) and not shards:
        first = f" All {prepared.bad_rows:,} are bad, as in {prepared.first_bad_rows[0]}." if prepared.bad_rows else ""
        raise InputError(f"{source.path}: no row to use.{first or ' The data is empty.'}", source.key)
    if shards and prepared.kind != "text":
        raise InputError(f"{source.path}: token shards lie beside conversations. List each as a source.", source.key)
    return prepared


def _write(folder: Path, source: Source, encoder: Encoder) -> None:
    progress = Progress(f"Preparing {source.path}", source.size)
    with ExitStack() as stack:
        writer = _Writer(folder, source, stack)
        for batch in stack.enter_context(closing(encoded_batches(source, encoder))):
            for entry, result in batch:
                writer.add(entry, result)
            progress.update(batch[-1][0].bytes_read, f"{writer.written:,} tokens")
    progress.finish(f"{writer.written:,} tokens")
    summary = {name: getattr(writer, name) for name in ("kind", "shapes", "notes", "bad_rows", "first_bad_rows")}
    summary["columns"] = list(writer.columns)
    summary["verdicts"] = source.verdict_columns
    summary["left_out"] = writer.left_out
    (folder / "summary.json").write_text(json.dumps(summary | {"dtype": encoder.dtype.str}))


class _Writer:
    """Appends to a cache entry's files: all tokens end to end, whether each is learned, and each sequence's record."""

    def __init__(self, folder: Path, source: Source, stack: ExitStack) -> None:
        self.source, self.written, self.bad_rows = source, 0, 0
        self.kind: Kind | None = None
        self.shapes, self.notes = Counter[str](), Counter[str]()
        self.first_bad_rows: list[tuple[int | str, ...]] = []
        self.left_out = Counter[str]()
        self.columns: dict[str, None] = {}
        names = (*_ARRAYS, "keys", "bad_rows.txt")
        self._files = {name: stack.enter_context((folder / name).open("wb")) for name in names}
        self._start, self._place, self._hasher = 0, Place(0, 0, 0), xxhash.xxh3_64()

    def add(self, entry: Entry, result: Result) -> None:
        meaning = entry.meaning
        if len(self.columns) < _MOST_COLUMNS:
            self.columns.update(dict.fromkeys(entry.row or ()))
        if isinstance(result, Dropped):
            fix = "Set data.chat_template to a Jinja file that renders them."
            raise InputError(f"{self.source.place(*entry.place)}: {result}. {fix}")
        if isinstance(result, LeftOut):
            self.left_out[result.column] += 1
            return None
        if isinstance(result, BadRow):
            return self._refuse(entry.place, result)
        assert not isinstance(meaning, BadRow)
        if self.kind not in (None, kind_of(meaning)):
            cause = f"this row's shape is {entry.shape}, but the first row's is {next(iter(self.shapes), 'text')}"
            is_counted = isinstance(meaning, Piece) and not meaning.first and entry.place.number
            return None if is_counted else self._refuse(entry.place, BadRow(cause))
        self.kind = kind_of(meaning)
        if isinstance(result, Encoded):
            for rows in result.examples:
                self._begin(entry, meaning)
                for row in rows:
                    self._append(row.tokens)
                    self._files["learned"].write(row.loss_mask.data)
                self._end(_sizes(rows))
            self.notes.update(result.notes)
            if result.examples:
                self.shapes[entry.shape] += 1
            return None
        assert isinstance(meaning, Piece)
        if meaning.first:
            self._begin(entry, meaning)
        self._append(result)
        if meaning.last:
            self._end((self.written - self._start, 0, 0))
            self.shapes[entry.shape] += 1
        return None

    def _begin(self, entry: Entry, meaning: Meaning) -> None:
        self._files["keys"].write(keys_of(meaning, entry.row, self.source.columns).tobytes())
        self._start, self._place = self.written, entry.place
        self._hasher.reset()

    def _append(self, tokens: np.ndarray) -> None:
        self._files["tokens"].write(tokens.data)
        self._hasher.update(tokens.data)
        self.written += len(tokens)

    def _end(self, sizes: tuple[int, int, int]) -> None:
        record = np.array((self._start, *sizes, *self._place, self._hasher.intdigest()), RECORD)
        self._files["records"].write(record.tobytes())

    def _refuse(self, place: Place, error: BadRow) -> None:
        problem = f"{self.source.place(*place)}: {error}"
        if not self.source.skip_bad_rows:
            # When the very first row fits no shape, skipping is no way out.
            is_first = isinstance(error, Unrecognised) and not self.kind
            raise InputError(f"{problem}." if is_first or isinstance(error, UnreadColumn) else f"{problem}. {_FIX}")
        self._files["bad_rows.txt"].write(f"{problem}\n".encode(errors="replace"))
        self.bad_rows += 1
        if self.bad_rows <= LISTED:
            self.first_bad_rows.append((*place, str(error)))


def _sizes(rows: tuple[Sample, ...]) -> tuple[int, int, int]:
    first, *second = rows
    prompt = min(int(row.loss_mask.argmax()) for row in rows)
    if second and len(differing := np.flatnonzero(first.tokens[:prompt] != second[0].tokens[:prompt])):
        prompt = int(differing[0])
    return len(first.tokens), len(second[0].tokens) if second else 0, prompt
