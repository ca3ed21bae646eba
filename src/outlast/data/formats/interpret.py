"""Parsing one row into a document, a conversation or a preference pair, and deciding which of its turns are learned."""

from typing import Any, NamedTuple

from outlast.data.formats.catalog import (
    ANSWER_NAMES,
    DATASET_FORMATS,
    SEVERAL_ANSWERS,
    TEMPLATE_KWARGS,
    WORSE_ANSWER_NAME,
    candidate_answers,
    detect_format,
    normalized_name,
    refuse_unread_columns,
)
from outlast.data.formats.columns import Columns, quoted_names
from outlast.data.formats.conversation import Conversation, ParsedRow
from outlast.data.formats.conversions import Fields
from outlast.data.formats.parts import is_text_parts
from outlast.data.formats.row_errors import IncompleteRow, UnrecognisedRow
from outlast.data.formats.turns import (
    as_json,
    as_text,
    decode_cell,
    is_structured,
    is_transcript,
    is_turns,
    read_system,
    read_tools,
    read_transcript,
    read_turns,
)
from outlast.data.readers.rows import BadRow, Row, TextPiece
from outlast.job.settings.training import template_variables
from outlast.models.chat.byte_level import END_OF_TEXT
from outlast.models.chat.template import REASONING_KEYS, Message
from outlast.storage.records import Json


class _Side(NamedTuple):
    """A conversation, or one side of a pair, while it is being put together."""

    turns: list[Message]
    first_learned: int
    """The assistant's turns from this index on are learned."""
    prefill: str = ""


def parse_row(row: Row, columns: Columns, need_answer: bool = True) -> tuple[str, ParsedRow]:
    """Return the name of a row's dataset format, and what the row holds. Raises `BadRow` if it cannot be used.

    Unless `need_answer`, the row may be a prompt alone.
    """
    mapped = columns.map_row(row, need_answer)
    format_name = detect_format(mapped, need_answer)
    if format_name is None:
        hint = _hint_for_unknown_format(row, mapped.from_settings)
        raise UnrecognisedRow(f"the fields {quoted_names(row)} fit no known shape; {hint}")
    refuse_unread_columns(format_name, mapped)
    fields = mapped.fields
    if format_name == "text":
        return format_name, TextPiece(as_text(fields["text"], "text"))

    dataset_format = DATASET_FORMATS[format_name]
    converted = dataset_format.convert({name: fields[name] for name in dataset_format.fields if name in fields})
    system = read_system(fields.get("system"))
    if "messages" in converted:
        sides = [_with_system_turn(_Side(converted["messages"], 0), system)]
    elif "completion" in converted:
        column_names = [columns.name_in_messages(name) for name in dataset_format.required]
        sides = [_with_system_turn(_prompt_with_completion(converted, column_names, need_answer), system)]
    else:
        sides = [_with_system_turn(side, system) for side in _sides_of_pair(converted, need_answer)]
        sides = _learned_from_first_difference(sides, need_answer)

    tools = read_tools(converted.get("tools", fields.get("tools")))
    kwargs = _template_kwargs(fields)
    conversations = []
    for side in sides:
        messages, learned_turns = _messages_and_learned_turns(side, columns, need_answer)
        conversations.append(Conversation(messages, learned_turns, tools, kwargs, side.prefill))
    return format_name, tuple(conversations)


def _hint_for_unknown_format(row: Row, mapped_fields: set[str]) -> str:
    """Tell the user how to make a row readable that fits no dataset format.

    The hint proposes one of the user's columns only where no other column could be meant.
    """
    if "role" in row or "from" in row:
        return 'these are one turn\'s, and each conversation must be written as {"messages": [...]}'
    if mapped_fields:
        given = " and ".join(sorted(mapped_fields))
        return f"the job gives {given}, and needs a prompt and a completion, or else text"
    candidates = candidate_answers(row)
    if candidates:
        return f"in {quoted_names(candidates)} are {SEVERAL_ANSWERS}"

    nested = [name for name, value in row.items() if isinstance(value, list | dict) and value]
    for name in nested:
        if is_turns(row[name]):
            return f"for its turns, set data.columns: {{messages: {name[:40]}}}"
    if nested:
        return (
            f"{quoted_names(nested)} holds more values. "
            "If those are the rows, save that list alone; else name the parts "
            'to learn by their paths, as in data.format: {prompt: "{a.b}", completion: "{c.0.d}"}'
        )

    names = [name for name in row if name.lower() != "id" and not WORSE_ANSWER_NAME.fullmatch(normalized_name(name))]
    are_text_columns = all(len(name) < 40 and isinstance(row[name], str | None) for name in names)
    if len(names) == 1 and normalized_name(names[0]) in ANSWER_NAMES:
        return "it has an answer, and needs a prompt"
    if are_text_columns and len(names) == 1:
        return f"if it is running text, set data.columns: {{text: {names[0]}}}"
    if are_text_columns and len(names) == 2:
        prompt, answer = sorted(names, key=lambda name: name.lower() in ANSWER_NAMES)
        return f"name yours, as in data.columns: {{prompt: {prompt}, completion: {answer}}}"
    return "name yours, as in data.columns: {prompt: question, completion: answer}, or build them with data.format"


def _template_kwargs(fields: Fields) -> Json | None:
    """Return the row's own variables for the chat template, or None if it sets none."""
    kwargs = decode_cell(fields.get(TEMPLATE_KWARGS) or {}, TEMPLATE_KWARGS)
    if not isinstance(kwargs, dict):
        raise BadRow(f"{TEMPLATE_KWARGS} must be a JSON object")
    try:
        return template_variables({name: value for name, value in kwargs.items() if value is not None}) or None
    except ValueError as error:
        raise BadRow(f"in {TEMPLATE_KWARGS}, {error}") from None


def _prompt_with_completion(converted: Fields, column_names: list[str], need_answer: bool) -> _Side:
    """Join a row's `prompt` and `completion`. `column_names` are the user's names for the two, for errors."""
    completion_name = column_names[-1] if len(column_names) > 1 else "completion"
    reply = _reply_turns(converted["completion"], completion_name, need_answer)
    if not converted["prompt"] and not _opens_conversation(reply):
        raise IncompleteRow(f"{column_names[0]} is empty")
    return _join_prompt_and_reply(converted["prompt"], reply)


def _sides_of_pair(converted: Fields, need_answer: bool) -> list[_Side]:
    """Return the chosen and the rejected reply, each joined to the row's prompt."""
    if is_transcript(converted["chosen"]) and is_transcript(converted["rejected"]):
        replies = {name: read_transcript(converted[name]) for name in ("chosen", "rejected")}
    else:
        replies = {name: _reply_turns(converted[name], name, need_answer) for name in ("chosen", "rejected")}
    for name, reply in replies.items():
        if not converted["prompt"] and not _opens_conversation(reply):
            raise UnrecognisedRow(
                f"{name} has no prompt beside it; if a column holds it, name that, as in data.columns: "
                "{prompt: yours}; if both sides begin with it, move it to a column named prompt"
            )
    return [_join_prompt_and_reply(converted["prompt"], reply) for reply in replies.values()]


def _reply_turns(value: Any, name: str, need_answer: bool) -> list[Message]:
    """Return the cell `name`, which holds an answer, as turns. An object becomes its JSON text.

    Unless `need_answer`, an empty or unclear answer gives no turns instead of an error.
    """
    if is_turns(value):
        return read_turns(value, name)
    if is_text_parts(value):
        return read_turns({"role": "assistant", "content": value}, name)
    if isinstance(value, list) and not is_structured(value):
        if not need_answer:
            return []
        raise BadRow(f"{name} must be text or an object, not a list ({_hint_for_list(name, len(value))})")
    text = as_json(value) if is_structured(value) else as_text(value, name)
    if text.rstrip().endswith(END_OF_TEXT):
        text = text.rstrip().removesuffix(END_OF_TEXT)
    if text.strip():
        return [{"role": "assistant", "content": text}]
    if need_answer:
        raise IncompleteRow(f"{name} is {'missing or null' if value is None else 'empty'}")
    return []


def _hint_for_list(name: str, length: int) -> str:
    """Tell the user the settings with which a list in the answer's column `name` can be learned."""
    hint = (
        f"to learn its first, set data.columns: {{completion: {name}.0}}; "
        f'if the whole list is one answer, to be learned as JSON, set data.format: {{completion: "{{{name}}}"}}'
    )
    if length == 2:
        return f"for a chosen and a rejected reply, set data.columns: {{chosen: {name}.0, rejected: {name}.1}}; {hint}"
    return hint


def _opens_conversation(turns: list[Message]) -> bool:
    return bool(turns) and turns[0]["role"] in ("system", "user")


def _join_prompt_and_reply(prompt: list[Message], reply: list[Message]) -> _Side:
    """Make one conversation of a prompt and its reply.

    The reply may repeat the prompt, follow it, or continue an assistant's turn with which the prompt ends.
    """
    if _opens_conversation(reply):
        side = _join_repeated_prompt(prompt, reply)
        if side:
            return side
    ends_in_prefill = bool(prompt) and prompt[-1]["role"] == "assistant" and "tool_calls" not in prompt[-1]
    if ends_in_prefill and (not reply or reply[0]["role"] == "assistant"):
        return _continue_prefill(prompt, reply)
    return _Side(prompt + reply, len(prompt))


def _join_repeated_prompt(prompt: list[Message], reply: list[Message]) -> _Side | None:
    """Make one conversation of a prompt and a reply that repeats it. Return None if the reply only follows it."""
    for start in range(len(prompt)):
        repeated = prompt[start:]
        if _comparable_turns(reply[: len(repeated)]) == _comparable_turns(repeated):
            return _Side(prompt[:start] + reply, len(prompt))
    if prompt and prompt[-1]["role"] != "user" and _first_question(prompt) != _first_question(reply):
        return None
    # The reply is a whole conversation, which words the prompt in its own way. Only its last turn is learned.
    turns = reply
    if prompt and prompt[0]["role"] == "system" and reply[0]["role"] != "system":
        turns = [prompt[0], *reply]
    return _Side(turns, len(turns) - 1)


def _continue_prefill(prompt: list[Message], reply: list[Message]) -> _Side:
    """Join a prompt whose last turn is the start of the assistant's answer to the reply that continues that turn."""
    *before, started_turn = prompt
    prefill = started_turn["content"]
    if any(name in started_turn for name in REASONING_KEYS) or (prefill and len(reply) > 1):
        raise BadRow(
            "the prompt ends in the start of an answer, which must be text alone, and be continued in one turn"
        )
    if not prefill:
        return _Side(before + reply, len(before))
    if not reply:
        return _Side([*before, {"role": "assistant", "content": prefill}], len(prompt), prefill)
    if any(name in reply[0] for name in REASONING_KEYS):
        raise BadRow("the prompt ends in the start of an answer, so no reasoning can come before the rest of it")
    whole_turn = reply[0] | {"content": prefill + reply[0]["content"]}
    return _Side([*before, whole_turn], len(before), prefill)


def _first_question(turns: list[Message]) -> str | None:
    return next((turn["content"] for turn in turns if turn["role"] == "user"), None)


def _comparable_turns(turns: list[Message]) -> list[tuple[object, ...]]:
    """Reduce each turn to what makes two turns the same. The ids of tool calls are made up anew for each side."""
    reduced: list[tuple[object, ...]] = []
    for turn in turns:
        calls = [call["function"] for call in turn.get("tool_calls", ())]
        reasoning = [turn[name] for name in REASONING_KEYS if name in turn]
        reduced.append((turn["role"], turn["content"].strip(), calls, reasoning))
    return reduced


def _learned_from_first_difference(sides: list[_Side], need_answer: bool) -> list[_Side]:
    """Return the two sides of a pair, each set to be learned from the first turn in which they differ."""
    chosen, rejected = (_comparable_turns(side.turns) for side in sides)
    shortest = min(len(chosen), len(rejected))
    shared_turns = next((index for index in range(shortest) if chosen[index] != rejected[index]), shortest)
    if chosen == rejected:
        shared_turns -= 1
    elif need_answer and shared_turns < shortest:
        shares_question = _first_question(sides[0].turns[:shared_turns]) is not None
        differs_in_reply = any(side.turns[shared_turns]["role"] == "assistant" for side in sides)
        if not shares_question and not differs_in_reply:
            raise BadRow("chosen and rejected have different prompts, so their replies cannot be compared")
    # A side with a prefill keeps its own start: a prefill that no reply continues is not to be learned.
    return [side if side.prefill else side._replace(first_learned=shared_turns) for side in sides]


def _with_system_turn(side: _Side, system: str) -> _Side:
    """Put the row's system prompt before its turns, unless they begin with one. An empty conversation is refused."""
    if not side.turns:
        raise IncompleteRow("the conversation is empty")
    if side.turns[0]["role"] == "system" or not system.strip():
        return side
    return _Side([{"role": "system", "content": system}, *side.turns], side.first_learned + 1, side.prefill)


def _messages_and_learned_turns(side: _Side, columns: Columns, need_answer: bool) -> tuple[list[Message], list[int]]:
    """Return a side's turns without their weights, and the indices of the replies to learn.

    A reply with a weight of 0 is not learned. Labels get the spelling of `data.spellings`.
    """
    turns = side.turns
    replies = [index for index in range(side.first_learned, len(turns)) if turns[index]["role"] == "assistant"]
    learned_turns = [index for index in replies if turns[index].get("weight", 1)]
    if need_answer and not learned_turns:
        if side.first_learned <= 1:
            raise IncompleteRow("no assistant turn to learn from")
        raise IncompleteRow("the last turn is not an assistant's to learn")

    messages = [{name: value for name, value in turn.items() if name != "weight"} for turn in turns]
    for index in learned_turns:
        turn = messages[index]
        if need_answer and not any(
            str(turn.get(name, "")).strip() for name in ("content", "tool_calls", *REASONING_KEYS)
        ):
            raise IncompleteRow(f"turn {index + 1}, the assistant's, is empty")
        if not side.prefill:
            turn["content"] = columns.respell(turn["content"])
    return messages, learned_turns
