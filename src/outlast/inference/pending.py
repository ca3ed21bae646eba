"""A completion while it is being generated: its tokens so far, its random numbers, and the rules that end it."""

from collections.abc import Callable, Sequence

import numpy as np

from outlast.inference.grammars import Matcher
from outlast.inference.sampler import Completion, CompletionRequest, StopReason
from outlast.inference.sampling import NO_PENALTIES, ChosenToken, Distribution, ScoredToken

_SPARE_TOKENS = 8


class PendingCompletion:
    """The state of one request. An engine calls `append` with each new token until `is_finished`."""

    def __init__(
        self,
        request: CompletionRequest,
        stop_tokens: tuple[int, ...],
        decode: Callable[[Sequence[int]], str],
        on_token: Callable[[int], None] | None,
    ) -> None:
        """`decode` gives the text in which the request's stop strings are looked for."""
        self.request = request
        self.stop_tokens = stop_tokens
        self._decode = decode
        self._on_token = on_token
        self._is_cancelled = False
        self._stop_reason: StopReason | None = None
        self._random_numbers: np.ndarray | None = None
        if request.seed is not None and request.sampling.temperature:
            self._random_numbers = np.random.default_rng(list(request.seed)).random(request.max_new_tokens)
        self.restart()

    def restart(self) -> None:
        """Forget the tokens of an unfinished completion. It will draw the same random numbers again."""
        self.tokens: list[int] = []
        self.scores: list[ScoredToken] = []
        self.prompt_scores: list[ScoredToken] = []
        self._log_probs: list[float] = []
        self._distributions: list[Distribution] = []
        self._entropy = 0.0
        self._matcher: Matcher | None = None

    @property
    def is_finished(self) -> bool:
        return self._stop_reason is not None or self._is_cancelled

    @property
    def has_streamed(self) -> bool:
        """Whether a listener has been told some of the tokens, which then cannot be taken back."""
        return bool(self._on_token and self.tokens)

    @property
    def awaits_prompt_scores(self) -> bool:
        return self.request.scores_prompt and len(self.prompt_scores) < len(self.request.prompt) - 1

    def cancel(self) -> None:
        """End the completion, so that its engine drops it at the next token. Any thread may call this."""
        self._is_cancelled = True
        self._on_token = None

    def next_random_number(self) -> float:
        """Return the uniform number that picks the next token, or 0 if the request is greedy or has finished."""
        if self._random_numbers is None or self.is_finished:
            return 0.0
        return self._random_numbers[len(self.tokens)]

    def logit_offsets(self, vocab_size: int) -> np.ndarray | None:
        """Return what the request's grammar and penalties add to the next token's logits, or None for nothing."""
        request = self.request
        if self.is_finished:
            return None
        offsets = None
        if request.grammar:
            self._matcher = self._matcher or request.grammar.matcher()
            offsets = self._matcher.logit_offsets(vocab_size)
        if request.penalties != NO_PENALTIES:
            penalties = request.penalties.offsets(self.tokens, vocab_size)
            offsets = penalties if offsets is None else offsets + penalties
        return offsets

    def append(self, chosen: ChosenToken, score: ScoredToken | None = None) -> None:
        """Add the next token, decide whether the completion ends with it, and report it to any listener."""
        self.tokens.append(chosen.token)
        if score:
            self.scores.append(score)
        if chosen.log_prob is not None:
            self._log_probs.append(chosen.log_prob)
        if chosen.distribution is not None:
            self._distributions.append(chosen.distribution)
        self._entropy += chosen.entropy
        is_allowed = self._matcher is None or self._matcher.consume(chosen.token)
        self._stop_reason = self._reason_to_stop() if is_allowed else StopReason.LENGTH
        if self._stop_reason:
            self._matcher = None  # It holds megabytes, and a closed batch keeps its completions until all have ended.
        if on_token := self._on_token:
            on_token(chosen.token)

    def result(self) -> Completion:
        """Return the completion. If no rule of the request ended it, a limit in transformers' own options did."""
        stop_reason = self._stop_reason or StopReason.LENGTH
        details = (self._entropy, self._distributions, self.scores, self.prompt_scores)
        return Completion(self.tokens, self._log_probs, stop_reason, *details)

    def _reason_to_stop(self) -> StopReason | None:
        if self.tokens[-1] in self.stop_tokens:
            return StopReason.STOP_TOKEN
        if self.request.stop_strings:
            # A token has at least one byte, so a string that ends in the new token lies within these.
            recent = max(len(string.encode()) for string in self.request.stop_strings) + _SPARE_TOKENS
            if self._has_stop_string(self.tokens[-recent:]) and self._has_stop_string(self.tokens):
                return StopReason.STOP_STRING
        if len(self.tokens) == self.request.max_new_tokens:
            return StopReason.LENGTH
        return None

    def _has_stop_string(self, tokens: Sequence[int]) -> bool:
        text = self._decode(tokens)
        return any(string in text for string in self.request.stop_strings)
