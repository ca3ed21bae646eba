"""A chat template reduced to a table of the text that stands between any two items of a conversation.

An item is a piece of a conversation's own text: a question, an answer, a tool's name and so on. A gap is the template's
text between two neighbouring items. The gaps are found by rendering conversations in which every item is a marker, so
no template needs to be known by name. `go_template.py` turns the table into a template for Ollama.
"""

import json
import re
from collections.abc import Iterator
from itertools import product
from typing import Literal, NamedTuple

from outlast.models.chat.template import REASONING_KEYS, SENTINEL, ChatTemplate, Message
from outlast.storage.records import Json

ItemKind = Literal["start", "question", "thought", "answer", "remark", "name", "arguments", "result", "end"]
"""A remark is the text beside a tool call. `name` and `arguments` are a call's, and `result` is the tool's reply."""
Spelling = Literal["as it is", "trimmed", "left-trimmed", "right-trimmed", "json"]
"""What a template does to a message's text as it prints the text."""

# Besides the template's own text, a gap may hold these placeholders, which are filled in for each conversation.
SYSTEM_SLOT = "Zq7system7qZ"
TOOLS_SLOT = "Zq7tools7qZ"
PREVIOUS_CALL_ID_SLOT = "Zq7last7qZ"
NEXT_CALL_ID_SLOT = "Zq7next7qZ"
SLOTS = (SYSTEM_SLOT, TOOLS_SLOT, PREVIOUS_CALL_ID_SLOT, NEXT_CALL_ID_SLOT)

_ITEM_MARKER = re.compile(rf"{SENTINEL}(\d+)_")
_MARKER_THAT_IS_NO_SLOT = re.compile(r"Zq7(?!system|tools|last|next)")
_JSON_INDENTS = (None, 4, 2)
_TRIAL_TOOLS: list[Json] = [
    {
        "type": "function",
        "function": {"name": name, "description": "d", "parameters": {"type": "object", "properties": {"at": {}}}},
    }
    for name in ("Zq7one7qZ", "Zq7two7qZ")
]
# A trial conversation is written with a letter for each turn: q is a question, a an answer, c one tool call, d two
# calls, e a call with a remark, and r a tool's result. A capital letter is a turn that also has reasoning.
_FIRST_TURN = ("q",)
_LATER_TURNS = ("qaq", "qaqaq")
_WITH_REASONING = ("qAq",)
_WITH_CALLS = ("qcr", "qcrcr", "qcraq", "qcrq", "qdrr", "qer", "qcrer")
_WITH_REASONED_CALLS = ("qCr", "qEr", "qCrCr", "qCrAq")
_UNUSUAL = ("qcq", "aq")


class GapContext(NamedTuple):
    """All that a gap's text may depend on, besides the kinds of the two items around it."""

    has_system: bool
    has_tools: bool
    thinking_is_off: bool
    is_recent: bool
    """Whether the item after the gap is the conversation's last question, or comes after that question."""


class ToolListStyle(NamedTuple):
    """How a template writes the JSON of the tools that the model may call."""

    separator: str
    indent: int | None
    is_wrapped: bool
    """Whether each function stands within `{"type": "function", "function": ...}`."""


ItemPair = tuple[ItemKind, ItemKind]
"""The kinds of the items before and after a gap."""


class _Item(NamedTuple):
    kind: ItemKind
    turn_index: int
    call_id: str = ""


class _NotExpressible(Exception):
    """The template does something that no table of gaps can express."""


class TurnTable:
    """The gaps of a chat template, for each family of conversations that the table reproduces exactly."""

    def __init__(self, template: ChatTemplate) -> None:
        self._template = template
        self.gaps: dict[ItemPair, dict[GapContext, str]] = {}
        self.spellings = {role: self._find_spelling(role) for role in ("system", "user", "assistant", "tool")}
        self.supports_system = SYSTEM_SLOT in self._render([_turn("system", SYSTEM_SLOT), _turn("user", "a")])
        self.tool_list_style = self._find_tool_list_style()
        self.supports_first_turn = self._try_adding(_FIRST_TURN)
        self.supports_later_turns = self.supports_first_turn and self._try_adding(_LATER_TURNS)
        self.supports_tools = False
        if self.supports_later_turns:
            self._add_reasoning_and_tools()

    @property
    def template_shows_tools(self) -> bool:
        """Whether the chat template prints a request's tools at all, in whatever way."""
        return _TRIAL_TOOLS[0]["function"]["name"] in self._render([_turn("user", "a")], _TRIAL_TOOLS)

    def has_reasoning(self, closing_tag: str) -> bool:
        """Return whether the template mentions the tag that closes reasoning, or prints a turn's reasoning."""
        return closing_tag in self._template.source or any(after == "thought" for _, after in self.gaps)

    def _add_reasoning_and_tools(self) -> None:
        """Add the gaps of conversations with reasoning, with tools and in unusual orders, as far as they fit."""
        self._try_adding(_WITH_REASONING)
        calls_after_an_exchange = tuple(f"qa{letters}" for letters in _WITH_CALLS)
        if self.tool_list_style is not None:
            conversations = _FIRST_TURN + _LATER_TURNS + _WITH_CALLS + calls_after_an_exchange
            self.supports_tools = self._try_adding(conversations, with_tools=True)
        if self.supports_tools:
            self._try_adding(_WITH_REASONING + _WITH_REASONED_CALLS, with_tools=True)
        for letters in _UNUSUAL:
            self._try_adding((letters,), self.supports_tools)

    def _render(self, turns: list[Message], tools: list[Json] | None = None, thinking_is_off: bool = False) -> str:
        """Return the prompt that the template makes of these turns, or an empty string if it refuses them."""
        return self._template.try_render(turns, tools, True, {"enable_thinking": False} if thinking_is_off else None)

    def _find_spelling(self, role: str) -> Spelling:
        """Find out what the template does to a role's text, by rendering text with spaces at its ends and a quote."""

        def render_with(content: str) -> str:
            turns = _MarkedConversation({"assistant": "qaq", "tool": "qcr"}.get(role, "q")).turns
            if role == "system":
                turns.insert(0, _turn("system", ""))
            return self._render([turn | {"content": content} if turn["role"] == role else turn for turn in turns])

        awkward = f' \n{SYSTEM_SLOT}" \n'
        candidates: dict[Spelling, str] = {
            "as it is": awkward,
            "trimmed": awkward.strip(),
            "left-trimmed": awkward.lstrip(),
            "right-trimmed": awkward.rstrip(),
            "json": json.dumps(awkward)[1:-1],
        }
        plain_prompt = render_with(SYSTEM_SLOT)
        awkward_prompt = render_with(awkward)
        for spelling, printed in candidates.items():
            if plain_prompt.replace(SYSTEM_SLOT, printed) == awkward_prompt:
                return spelling
        return "as it is"

    def _find_tool_list_style(self) -> ToolListStyle | None:
        """Return how the template prints a list of tools as JSON, or None if it does so in no way that we know."""
        prompt = self._render([_turn("user", "a")], _TRIAL_TOOLS)
        for is_wrapped, indent in product((True, False), _JSON_INDENTS):
            first, second = _trial_tools_as_json(indent, is_wrapped)
            if found := re.search(f"{re.escape(first)}(.*?){re.escape(second)}", prompt, re.S):
                return ToolListStyle(found[1], indent, is_wrapped)
        return None

    def _try_adding(self, conversations: tuple[str, ...], with_tools: bool = False) -> bool:
        """Add the gaps of these trial conversations in every context, and return whether there were any.

        If one gap cannot be expressed, or contradicts a gap already known, nothing is added and the result is False.
        """
        gaps = {pair: dict(texts) for pair, texts in self.gaps.items()}
        settings = product({False, self.supports_system}, {False, with_tools}, (False, True))
        contexts = [GapContext(*setting, is_recent=False) for setting in settings]
        found_any = False
        try:
            for letters, context in product(conversations, contexts):
                for pair, gap_context, text in self._gaps_of(letters, context):
                    found_any = True
                    known_text = gaps.setdefault(pair, {}).setdefault(gap_context, text)
                    if known_text != text:
                        return False
        except _NotExpressible:
            return False
        self.gaps = gaps
        return found_any

    def _gaps_of(self, letters: str, context: GapContext) -> Iterator[tuple[ItemPair, GapContext, str]]:
        """Yield each gap of a trial conversation with its items and context, or nothing if the template refuses."""
        conversation = _MarkedConversation(letters)
        system_turns = [_turn("system", SYSTEM_SLOT)] if context.has_system else []
        tools = _TRIAL_TOOLS if context.has_tools else None
        prompt = self._render(system_turns + conversation.turns, tools, context.thinking_is_off)
        if not prompt:
            return
        # Splitting at a pattern with one group gives gaps and items' indices in turn.
        pieces = _ITEM_MARKER.split(self._collapse_json(prompt, conversation.items))
        gap_texts = pieces[::2]
        shown_items = conversation.shown_items([int(index) for index in pieces[1::2]])
        items = [_Item("start", 0), *shown_items, _Item("end", len(conversation.turns))]
        last_question = letters.rindex("q")
        for before, after, text in zip(items, items[1:], gap_texts, strict=False):
            if before.call_id:
                text = text.replace(before.call_id, PREVIOUS_CALL_ID_SLOT)
            if after.call_id:
                text = text.replace(after.call_id, NEXT_CALL_ID_SLOT)
            if _MARKER_THAT_IS_NO_SLOT.search(text):
                raise _NotExpressible
            yield (before.kind, after.kind), context._replace(is_recent=after.turn_index >= last_question), text

    def _collapse_json(self, prompt: str, items: list[_Item]) -> str:
        """Replace the JSON that Ollama will write itself: tools by their slot, and a call's arguments by a marker."""
        style = self.tool_list_style
        if style:
            tool_list = style.separator.join(_trial_tools_as_json(style.indent, style.is_wrapped))
            prompt = prompt.replace(tool_list, TOOLS_SLOT)
        for index, item in enumerate(items):
            if item.kind == "arguments":
                arguments = json.dumps({"at": _item_marker(index)})
                if arguments not in prompt:
                    raise _NotExpressible
                prompt = prompt.replace(arguments, _item_marker(index))
        return prompt


class _MarkedConversation:
    """A trial conversation in which every text is a numbered marker, with the item that each number stands for."""

    def __init__(self, letters: str) -> None:
        self.turns: list[Message] = []
        self.items: list[_Item] = []
        self._unanswered_call_ids: list[str] = []
        for letter in letters:
            reasoning = dict.fromkeys(REASONING_KEYS, self._new_item("thought")) if letter.isupper() else {}
            self.turns.append(self._new_turn(letter.lower()) | reasoning)

    def shown_items(self, indices: list[int]) -> list[_Item]:
        """Return the items that a prompt shows, given their indices in the order of the prompt.

        Raises _NotExpressible if the template repeats or reorders items, or leaves out any but reasoning and remarks.
        """
        expected = [
            index for index, item in enumerate(self.items) if index in indices or item.kind not in ("thought", "remark")
        ]
        if indices != expected:
            raise _NotExpressible
        return [self.items[index] for index in indices]

    def _new_turn(self, letter: str) -> Message:
        """Return the turn that a small letter of a trial conversation stands for, and register its items."""
        if letter == "q":
            return _turn("user", self._new_item("question"))
        if letter == "a":
            return _turn("assistant", self._new_item("answer"))
        if letter == "r":
            call_id = self._unanswered_call_ids.pop(0)
            return _turn("tool", self._new_item("result", call_id)) | {"tool_call_id": call_id, "name": "Zq7called7qZ"}
        remark = self._new_item("remark") if letter == "e" else ""
        call_count = 2 if letter == "d" else 1
        return _turn("assistant", remark) | {"tool_calls": [self._new_call() for _ in range(call_count)]}

    def _new_call(self) -> Json:
        call_id = f"Zq7id{len(self.items):04d}"  # Mistral's templates want nine characters
        self._unanswered_call_ids.append(call_id)
        function = {"name": self._new_item("name", call_id), "arguments": {"at": self._new_item("arguments", call_id)}}
        return {"id": call_id, "type": "function", "function": function}

    def _new_item(self, kind: ItemKind, call_id: str = "") -> str:
        """Register an item of the turn that is being built, and return the marker that stands for its text."""
        self.items.append(_Item(kind, len(self.turns), call_id))
        return _item_marker(len(self.items) - 1)


def _trial_tools_as_json(indent: int | None, is_wrapped: bool) -> list[str]:
    return [json.dumps(tool if is_wrapped else tool["function"], indent=indent) for tool in _TRIAL_TOOLS]


def _turn(role: str, content: str) -> Message:
    return {"role": role, "content": content}


def _item_marker(index: int) -> str:
    return f"{SENTINEL}{index}_"
