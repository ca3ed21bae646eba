"""Turning a batch of rows into tokens."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from datetime import datetime
from itertools import chain, pairwise
from typing import Any

import numpy as np
from transformers import PreTrainedTokenizerBase

from outlast.data.formats.interpret import Conversation, Meaning
from outlast.data.readers.rows import BadRow, Piece
from outlast.data.tokenize.conversations import Sequence, Template
from outlast.data.tokenize.marked_spans import Dropped, Span
from outlast.models.chat.byte_level import END_OF_TEXT
from outlast.models.chat.template import ChatTemplate
from outlast.models.chat.tokenizer import opening_tokens
from outlast.models.chat.turn_markers import FLAG
from outlast.models.sample import Sample

_CHARS_AT_ONCE = 2 << 20
_PROMPT_END = 12  # the characters that decide its last token
_SEVERAL_SEQUENCES = (
    "a side has several replies after the point where the sides part, and the chat template changes a reply once "
    "another follows it, so no single sequence holds that side as it was generated (end both sides at the first reply "
    "in which they differ, or set data.chat_template to one that leaves earlier turns as they are)"
)


@dataclass(frozen=True)
class Encoded:
    examples: list[tuple[Sample, ...]]
    """A pair, or each of a conversation's sequences. A pair whose sides are the same tokens has none."""
    notes: set[str] = field(default_factory=set)


Result = np.ndarray | Encoded | BadRow | Dropped


class Encoder:
    def __init__(self, tokenizer: PreTrainedTokenizerBase, now: datetime | None) -> None:
        self.tokenizer, self.template = tokenizer, Template(ChatTemplate(tokenizer, now))
        self._last_tokens: dict[str, list[int]] = {}
        self.dtype = np.dtype("<u2" if max(tokenizer.get_vocab().values()) < 2**16 else "<u4")
        self.opening = opening_tokens(tokenizer)
        self.is_bytes = len(tokenizer) == 257 and tokenizer.encode(f"e\u0301{END_OF_TEXT}") == [101, 204, 129, 256]

    def encode(self, batch: list[Meaning | BadRow]) -> list[Result]:
        """Text gives bare tokens. The tokenizer spreads each batch over all cores."""
        pieces = [item for item in batch if isinstance(item, Piece)]
        texts = iter(self._pieces(pieces))
        chats = iter(self._conversations([item for item in batch if isinstance(item, tuple)]))
        return [it if isinstance(it, BadRow) else next(texts if isinstance(it, Piece) else chats) for it in batch]

    def _pieces(self, pieces: list[Piece]) -> list[np.ndarray]:
        backend, encoded = self.tokenizer.backend_tokenizer, []
        texts = [piece.context + (self._without_end(piece.text) if piece.last else piece.text) for piece in pieces]
        plain = iter(self._plain(texts))
        for piece in pieces:
            tokens = next(plain)[len(backend.encode(piece.context, add_special_tokens=False)) if piece.context else 0 :]
            ends = (self.opening if piece.first else [], [self.tokenizer.eos_token_id] if piece.last else [])
            encoded.append(np.concatenate([np.array(ends[0], self.dtype), tokens, np.array(ends[1], self.dtype)]))
        return encoded

    def _plain(self, texts: list[str]) -> list[np.ndarray]:
        if not self.is_bytes:
            encodings = self.tokenizer.backend_tokenizer.encode_batch_fast(texts, add_special_tokens=False)
            return [np.array(encoding.ids, self.dtype) for encoding in encodings]
        # A hundred times as fast as the tokenizer. No UTF-8 text has the byte 255.
        arrays = [np.frombuffer(text.encode().replace(END_OF_TEXT.encode(), b"\xff"), np.uint8) for text in texts]
        return [array.astype(self.dtype) + (array == 255) for array in arrays]

    def _without_end(self, text: str) -> str:
        """The stop token is added here, so one that the user wrote would make two."""
        for ending in (self.tokenizer.eos_token, END_OF_TEXT):
            if text.rstrip().endswith(ending):
                return text.rstrip().removesuffix(ending)
        return text

    def _conversations(self, examples: list[tuple[Conversation, ...]]) -> list[Encoded | BadRow | Dropped]:
        rendered: list[list[tuple[list[Sequence], set[str]]] | BadRow | Dropped] = []
        for example in examples:
            try:
                rendered.append([self.template.sequences(conversation) for conversation in example])
            except (BadRow, Dropped) as error:
                rendered.append(error)
        texts = (it.text for sides in rendered if isinstance(sides, list) for found, _ in sides for it in found)
        encodings = self._encodings(texts)
        results: list[Encoded | BadRow | Dropped] = []
        for sides in rendered:
            if not isinstance(sides, list):
                results.append(sides)
                continue
            rows = [[self._row(sequence, next(encodings)) for sequence in sequences] for sequences, _ in sides]
            results.append(_examples(rows, {note for _, found in sides for note in found}))
        return results

    def _encodings(self, texts: Iterator[str]) -> Iterator[Any]:
        """A few at a time: a conversation's sequences can be many times its own size."""
        batch, size = list[str](), 0
        for text in chain(texts, [None]):
            if text is None or size > _CHARS_AT_ONCE:
                plain = self.tokenizer.backend_tokenizer.encode_batch(batch, add_special_tokens=False)
                for each, encoding in zip(batch, plain, strict=True):
                    yield self.template.markers.encode(each) if FLAG in each else encoding
                batch, size = [], 0
            if text is not None:
                batch.append(text)
                size += len(text)

    def _row(self, sequence: Sequence, encoding: Any) -> Sample:
        tokens, offsets = encoding.ids, np.array(encoding.offsets, np.int64).reshape(-1, 2)
        starts = [start for start, _ in sequence.spans if start]
        places = np.searchsorted(offsets[:, 0], starts, "left")
        cuts = [
            start
            for start, at in zip(starts, places, strict=True)
            if tokens[max(at - 1, 0) : at] != self._last_token(sequence.text[max(start - _PROMPT_END, 0) : start])
        ]
        if cuts:
            tokens, offsets = self._in_parts(sequence.text, cuts, tokens) or (tokens, offsets)
        learned = _overlapping(offsets, sequence.spans)
        learned[:1] = False
        return Sample(np.array(tokens, self.dtype), learned)

    def _last_token(self, text: str) -> list[int]:
        if (token := self._last_tokens.get(text)) is None:
            token = self.tokenizer.backend_tokenizer.encode(text, add_special_tokens=False).ids[-1:]
            self._last_tokens = self._last_tokens | {text: token} if len(self._last_tokens) < 64 else {}
        return token

    def _in_parts(self, text: str, cuts: list[int], whole: list[int]) -> tuple[list[int], np.ndarray] | None:
        """A server tokenizes a prompt alone, so no token may reach from it into the reply."""
        backend, tokens, offsets = self.tokenizer.backend_tokenizer, [], []
        for start, stop in pairwise([0, *cuts, len(text)]):
            # After a special token, a tokenizer does not add the space with which it may begin a text.
            lead = self.tokenizer.eos_token if start else ""
            part = self.template.markers.encode(lead + text[start:stop])
            tokens += part.ids[bool(lead) :]
            offsets += [
                (left + start - len(lead), right + start - len(lead)) for left, right in part.offsets[bool(lead) :]
            ]
        return (tokens, np.array(offsets)) if backend.decode(tokens, False) == backend.decode(whole, False) else None


def _examples(sides: list[list[Sample]], notes: set[str]) -> Encoded | BadRow:
    """`sides` has the sequences of one conversation, or those of each side of a pair."""
    if not all(row.loss_mask.any() for side in sides for row in side):
        return BadRow("the chat template leaves nothing to learn")
    if len(sides) == 2:
        chosen, rejected = ([row.tokens.tobytes() for row in side] for side in sides)
        if chosen == rejected:
            return Encoded([], {"same_sides"})
        if len(chosen) > 1 or len(rejected) > 1:
            return BadRow(_SEVERAL_SEQUENCES)
    return Encoded(list(zip(*sides, strict=True)), notes)


def _overlapping(offsets: np.ndarray, spans: list[Span]) -> np.ndarray:
    """Whether each token lies in some span, in memory that does not grow with tokens times turns."""
    starts, ends = offsets.T
    span_starts, span_ends = np.array(sorted(spans), np.int64).T
    reach = np.maximum.accumulate([-1, *span_ends])
    return reach[np.searchsorted(span_starts, ends)] > starts
