"""All that differs between the versions of `data.rules`. A run and its branches keep the one that it began with."""

from collections.abc import Callable
from dataclasses import dataclass

from outlast.data.holding_out import Split, each_on_its_own, shared_out


@dataclass(frozen=True)
class Rules:
    hold_out: Callable[[list[int], float | None], list[Split]]
    bounds_rows: bool
    """Whether a long document in a row is tokenized in pieces, and a conversation has a limit of its own."""
    counts_skipped_tokens: bool
    """Whether a duration in tokens is measured from the start of the order, whatever `data.skip_steps` passes over."""
    by_turn: bool = False
    """Whether each reply is learned as it would be generated, and scored without its reasoning."""
    reads_all: bool = False
    """Whether turns' flags, a row's `chat_template_kwargs` and a folder's Markdown are read, and columns must exist."""


RULES = {
    1: Rules(shared_out, bounds_rows=False, counts_skipped_tokens=True),
    2: Rules(each_on_its_own, bounds_rows=True, counts_skipped_tokens=False),
    3: Rules(each_on_its_own, bounds_rows=True, counts_skipped_tokens=False, by_turn=True, reads_all=True),
}
