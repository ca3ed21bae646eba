"""One function for each dataset format, which converts a row's fields to the few that all formats have in common.

The result has `messages`; or it has `prompt`, a list of turns, with `completion` or with `chosen` and `rejected`.
"""

from collections.abc import Iterable
from typing import Any

from outlast.data.formats.row_errors import UnreadColumn
from outlast.data.formats.turns import as_text, decode_cell, is_transcript, is_turns, read_transcript, read_turns
from outlast.data.readers.rows import BadRow
from outlast.models.chat.template import Message
from outlast.storage.records import Json

Fields = dict[str, Any]
"""A row's values, by our names for them."""

QUESTION_FIELDS = ("prompt", "instruction", "question", "query")
ANSWER_FIELDS = ("completion", "response", "output")
TURNS_FIELDS = ("messages", "conversations")
_EMPTY: tuple[object, ...] = (None, "", [])


def from_prompt_and_completion(fields: Fields) -> Fields:
    return {"prompt": _prompt_turns(fields), "completion": _reply_in(fields, "completion")}


def from_alpaca(fields: Fields) -> Fields:
    return {"prompt": _prompt_turns(fields), "completion": _reply_in(fields, "output")}


def from_verl(fields: Fields) -> Fields:
    """Convert a row of verl, whose answer is the `ground_truth` in its `reward_model`."""
    reward_model = decode_cell(fields.get("reward_model") or {}, "reward_model")
    if not isinstance(reward_model, dict):
        raise BadRow("reward_model must be a JSON object with a ground_truth")
    truth = reward_model.get("ground_truth")
    if isinstance(truth, list) and len(truth) == 1:
        truth = truth[0]
    return {"prompt": _prompt_turns(fields), "completion": truth}


def from_chat(fields: Fields) -> Fields:
    """Convert a conversation. Its last reply may be in a column of its own, or be Bedrock's two candidates."""
    name = "messages" if fields.get("messages") is not None or "conversations" not in fields else "conversations"
    raw_turns = decode_cell(fields[name], name)
    last_turn = raw_turns[-1] if isinstance(raw_turns, list) and raw_turns else None
    if isinstance(last_turn, dict) and last_turn.get("candidates"):
        chosen, rejected = _rank_candidates(last_turn["candidates"], "preferenceLabel", "preferred", "non-preferred")
        return {
            "prompt": read_turns(raw_turns[:-1], name),
            "chosen": [{"role": "assistant", "content": chosen.get("content")}],
            "rejected": [{"role": "assistant", "content": rejected.get("content")}],
        }

    turns = read_turns(raw_turns, name)
    answer_field = _first_filled(fields, ANSWER_FIELDS)
    if answer_field is None or not turns:
        return {"messages": turns}
    if turns[-1]["role"] != "assistant":
        return {"prompt": turns, "completion": fields[answer_field]}
    if _last_reply_text(fields[answer_field], answer_field) not in turns[-1]["content"]:
        fix = f"if it continues that, set data.columns: {{prompt: {name}}}"
        raise UnreadColumn(answer_field, f"differs from the last reply in {name} ({fix})")
    return {"messages": turns}


def from_gemini(fields: Fields) -> Fields:
    """Convert a row of Gemini: a conversation, or with `completions` a prompt and two scored replies."""
    turns = read_turns(fields["contents"], "contents")
    if fields.get("completions") in _EMPTY:
        return {"messages": turns}
    chosen, rejected = _rank_candidates(decode_cell(fields["completions"], "completions"), "score", 1, 0)
    return {"prompt": turns, "chosen": chosen.get("completion"), "rejected": rejected.get("completion")}


def from_preference(fields: Fields) -> Fields:
    """Convert a row with `chosen` and `rejected`. Its prompt is a question or a conversation, or lies in both sides."""
    sides = {side: _reply_in(fields, side) for side in ("chosen", "rejected")}
    turns_field = _first_filled(fields, TURNS_FIELDS)
    if turns_field is None:
        return {"prompt": _prompt_turns(fields), **sides}
    turns = read_turns(fields[turns_field], turns_field)
    if turns and turns[-1]["role"] == "assistant":
        # As in UltraFeedback, where `messages` is the chosen conversation again.
        last_reply = turns.pop()["content"].strip()
        replies = [_last_reply_text(value, side) for side, value in sides.items()]
        if last_reply not in replies and not all(map(_is_whole_conversation, sides.values())):
            raise UnreadColumn(turns_field, "ends in a reply that is neither chosen nor rejected")
    return {"prompt": turns, **sides}


def from_swift_preference(fields: Fields) -> Fields:
    """Convert a row of ms-swift, in which the ordinary answer is the chosen one, beside a `rejected_response`."""
    fields = fields | {"rejected": fields.get("rejected_response")}
    answer_field = _first_filled(fields, ANSWER_FIELDS)
    if answer_field:
        return from_preference(fields | {"chosen": fields[answer_field]})
    turns_field = _first_filled(fields, TURNS_FIELDS)
    if turns_field is None:
        return from_preference(fields)
    turns = read_turns(fields[turns_field], turns_field)
    prompt_end = max((index + 1 for index, turn in enumerate(turns) if turn["role"] == "user"), default=0)
    return {"prompt": turns[:prompt_end], "chosen": turns[prompt_end:] or None, "rejected": fields["rejected"]}


def from_openai_preference(fields: Fields) -> Fields:
    """Convert a preference row of OpenAI, whose `input` is a whole request with its messages and tools."""
    sides = {"chosen": fields.get("preferred_output"), "rejected": fields.get("non_preferred_output")}
    request = fields.get("input")
    if isinstance(request, str) and request.startswith('{"'):
        request = decode_cell(request, "input")
    if not isinstance(request, dict):
        return from_preference(fields | sides)
    tools = fields.get("tools") or request.get("tools")
    return {"prompt": read_turns(request.get("messages") or [], "messages"), "tools": tools, **sides}


def _prompt_turns(fields: Fields) -> list[Message]:
    """Return a row's prompt as turns: any `history`, and then its question. The list is empty if it has no question.

    A question that is not named `prompt` is joined with the row's `input` and `context`, as in Alpaca.
    """
    filled = {name: value for name, value in fields.items() if value not in _EMPTY}
    name = _first_filled(filled, QUESTION_FIELDS)
    if name and is_transcript(filled[name]):
        return [*_history_turns(filled), *read_transcript(filled[name])]
    if name and is_turns(filled[name]):
        return [*_history_turns(filled), *read_turns(filled[name], name)]

    texts = [as_text(filled[name], name)] if name else []
    if name != "prompt":
        for part in ("input", "context"):
            text = as_text(filled.get(part), part)
            if text not in texts:
                texts.append(text)
    question = "\n\n".join(text for text in texts if text.strip())
    if not question:
        return []
    return [*_history_turns(filled), {"role": "user", "content": question}]


def _reply_in(fields: Fields, name: str) -> Any:
    """Return the field `name`. After a prompt that ends in `Assistant:`, its leading space is no part of the reply."""
    reply = fields.get(name)
    questions = [fields.get(field, "") for field in QUESTION_FIELDS]
    follows_speaker = any(is_transcript(question) and question.endswith("Assistant:") for question in questions)
    if follows_speaker and isinstance(reply, str) and reply.startswith(" "):
        return reply[1:]
    return reply


def _history_turns(fields: Fields) -> list[Message]:
    """Return the earlier turns in a row's `history`, which holds turns or `[question, answer]` pairs."""
    history = fields.get("history", [])
    if isinstance(history, str) and history.lstrip().startswith("["):
        history = decode_cell(history, "history")
    if is_turns(history):
        return read_turns(history, "history")
    if not isinstance(history, list) or not all(isinstance(pair, list) and len(pair) == 2 for pair in history):
        raise UnreadColumn("history", "must be a list of [question, answer] pairs")
    turns = []
    for question, answer in history:
        turns.append({"role": "user", "content": as_text(question, "history")})
        turns.append({"role": "assistant", "content": as_text(answer, "history")})
    return turns


def _first_filled(fields: Fields, names: Iterable[str]) -> str | None:
    """Return the first of `names` whose field is not empty, or None."""
    return next((name for name in names if fields.get(name) not in _EMPTY), None)


def _last_reply_text(value: Any, name: str) -> str:
    """Return the text of the field `name`, or that of its last turn if it holds turns."""
    text = read_turns(value, name)[-1]["content"] if is_turns(value) else value
    return str(text).strip()


def _is_whole_conversation(side: Any) -> bool:
    """Return whether a side of a pair holds its prompt too, and not only the reply."""
    return is_transcript(side) or (is_turns(side) and read_turns(side, "a side")[0]["role"] != "assistant")


def _rank_candidates(candidates: Any, key: str, better: object, worse: object) -> tuple[Json, Json]:
    """Return the chosen and the rejected of two candidates, whose values under `key` are `better` and `worse`."""
    if isinstance(candidates, list) and len(candidates) == 2 and all(isinstance(item, dict) for item in candidates):
        for chosen, rejected in (candidates, reversed(candidates)):
            if chosen.get(key) == better and rejected.get(key) == worse:
                return chosen, rejected
    raise BadRow(f"there must be two candidate replies, one whose {key} is {better} and one whose {key} is {worse}")
