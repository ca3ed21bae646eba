"""From each dataset format to the few fields that all of them come to.

Those are `messages`; or `prompt`, a list of turns, with `completion` or with `chosen` and `rejected`.
"""

from typing import Any

from outlast.data.formats.row_errors import UnreadColumn
from outlast.data.formats.turns import as_text, decoded, is_transcript, is_turns, read_transcript, read_turns
from outlast.data.readers.rows import BadRow
from outlast.models.chat.template import Message

Fields = dict[str, Any]

_EMPTY: tuple[object, ...] = (None, "", [])
QUESTIONS = ("prompt", "instruction", "question", "query")


def completion(fields: Fields) -> Fields:
    return {"prompt": _prompt(fields), "completion": _reply(fields, "completion")}


def alpaca(fields: Fields) -> Fields:
    return {"prompt": _prompt(fields), "completion": _reply(fields, "output")}


def verl(fields: Fields) -> Fields:
    reward = decoded(fields.get("reward_model") or {}, "reward_model")
    if not isinstance(reward, dict):
        raise BadRow("reward_model must be a JSON object with a ground_truth")
    truth = reward.get("ground_truth")
    if isinstance(truth, list) and len(truth) == 1:
        truth = truth[0]
    return {"prompt": _prompt(fields), "completion": truth}


def chat(fields: Fields) -> Fields:
    """A conversation. Its last reply may be in a column of its own, or be Bedrock's two candidates."""
    name = "messages" if fields.get("messages") is not None or "conversations" not in fields else "conversations"
    given = decoded(fields[name], name)
    last = given[-1] if isinstance(given, list) and given else None
    if isinstance(last, dict) and last.get("candidates"):
        sides = _sides(last["candidates"], "preferenceLabel", "preferred", "non-preferred")
        replies = {side: [{"role": "assistant", "content": it.get("content")}] for side, it in sides.items()}
        return {"prompt": read_turns(given[:-1], name), **replies}
    turns = read_turns(given, name)
    answer = _answer_field(fields)
    if answer is None or not turns:
        return {"messages": turns}
    if turns[-1]["role"] != "assistant":
        return {"prompt": turns, "completion": fields[answer]}
    if _last_reply(fields[answer], answer) not in turns[-1]["content"]:
        fix = f"if it continues that, set data.columns: {{prompt: {name}}}"
        raise UnreadColumn(answer, f"differs from the last reply in {name} ({fix})")
    return {"messages": turns}


def gemini(fields: Fields) -> Fields:
    turns = read_turns(fields["contents"], "contents")
    if fields.get("completions") in _EMPTY:
        return {"messages": turns}
    sides = _sides(decoded(fields["completions"], "completions"), "score", 1, 0)
    return {"prompt": turns, **{side: it.get("completion") for side, it in sides.items()}}


def pair(fields: Fields) -> Fields:
    sides = {side: _reply(fields, side) for side in ("chosen", "rejected")}
    name = _turns_field(fields)
    if name is None:
        return {"prompt": _prompt(fields), **sides}
    turns = read_turns(fields[name], name)
    if turns and turns[-1]["role"] == "assistant":
        # As in UltraFeedback, where `messages` is the chosen conversation again.
        replies = [_last_reply(side, field) for field, side in sides.items()]
        if turns[-1]["content"].strip() not in replies and not all(map(_is_conversation, sides.values())):
            raise UnreadColumn(name, "ends in a reply that is neither chosen nor rejected")
        turns.pop()
    return {"prompt": turns, **sides}


def swift_pair(fields: Fields) -> Fields:
    """The row's own answer is the chosen one."""
    fields = fields | {"rejected": fields.get("rejected_response")}
    answer = _answer_field(fields)
    name = _turns_field(fields)
    if answer is None and name is None:
        return pair(fields)
    if answer:
        return pair(fields | {"chosen": fields[answer]})
    assert name
    turns = read_turns(fields[name], name)
    asked = max((index + 1 for index, turn in enumerate(turns) if turn["role"] == "user"), default=0)
    return {"prompt": turns[:asked], "chosen": turns[asked:] or None, "rejected": fields["rejected"]}


def openai_pair(fields: Fields) -> Fields:
    sides = {"chosen": fields.get("preferred_output"), "rejected": fields.get("non_preferred_output")}
    request = fields.get("input")
    if isinstance(request, str) and request.startswith('{"'):
        request = decoded(request, "input")
    if not isinstance(request, dict):
        return pair(fields | sides)
    tools = fields.get("tools") or request.get("tools")
    return {"prompt": read_turns(request.get("messages") or [], "messages"), "tools": tools, **sides}


def _prompt(fields: Fields) -> list[Message]:
    given = {name: value for name, value in fields.items() if value not in _EMPTY}
    name = next((name for name in QUESTIONS if name in given), None)
    if name and is_transcript(given[name]):
        return [*_history(given), *read_transcript(given[name])]
    if name and is_turns(given[name]):
        return [*_history(given), *read_turns(given[name], name)]
    texts = [as_text(given[name], name)] if name else []
    for part in ("input", "context") if name != "prompt" else ():
        text = as_text(given.get(part), part)
        if text not in texts:
            texts.append(text)
    question = "\n\n".join(text for text in texts if text.strip())
    return [*_history(given), {"role": "user", "content": question}] if question else []


def _reply(fields: Fields, name: str) -> Any:
    """The space after a transcript's last `Assistant:` is no part of the reply."""
    reply = fields.get(name)
    is_cued = any(is_transcript(fields.get(it)) and fields[it].endswith("Assistant:") for it in QUESTIONS)
    return reply[1:] if is_cued and isinstance(reply, str) and reply.startswith(" ") else reply


def _history(fields: Fields) -> list[Message]:
    history = fields.get("history", [])
    if isinstance(history, str) and history.lstrip().startswith("["):
        history = decoded(history, "history")
    if is_turns(history):
        return read_turns(history, "history")
    if not isinstance(history, list) or not all(isinstance(each, list) and len(each) == 2 for each in history):
        raise UnreadColumn("history", "must be a list of [question, answer] pairs")
    turns = []
    for question, answer in history:
        turns.append({"role": "user", "content": as_text(question, "history")})
        turns.append({"role": "assistant", "content": as_text(answer, "history")})
    return turns


def _answer_field(fields: Fields) -> str | None:
    return next((name for name in ("completion", "response", "output") if fields.get(name) not in _EMPTY), None)


def _turns_field(fields: Fields) -> str | None:
    return next((name for name in ("messages", "conversations") if fields.get(name) not in _EMPTY), None)


def _last_reply(side: Any, name: str) -> str:
    return str(read_turns(side, name)[-1]["content"] if is_turns(side) else side).strip()


def _is_conversation(side: Any) -> bool:
    return is_transcript(side) or (is_turns(side) and read_turns(side, "a side")[0]["role"] != "assistant")


def _sides(candidates: Any, key: str, better: Any, worse: Any) -> dict[str, Fields]:
    """Two candidates as `chosen` and `rejected`, by what each has under `key`."""
    if isinstance(candidates, list) and len(candidates) == 2 and all(isinstance(it, dict) for it in candidates):
        for chosen, rejected in (candidates, reversed(candidates)):
            if chosen.get(key) == better and rejected.get(key) == worse:
                return {"chosen": chosen, "rejected": rejected}
    raise BadRow(f"there must be two candidate replies, one whose {key} is {better} and one whose {key} is {worse}")
