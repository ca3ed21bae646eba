"""`Sampler`, the interface to anything that generates tokens, with its requests and completions."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Protocol

from transformers import PretrainedConfig

from outlast.inference.grammars import Grammar
from outlast.inference.sampling import GREEDY, NO_PENALTIES, Distribution, Penalties, Sampling, ScoredToken


@dataclass(frozen=True)
class CompletionRequest:
    """A prompt to continue, with the rules for choosing its tokens and for stopping."""

    prompt: list[int]
    max_new_tokens: int
    sampling: Sampling = GREEDY
    seed: tuple[int, ...] | None = None
    """Decides all of the request's random numbers, whatever is generated beside it. Greedy requests need none."""
    stop_tokens: tuple[int, ...] | None = None
    """Tokens that end the completion. None stands for the stop tokens of the model's chat template."""
    stop_strings: tuple[str, ...] = ()
    """The completion ends as soon as its text contains any of these strings."""
    with_log_probs: bool = False
    """Whether a greedy completion gets log-probabilities, which cost a softmax. A sampled one always does."""
    grammar: Grammar | None = None
    """Only tokens that it allows are chosen, and a stop token only once the text is whole."""
    penalties: Penalties = NO_PENALTIES
    alternatives: int | None = None
    """If given, each new token is scored, together with this many of the likeliest tokens at its position."""
    scores_prompt: bool = False
    """Whether the prompt's tokens are scored too. The prompt then takes nothing from the cache."""
    adapter: str = ""
    """Which of an engine's models answers, by the name under which it was added."""

    def __post_init__(self) -> None:
        if not self.prompt:
            raise ValueError("A prompt needs at least one token.")
        if self.max_new_tokens < 1:
            raise ValueError(f"max_new_tokens must be at least 1, not {self.max_new_tokens}.")
        if self.sampling.temperature and self.seed is None:
            raise ValueError("A request with a temperature above 0 needs a seed.")


class StopReason(StrEnum):
    """Why a completion ended."""

    STOP_TOKEN = "stop_token"
    STOP_STRING = "stop_string"
    LENGTH = "length"
    """The completion is not whole: its tokens ran out, it was cancelled, or its grammar became too costly to follow."""


@dataclass(frozen=True)
class Completion:
    """The tokens that were generated for one request."""

    tokens: list[int]
    """The new tokens only, including the stop token if one ended the completion."""
    log_probs: list[float]
    """Each token's log-probability at the request's temperature (1 if greedy), after any grammar and penalties, and
    before `top_p` and `top_k`. The list is empty for a greedy request without `with_log_probs`."""
    stop_reason: StopReason
    entropy: float = 0.0
    """The entropies of the distributions that the tokens were sampled from, summed. It is 0 for greedy requests."""
    distributions: list[Distribution] = field(default_factory=list)
    """For a greedy request `with_log_probs`, a summary of the probabilities at each position."""
    scores: list[ScoredToken] = field(default_factory=list)
    """For a request with `alternatives`, one for each new token."""
    prompt_scores: list[ScoredToken] = field(default_factory=list)
    """For a request that `scores_prompt`, one for each of the prompt's tokens but the first."""


OnToken = Callable[[int, int], None]
"""A function that is called with a request's index and its next token, as soon as that token is known."""


class Sampler(Protocol):
    """Something that continues prompts: token ids in; tokens, log-probabilities and a stop reason out."""

    context_limit: int
    """The most tokens that a prompt and its completion may have together."""
    max_batch_size: int | None
    """A limit on how many sequences are generated at once, if any. The sampler lowers it when memory runs out."""

    def complete(self, requests: Sequence[CompletionRequest], on_token: OnToken | None = None) -> list[Completion]:
        """Return one completion for each request, in order. The sampler decides how requests are batched."""


def context_limit(config: PretrainedConfig) -> int:
    """Return how many tokens the model can attend to, or a huge number if its config states no limit."""
    return getattr(config.get_text_config(), "max_position_embeddings", None) or 2**31
