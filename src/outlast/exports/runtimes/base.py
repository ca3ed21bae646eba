"""`Runtime`, the interface to a program that serves an export, with the requests and replies that it exchanges."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field

from transformers import PreTrainedTokenizerBase

from outlast.errors import OutlastError
from outlast.storage.records import Json

FOLDER = "FOLDER"
"""The placeholder for the export's folder in the lines that start a runtime."""
BASE_MODEL = "BASE_MODEL"
"""The placeholder for the model that an exported adapter is loaded on."""


class RuntimeFailedError(OutlastError):
    """A runtime did not start, or refused a request."""

    prompt_tokens: list[int] | None = None
    """The tokens that the runtime made of the request, if it got that far."""


def prompt_length_error(rendered_count: int, used_count: int) -> RuntimeFailedError:
    """Return the error for a runtime that renders a prompt of one length, and gives the model another."""
    cause = f"The prompt that it renders has {rendered_count:,} tokens, but it reports giving {used_count:,}"
    return RuntimeFailedError(f"{cause} to the model. A server cuts a prompt that is longer than its context.")


@dataclass(frozen=True)
class ClientRequest:
    """What a client asks a runtime for: an answer to `messages`, or if there are none, a continuation of `text`."""

    messages: list[Json] = field(default_factory=list)
    tools: list[Json] | None = None
    template_kwargs: Json = field(default_factory=dict)
    """The row's own variables for the chat template. The job's variables are built into the export's template."""
    text: str = ""
    max_tokens: int | None = None
    greedy: bool = False
    """Whether to override the export's decoding with greedy decoding, since sampled answers cannot be compared."""


@dataclass(frozen=True)
class RuntimeReply:
    """A runtime's answer to one request."""

    prompt_tokens: list[int]
    """The tokens that the runtime gave to the model."""
    text: str
    finished: bool
    """Whether the model ended the answer, rather than the limit on its length."""
    reasoning: str = ""
    """The model's reasoning, if the runtime separates it from `text`."""
    tool_calls: list[Json] | None = None
    """Each call's `name` and `arguments`. None from a runtime that leaves calls in the text."""


@dataclass(frozen=True)
class RunningModel:
    """An export that a runtime is serving."""

    ask: Callable[[ClientRequest], RuntimeReply]
    default_decoding: dict[str, float]
    """What the runtime says it uses for a request with no options, by transformers' names. Empty if it does not say."""


class Runtime(ABC):
    """A program that serves exports. The lines that start it on an export come from the export's `Format.usage`."""

    language = "sh"
    """The language of the runtime's code blocks in a card."""
    precondition = ""
    """Words that the card adds after "Load it in NAME", for anything that must be running first."""
    samples_by_default = False
    """Whether the runtime samples from a model whose generation config names no temperature."""
    advice_on_tools = ""
    """What to tell the user when the runtime's prompt for a row with tools differs from that of training."""
    advice_on_schemas = "It takes no schema, so check each answer yourself."
    """What a card says about how a client holds the runtime's answers to `SCHEMA`."""

    @abstractmethod
    def is_installed(self) -> bool: ...

    @abstractmethod
    def request_lines(self, start_lines: Sequence[str], request: ClientRequest) -> list[str]:
        """Return the lines of code for a card that send `request`, once `start_lines` have started the runtime."""

    @abstractmethod
    def start(
        self, start_lines: Sequence[str], placeholders: Mapping[str, str], tokenizer: PreTrainedTokenizerBase
    ) -> AbstractContextManager[RunningModel]:
        """Run a card's `start_lines`, and serve until the block ends. `placeholders` has FOLDER and BASE_MODEL."""
