"""The warnings of one attempt, which `outlast status` shows."""

import torch
import torch.distributed as dist

from outlast.context import Context
from outlast.storage.cache import repairs


class WarningLog:
    """Collects an attempt's warnings, and writes them to the run's journal."""

    def __init__(self, ctx: Context) -> None:
        self._ctx = ctx
        self._warnings: list[str] = []

    def add(self, *warnings: str) -> None:
        self._warnings += warnings

    def report(self) -> None:
        """Journal the warnings so far, with every rank's notes on repairs of its cache. Every rank must call this."""
        self._warnings = list(dict.fromkeys(self._warnings + self._repairs_of_all_ranks()))
        if self._warnings:
            self._ctx.record(warning="\n".join(self._warnings))

    def _repairs_of_all_ranks(self) -> list[str]:
        """Return the notes on the repairs that any rank has made to its cache since the last call."""
        notes = repairs.take()
        if self._ctx.world_size == 1:
            return notes
        note_counts = torch.zeros(self._ctx.world_size)  # in main memory, so that nothing waits for a GPU
        note_counts[self._ctx.rank] = len(notes)
        dist.all_reduce(note_counts)
        ranks_with_notes = note_counts.nonzero().flatten().tolist()
        return [note for rank in ranks_with_notes for note in self._ctx.broadcast(notes, rank)]
