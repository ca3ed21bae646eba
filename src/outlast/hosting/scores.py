"""Tokens' log-probabilities, in the two forms that OpenAI's API has for them."""

from collections.abc import Sequence

from outlast.hosting.errors import ApiError
from outlast.hosting.served_model import ServedModel
from outlast.inference.grammars import GrammarError
from outlast.inference.sampling import ScoredToken
from outlast.storage.records import Json

_IMPOSSIBLE = -9999.0
"""What OpenAI writes in place of minus infinity, which JSON lacks."""


def require_token_bytes(model: ServedModel) -> None:
    """Refuse log-probabilities now if the tokens could not be named later."""
    try:
        model.token_bytes(0)
    except GrammarError as error:
        raise ApiError(f"logprobs cannot be given: {error}.", "logprobs") from None


def chat_log_probs(model: ServedModel, scores: Sequence[ScoredToken]) -> Json:
    def entry(token: int, log_prob: float) -> Json:
        return {"token": _text(model, token), "logprob": _finite(log_prob), "bytes": list(model.token_bytes(token))}

    content = [
        entry(score.token, score.log_prob) | {"top_logprobs": [entry(*other) for other in score.alternatives.items()]}
        for score in scores
    ]
    return {"content": content, "refusal": None}


class CompletionLogProbs:
    """Writes one choice's scores for `/v1/completions`, a part at a time, with each token's place in the text."""

    def __init__(self, model: ServedModel) -> None:
        self._model = model
        self._characters = 0

    def part(self, scores: Sequence[ScoredToken], first_token: int | None = None) -> Json:
        """`first_token` is the first of an echoed prompt, which has no score."""
        tokens = [score.token for score in scores]
        log_probs: list[float | None] = [_finite(score.log_prob) for score in scores]
        alternatives: list[Json | None] = [self._alternatives(score) for score in scores]
        if first_token is not None:
            tokens.insert(0, first_token)
            log_probs.insert(0, None)
            alternatives.insert(0, None)
        offsets = []
        for token in tokens:
            offsets.append(self._characters)
            # In UTF-8, each character has exactly one byte that is not of the form 10xxxxxx.
            self._characters += sum(byte >> 6 != 2 for byte in self._model.token_bytes(token))
        texts = [_text(self._model, token) for token in tokens]
        return {"tokens": texts, "token_logprobs": log_probs, "top_logprobs": alternatives, "text_offset": offsets}

    def _alternatives(self, score: ScoredToken) -> Json:
        by_text: Json = {}
        for token, log_prob in (score.alternatives | {score.token: score.log_prob}).items():
            by_text.setdefault(_text(self._model, token), _finite(log_prob))
        return by_text


def _text(model: ServedModel, token: int) -> str:
    return model.token_bytes(token).decode(errors="backslashreplace")


def _finite(log_prob: float) -> float:
    return log_prob if log_prob > _IMPOSSIBLE else _IMPOSSIBLE
