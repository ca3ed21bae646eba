"""What a row means: a document, a conversation, or a pair of them."""

from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple

from outlast.data.formats.catalog import (
    ANSWER_NAMES,
    FORMATS,
    KWARGS,
    SEVERAL_ANSWERS,
    WORSE,
    candidate_answers,
    format_of,
    plain_name,
    require_read,
)
from outlast.data.formats.columns import Columns, listed
from outlast.data.formats.conversions import Fields
from outlast.data.formats.parts import is_text_parts
from outlast.data.formats.row_errors import Incomplete, Unrecognised
from outlast.data.formats.turns import (
    as_json,
    as_text,
    decoded,
    is_structured,
    is_transcript,
    is_turns,
    read_system,
    read_tools,
    read_transcript,
    read_turns,
)
from outlast.data.readers.rows import BadRow, Piece
from outlast.job.settings.training import template_variables
from outlast.models.chat.byte_level import END_OF_TEXT
from outlast.models.chat.template import REASONING, Message

Kind = Literal["text", "supervised", "preference"]


class LeftOut(BadRow):
    """A valid row that must not be learned, such as an answer that its label marks as bad."""

    def __init__(self, column: str) -> None:
        super().__init__(column)
        self.column = column

    def __str__(self) -> str:
        return f"{self.column!r} does not mark its answer as good"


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
        """Its turns before the last reply, or all if it awaits one. A prefill is not among them."""
        if self.prefill:
            return self.messages[:-1]
        if self.learned and self.messages[-1]["role"] != "user":
            return self.messages[: self.learned[-1]]
        return self.messages

    @property
    def is_answered(self) -> bool:
        return bool(self.learned) and len(self.asked) < len(self.messages)

    def with_turns(self, prompt: list[Message], reply: Message) -> "Conversation":
        """Return a copy whose turns are `prompt` and then `reply`, which is the only turn to learn."""
        return replace(self, messages=[*prompt, reply], learned=[len(prompt)])


class _Side(NamedTuple):
    turns: list[Message]
    first: int
    """Assistant turns from this index on are learned."""
    prefill: str = ""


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
    """The row's format and meaning."""
    fields, mapped, own_names = columns.fields(row, need_answer)
    name = format_of(fields, mapped, need_answer)
    if name is None:
        raise Unrecognised(f"the fields {listed(row)} fit no known shape; {_hint(row, mapped)}")
    require_read(name, fields, mapped, own_names)
    if name == "text":
        return name, Piece(as_text(fields["text"], "text"))

    form = FORMATS[name]
    read = {part: fields[part] for part in form.fields if part in fields}
    plain = form.convert(read)
    system = read_system(fields.get("system"))
    if "messages" in plain:
        sides = [_with_system(_Side(plain["messages"], 0), system)]
    elif "completion" in plain:
        names = tuple(map(columns.column_of, form.required))
        sides = [_with_system(_completed(plain, names, need_answer), system)]
    else:
        sides = _parted([_with_system(side, system) for side in _pair(plain, need_answer)], need_answer)
    empty = Conversation([], tools=read_tools(plain.get("tools", fields.get("tools"))), kwargs=_kwargs(fields))
    return name, tuple(_conversation(side, empty, columns, need_answer) for side in sides)


def last_reply_only(conversation: Conversation) -> Conversation:
    """Only what follows the last user turn is learned."""
    before = conversation.messages[: conversation.learned[-1]]
    asked = max((index for index, turn in enumerate(before) if turn["role"] == "user"), default=-1)
    return replace(conversation, learned=[index for index in conversation.learned if index > asked])


def _hint(row: dict[str, Any], mapped: set[str]) -> str:
    """It names a user's column only where no other could be meant."""
    nested = [name for name, value in row.items() if isinstance(value, list | dict) and value]
    names = [name for name in row if name.lower() != "id" and name not in nested]
    names = [name for name in names if not WORSE.fullmatch(plain_name(name))]
    plain = [name for name in names if len(name) < 40 and isinstance(row[name], str | None)] == names
    if "role" in row or "from" in row:
        return 'these are one turn\'s, and each conversation must be written as {"messages": [...]}'
    if mapped:
        return f"the job gives {' and '.join(sorted(mapped))}, and needs a prompt and a completion, or else text"
    if candidates := candidate_answers(row):
        return f"in {listed(candidates)} are {SEVERAL_ANSWERS}"
    if turns := [name for name in nested if is_turns(row[name])]:
        return f"for its turns, set data.columns: {{messages: {turns[0][:40]}}}"
    if nested:
        return (
            f"{listed(nested)} holds more values. If those are the rows, save that list alone; else name the parts "
            'to learn by their paths, as in data.format: {prompt: "{a.b}", completion: "{c.0.d}"}'
        )
    if len(names) == 1 and plain_name(names[0]) in ANSWER_NAMES:
        return "it has an answer, and needs a prompt"
    if plain and len(names) == 1:
        return f"if it is running text, set data.columns: {{text: {names[0]}}}"
    if plain and len(names) == 2:
        first, second = sorted(names, key=lambda name: name.lower() in ANSWER_NAMES)
        return f"name yours, as in data.columns: {{prompt: {first}, completion: {second}}}"
    return "name yours, as in data.columns: {prompt: question, completion: answer}, or build them with data.format"


def _kwargs(fields: Fields) -> dict[str, Any] | None:
    kwargs = decoded(fields.get(KWARGS) or {}, KWARGS)
    if not isinstance(kwargs, dict):
        raise BadRow(f"{KWARGS} must be a JSON object")
    try:
        return template_variables({name: item for name, item in kwargs.items() if item is not None}) or None
    except ValueError as error:
        raise BadRow(f"in {KWARGS}, {error}") from None


def _completed(plain: Fields, names: tuple[str, ...], need_answer: bool) -> _Side:
    """A prompt with its completion. `names` are the row's own for the two."""
    reply = _reply(plain["completion"], names[-1] if len(names) > 1 else "completion", need_answer)
    if not plain["prompt"] and not _opens_conversation(reply):
        raise Incomplete(f"{names[0]} is empty")
    return _joined(plain["prompt"], reply)


def _pair(plain: Fields, need_answer: bool) -> list[_Side]:
    if is_transcript(plain["chosen"]) and is_transcript(plain["rejected"]):
        replies = {name: read_transcript(plain[name]) for name in ("chosen", "rejected")}
    else:
        replies = {name: _reply(plain[name], name, need_answer) for name in ("chosen", "rejected")}
    for name, reply in replies.items():
        if not plain["prompt"] and not _opens_conversation(reply):
            raise Unrecognised(
                f"{name} has no prompt beside it; if a column holds it, name that, as in data.columns: "
                "{prompt: yours}; if both sides begin with it, move it to a column named prompt"
            )
    return [_joined(plain["prompt"], reply) for reply in replies.values()]


def _reply(value: Any, name: str, need_answer: bool) -> list[Message]:
    if is_turns(value):
        return read_turns(value, name)
    if is_text_parts(value):
        return read_turns({"role": "assistant", "content": value}, name)
    if isinstance(value, list) and not is_structured(value):
        if not need_answer:
            return []
        raise BadRow(f"{name} must be text or an object, not a list ({_for_a_list(name, len(value))})")
    text = as_json(value) if is_structured(value) else as_text(value, name)
    if text.rstrip().endswith(END_OF_TEXT):
        text = text.rstrip().removesuffix(END_OF_TEXT)
    if need_answer and not text.strip():
        raise Incomplete(f"{name} is {'missing or null' if value is None else 'empty'}")
    return [{"role": "assistant", "content": text}] if text.strip() else []


def _for_a_list(name: str, length: int) -> str:
    pair = f"for a chosen and a rejected reply, set data.columns: {{chosen: {name}.0, rejected: {name}.1}}; "
    return (
        f"{pair * (length == 2)}to learn its first, set data.columns: {{completion: {name}.0}}; "
        f'if the whole list is one answer, to be learned as JSON, set data.format: {{completion: "{{{name}}}"}}'
    )


def _opens_conversation(turns: list[Message]) -> bool:
    return bool(turns) and turns[0]["role"] in ("system", "user")


def _joined(prompt: list[Message], reply: list[Message]) -> _Side:
    """The reply after its prompt, whether it repeats that prompt, follows it, or continues its last turn."""
    if _opens_conversation(reply):
        for start in range(len(prompt)):
            repeated = prompt[start:]
            if list(map(_said, reply[: len(repeated)])) == list(map(_said, repeated)):
                return _Side(prompt[:start] + reply, len(prompt))
        if not prompt or prompt[-1]["role"] == "user" or _first_question(prompt) == _first_question(reply):
            system = [turn for turn in prompt[:1] if turn["role"] == "system" != reply[0]["role"]]
            return _Side(system + reply, len(system + reply) - 1)
    is_begun = bool(prompt) and prompt[-1]["role"] == "assistant" and "tool_calls" not in prompt[-1]
    if not is_begun or (reply and reply[0]["role"] != "assistant"):
        return _Side(prompt + reply, len(prompt))

    *before, begun = prompt
    prefill = begun["content"]
    if any(name in begun for name in REASONING) or (prefill and len(reply) > 1):
        cause = "the prompt ends in the start of an answer, which must be text alone, and be continued in one turn"
        raise BadRow(cause)
    if not prefill:
        return _Side(before + reply, len(before))
    if not reply:
        return _Side([*before, {"role": "assistant", "content": prefill}], len(prompt), prefill)
    if any(name in reply[0] for name in REASONING):
        raise BadRow("the prompt ends in the start of an answer, so no reasoning can come before the rest of it")
    return _Side([*before, reply[0] | {"content": prefill + reply[0]["content"]}], len(before), prefill)


def _first_question(turns: list[Message]) -> str | None:
    return next((turn["content"] for turn in turns if turn["role"] == "user"), None)


def _said(turn: Message) -> tuple[Any, ...]:
    """What makes two turns the same. The ids of calls are made up anew for each side."""
    calls = [call["function"] for call in turn.get("tool_calls", ())]
    return turn["role"], turn["content"].strip(), calls, [turn[name] for name in REASONING if name in turn]


def _parted(sides: list[_Side], need_answer: bool) -> list[_Side]:
    """Each side of a pair, to be learned from the first turn in which they differ."""
    chosen, rejected = (list(map(_said, side.turns)) for side in sides)
    shortest = min(len(chosen), len(rejected))
    shared = next((index for index in range(shortest) if chosen[index] != rejected[index]), shortest)
    if chosen == rejected:
        shared -= 1
    elif need_answer and shared < shortest:
        shares_question = _first_question(sides[0].turns[:shared]) is not None
        if not shares_question and "assistant" not in (side.turns[shared]["role"] for side in sides):
            raise BadRow("chosen and rejected have different prompts, so their replies cannot be compared")
    # A prefill that no reply continues is not to be learned.
    return [side._replace(first=side.first if side.prefill else shared) for side in sides]


def _with_system(side: _Side, system: str) -> _Side:
    if not side.turns:
        raise Incomplete("the conversation is empty")
    if side.turns[0]["role"] == "system" or not system.strip():
        return side
    return _Side([{"role": "system", "content": system}, *side.turns], side.first + 1, side.prefill)


def _conversation(side: _Side, empty: Conversation, columns: Columns, need_answer: bool) -> Conversation:
    turns = side.turns
    replies = [index for index in range(side.first, len(turns)) if turns[index]["role"] == "assistant"]
    learned = [index for index in replies if turns[index].get("weight", 1)]
    if need_answer and not learned:
        last = "the last turn is not an assistant's to learn"
        raise Incomplete("no assistant turn to learn from" if side.first <= 1 else last)
    messages = [{name: turn[name] for name in turn if name != "weight"} for turn in turns]
    for index in learned:
        turn = messages[index]
        if need_answer and not any(str(turn.get(name, "")).strip() for name in ("content", "tool_calls", *REASONING)):
            raise Incomplete(f"turn {index + 1}, the assistant's, is empty")
        if not side.prefill:
            turn["content"] = columns.spelt(turn["content"])
    return replace(empty, messages=messages, learned=learned, prefill=side.prefill)
