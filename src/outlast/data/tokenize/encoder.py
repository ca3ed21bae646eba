"""Turning a batch of parsed rows into token ids and loss masks."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from datetime import datetime
from itertools import pairwise

import numpy as np
from transformers import PreTrainedTokenizerBase

from outlast.data.formats.conversation import Conversation, ParsedRow
from outlast.data.formats.row_errors import DroppedByTemplate
from outlast.data.readers.rows import BadRow, TextPiece
from outlast.data.tokenize.marked_spans import Span
from outlast.data.tokenize.renderer import ConversationRenderer, RenderedSequence, Rendering
from outlast.models.chat.byte_level import END_OF_TEXT
from outlast.models.chat.template import ChatTemplate
from outlast.models.chat.tokenizer import opening_tokens
from outlast.models.chat.turn_markers import QUOTE_FLAG, Encoding
from outlast.models.sample import Sample

_CHARS_AT_ONCE = 2 << 20
_PROMPT_END_CHARS = 12  # enough to decide a prompt's last token
_MAX_REMEMBERED_ENDS = 64
_SEVERAL_SEQUENCES = (
    "a side has several replies after the point where the sides part, and the chat template changes a reply once "
    "another follows it, so no single sequence holds that side as it was generated (end both sides at the first reply "
    "in which they differ, or set data.chat_template to one that leaves earlier turns as they are)"
)


@dataclass(frozen=True)
class EncodedRow:
    """The tokens of one conversation or preference pair."""

    examples: list[tuple[Sample, ...]]
    """One for each sequence of a conversation, or one for a pair. A pair whose sides are the same tokens has none."""
    notes: set[str] = field(default_factory=set)
    """The names of the warnings that the user should get."""


EncodeResult = np.ndarray | EncodedRow | BadRow | DroppedByTemplate
"""The token ids of a piece of running text, the examples of a conversation or pair, or why the row has none."""


class Encoder:
    """Tokenizes documents and conversations. `now` stands in for the clock, in a chat template that prints the date."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase, now: datetime | None) -> None:
        self.dtype = np.dtype("<u2" if max(tokenizer.get_vocab().values()) < 2**16 else "<u4")
        self._tokenizer = tokenizer
        self.renderer = ConversationRenderer(ChatTemplate(tokenizer, now))
        self._opening_tokens = opening_tokens(tokenizer)
        self._last_token_by_text: dict[str, list[int]] = {}
        self._is_bytes = len(tokenizer) == 257 and tokenizer.encode(f"e\u0301{END_OF_TEXT}") == [101, 204, 129, 256]
        """Whether this is our tokenizer of plain bytes."""

    def encode(self, batch: list[ParsedRow | BadRow]) -> list[EncodeResult]:
        """Return one result for each row, in order. A `BadRow` is passed through. The tokenizer uses all cores."""
        texts = iter(self._encode_pieces([row for row in batch if isinstance(row, TextPiece)]))
        conversations = iter(self._encode_conversations([row for row in batch if isinstance(row, tuple)]))
        results: list[EncodeResult] = []
        for row in batch:
            if isinstance(row, BadRow):
                results.append(row)
            elif isinstance(row, TextPiece):
                results.append(next(texts))
            else:
                results.append(next(conversations))
        return results

    def _encode_pieces(self, pieces: list[TextPiece]) -> list[np.ndarray]:
        """Tokenize pieces of running text. A document's first piece gets any BOS token, and its last piece gets EOS."""
        texts = [piece.context + (self._without_eos(piece.text) if piece.is_last else piece.text) for piece in pieces]
        encoded = []
        for piece, tokens in zip(pieces, self._encode_texts(texts), strict=True):
            if piece.context:
                context = self._tokenizer.backend_tokenizer.encode(piece.context, add_special_tokens=False)
                tokens = tokens[len(context) :]
            opening = np.array(self._opening_tokens if piece.is_first else [], self.dtype)
            ending = np.array([self._tokenizer.eos_token_id] if piece.is_last else [], self.dtype)
            encoded.append(np.concatenate([opening, tokens, ending]))
        return encoded

    def _encode_texts(self, texts: list[str]) -> list[np.ndarray]:
        """Return the token ids of each text, with no special token added."""
        if not self._is_bytes:
            encodings = self._tokenizer.backend_tokenizer.encode_batch_fast(texts, add_special_tokens=False)
            return [np.array(encoding.ids, self.dtype) for encoding in encodings]
        # A hundred times as fast as the tokenizer. No UTF-8 text has the byte 255, so it can stand in for EOS, 256.
        arrays = [np.frombuffer(text.encode().replace(END_OF_TEXT.encode(), b"\xff"), np.uint8) for text in texts]
        return [array.astype(self.dtype) + (array == 255) for array in arrays]

    def _without_eos(self, text: str) -> str:
        """Remove an EOS token that the user wrote at the end of a document, since one is added there anyway."""
        for ending in (self._tokenizer.eos_token, END_OF_TEXT):
            if text.rstrip().endswith(ending):
                return text.rstrip().removesuffix(ending)
        return text

    def _encode_conversations(self, rows: list[tuple[Conversation, ...]]) -> list[EncodeResult]:
        """Render every conversation and pair, and then tokenize all their sequences together."""
        rendered_rows: list[list[Rendering] | BadRow | DroppedByTemplate] = []
        texts: list[str] = []
        for row in rows:
            try:
                sides = [self.renderer.sequences(conversation) for conversation in row]
            except (BadRow, DroppedByTemplate) as error:
                rendered_rows.append(error)
                continue
            rendered_rows.append(sides)
            texts += [sequence.text for side in sides for sequence in side.sequences]

        encodings = self._encode_with_offsets(texts)
        results: list[EncodeResult] = []
        for rendered in rendered_rows:
            if not isinstance(rendered, list):
                results.append(rendered)
                continue
            samples = [[self._as_sample(sequence, next(encodings)) for sequence in side.sequences] for side in rendered]
            notes = {note for side in rendered for note in side.notes}
            results.append(_as_encoded_row(samples, notes))
        return results

    def _encode_with_offsets(self, texts: list[str]) -> Iterator[Encoding]:
        """Tokenize rendered texts a few at a time, since a conversation's sequences can be many times its own size."""
        for batch in _batches_of_text(texts):
            encodings = self._tokenizer.backend_tokenizer.encode_batch(batch, add_special_tokens=False)
            for text, encoding in zip(batch, encodings, strict=True):
                if QUOTE_FLAG in text:
                    yield self.renderer.markers.encode(text)
                else:
                    yield Encoding(encoding.ids, encoding.offsets)

    def _as_sample(self, sequence: RenderedSequence, encoding: Encoding) -> Sample:
        """Give a tokenized sequence its loss mask.

        A server tokenizes a prompt alone, so no token may reach from a prompt into its reply. Where one does, the text
        is tokenized again in parts.
        """
        tokens = encoding.ids
        offsets = np.array(encoding.offsets, np.int64).reshape(-1, 2)
        reply_starts = [start for start, _ in sequence.spans if start]
        first_reply_tokens = np.searchsorted(offsets[:, 0], reply_starts, "left")
        cuts = []
        for start, position in zip(reply_starts, first_reply_tokens, strict=True):
            prompt_end = sequence.text[max(start - _PROMPT_END_CHARS, 0) : start]
            if tokens[max(position - 1, 0) : position] != self._last_token_of(prompt_end):
                cuts.append(start)
        if cuts:
            in_parts = self._encode_in_parts(sequence.text, cuts)
            if self._decode(in_parts.ids) == self._decode(tokens):
                tokens = in_parts.ids
                offsets = np.array(in_parts.offsets)
        loss_mask = _tokens_within_spans(offsets, sequence.spans)
        loss_mask[:1] = False
        return Sample(np.array(tokens, self.dtype), loss_mask)

    def _last_token_of(self, text: str) -> list[int]:
        """Return the last token of a text in a list. Most prompts end alike, so a few results are remembered."""
        token = self._last_token_by_text.get(text)
        if token is None:
            token = self._tokenizer.backend_tokenizer.encode(text, add_special_tokens=False).ids[-1:]
            if len(self._last_token_by_text) >= _MAX_REMEMBERED_ENDS:
                self._last_token_by_text = {}
            self._last_token_by_text[text] = token
        return token

    def _encode_in_parts(self, text: str, cuts: list[int]) -> Encoding:
        """Tokenize a text so that no token reaches across any of the character positions `cuts`."""
        whole = Encoding([], [])
        for start, stop in pairwise([0, *cuts, len(text)]):
            # After a special token, a tokenizer does not add the space with which it may begin a text.
            lead = self._tokenizer.eos_token if start else ""
            lead_tokens = 1 if lead else 0
            part = self.renderer.markers.encode(lead + text[start:stop])
            shift = start - len(lead)
            whole.ids.extend(part.ids[lead_tokens:])
            whole.offsets.extend((left + shift, right + shift) for left, right in part.offsets[lead_tokens:])
        return whole

    def _decode(self, tokens: list[int]) -> str:
        return self._tokenizer.backend_tokenizer.decode(tokens, skip_special_tokens=False)


def _batches_of_text(texts: Iterable[str]) -> Iterator[list[str]]:
    """Group texts in order. A batch ends with the text that takes it past `_CHARS_AT_ONCE`."""
    batch: list[str] = []
    chars = 0
    for text in texts:
        batch.append(text)
        chars += len(text)
        if chars > _CHARS_AT_ONCE:
            yield batch
            batch = []
            chars = 0
    if batch:
        yield batch


def _as_encoded_row(sides: list[list[Sample]], notes: set[str]) -> EncodedRow | BadRow:
    """Make a row's examples from the sequences of its one conversation, or from those of each side of its pair."""
    if not all(sample.loss_mask.any() for side in sides for sample in side):
        return BadRow("the chat template leaves nothing to learn")
    if len(sides) == 2:
        chosen, rejected = ([sample.tokens.tobytes() for sample in side] for side in sides)
        if chosen == rejected:
            return EncodedRow([], {"same_sides"})
        if len(chosen) > 1 or len(rejected) > 1:
            return BadRow(_SEVERAL_SEQUENCES)
    return EncodedRow(list(zip(*sides, strict=True)), notes)


def _tokens_within_spans(offsets: np.ndarray, spans: list[Span]) -> np.ndarray:
    """Return for each token whether it overlaps some span. `offsets` has each token's start and end in the text.

    A binary search keeps the memory from growing with tokens times spans.
    """
    token_starts, token_ends = offsets.T
    span_starts, span_ends = np.array(sorted(spans), np.int64).T
    furthest_end = np.maximum.accumulate([-1, *span_ends])
    spans_begun = np.searchsorted(span_starts, token_ends)
    return furthest_end[spans_begun] > token_starts
