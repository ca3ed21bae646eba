"""What a row means: a document, a conversation, or a pair of them."""

from dataclasses import dataclass, field
from typing import Any, Literal

from outlast.data.columns import Columns, Unrecognised, listed
from outlast.data.readers.rows import BadRow, Piece
from outlast.data.turns import as_text, decoded, is_turns, read_tools, read_turns
from outlast.job.training_settings import template_variables
from outlast.models.byte_level import END_OF_TEXT
from outlast.models.chat_template import REASONING, Message

Kind = Literal["text", "supervised", "preference"]

# In order of precedence: the fields that tell a shape, and the others that it reads.
SHAPES = {
    "OpenAI preference": (("preferred_output", "non_preferred_output"), ("input", "messages")),
    "preference": (("chosen", "rejected"), ("prompt", "instruction", "input", "messages", "conversations", "history")),
    "OpenAI chat": (("messages",), ()),
    "ShareGPT": (("conversations",), ()),
    "prompt and completion": (("prompt", "completion"), ()),
    "Alpaca": (("instruction", "output"), ("input", "history")),
    "text": (("text",), ()),
}
_KWARGS = "chat_template_kwargs"
_BESIDE = ("system", "tools", _KWARGS)
ANSWER_NAMES = ("answer", "label", "response", "output", "target", "completion", "summary", "reply")


class LeftOut(BadRow):
    """A valid row that must not be learned, such as an answer that its label marks as bad."""


@dataclass(frozen=True)
class Conversation:
    messages: list[Message]
    learned: list[int] = field(default_factory=list)
    """The indices of the turns to learn."""
    tools: list[dict[str, Any]] | None = None
    kwargs: dict[str, Any] | None = None
    """The template's variables."""
    prefill: str = ""
    """The given start of the last reply. That turn's content begins with it, and it is shown but not learned."""

    @property
    def asked(self) -> list[Message]:
        """Its turns before the last reply, or all if it awaits one."""
        return (
            self.messages[: self.learned[-1]] if self.learned and self.messages[-1]["role"] != "user" else self.messages
        )


Meaning = Piece | tuple[Conversation, ...]


def kind_of(meaning: Meaning) -> Kind:
    return "text" if isinstance(meaning, Piece) else "preference" if len(meaning) == 2 else "supervised"


def characters(meaning: Meaning) -> int:
    """A pair counts as its longer side."""
    if isinstance(meaning, Piece):
        return len(meaning.text)
    return max(
        len(str(side.tools or "")) + sum(len(str(value)) for turn in side.messages for value in turn.values())
        for side in meaning
    )


def interpret(row: dict[str, Any], columns: Columns, need_answer: bool = True) -> tuple[str, Meaning]:
    """The row's shape and meaning."""
    fields, mapped = columns.fields(row, need_answer)
    shape = _shape(fields, mapped, need_answer)
    if shape is None:
        raise Unrecognised(f"the fields {listed(row)} fit no known shape; {_hint(row, mapped)}")
    return shape, _meaning(shape, fields, need_answer)


def fields_of(shape: str) -> list[str]:
    """All that it reads."""
    return [*SHAPES[shape][0], *SHAPES[shape][1], *(_BESIDE if shape != "text" else ())]


def _hint(row: dict[str, Any], mapped: set[str]) -> str:
    """It names a user's column only where no other could be meant."""
    nested = [name for name, value in row.items() if isinstance(value, list | dict) and value]
    names = [name for name in row if name.lower() != "id" and name not in nested]
    plain = [name for name in names if len(name) < 40 and isinstance(row[name], str | None)] == names
    if "role" in row or "from" in row:
        return 'these are one turn\'s, and each conversation must be written as {"messages": [...]}'
    if mapped:
        return f"the job gives {' and '.join(sorted(mapped))}, and needs a prompt and a completion, or else text"
    if turns := [name for name in nested if is_turns(row[name])]:
        return f"for its turns, set data.columns: {{messages: {turns[0][:40]}}}"
    if nested:
        return (
            f"{listed(nested)} holds more values. If those are the rows, save that list alone; else name the parts "
            'to learn by their paths, as in data.format: {prompt: "{a.b}", completion: "{c.0.d}"}'
        )
    if plain and len(names) == 1:
        return f"if it is running text, set data.columns: {{text: {names[0]}}}"
    if plain and len(names) == 2:
        first, second = sorted(names, key=lambda name: name.lower() in ANSWER_NAMES)
        return f"name yours, as in data.columns: {{prompt: {first}, completion: {second}}}"
    return "name yours, as in data.columns: {prompt: question, completion: answer}, or build them with data.format"


def _shape(fields: dict[str, Any], mapped: set[str], need_answer: bool) -> str | None:
    """The first shape that reads every mapped column and is filled in; failing that, one that the row has names of."""
    shapes = {name: own for name, (own, other) in SHAPES.items() if mapped <= {*own, *other, "system", "tools"}}
    for name, own in shapes.items():
        # Half a pair is a fault, not an Alpaca row.
        if (any if "preference" in name else all)(fields.get(part) is not None for part in own):
            return name
    for name, own in shapes.items():
        if all(part in fields for part in own) or (not need_answer and fields.get(own[0]) is not None):
            return name
    return None


def _meaning(shape: str, fields: dict[str, Any], need_answer: bool) -> Meaning:
    if shape == "text":
        return Piece(as_text(fields["text"], "text"))
    if shape == "OpenAI preference" and isinstance(request := fields.get("input"), dict):
        fields = {"tools": request.get("tools"), **fields, "input": None, "messages": request.get("messages")}
    own, kwargs = SHAPES[shape][0], _kwargs(fields.get(_KWARGS))
    empty = Conversation([], tools=read_tools(fields.get("tools")), kwargs=kwargs)
    if shape in ("OpenAI chat", "ShareGPT"):
        return (_conversation(read_turns(fields[own[0]], own[0]), 0, fields, empty, need_answer),)
    prompt = _prompt(fields, SHAPES[shape][1] if "preference" in shape else (own[0], *SHAPES[shape][1]))
    sides = []
    for name in own if "preference" in shape else own[1:]:
        reply = _reply(fields.get(name), name, need_answer)
        # A side that has a user turn at its start is the whole conversation.
        whole = bool(reply) and reply[0]["role"] in ("system", "user") and (not prompt or prompt[-1]["role"] == "user")
        if not whole and not prompt:
            raise BadRow(f"{name} has no prompt beside it" if "preference" in shape else f"{own[0]} is empty")
        turns = reply if whole else prompt + reply
        first = len(turns) - 1 if "preference" in shape or whole else len(prompt)
        sides.append(_conversation(turns, first, fields, empty, need_answer))
    return tuple(sides)


def _kwargs(value: Any) -> dict[str, Any] | None:
    if not isinstance(kwargs := decoded(value or {}, _KWARGS), dict):
        raise BadRow(f"{_KWARGS} must be a JSON object")
    try:
        return template_variables({name: item for name, item in kwargs.items() if item is not None}) or None
    except ValueError as error:
        raise BadRow(f"in {_KWARGS}, {error}") from None


def _prompt(fields: dict[str, Any], names: tuple[str, ...]) -> list[Message]:
    given = {name: value for name in names if (value := fields.get(name)) not in (None, "", [])}
    for name in ("messages", "conversations", "prompt"):
        if name in given and (name != "prompt" or is_turns(given[name])):
            return read_turns(given[name], name)
    parts = ["prompt"] if "prompt" in given else [name for name in ("instruction", "input") if name in given]
    texts = [text for name in parts if (text := as_text(given[name], name)).strip()]
    history = decoded(given.get("history", []), "history")
    if not isinstance(history, list) or not all(isinstance(pair, list) and len(pair) == 2 for pair in history):
        raise BadRow("history must be a list of [question, answer] pairs")
    roles = ("user", "assistant")
    turns = [{"role": role, "content": as_text(pair[i], "history")} for pair in history for i, role in enumerate(roles)]
    return [*turns, {"role": "user", "content": "\n\n".join(texts)}] if texts else []


def _reply(value: Any, name: str, need_answer: bool) -> list[Message]:
    if is_turns(value):
        return read_turns(value, name)
    text = as_text(value, name)
    if text.rstrip().endswith(END_OF_TEXT):
        text = text.rstrip().removesuffix(END_OF_TEXT)
    if need_answer and not text.strip():
        raise BadRow(f"{name} is {'missing or null' if value is None else 'empty'}")
    return [{"role": "assistant", "content": text}] if text.strip() else []


def _conversation(
    turns: list[Message], first: int, fields: dict[str, Any], empty: Conversation, need_answer: bool
) -> Conversation:
    """Assistant turns from index `first` on are learned."""
    if not turns:
        raise BadRow("the conversation is empty")
    if turns[0]["role"] != "system" and (system := as_text(fields.get("system"), "system")).strip():
        turns, first = [{"role": "system", "content": system}, *turns], first + 1
    learned = [i for i, it in enumerate(turns[first:], first) if it["role"] == "assistant" and it.get("weight", 1)]
    if need_answer and not learned:
        last = "the last turn is not an assistant's to learn"
        raise BadRow("no assistant turn to learn from" if first <= 1 else last)
    for index in learned if need_answer else ():
        if not any(str(turns[index].get(name, "")).strip() for name in ("content", "tool_calls", *REASONING)):
            raise BadRow(f"turn {index + 1}, the assistant's, is empty")
    messages = [{name: turn[name] for name in turn if name != "weight"} for turn in turns]
    return Conversation(messages, learned, empty.tools, empty.kwargs)
