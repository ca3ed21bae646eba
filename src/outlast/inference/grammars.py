"""Allowing a model only the tokens that keep its answer within a JSON schema or another grammar, with llguidance."""

import json
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from threading import Lock

import llguidance
import numpy as np
from transformers import PreTrainedTokenizerBase

from outlast.inference.json_rules import json_rule, place_at_fault
from outlast.models.chat.response_parser import PROMPT_TAIL_TOKENS, response_parser_of
from outlast.models.chat.template import ChatTemplate
from outlast.storage.records import Json

_KEPT_GRAMMARS = 32
_LIMITS = llguidance.LLParserLimits(verbose_errors=False)
# For each byte of llguidance's mask, what its eight tokens get added to their logits.
_OFFSETS_OF_BYTE = np.where(np.arange(256)[:, None] >> np.arange(8) & 1, 0, -np.inf).astype(np.float32)


class GrammarError(ValueError):
    """A schema or a tokenizer is one with which answers cannot be held to a grammar. The message has no full stop."""


class Matcher:
    """One completion's place in a grammar."""

    def __init__(self, matcher: llguidance.LLMatcher) -> None:
        self._matcher = matcher

    def logit_offsets(self, vocab_size: int) -> np.ndarray:
        """Return 0 for each token that may come next, and -inf for the others."""
        mask = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
        offsets = _OFFSETS_OF_BYTE.take(mask, axis=0).ravel()[:vocab_size]
        if len(offsets) < vocab_size:  # A model may have rows for which its tokenizer has no token.
            return np.pad(offsets, (0, vocab_size - len(offsets)), constant_values=-np.inf)
        return offsets

    def consume(self, token: int) -> bool:
        """Move on by a token. Returns False if it is not allowed, or if the grammar has become too costly to follow."""
        return not self._matcher.is_error() and self._matcher.consume_token(token)


class Grammar:
    """The answers that a request allows, for one tokenizer. Any number of requests can share it."""

    def __init__(self, vocabulary: llguidance.LLTokenizer, lark: str) -> None:
        self._start = llguidance.LLMatcher(vocabulary, lark, log_level=0, limits=_LIMITS)
        self._start.compute_bitmask()
        if self._start.is_error():
            raise GrammarError(_cause(self._start.get_error()))

    def matcher(self) -> Matcher:
        return Matcher(self._start.deep_copy())

    def allows(self, tokens: list[int]) -> bool:
        """Return whether these tokens, which do not include a stop token, are a whole answer."""
        matcher = self._start.deep_copy()
        return matcher.consume_tokens(tokens) and matcher.is_accepting()


class Grammars:
    """Makes grammars for one tokenizer and its chat template. A model that reasons may do so before its answer."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase) -> None:
        self._tokenizer = tokenizer
        self._template = ChatTemplate(tokenizer)
        self._parser = response_parser_of(self._template)
        self.allows_reasoning = self._parser.reads_reasoning or "think>" in self._template.source
        """Whether the chat template knows reasoning. If not, an answer begins with the first token."""
        self._recent: dict[str, Grammar] = {}
        self._lock = Lock()

    @cached_property
    def vocabulary(self) -> llguidance.LLTokenizer:
        """The tokenizer as llguidance reads it, with the bytes of each token. Making it takes about a second."""
        stop_tokens = self._tokenizer.convert_tokens_to_ids(list(self._parser.stops))
        definition = json.loads(self._tokenizer.backend_tokenizer.to_str()) | {"padding": None, "truncation": None}
        try:
            return llguidance.LLTokenizer(json.dumps(definition), eos_token=stop_tokens)
        except ValueError as error:
            raise GrammarError(f"llguidance cannot read the model's tokenizer ({str(error)[:200]})") from None

    def for_schema(self, schema: Json, prompt: Sequence[int] = ()) -> Grammar:
        """Return the grammar of the JSON that fits a schema, as the reply to `prompt`. Raises `GrammarError`."""
        with _naming_the_field(schema):
            return self.for_rule(f'" "? {json_rule(schema)}', prompt)

    def for_texts(self, texts: Sequence[str], prompt: Sequence[int] = ()) -> Grammar:
        """Return the grammar whose only answers are these texts."""
        return self.for_rule(f'" "? ({" | ".join(map(self.literal, texts))})', prompt)

    def for_rule(self, answer: str, prompt: Sequence[int] = ()) -> Grammar:
        """Return the grammar whose answers are given by the right side of a rule in llguidance's Lark."""
        return self._compiled(f"{self._rules_around_answer(prompt)}\nanswer: {answer}\n")

    def bare(self, schema: Json) -> Grammar:
        """Return the grammar of the JSON that fits a schema, with nothing of the chat template around it."""
        with _naming_the_field(schema):
            return self._compiled(f"start: {json_rule(schema)}\n")

    def allows(self, grammar: Grammar, text: str) -> bool:
        """Return whether a text, in which nothing counts as a special token, is a whole answer of a grammar."""
        return grammar.allows(self.vocabulary.greedy_tokenize(text))

    def _compiled(self, lark: str) -> Grammar:
        with self._lock:
            grammar = self._recent.pop(lark, None)
        grammar = grammar or Grammar(self.vocabulary, lark)
        with self._lock:
            self._recent = dict([*self._recent.items(), (lark, grammar)][-_KEPT_GRAMMARS:])
        return grammar

    def literal(self, text: str) -> str:
        """Return a text in Lark. A special token in it is named by its id, since no other spelling can match it."""
        pieces = []
        start = 0
        for found in self._template.added_token_pattern.finditer(text):
            token = self._tokenizer.convert_tokens_to_ids(found[0])
            if self.vocabulary.is_special_token(token):
                pieces += [_quoted(text[start : found.start()]), f"<[{token}]>"]
                start = found.end()
        return " ".join(filter(None, [*pieces, _quoted(text[start:])]))

    def _rules_around_answer(self, prompt: Sequence[int]) -> str:
        """Return the rules for what the chat template puts between the prompt and the answer."""
        parser = self._parser
        marks = parser.marks
        prompt_text = self._tokenizer.decode(prompt[-PROMPT_TAIL_TOKENS:])
        plain = f"{self.literal(parser.answer_opening)} GAP? answer" if parser.answer_opening else "answer"
        rules = ["GAP: /[ \\n]{1,4}/"]
        is_within = parser.ends_within_reasoning(prompt_text, marks)
        if not is_within and (not self.allows_reasoning or prompt_text.rstrip().endswith(marks.closing)):
            return "\n".join([f"start: {plain}", *rules])
        closing = self.literal(marks.closing)
        if closing.startswith("<["):
            rules.append(f"thought: TEXT {closing}")
        else:
            rules.append(f"thought[lazy]: TEXT {closing}")
        after_closing = self.literal(marks.separator.partition(marks.closing)[2].strip())
        reasoned = f"thought GAP? {after_closing} answer"
        start = reasoned if is_within else f"{plain} | GAP? {self.literal(marks.opening)} {reasoned}"
        return "\n".join([f"start: {start}", "TEXT: /(?s:.*)/", *rules])


def _cause(error: str) -> str:
    """Return llguidance's error in one line, without its place in our own grammar."""
    lines = [line.strip() for line in error.strip().splitlines()]
    first = re.sub(r"^at \d+\(\d+\): (failed to compile JSON schema: )?", "", lines[0])
    reasons = [line.removeprefix("error: ") for line in lines[1:] if line.startswith("error: ")]
    return " ".join([first, *reasons[:1]]).rstrip(".")[:300]


@contextmanager
def _naming_the_field(schema: Json) -> Iterator[None]:
    try:
        yield
    except GrammarError as error:
        if place := place_at_fault(schema):
            raise GrammarError(f"at {place[:200]}: {error}") from None
        raise


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False) if text else ""
