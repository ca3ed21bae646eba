"""Making a conversation fit `seq_len` without cutting a reply."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
from transformers import PreTrainedTokenizerBase

from outlast.job.resolved import DataSpec
from outlast.models.chat.template import SENTINEL, ChatTemplate

_MIN_MARGIN = 4


@dataclass(frozen=True)
class Truncator:
    """Chooses which tokens of a long conversation to keep: it drops whole later turns, and may shorten prompts."""

    seq_len: int
    may_cut_prompts: bool = False
    control_tokens: Sequence[int] = ()
    """Tokens such as the template's turn markers, which a shortened prompt keeps."""
    margin: int = _MIN_MARGIN
    """The tokens kept at each end of a shortened text. They cover a template that names its roles in plain words."""

    @classmethod
    def of(cls, data: DataSpec, tokenizer: PreTrainedTokenizerBase) -> Self:
        """Make the truncator for a job's `data.seq_len` and `data.truncate`."""
        if data.truncate != "prompt":
            return cls(data.seq_len)
        prompt = ChatTemplate(tokenizer).try_render([{"role": "user", "content": SENTINEL}], prompt=True)
        after_question = tokenizer.encode(prompt.rpartition(SENTINEL)[2], add_special_tokens=False)
        return cls(
            data.seq_len,
            may_cut_prompts=True,
            control_tokens=list(tokenizer.added_tokens_decoder),
            margin=_MIN_MARGIN + len(after_question),
        )

    def positions_to_keep(self, tokens: np.ndarray, loss_mask: np.ndarray) -> np.ndarray:
        """Return the positions that keep as many whole replies as fit, each with its stop token. Empty if none fits."""
        _, reply_ends = _runs_of_true(loss_mask)
        for end in reply_ends[::-1]:
            if end <= self.seq_len:
                return np.arange(end)
            kept = self.cut_prompts(tokens[:end], loss_mask[:end], end - self.seq_len)
            if len(kept):
                return kept
        return np.arange(0)

    def cut_prompts(self, tokens: np.ndarray, loss_mask: np.ndarray, excess: int) -> np.ndarray:
        """Return the positions to keep when the prompts give up `excess` tokens. Empty if they cannot, or may not.

        The longest texts that are not learned lose their middle, since a question stands at one end or the other.
        """
        if not self.may_cut_prompts:
            return np.arange(0)
        starts, stops = _runs_of_true(~loss_mask & ~np.isin(tokens, self.control_tokens))
        sizes = stops - starts
        if np.maximum(sizes - 2 * self.margin, 0).sum() < excess:
            return np.arange(0)
        # For each n, the size to which the n longest texts must be cut to save `excess` tokens. The largest will do.
        longest_first = np.sort(sizes)[::-1]
        max_size = int(((np.cumsum(longest_first) - excess) // np.arange(1, len(sizes) + 1)).max())
        is_kept = np.ones(len(tokens), bool)
        for start, stop in zip(starts[sizes > max_size], stops[sizes > max_size], strict=True):
            is_kept[start + max_size // 2 : stop - (max_size + 1) // 2] = False
        return np.flatnonzero(is_kept)


def _runs_of_true(flags: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return where each run of true values starts, and where it stops."""
    edges = np.flatnonzero(np.diff(flags, prepend=False, append=False))
    return edges[::2], edges[1::2]
