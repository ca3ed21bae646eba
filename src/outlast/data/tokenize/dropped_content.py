"""Checking that a chat template shows the model every turn, tool call and tool definition of a conversation."""

from outlast.data.formats.conversation import Conversation
from outlast.data.formats.row_errors import DroppedByTemplate
from outlast.models.chat.template import SENTINEL, ChatTemplate, Message


class DroppedContentCheck:
    """Finds what one template leaves out, by rendering conversations again with a sentinel in place of each part."""

    def __init__(self, template: ChatTemplate) -> None:
        self._template = template
        self._roles_shown: set[str] = set()
        """The roles whose turns the template has been seen to print."""

    def check(self, text: str, conversation: Conversation, is_prompt: bool = False) -> None:
        """Raise `DroppedByTemplate` if `text`, the rendering of `conversation`, lacks a turn, a tool call or the tools.

        `is_prompt` says that `text` ends in a generation prompt. The text of the assistant's turns is not checked.
        """
        self._check_turns(text, conversation)
        self._check_tool_calls(conversation)
        if conversation.tools and not _first_turn_names_tools(conversation):
            without_tools = self._template.try_render(conversation.messages, None, is_prompt, conversation.kwargs)
            if text == without_tools:
                raise DroppedByTemplate("the chat template drops tool definitions, so the model would not see them")

    def _check_turns(self, text: str, conversation: Conversation) -> None:
        messages = conversation.messages
        for index, turn in enumerate(messages):
            role = turn["role"]
            if role == "assistant" or role in self._roles_shown or turn["content"].strip() in text:
                continue
            # The content may only have been escaped.
            marked_turns = [*messages[:index], {**turn, "content": SENTINEL}, *messages[index + 1 :]]
            marked_text = self._try_render(marked_turns, conversation)
            if marked_text and SENTINEL not in marked_text:
                what = "tool calls or their results" if role == "tool" else f"{role} turns"
                raise DroppedByTemplate(f"the chat template drops {what}, so the model would not see them")
            self._roles_shown.add(role)

    def _check_tool_calls(self, conversation: Conversation) -> None:
        messages = conversation.messages
        if not any("tool_calls" in turn for turn in messages):
            return
        marked_turns = [_with_sentinel_arguments(turn, index) for index, turn in enumerate(messages)]
        marked_text = self._try_render(marked_turns, conversation)
        if not marked_text:
            return
        for index, turn in enumerate(messages):
            for number in range(len(turn.get("tool_calls", ()))):
                if _call_sentinel(index, number) not in marked_text:
                    what = f"tool call {number + 1} of turn {index + 1}" if number else "tool calls"
                    raise DroppedByTemplate(
                        f"the chat template drops {what}, so the model would learn to leave calls out"
                    )

    def _try_render(self, turns: list[Message], conversation: Conversation) -> str:
        return self._template.try_render(turns, conversation.tools, kwargs=conversation.kwargs)


def _first_turn_names_tools(conversation: Conversation) -> bool:
    """Return whether the first turn names every tool, as a system prompt does that holds their definitions."""
    first = conversation.messages[0]
    names = [tool["function"].get("name") for tool in conversation.tools or () if isinstance(tool["function"], dict)]
    # A question can name a tool by chance, so there the name must stand in the quotes of JSON.
    quote = "" if first["role"] == "system" else '"'
    return all(f"{quote}{name}{quote}" in first["content"] for name in names)


def _call_sentinel(turn_index: int, call_number: int) -> str:
    return f"{SENTINEL}{turn_index}x{call_number}x"


def _with_sentinel_arguments(turn: Message, turn_index: int) -> Message:
    """Replace the arguments of each tool call in a turn by a sentinel that is unique to that call."""
    calls = []
    for number, call in enumerate(turn.get("tool_calls", ())):
        function = {**call["function"], "arguments": {"at": _call_sentinel(turn_index, number)}}
        calls.append({**call, "function": function})
    return {**turn, "tool_calls": calls} if calls else turn
