"""Encoding a source on all cores, in order, with only a few batches in memory."""

import multiprocessing
import os
import threading
from collections import deque
from collections.abc import Generator, Iterator
from concurrent.futures import Executor, Future, ProcessPoolExecutor, ThreadPoolExecutor
from itertools import chain

from outlast.data.formats.interpret import LeftOut, Meaning
from outlast.data.formats.stream import Entry, Source
from outlast.data.readers.rows import BadRow, Piece
from outlast.data.tokenize.encoder import Encoder, Result

BATCH_CHARS = 1 << 20
# Templates are Python and hold the GIL. A process of their own takes seconds to start, which this many bytes repay.
BYTES_PER_PROCESS = 16 << 20


def encoded_batches(source: Source, encoder: Encoder) -> Generator[list[tuple[Entry, Result]], None, None]:
    batches = _batches(source)
    first = next(batches)
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    workers = min(cores, source.size // BYTES_PER_PROCESS)
    pool: Executor
    if workers > 1 and any(isinstance(entry.meaning, tuple) for entry in first):
        # This process may have used threads or obstore, so it must not be the one that forks.
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload([__name__])
        pool, encode = ProcessPoolExecutor(workers, context, _start_worker, (encoder,)), _encode_in_worker
    else:
        # The tokenizer has threads of its own. A second batch keeps them busy while Python turns over the first.
        workers = 2
        pool, encode = ThreadPoolExecutor(workers), encoder.encode
    ahead: deque[tuple[list[Entry], Future[list[Result]]]] = deque()
    try:
        for batch in chain([first], batches, [None]):
            if batch:
                ahead.append((batch, pool.submit(encode, [entry.meaning for entry in batch])))
            while len(ahead) > (0 if batch is None else workers):
                entries, results = ahead.popleft()
                yield list(zip(entries, results.result(), strict=True))
    finally:
        pool.shutdown(cancel_futures=True)


def _batches(source: Source) -> Iterator[list[Entry]]:
    batch, size = [], 0
    for entry in source.entries():
        batch.append(entry)
        if isinstance(entry.meaning, BadRow) and not (source.skip_bad_rows or isinstance(entry.meaning, LeftOut)):
            break
        size += 200 + _characters(entry.meaning)
        if size >= BATCH_CHARS:
            yield batch
            batch, size = [], 0
    yield batch


def _characters(meaning: Meaning | BadRow) -> int:
    if isinstance(meaning, tuple):
        return sum(len(str(side)) for side in meaning)
    return len(meaning.text) if isinstance(meaning, Piece) else 0


_worker_encoder: Encoder


def _start_worker(encoder: Encoder) -> None:
    global _worker_encoder
    _worker_encoder = encoder
    os.environ["TOKENIZERS_PARALLELISM"] = "false"

    def end_with_parent() -> None:
        multiprocessing.parent_process().join()  # type: ignore[union-attr]
        os._exit(1)

    threading.Thread(target=end_with_parent, daemon=True).start()


def _encode_in_worker(batch: list[Meaning | BadRow]) -> list[Result]:
    return _worker_encoder.encode(batch)
