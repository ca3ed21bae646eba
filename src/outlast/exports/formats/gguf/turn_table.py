"""A chat template as a table: the text that stands between any two items of a conversation.

It is found by rendering conversations of markers, so no template is known by name.
"""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from itertools import product, starmap
from typing import Any, Literal, NamedTuple

from outlast.models.chat.template import MARKER, REASONING, ChatTemplate, Message

Kind = Literal["start", "question", "thought", "answer", "remark", "name", "arguments", "result", "end"]
"""A remark is the text beside a tool call, which has a name and arguments."""
Spelling = Literal["as it is", "trimmed", "left-trimmed", "right-trimmed", "json"]

# What a gap may hold beside the template's own text. The ids are those of the call before the gap, and after it.
SYSTEM, TOOLS, LAST_ID, NEXT_ID = SLOTS = tuple(f"Zq7{name}7qZ" for name in ("system", "tools", "last", "next"))

_ITEM = re.compile(rf"{MARKER}(\d+)_")
_INDENTS = (None, 4, 2)
_TOOLS: list[dict[str, Any]] = [
    {
        "type": "function",
        "function": {"name": name, "description": "d", "parameters": {"type": "object", "properties": {"at": {}}}},
    }
    for name in ("Zq7one7qZ", "Zq7two7qZ")
]
# A letter for each turn: a question, an answer, one call, two calls, a call with a remark, or a result.
# A capital is a turn with reasoning.
_FIRST_TURN = ("q",)
_LATER_TURNS = ("qaq", "qaqaq")
_REASONING = ("qAq",)
_CALLING = ("qcr", "qcrcr", "qcraq", "qcrq", "qdrr", "qer", "qcrer")
_REASONED_CALLING = ("qCr", "qEr", "qCrCr", "qCrAq")
_SELDOM = ("qcq", "aq")


class Case(NamedTuple):
    """What a gap's text may depend on, beside the two items."""

    has_system: bool
    has_tools: bool
    stops_thinking: bool
    """The client has turned thinking off."""
    is_recent: bool
    """The item after the gap is the last question, or follows it."""


class ToolList(NamedTuple):
    """How the tools' JSON is written."""

    separator: str
    indent: int | None
    is_wrapped: bool
    """Whether each function stands within `{"type": "function", "function": ...}`."""


class _Item(NamedTuple):
    kind: Kind
    turn: int
    call_id: str = ""


class _Unfit(Exception):
    """The template does something that no table of gaps can."""


Gaps = dict[tuple[Kind, Kind], dict[Case, str]]


class TurnTable:
    """It holds only what gives the template's own text for every conversation that was tried."""

    def __init__(self, template: ChatTemplate) -> None:
        self._template = template
        self.gaps: Gaps = {}
        self.spellings = {role: self._spelling(role) for role in ("system", "user", "assistant", "tool")}
        self.has_system = SYSTEM in self._rendered([_turn("system", SYSTEM), _turn("user", "a")])
        self.tool_list = self._tool_list()
        self.has_first_turn = self._add(_FIRST_TURN)
        self.has_later_turns = self.has_first_turn and self._add(_LATER_TURNS)
        self.has_tools = False
        if self.has_later_turns:
            self._add_the_rest()

    def _add_the_rest(self) -> None:
        self._add(_REASONING)
        calling = _FIRST_TURN + _LATER_TURNS + _CALLING + tuple(f"qa{letters}" for letters in _CALLING)
        self.has_tools = self.tool_list is not None and self._add(calling, with_tools=True)
        if self.has_tools:
            self._add(_REASONING + _REASONED_CALLING, with_tools=True)
        for letters in _SELDOM:
            self._add((letters,), self.has_tools)

    @property
    def shows_tools(self) -> bool:
        return _TOOLS[0]["function"]["name"] in self._rendered([_turn("user", "a")], _TOOLS)

    def knows_reasoning(self, closing: str) -> bool:
        return closing in self._template.source or any(after == "thought" for _, after in self.gaps)

    def _rendered(self, turns: list[Message], tools: Any = None, stops_thinking: bool = False) -> str:
        return self._template.attempt(turns, tools, True, {"enable_thinking": False} if stops_thinking else None)

    def _spelling(self, role: str) -> Spelling:
        def rendered(content: str) -> str:
            turns, _ = _conversation({"assistant": "qaq", "tool": "qcr"}.get(role, "q"))
            turns = [_turn("system", ""), *turns] if role == "system" else turns
            return self._rendered([turn | {"content": content} if turn["role"] == role else turn for turn in turns])

        content = f' \n{SYSTEM}" \n'
        candidates: dict[Spelling, str] = {
            "as it is": content,
            "trimmed": content.strip(),
            "left-trimmed": content.lstrip(),
            "right-trimmed": content.rstrip(),
            "json": json.dumps(content)[1:-1],
        }
        plain, awkward = rendered(SYSTEM), rendered(content)
        return next((name for name, it in candidates.items() if plain.replace(SYSTEM, it) == awkward), "as it is")

    def _tool_list(self) -> ToolList | None:
        text = self._rendered([_turn("user", "a")], _TOOLS)
        for is_wrapped, indent in product((True, False), _INDENTS):
            first, second = _dumped_tools(ToolList("", indent, is_wrapped))
            if found := re.search(f"{re.escape(first)}(.*?){re.escape(second)}", text, re.S):
                return ToolList(found[1], indent, is_wrapped)
        return None

    def _add(self, conversations: tuple[str, ...], with_tools: bool = False) -> bool:
        """Takes in all their gaps, or none if any is unlike one that is known."""
        gaps = {pair: dict(texts) for pair, texts in self.gaps.items()}
        cases = starmap(Case, product({False, self.has_system}, {False, with_tools}, (False, True), [False]))
        is_rendered = False
        with suppress(_Unfit):
            for letters, case in product(conversations, cases):
                for pair, own_case, text in self._gaps_of(letters, case):
                    is_rendered = True
                    if gaps.setdefault(pair, {}).setdefault(own_case, text) != text:
                        raise _Unfit
            self.gaps = gaps
            return is_rendered
        return False

    def _gaps_of(self, letters: str, case: Case) -> Iterator[tuple[tuple[Kind, Kind], Case, str]]:
        """There are none where the template refuses the conversation."""
        turns, items = _conversation(letters)
        system = [_turn("system", SYSTEM)] if case.has_system else []
        text = self._rendered(system + turns, _TOOLS if case.has_tools else None, case.stops_thinking)
        if not text:
            return
        text = self._with_slots(text, items)
        parts = _ITEM.split(text)
        shown = [int(number) for number in parts[1::2]]
        # A template may leave out reasoning and remarks, and nothing else.
        if shown != [n for n, item in enumerate(items) if n in shown or item.kind not in ("thought", "remark")]:
            raise _Unfit
        row = [_Item("start", 0), *(items[number] for number in shown), _Item("end", len(turns))]
        for before, after, gap in zip(row, row[1:], parts[::2], strict=False):
            for item, slot in ((before, LAST_ID), (after, NEXT_ID)):
                gap = gap.replace(item.call_id, slot) if item.call_id else gap
            if re.search(r"Zq7(?!system|tools|last|next)", gap):
                raise _Unfit
            yield (before.kind, after.kind), case._replace(is_recent=after.turn >= letters.rindex("q")), gap

    def _with_slots(self, text: str, items: list[_Item]) -> str:
        """With one marker for all that Ollama has to write as JSON."""
        if self.tool_list:
            text = text.replace(self.tool_list.separator.join(_dumped_tools(self.tool_list)), TOOLS)
        for number, item in enumerate(items):
            marker = _marker(number)
            if item.kind == "arguments":
                arguments = json.dumps({"at": marker})
                if arguments not in text:
                    raise _Unfit
                text = text.replace(arguments, marker)
        return text


def _dumped_tools(form: ToolList) -> list[str]:
    return [json.dumps(tool if form.is_wrapped else tool["function"], indent=form.indent) for tool in _TOOLS]


def _turn(role: str, content: str) -> Message:
    return {"role": role, "content": content}


def _marker(number: int) -> str:
    return f"{MARKER}{number}_"


def _conversation(letters: str) -> tuple[list[Message], list[_Item]]:
    """Its turns, whose every text is a marker, and what each marker stands for."""
    turns: list[Message] = []
    items: list[_Item] = []
    unanswered: list[str] = []

    def marked(kind: Kind, call_id: str = "") -> str:
        items.append(_Item(kind, len(turns), call_id))
        return _marker(len(items) - 1)

    def call() -> dict[str, Any]:
        unanswered.append(call_id := f"Zq7id{len(items):04d}")  # Mistral's templates want nine characters
        function = {"name": marked("name", call_id), "arguments": {"at": marked("arguments", call_id)}}
        return {"id": call_id, "type": "function", "function": function}

    for letter in letters:
        reasoning = dict.fromkeys(REASONING, marked("thought")) if letter.isupper() else {}
        turn: Message
        match letter.lower():
            case "q":
                turn = _turn("user", marked("question"))
            case "a":
                turn = _turn("assistant", marked("answer"))
            case "r":
                call_id = unanswered.pop(0)
                turn = _turn("tool", marked("result", call_id)) | {"tool_call_id": call_id, "name": "Zq7called7qZ"}
            case other:
                turn = _turn("assistant", marked("remark") if other == "e" else "")
                turn["tool_calls"] = [call() for _ in range(2 if other == "d" else 1)]
        turns.append(turn | reasoning)
    return turns, items
