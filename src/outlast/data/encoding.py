"""Turning a batch of rows into tokens."""

from dataclasses import dataclass, field, replace
from datetime import datetime

import numpy as np
from transformers import PreTrainedTokenizerBase

from outlast.data.readers.rows import BadRow, Piece
from outlast.data.shapes import Conversation, Meaning
from outlast.data.templates import Dropped, Span, Template
from outlast.models.rows import Row
from outlast.models.tokenizer import END_OF_TEXT, opening_tokens


@dataclass(frozen=True)
class Encoded:
    rows: tuple[Row, ...]
    notes: set[str] = field(default_factory=set)


Result = np.ndarray | Encoded | BadRow | Dropped


class Encoder:
    def __init__(self, tokenizer: PreTrainedTokenizerBase, now: datetime | None = None) -> None:
        self.tokenizer, self.template = tokenizer, Template(tokenizer, now)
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

    def _mark(self, conversation: Conversation) -> tuple[str, list[Span], set[str]]:
        messages = list(conversation.messages)
        for index in conversation.learned:
            messages[index] = {**messages[index], "content": self._without_end(messages[index]["content"])}
        return self.template.mark(replace(conversation, messages=messages))

    def _conversations(self, examples: list[tuple[Conversation, ...]]) -> list[Encoded | BadRow | Dropped]:
        marked: list[list[tuple[str, list[Span], set[str]]] | BadRow | Dropped] = []
        for example in examples:
            try:
                marked.append([self._mark(conversation) for conversation in example])
            except (BadRow, Dropped) as error:
                marked.append(error)
        texts = [text for sides in marked if isinstance(sides, list) for text, _, _ in sides]
        encodings = iter(self.tokenizer.backend_tokenizer.encode_batch(texts, add_special_tokens=False))
        results: list[Encoded | BadRow | Dropped] = []
        for sides in marked:
            if not isinstance(sides, list):
                results.append(sides)
                continue
            rows = []
            for _, spans, _ in sides:
                encoding = next(encodings)
                learned = _overlapping(encoding.offsets, spans)
                learned[:1] = False
                rows.append(Row(np.array(encoding.ids, self.dtype), learned))
            notes = {note for _, _, found in sides for note in found}
            if len(rows) == 2 and sides[0][0] == sides[1][0]:
                notes.add("same_sides")
            learns = all(row.learned.any() for row in rows)
            nothing = "the chat template leaves nothing to learn"
            results.append(Encoded(tuple(rows), notes) if learns else BadRow(nothing))
        return results


def _overlapping(offsets: list[Span], spans: list[Span]) -> np.ndarray:
    """Whether each token lies in some span, in memory that does not grow with tokens times turns."""
    starts, ends = np.array(offsets, np.int64).reshape(-1, 2).T
    span_starts, span_ends = np.array(sorted(spans), np.int64).T
    reach = np.maximum.accumulate([-1, *span_ends])
    return reach[np.searchsorted(span_starts, ends)] > starts
