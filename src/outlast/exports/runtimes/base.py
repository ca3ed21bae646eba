"""What a client sends to a runtime, what comes back, and what is asked of each runtime."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any

from outlast.errors import OutlastError

Json = dict[str, Any]
FOLDER = "FOLDER"
"""Stands for the export's folder in the lines that start a runtime."""
BASE_MODEL = "BASE_MODEL"
"""Stands for the model that an adapter goes on."""


class RuntimeFailedError(OutlastError):
    """A runtime did not start, or refused a request."""

    prompt: list[int] | None = None
    """The request's tokens, if it got that far."""


def miscounted(rendered: int, used: int) -> RuntimeFailedError:
    cause = f"The prompt that it renders has {rendered:,} tokens, but it reports giving {used:,} to the model."
    return RuntimeFailedError(f"{cause} A server cuts a prompt that is longer than its context.")


@dataclass(frozen=True)
class Request:
    """Turns to answer, or with none a text to continue."""

    messages: list[Json] = field(default_factory=list)
    tools: list[Json] | None = None
    template_kwargs: Json = field(default_factory=dict)
    """The row's own. Those of the job are in the export's template."""
    text: str = ""
    max_tokens: int | None = None
    greedy: bool = False
    """Whether to overrule the export's decoding, because answers that are sampled cannot be compared."""


@dataclass(frozen=True)
class Reply:
    prompt: list[int]
    """The tokens that the runtime gave to the model."""
    text: str
    has_stopped: bool
    """Whether it ended by itself, and not at the limit on its length."""
    reasoning: str = ""
    """Where the runtime tells it from the text."""
    tool_calls: list[Json] | None = None
    """As `{"name", "arguments"}`. None from a runtime that leaves calls in the text."""


@dataclass(frozen=True)
class Running:
    ask: Callable[[Request], Reply]
    decoding: dict[str, float]
    """What it says that it uses when a request has no options, by transformers' names. Empty if it does not say."""


class Runtime:
    language = "sh"
    """Of its lines in a card."""
    condition = ""
    """What a card says must hold before those lines."""
    samples_unless_told = False
    """Whether it samples from a model whose generation config names no temperature."""
    advice_on_tools = ""
    """For a row with tools whose prompt differs."""

    def is_installed(self) -> bool:
        raise NotImplementedError

    def example(self, lines: Sequence[str], request: Request) -> list[str]:
        """The lines that send `request`, once `lines` have started the runtime."""
        raise NotImplementedError

    def start(self, lines: Sequence[str], names: Mapping[str, str], tokenizer: Any) -> AbstractContextManager[Running]:
        """Run a card's `lines`, where `names` gives `FOLDER` and `BASE_MODEL`."""
        raise NotImplementedError
