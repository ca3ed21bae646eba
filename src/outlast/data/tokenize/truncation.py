"""Making a conversation fit `seq_len` without cutting a reply."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from outlast.job.resolved import DataSpec
from outlast.models.chat.template import MARKER, ChatTemplate

_LEAST_MARGIN = 4


@dataclass(frozen=True)
class Shortener:
    seq_len: int
    cuts_prompts: bool = False
    control_tokens: Sequence[int] = ()
    """Tokens such as the template's turn markers, which a shortened prompt keeps."""
    margin: int = _LEAST_MARGIN
    """The tokens kept at each end of a shortened text. They cover a template that names its roles in plain words."""

    @classmethod
    def of(cls, data: DataSpec, tokenizer: Any) -> Self:
        if data.truncate != "prompt":
            return cls(data.seq_len)
        prompt = ChatTemplate(tokenizer).attempt([{"role": "user", "content": MARKER}], prompt=True)
        after_question = tokenizer.encode(prompt.rpartition(MARKER)[2], add_special_tokens=False)
        return cls(data.seq_len, True, list(tokenizer.added_tokens_decoder), _LEAST_MARGIN + len(after_question))

    def kept(self, tokens: np.ndarray, learned: np.ndarray) -> np.ndarray:
        """The positions to keep: as many whole replies as fit, each through its stop token. Empty if none fits."""
        _, reply_ends = _runs(learned)
        for end in reply_ends[::-1]:
            if end <= self.seq_len:
                return np.arange(end)
            kept = self.without_excess(tokens[:end], learned[:end], end - self.seq_len)
            if len(kept):
                return kept
        return np.arange(0)

    def without_excess(self, tokens: np.ndarray, learned: np.ndarray, excess: int) -> np.ndarray:
        """The positions to keep when prompts give up `excess` tokens. Empty if they cannot, or may not be cut.

        The longest texts that are not learned lose their middle, since a question stands at one end or the other.
        """
        if not self.cuts_prompts:
            return np.arange(0)
        starts, stops = _runs(~learned & ~np.isin(tokens, self.control_tokens))
        sizes = stops - starts
        if np.maximum(sizes - 2 * self.margin, 0).sum() < excess:
            return np.arange(0)
        # The largest size to which the texts can be levelled for the conversation to fit.
        longest_first = np.sort(sizes)[::-1]
        level = int(((np.cumsum(longest_first) - excess) // np.arange(1, len(sizes) + 1)).max())
        is_kept = np.ones(len(tokens), bool)
        for start, stop in zip(starts[sizes > level], stops[sizes > level], strict=True):
            is_kept[start + level // 2 : stop - (level + 1) // 2] = False
        return np.flatnonzero(is_kept)


def _runs(flags: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Where each run of true values starts and stops."""
    edges = np.flatnonzero(np.diff(flags, prepend=False, append=False))
    return edges[::2], edges[1::2]
