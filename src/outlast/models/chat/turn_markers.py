"""Telling a chat template's turn markers, such as `<|im_end|>`, from text that only quotes them.

A template renders a conversation as one string, in which the two would look alike. So each quoted marker gets `FLAG`
after its first character. The flag passes through the template, and is taken out when the text is tokenized or shown.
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

FLAG = "Zq7quoted7qY"  # no template escapes, trims or splits it, and it cannot overlap itself
_PRIVATE_USE = range(0xF0000, 0xFFFFE)


class Encoding(NamedTuple):
    ids: list[int]
    offsets: list[tuple[int, int]]
    """Where each token starts and ends in the text."""


class TurnMarkers:
    def __init__(self, template: ChatTemplate, markers: Collection[str]) -> None:
        """`markers` are added tokens of the template's tokenizer."""
        self._tokenizer = template.tokenizer
        self._added = template.added
        self.tokens = frozenset(markers)
        self._ids = frozenset(self._tokenizer.convert_tokens_to_ids(list(markers)))
        # Text that holds the flag itself is flagged too, so that taking flags out gives it back.
        self._quotable_texts = (*markers, FLAG)
        self._quotable = any_of(self._quotable_texts)
        self._real = any_of(markers)

    def flagged(self, value: Any) -> Any:
        """A user's text, or all the text within a list or dict, with a flag in each marker that it quotes."""
        if isinstance(value, str):
            if not any(map(value.__contains__, self._quotable_texts)):  # several times as fast as the pattern
                return value
            return re.sub(f"(?={self._quotable.pattern}).", rf"\g<0>{FLAG}", value, flags=re.DOTALL)
        if isinstance(value, dict):
            return {self.flagged(key): self.flagged(item) for key, item in value.items()}
        if isinstance(value, list):
            return [self.flagged(item) for item in value]
        return value

    def shown(self, text: str) -> str:
        """Flagged text as people read it: with the markers that it quotes, and without real ones."""
        return self._real.sub("", text).replace(FLAG, "")

    def decode(self, tokens: Sequence[int]) -> str:
        """Flagged text. A marker that is spelt out in ordinary tokens is a quoted one."""
        text = self._tokenizer.decode(tokens)
        if not self._quotable.search(text):
            return text
        stretches: list[list[int]] = [[]]
        for token in tokens:
            if token in self._ids:
                stretches.append([])
            else:
                stretches[-1].append(token)
        # Stretches do not decode to parts of the whole, as a tokenizer may drop a first space. Their counts do add up.
        is_quoted: list[bool] = []
        for stretch in stretches:
            is_quoted += [True] * len(self._quotable.findall(self._tokenizer.decode(stretch))) + [False]
        in_order = iter(is_quoted)
        return self._quotable.sub(lambda found: self.flagged(found[0]) if next(in_order, False) else found[0], text)

    def encode(self, text: str) -> Encoding:
        """Tokenize flagged text. A quoted marker gets the tokens that it would have if it were no added token."""
        if FLAG not in text:
            plain = self._tokenizer.backend_tokenizer.encode(text, add_special_tokens=False)
            return Encoding(plain.ids, plain.offsets)
        aliases = self._renamed.aliases
        parts = self._added.sub(lambda found: aliases.get(found[0], found[0]), text).split(FLAG)
        ids, offsets = self._renamed.encode("".join(parts))
        flags = list(accumulate(map(len, parts[:-1])))
        places = np.array(offsets)
        places += len(FLAG) * np.searchsorted(flags, places)
        return Encoding(ids, [(start, end) for start, end in places.tolist()])

    @cached_property
    def _renamed(self) -> "_Renamed":
        return _Renamed(self._tokenizer.backend_tokenizer, self.tokens)


class _Renamed:
    """The same tokenizer, except that it knows each marker by an alias of the same length and by nothing else."""

    def __init__(self, backend: Tokenizer, markers: Collection[str]) -> None:
        # The aliases are random so that no text holds one. They have no effect on the tokens.
        characters = random.SystemRandom()
        self.aliases = {each: "".join(map(chr, characters.choices(_PRIVATE_USE, k=len(each)))) for each in markers}
        self._markers = {backend.model.token_to_id(marker): marker for marker in markers}
        self._twin = Tokenizer(backend.model)
        self._twin.normalizer = backend.normalizer
        self._twin.pre_tokenizer = backend.pre_tokenizer
        self._twin.post_processor = backend.post_processor
        added = backend.get_added_tokens_decoder()
        renamed = {number: self._under_alias(token) for number, token in added.items()}
        self._twin.add_tokens(list(renamed.values()))
        self._own_ids = {self._twin.token_to_id(token.content): number for number, token in renamed.items()}

    def _under_alias(self, token: AddedToken) -> AddedToken:
        traits = {name: getattr(token, name) for name in ("single_word", "lstrip", "rstrip", "normalized")}
        return AddedToken(self.aliases.get(token.content, token.content), **traits)

    def encode(self, text: str) -> Encoding:
        found = self._twin.encode(text, add_special_tokens=False)
        encoding = Encoding([], [])
        for token, place in zip(found.ids, found.offsets, strict=True):
            if token in self._markers:  # some vocabularies also hold a marker as an ordinary piece
                ids = [piece.id for letter in self._markers[token] for piece in self._twin.model.tokenize(letter)]
            else:
                ids = [self._own_ids.get(token, token)]
            encoding.ids.extend(ids)
            encoding.offsets.extend([place] * len(ids))
        return encoding
