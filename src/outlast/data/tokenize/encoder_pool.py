"""Encoding a source on all cores, in order, with only a few batches in memory."""

import multiprocessing
import os
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import Executor, Future, ProcessPoolExecutor, ThreadPoolExecutor
from itertools import chain
from typing import NamedTuple

from outlast.data.formats.conversation import ParsedRow
from outlast.data.formats.row_errors import MarkedAsBad
from outlast.data.formats.source import Entry, Source
from outlast.data.readers.rows import BadRow, TextPiece
from outlast.data.tokenize.encoder import Encoder, EncodeResult
from outlast.system.machine import usable_cores

BATCH_CHARS = 1 << 20
# Templates are Python and hold the GIL. A process of their own takes seconds to start, which this many bytes repay.
BYTES_PER_PROCESS = 16 << 20
_OVERHEAD_CHARS = 200
"""What each row counts for in a batch beside its text, so that a batch of tiny rows stays small too."""


class _Pool(NamedTuple):
    executor: Executor
    workers: int
    encode: Callable[[list[ParsedRow | BadRow]], list[EncodeResult]]


def encoded_batches(source: Source, encoder: Encoder) -> Generator[list[tuple[Entry, EncodeResult]], None, None]:
    """Yield a source's entries in order, in batches, each entry with its tokens. Close the generator to stop early."""
    batches = _batches(source)
    first_batch = next(batches)
    has_conversations = any(isinstance(entry.parsed, tuple) for entry in first_batch)
    pool = _start_pool(encoder, source.total_bytes, has_conversations)
    pending: deque[tuple[list[Entry], Future[list[EncodeResult]]]] = deque()

    def oldest_batch() -> list[tuple[Entry, EncodeResult]]:
        entries, results = pending.popleft()
        return list(zip(entries, results.result(), strict=True))

    try:
        for batch in chain([first_batch], batches):
            if batch:
                pending.append((batch, pool.executor.submit(pool.encode, [entry.parsed for entry in batch])))
            if len(pending) > pool.workers:
                yield oldest_batch()
        while pending:
            yield oldest_batch()
    finally:
        pool.executor.shutdown(cancel_futures=True)


def _start_pool(encoder: Encoder, source_bytes: int, has_conversations: bool) -> _Pool:
    """Start processes for a large source of conversations, and threads for any other."""
    processes = min(usable_cores(), source_bytes // BYTES_PER_PROCESS)
    if processes > 1 and has_conversations:
        # This process may have used threads or obstore, so it must not be the one that forks.
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload([__name__])
        return _Pool(ProcessPoolExecutor(processes, context, _start_worker, (encoder,)), processes, _encode_in_worker)
    # The tokenizer has threads of its own. A second batch keeps them busy while Python turns over the first.
    return _Pool(ThreadPoolExecutor(2), 2, encoder.encode)


def _batches(source: Source) -> Iterator[list[Entry]]:
    """Yield a source's entries in batches, of which the last may be empty. Reading ends at a row that fails the job."""
    batch: list[Entry] = []
    chars = 0
    for entry in source.entries():
        batch.append(entry)
        is_bad = isinstance(entry.parsed, BadRow) and not isinstance(entry.parsed, MarkedAsBad)
        if is_bad and not source.skip_bad_rows:
            break
        chars += _OVERHEAD_CHARS + _approximate_chars(entry.parsed)
        if chars >= BATCH_CHARS:
            yield batch
            batch = []
            chars = 0
    yield batch


def _approximate_chars(parsed: ParsedRow | BadRow) -> int:
    if isinstance(parsed, tuple):
        return sum(len(str(conversation)) for conversation in parsed)
    return len(parsed.text) if isinstance(parsed, TextPiece) else 0


_worker_encoder: Encoder


def _start_worker(encoder: Encoder) -> None:
    """Set up a process of the pool: keep its encoder, give it one core, and make it exit when its parent dies."""
    global _worker_encoder
    _worker_encoder = encoder
    os.environ["TOKENIZERS_PARALLELISM"] = "false"

    def exit_with_parent() -> None:
        parent = multiprocessing.parent_process()
        assert parent
        parent.join()
        os._exit(1)

    threading.Thread(target=exit_with_parent, daemon=True).start()


def _encode_in_worker(batch: list[ParsedRow | BadRow]) -> list[EncodeResult]:
    return _worker_encoder.encode(batch)
