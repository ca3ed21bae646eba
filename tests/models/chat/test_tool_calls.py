"""Calls as each published template writes them, read back."""

import pytest
from support.templates import TOOLS, tokenizer_with, user

from outlast.data.formats.conversation import Conversation
from outlast.data.tokenize.renderer import ConversationRenderer
from outlast.models.chat.template import ChatTemplate
from outlast.models.chat.tool_calls import ToolCall, call_format_of

SCHEMAS = {"tide": {"properties": {"port": {"type": "string"}, "code": {"anyOf": [{"type": "string"}]}}}}
ARGUMENTS = {"port": "Hull (Å)", "code": "007", "days": [1, {"at": "noon"}], "high": True}
READABLE = "deepseekv4_1_flash gemma4 glm4_7 glm4moe laguna lfm2_2_5 llama3_1 mistral_medium_3_5"
READABLE += " nemotron_3_nano olmo3_instruct qwen2_5 qwen3 qwen3_5_think qwen3_coder qwen3_coder_v2"


@pytest.mark.parametrize("name", READABLE.split())
def test_the_answer_that_training_teaches_is_read_as_its_call(name):
    template = ChatTemplate(tokenizer_with(name))
    call = {"id": "abcdefghi", "type": "function", "function": {"name": "tide", "arguments": ARGUMENTS}}
    turns = [user("When?"), {"role": "assistant", "content": "", "tool_calls": [call]}]
    answer = ConversationRenderer(template).answer(Conversation(turns, [1], TOOLS))
    call_format = call_format_of(template)
    assert call_format.parse(f"Let me see.\n{answer}", SCHEMAS) == ("Let me see.", [ToolCall("tide", ARGUMENTS)])
    assert call_format.parse(answer[: answer.index("noon")], SCHEMAS) is None
    assert call_format.parse_cut(answer[: answer.index("noon")], SCHEMAS) is None
    assert call_format.parse_cut(answer[: answer.index("high")], SCHEMAS) is None
    assert call_format.parse("At noon.", SCHEMAS) is None


@pytest.mark.parametrize("name", ["smollm2", "gptoss"])
def test_a_template_without_readable_calls_has_no_format(name):
    assert call_format_of(ChatTemplate(tokenizer_with(name))) is None


def test_a_model_may_space_its_calls_otherwise_but_a_broken_one_spoils_them_all():
    call_format = call_format_of(ChatTemplate(tokenizer_with("qwen2_5")))
    call = '<tool_call>{"name":"tide","arguments":{"port":"</tool_call>"}}</tool_call>'
    assert call_format.parse(call * 2, {}) == ("", [ToolCall("tide", {"port": "</tool_call>"})] * 2)
    assert call_format.parse(call + "<tool_call>{oops", {}) is None
    assert call_format.parse(call.replace('"</tool_call>"', "NaN"), {}) is None


def test_a_bare_string_keeps_its_own_white_space():
    call_format = call_format_of(ChatTemplate(tokenizer_with("qwen3_coder")))
    answer = "<tool_call>\n<function=tide>\n<parameter=code>\n  x = 1\n\n</parameter>\n</function>\n</tool_call>"
    assert call_format.parse(answer, SCHEMAS) == ("", [ToolCall("tide", {"code": "  x = 1\n"})])
