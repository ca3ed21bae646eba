"""Telling a chat template's turn markers, such as `<|im_end|>`, from text that only quotes them.

A template renders a conversation as one string, in which the two would look alike. So each quoted marker gets
`QUOTE_FLAG` after its first character, which makes "flagged text". The flag passes through the template, and is taken
out when the text is tokenized or shown.
"""

import random
import re
from collections.abc import Collection, Sequence
from functools import cached_property
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
from tokenizers import AddedToken, Tokenizer

from outlast.models.chat.template import ChatTemplate, any_of

QUOTE_FLAG = "Zq7quoted7qY"  # no template escapes, trims or splits it, and it cannot overlap itself
_PRIVATE_USE_CHARS = range(0xF0000, 0xFFFFE)


class Encoding(NamedTuple):
    ids: list[int]
    offsets: list[tuple[int, int]]
    """Where each token starts and ends in the text."""


class TurnMarkers:
    """Tokenizes and decodes flagged text, in which a quoted turn marker is ordinary text and never the marker's token.

    `markers` are the turn markers of `template`, all of which are added tokens of its tokenizer.
    """

    def __init__(self, template: ChatTemplate, markers: Collection[str]) -> None:
        self.tokens = frozenset(markers)
        self._tokenizer = template.tokenizer
        self._added_token = template.added_token_pattern
        self._marker_ids = frozenset(self._tokenizer.convert_tokens_to_ids(list(markers)))
        self._marker = any_of(markers)
        # Text that holds the flag itself is flagged too, so that taking flags out gives it back.
        self._texts_to_flag = (*markers, QUOTE_FLAG)
        self._marker_or_flag = any_of(self._texts_to_flag)

    def flag_quoted(self, value: Any) -> Any:
        """Put the flag into each turn marker in a user's text, or in all the text within a list or a dict."""
        if isinstance(value, str):
            if not any(map(value.__contains__, self._texts_to_flag)):  # several times as fast as the pattern
                return value
            return re.sub(f"(?={self._marker_or_flag.pattern}).", rf"\g<0>{QUOTE_FLAG}", value, flags=re.DOTALL)
        if isinstance(value, dict):
            return {self.flag_quoted(key): self.flag_quoted(item) for key, item in value.items()}
        if isinstance(value, list):
            return [self.flag_quoted(item) for item in value]
        return value

    def plain_text(self, text: str) -> str:
        """Return flagged text as people read it: with the markers that it quotes, and without the real ones."""
        return self._marker.sub("", text).replace(QUOTE_FLAG, "")

    def decode(self, tokens: Sequence[int]) -> str:
        """Decode tokens to flagged text. A marker that is spelt out in ordinary tokens counts as quoted."""
        text = self._tokenizer.decode(tokens)
        if not self._marker_or_flag.search(text):
            return text
        stretches_between_markers: list[list[int]] = [[]]
        for token in tokens:
            if token in self._marker_ids:
                stretches_between_markers.append([])
            else:
                stretches_between_markers[-1].append(token)
        # The stretches do not decode to parts of the whole text, as a tokenizer may drop a first space. So they only
        # tell how many quoted markers come before each real one.
        quoted_in_order: list[bool] = []
        for stretch in stretches_between_markers:
            quoted_in_order += [True for _ in self._marker_or_flag.finditer(self._tokenizer.decode(stretch))]
            quoted_in_order.append(False)
        is_quoted = iter(quoted_in_order)

        def flag_if_quoted(marker: re.Match[str]) -> str:
            return self.flag_quoted(marker[0]) if next(is_quoted, False) else marker[0]

        return self._marker_or_flag.sub(flag_if_quoted, text)

    def encode(self, text: str) -> Encoding:
        """Tokenize flagged text. A quoted marker gets the tokens that it would have if it were no added token.

        The offsets are into `text` as it is given, with its flags.
        """
        if QUOTE_FLAG not in text:
            encoding = self._tokenizer.backend_tokenizer.encode(text, add_special_tokens=False)
            return Encoding(encoding.ids, encoding.offsets)
        aliases = self._aliased_tokenizer.aliases
        with_aliases = self._added_token.sub(lambda token: aliases.get(token[0], token[0]), text)
        parts = with_aliases.split(QUOTE_FLAG)
        ids, offsets_without_flags = self._aliased_tokenizer.encode("".join(parts))
        flag_positions = list(accumulate(map(len, parts[:-1])))
        offsets = np.array(offsets_without_flags)
        offsets += len(QUOTE_FLAG) * np.searchsorted(flag_positions, offsets)
        return Encoding(ids, [(start, end) for start, end in offsets.tolist()])

    @cached_property
    def _aliased_tokenizer(self) -> "_AliasedTokenizer":
        return _AliasedTokenizer(self._tokenizer.backend_tokenizer, self.tokens)


class _AliasedTokenizer:
    """A copy of a tokenizer that knows each turn marker only by an alias of the same length.

    The marker's own spelling is then tokenized as ordinary text, and its alias gives the marker's token.
    """

    def __init__(self, original: Tokenizer, markers: Collection[str]) -> None:
        self.aliases = {marker: _random_text(len(marker)) for marker in markers}
        self._marker_by_model_id = {original.model.token_to_id(marker): marker for marker in markers}
        self._copy = Tokenizer(original.model)
        self._copy.normalizer = original.normalizer
        self._copy.pre_tokenizer = original.pre_tokenizer
        self._copy.post_processor = original.post_processor
        added = {token_id: self._aliased(token) for token_id, token in original.get_added_tokens_decoder().items()}
        self._copy.add_tokens(list(added.values()))
        self._original_ids = {self._copy.token_to_id(token.content): token_id for token_id, token in added.items()}

    def _aliased(self, token: AddedToken) -> AddedToken:
        """Return an added token with the same options, under its alias if it is a turn marker."""
        return AddedToken(
            self.aliases.get(token.content, token.content),
            single_word=token.single_word,
            lstrip=token.lstrip,
            rstrip=token.rstrip,
            normalized=token.normalized,
        )

    def encode(self, text: str) -> Encoding:
        """Tokenize a text that has aliases for its real markers, and return the ids of the original tokenizer."""
        encoded = self._copy.encode(text, add_special_tokens=False)
        result = Encoding([], [])
        for token_id, offsets in zip(encoded.ids, encoded.offsets, strict=True):
            if token_id in self._marker_by_model_id:
                # Some vocabularies also hold a marker as an ordinary piece. It is then spelt letter by letter.
                marker = self._marker_by_model_id[token_id]
                ids = [piece.id for letter in marker for piece in self._copy.model.tokenize(letter)]
            else:
                ids = [self._original_ids.get(token_id, token_id)]
            result.ids.extend(ids)
            result.offsets.extend([offsets] * len(ids))
        return result


def _random_text(length: int) -> str:
    """Return characters that no user's text will hold. Being an alias, they have no effect on the tokens."""
    return "".join(map(chr, random.SystemRandom().choices(_PRIVATE_USE_CHARS, k=length)))
