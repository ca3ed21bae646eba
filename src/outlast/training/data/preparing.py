"""Tokenizing one source into the cache, as a stream. Nothing here depends on `seq_len`."""

import json
import multiprocessing
import os
import threading
from collections import Counter, deque
from collections.abc import Iterator
from concurrent.futures import Executor, Future, ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cached_property
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import xxhash
from transformers import PreTrainedTokenizerBase

from outlast.errors import InputError
from outlast.training.data.cache import Progress, cached_folder, digest, remembered
from outlast.training.data.containers import BadRow, Piece, read_file
from outlast.training.data.encoding import Encoded, Encoder
from outlast.training.data.examples import RECORD, mapped
from outlast.training.data.shapes import Kind, Meaning, Unrecognised, interpret, kind_of
from outlast.training.data.shards import Shard, open_shard
from outlast.training.data.sources import DataFile, content_hash, find_files
from outlast.training.data.templates import Dropped
from outlast.training.tokenizer import opening_tokens

FORMAT = 1  # raise it when the same rows would give other files
BATCH_CHARS = 1 << 20
# Templates are Python and hold the GIL. A process of their own takes seconds to start, which this many bytes repay.
BYTES_PER_PROCESS = 16 << 20
LISTED = 20


class Place(NamedTuple):
    file: int
    line: int
    number: int


@dataclass
class Source:
    """One path of a job, with what is needed to read it."""

    path: str
    key: str
    columns: dict[str, str]
    strict: bool = False
    skip_bad_rows: bool = False

    @cached_property
    def files(self) -> list[DataFile]:
        return find_files(self.path, self.key)

    @cached_property
    def size(self) -> int:
        return sum(file.path.stat().st_size for file in self.files)

    def place(self, file: int, line: int, number: int) -> str:
        return self.files[file].place(line, number)

    def meanings(self, need_answer: bool = True) -> Iterator[tuple[Place, str, Meaning | BadRow, int]]:
        """Each row's place, shape and meaning, and the bytes read so far. Blank documents are passed over."""
        before = 0
        for index, file in enumerate(self.files):
            rows = read_file(file, self.key) if file.container != "tokens" else ()
            for number, (line, item, done) in enumerate(rows, 1):
                meaning: Meaning | BadRow
                try:
                    if isinstance(item, dict):
                        shape, meaning = interpret(item, self.columns, self.strict, need_answer)
                    else:
                        shape, meaning = "text", item
                except BadRow as error:
                    shape, meaning = "", error
                if not (isinstance(meaning, Piece) and meaning.first and meaning.last and not meaning.text.strip()):
                    yield Place(index, line, 0 if isinstance(item, Piece) else number), shape, meaning, before + done
            before += file.path.stat().st_size


@dataclass
class Prepared:
    source: Source
    content: str
    """A hash of the files alone."""
    folder: Path
    shards: list[Shard]

    def __post_init__(self) -> None:
        summary = json.loads((self.folder / "summary.json").read_text())
        self.kind: Kind = summary["kind"] or "text"
        self.shapes: dict[str, int] = summary["shapes"]
        self.notes: dict[str, int] = summary["notes"]
        self.bad_rows: int = summary["bad_rows"]
        self.first_bad_rows = [f"{self.source.place(*place)}: {cause}" for *place, cause in summary["first_bad_rows"]]
        self.tokens = mapped(self.folder / "tokens", np.dtype(summary["dtype"]))
        self.learned = mapped(self.folder / "learned", np.dtype(bool))
        self.records = mapped(self.folder / "records", RECORD)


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


def prepare(source: Source, tokenizer: PreTrainedTokenizerBase, tokenizer_digest: str) -> Prepared:
    hashes = [content_hash(file.path) for file in source.files]
    files = [(file.ending, file.compression, content) for file, content in zip(source.files, hashes, strict=True)]
    made_from = [FORMAT, files, source.columns, source.strict, tokenizer_digest, tokenizer.chat_template]
    folder = cached_folder("tokens", made_from, lambda folder: _write(folder, source, Encoder(tokenizer)))
    shards = [open_shard(file, source.key) for file in source.files if file.container == "tokens"]
    prepared = Prepared(source, digest(hashes), folder, shards)
    if prepared.bad_rows and not source.skip_bad_rows:
        raise InputError(f"{prepared.first_bad_rows[0]}. {_FIX}")
    if not len(prepared.records) and not shards:
        first = f" All {prepared.bad_rows:,} are bad, as in {prepared.first_bad_rows[0]}." if prepared.bad_rows else ""
        raise InputError(f"{source.path}: no row to use.{first or ' The data is empty.'}", source.key)
    if shards and prepared.kind != "text":
        raise InputError(f"{source.path}: token shards lie beside conversations. List each as a source.", source.key)
    return prepared


_FIX = "Fix the row, or set data.on_bad_row=skip."


def _write(folder: Path, source: Source, encoder: Encoder) -> None:
    summary: dict[str, Any] = {"kind": None, "shapes": Counter(), "notes": Counter(), "first_bad_rows": []}
    progress = Progress(f"Preparing {source.path}", source.size)
    rows = bad_rows = start = written = 0
    hasher, opening = xxhash.xxh3_64(), Place(0, 0, 0)
    with ExitStack() as stack:
        tokens, learned, records = (
            stack.enter_context((folder / name).open("wb")) for name in ("tokens", "learned", "records")
        )
        skipped = stack.enter_context((folder / "bad_rows.txt").open("w", encoding="utf-8", errors="replace"))
        for place, shape, meaning, done, result in _encoded(source, encoder, stack):
            if isinstance(result, Dropped):
                fix = "Set data.chat_template to a Jinja file that renders them."
                raise InputError(f"{source.place(*place)}: {result}. {fix}")
            if not isinstance(result, BadRow) and summary["kind"] not in (None, kind_of(meaning)):
                result = BadRow(f"this row's shape is {shape}, but the first row's is {next(iter(summary['shapes']))}")
            if isinstance(result, BadRow):
                where = source.place(*place)
                if not source.skip_bad_rows:
                    raise InputError(
                        f"{where}: {result}." + ("" if isinstance(result, Unrecognised) and not rows else f" {_FIX}")
                    )
                skipped.write(f"{where}: {result}\n")
                bad_rows += 1
                if bad_rows <= LISTED:
                    summary["first_bad_rows"].append([*place, str(result)])
                continue
            summary["kind"] = kind_of(meaning)
            if not isinstance(meaning, Piece) or meaning.first:
                start, opening = written, place
                hasher.reset()
            for array in [row.tokens for row in result.rows] if isinstance(result, Encoded) else [result]:
                tokens.write(array)
                hasher.update(array)
                written += len(array)
            if isinstance(result, Encoded):
                learned.writelines(row.learned for row in result.rows)
                summary["notes"].update(result.notes)
            if not isinstance(meaning, Piece) or meaning.last:
                sizes = _sizes(result) if isinstance(result, Encoded) else (written - start, 0, 0)
                records.write(np.array((start, *sizes, *opening, hasher.intdigest()), RECORD))
                summary["shapes"][shape] += 1
                rows += 1
            progress.update(done, f"{written:,} tokens")
    progress.finish(f"{written:,} tokens")
    (folder / "summary.json").write_text(json.dumps(summary | {"bad_rows": bad_rows, "dtype": encoder.dtype.str}))


def _sizes(encoded: Encoded) -> tuple[int, int, int]:
    first, *second = encoded.rows
    prompt = min(int(row.learned.argmax()) for row in encoded.rows)
    if second and len(differing := np.flatnonzero(first.tokens[:prompt] != second[0].tokens[:prompt])):
        prompt = int(differing[0])
    return len(first.tokens), len(second[0].tokens) if second else 0, prompt


def _batches(source: Source) -> Iterator[list[Any]]:
    batch, size = [], 0
    for row in source.meanings():
        batch.append(row)
        meaning = row[2]
        turns = [turn for side in meaning for turn in side.messages] if isinstance(meaning, tuple) else []
        size += 200 + (len(meaning.text) if isinstance(meaning, Piece) else sum(len(turn["content"]) for turn in turns))
        if isinstance(meaning, BadRow) and not source.skip_bad_rows:
            break
        if size >= BATCH_CHARS:
            yield batch
            batch, size = [], 0
    yield batch


def _encoded(source: Source, encoder: Encoder, stack: ExitStack) -> Iterator[tuple[Any, ...]]:
    """Rows in order, with a few batches being encoded ahead."""
    batches = _batches(source)
    first = next(batches)
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    workers = min(cores, source.size // BYTES_PER_PROCESS)
    pool: Executor
    if workers > 1 and any(isinstance(row[2], tuple) for row in first):
        # This process may have used threads or obstore, so it must not be the one that forks.
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload([__name__])
        pool, encode = ProcessPoolExecutor(workers, context, _start_worker, (encoder,)), _encode_in_worker
    else:
        workers = 2
        pool, encode = ThreadPoolExecutor(workers), encoder.encode
    stack.callback(pool.shutdown, cancel_futures=True)
    ahead: deque[tuple[list[Any], Future[Any]]] = deque()
    for batch in chain([first], batches, [None]):
        if batch is not None:
            ahead.append((batch, pool.submit(encode, [row[2] for row in batch])))
        while len(ahead) > (0 if batch is None else workers):
            rows, results = ahead.popleft()
            yield from ((*row, result) for row, result in zip(rows, results.result(), strict=True))


_worker_encoder: Encoder


def _start_worker(encoder: Encoder) -> None:
    global _worker_encoder
    _worker_encoder = encoder
    os.environ["TOKENIZERS_PARALLELISM"] = "false"

    def end_with_parent() -> None:
        multiprocessing.parent_process().join()  # type: ignore[union-attr]
        os._exit(1)

    threading.Thread(target=end_with_parent, daemon=True).start()


def _encode_in_worker(batch: list[Meaning | BadRow]) -> list[Any]:
    return _worker_encoder.encode(batch)
