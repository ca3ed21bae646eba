"""A completion while it is being generated: its tokens so far, its random numbers, and the rules that end it."""

from collections.abc import Callable, Sequence

import numpy as np

from outlast.inference.sampler import Completion, CompletionRequest, StopReason
from outlast.inference.sampling import ChosenToken, Distribution


class PendingCompletion:
    """The state of one request. A decoding loop calls `append` with each new token until `is_finished`."""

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
        self.tokens: list[int] = []
        self.log_probs: list[float] = []
        self._distributions: list[Distribution] = []
        self._entropy = 0.0
        self._stop_reason: StopReason | None = None
        self._decode = decode
        self._on_token = on_token
        self._random_numbers: np.ndarray | None = None
        if request.seed is not None and request.sampling.temperature:
            self._random_numbers = np.random.default_rng(list(request.seed)).random(request.max_new_tokens)

    @property
    def is_finished(self) -> bool:
        return self._stop_reason is not None

    def next_random_number(self) -> float:
        """Return the uniform number that picks the next token, or 0 if the request is greedy or has finished."""
        if self._random_numbers is None or self.is_finished:
            return 0.0
        return self._random_numbers[len(self.tokens)]

    def append(self, chosen: ChosenToken) -> None:
        """Add the next token, decide whether the completion ends with it, and report it to any listener."""
        self.tokens.append(chosen.token)
        if chosen.log_prob is not None:
            self.log_probs.append(chosen.log_prob)
        if chosen.distribution is not None:
            self._distributions.append(chosen.distribution)
        self._entropy += chosen.entropy
        self._stop_reason = self._reason_to_stop()
        if self._on_token:
            self._on_token(chosen.token)

    @property
    def has_streamed(self) -> bool:
        """Whether a listener has been told some of the tokens, which then cannot be taken back."""
        return bool(self._on_token and self.tokens)

    def restart(self) -> None:
        """Forget the tokens of an unfinished completion. It will draw the same random numbers again."""
        self.tokens = []
        self.log_probs = []
        self._distributions = []
        self._entropy = 0.0

    def result(self) -> Completion:
        """Return the completion. If no rule of the request ended it, a limit in transformers' own options did."""
        stop_reason = self._stop_reason or StopReason.LENGTH
        return Completion(self.tokens, self.log_probs, stop_reason, self._entropy, self._distributions)

    def _reason_to_stop(self) -> StopReason | None:
        if self.tokens[-1] in self.stop_tokens:
            return StopReason.STOP_TOKEN
        if self.request.stop_strings:
            text = self._decode(self.tokens)
            if any(string in text for string in self.request.stop_strings):
                return StopReason.STOP_STRING
        if len(self.tokens) == self.request.max_new_tokens:
            return StopReason.LENGTH
        return None
