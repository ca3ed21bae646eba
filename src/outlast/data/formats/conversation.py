"""What a row of any dataset format comes to: a document, a conversation, or a pair of conversations."""

from dataclasses import dataclass, field, replace
from typing import Literal

from outlast.data.readers.rows import TextPiece
from outlast.models.chat.template import Message
from outlast.storage.records import Json

RowKind = Literal["text", "supervised", "preference"]


@dataclass(frozen=True)
class Conversation:
    """A conversation's turns in the form that chat templates read, and which of the turns to learn."""

    messages: list[Message]
    learned_turns: list[int] = field(default_factory=list)
    """The indices in `messages` of the assistant's turns that count toward the loss."""
    tools: list[Json] | None = None
    kwargs: Json | None = None
    """The row's own variables for the chat template."""
    prefill: str = ""
    """The start of the last reply, where the prompt gives it. That turn begins with this text, which is not learned."""

    @property
    def prompt_turns(self) -> list[Message]:
        """The turns before the last reply, or all turns if the conversation awaits a reply. A prefill is left out."""
        if self.prefill:
            return self.messages[:-1]
        if self.learned_turns and self.messages[-1]["role"] != "user":
            return self.messages[: self.learned_turns[-1]]
        return self.messages

    @property
    def is_answered(self) -> bool:
        """Whether the conversation's last question has a reply to learn."""
        return bool(self.learned_turns) and len(self.prompt_turns) < len(self.messages)

    @property
    def last_reply(self) -> Message:
        """The last turn that is learned. The conversation must have one."""
        return self.messages[self.learned_turns[-1]]

    def with_turns(self, prompt: list[Message], reply: Message) -> "Conversation":
        """Return a copy whose turns are `prompt` and then `reply`, which is the only turn to learn."""
        return replace(self, messages=[*prompt, reply], learned_turns=[len(prompt)])

    def ending_at(self, index: int) -> "Conversation":
        """Return a copy that ends with the turn at `index`, which is the only turn to learn."""
        return self.with_turns(self.messages[:index], self.messages[index])

    def learning_only_last_exchange(self) -> "Conversation":
        """Return a copy that learns only the assistant's turns after the last question that has a reply."""
        before = self.messages[: self.learned_turns[-1]]
        last_question = max((index for index, turn in enumerate(before) if turn["role"] == "user"), default=-1)
        return replace(self, learned_turns=[index for index in self.learned_turns if index > last_question])


ParsedRow = TextPiece | tuple[Conversation, ...]
"""Running text; or a tuple of one conversation; or a preference pair, as the chosen and the rejected conversation."""


def kind_of(parsed: ParsedRow) -> RowKind:
    if isinstance(parsed, TextPiece):
        return "text"
    return "preference" if len(parsed) == 2 else "supervised"


def count_characters(parsed: ParsedRow) -> int:
    """Count the characters that a row gives the tokenizer. A preference pair counts as its longer side."""
    if isinstance(parsed, TextPiece):
        return len(parsed.text)
    sizes = []
    for conversation in parsed:
        in_turns = sum(len(str(value)) for turn in conversation.messages for value in turn.values())
        sizes.append(in_turns + len(str(conversation.tools or "")))
    return max(sizes)
