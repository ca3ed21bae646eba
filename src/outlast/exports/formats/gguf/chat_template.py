"""Adapting a Jinja chat template so that llama.cpp builds from it the same prompts as training did."""

import re

from transformers import PreTrainedTokenizerBase

from outlast.exports.runtimes.llama_server import SERVER_DEFINED_VARIABLES
from outlast.models.chat.prompt_form import jinja_literal, split_form
from outlast.models.chat.response_parser import THINK_MARKS
from outlast.models.chat.template import (
    SAMPLE_QUESTION,
    SENTINEL,
    ChatTemplate,
    Templates,
    map_templates,
    tool_call_turn,
)
from outlast.storage.records import Json

TEXT_CONTINUATION_TEMPLATE = "{{ messages[-1]['content'] }}"
"""The template of a model of running text, which simply continues the last message."""

# Group 1 is an escaped backslash, which must be passed over. Group 2 is the code of an escaped control character.
_CONTROL_ESCAPE = re.compile(r"(\\\\)|\\u(00[01][0-9a-f])")
# Assigning this name, which nothing defines, makes a Jinja variable undefined.
_UNDEFINED = "not_given_in_training"
_ROLES_OF_A_PROMPT_WITH = {
    "system": ("system", "user"),
    "user": ("user",),
    "assistant": ("user", "assistant", "user"),
}


def llama_cpp_templates(
    tokenizer: PreTrainedTokenizerBase, template_kwargs: Json, strips_after_tokens: bool
) -> Templates:
    """Return the tokenizer's chat templates, each behind a preamble that makes llama.cpp render it as training did.

    The results do not yet add the job's `data.format`. `template_kwargs` are the job's variables for the template.
    `strips_after_tokens` says that llama.cpp drops the spaces after this model's added tokens by itself.
    """
    template = ChatTemplate(tokenizer)
    trimming = "" if strips_after_tokens else _message_trimming(template)

    def adapt(source: str) -> str:
        body = template_body(source)
        variables = [name for name in SERVER_DEFINED_VARIABLES if _mentions(body, name)]
        preamble = "".join(_pin_variable(name, template, template_kwargs) for name in variables)
        preamble += _special_token_definitions(tokenizer, body) + trimming
        return f"{preamble}\n{body}" if preamble else body

    return map_templates(tokenizer.chat_template, adapt)


def template_body(source: str) -> str:
    """Return a chat template as it stands at the end of a GGUF's template, after any preambles.

    An earlier export's `data.format` block is removed, and escapes of control characters become the characters
    themselves, because llama.cpp cannot read those escapes.
    """
    _, bare_source = split_form(source)
    return _CONTROL_ESCAPE.sub(lambda escape: escape[1] or chr(int(escape[2], 16)), bare_source)


def _mentions(source: str, variable: str) -> bool:
    return bool(re.search(rf"\b{variable}\b", source))


def _pin_variable(name: str, template: ChatTemplate, template_kwargs: Json) -> str:
    """Return Jinja that resets a variable which llama-server defines to the value that it had in training.

    A template cannot tell the server's value from a client's, so a client overrides the variable as `force_NAME`.
    """
    if name == "enable_thinking" and _thinks_by_default(template):
        return ""
    # Left undefined, the variable takes the template's own default, which an earlier run may have put there.
    value = jinja_literal(template_kwargs[name]) if name in template_kwargs else _UNDEFINED
    return f"{{%- set {name} = force_{name} if force_{name} is defined else {value} %}}"


def _thinks_by_default(template: ChatTemplate) -> bool:
    """Return whether servers will set `enable_thinking` for this template, and that gives the prompts of training.

    The variable then needs no pinning, and clients keep their usual switch for it.
    """
    reasoned_reply = {"role": "assistant", "content": "b", "reasoning_content": SENTINEL}
    shows_reasoning = SENTINEL in template.try_render([SAMPLE_QUESTION, reasoned_reply])
    prompt_without_thinking = template.try_render([SAMPLE_QUESTION], prompt=True, kwargs={"enable_thinking": False})
    if not shows_reasoning and THINK_MARKS.closing not in prompt_without_thinking:
        return False
    tool_result = {"role": "tool", "name": "look", "tool_call_id": "call00000", "content": "d"}
    system = {"role": "system", "content": "c"}
    conversations = [
        [SAMPLE_QUESTION],
        [system, SAMPLE_QUESTION, reasoned_reply, SAMPLE_QUESTION],
        [SAMPLE_QUESTION, tool_call_turn("b"), tool_result],
    ]
    return all(
        template.try_render(turns, prompt=True)
        == template.try_render(turns, prompt=True, kwargs={"enable_thinking": True})
        for turns in conversations
    )


def _special_token_definitions(tokenizer: PreTrainedTokenizerBase, source: str) -> str:
    """Return Jinja that defines the special-token variables that a template uses, as transformers would.

    llama.cpp defines only `eos_token` and `bos_token`, and the latter even for a tokenizer that has no BOS.
    """
    values = {
        name: jinja_literal(token)
        for name, token in tokenizer.special_tokens_map.items()
        if name not in ("bos_token", "eos_token")
    }
    if not tokenizer.bos_token:
        values["bos_token"] = _UNDEFINED
    return "".join(f"{{%- set {name} = {value} %}}" for name, value in values.items() if _mentions(source, name))


def _message_trimming(template: ChatTemplate) -> str:
    """Return Jinja that strips from each plain message the spaces that the turn markers beside it would swallow.

    In llama.cpp, markers swallow nothing. The result is empty if they swallow nothing in transformers either.
    """
    branches = ""
    for role in _ROLES_OF_A_PROMPT_WITH:
        method = _strip_method(template, role)
        if method:
            trimmed_turn = f'{{"role": "{role}", "content": turn["content"].{method}()}}'
            branches += f'{{%- elif turn["role"] == "{role}" %}}'
            branches += f"{{%- set trimmed.turns = trimmed.turns + [{trimmed_turn}] %}}"
    if not branches:
        return ""
    keep_turn = "{%- set trimmed.turns = trimmed.turns + [turn] %}"
    return "".join(
        [
            "{%- set trimmed = namespace(turns=[]) %}{%- for turn in messages %}",
            '{%- if turn["content"] is not string or turn | length > 2 %}',
            keep_turn,
            branches,
            "{%- else %}",
            keep_turn,
            "{%- endif %}{%- endfor %}{%- set messages = trimmed.turns %}",
        ]
    )


def _strip_method(template: ChatTemplate, role: str) -> str | None:
    """Return `strip`, `lstrip` or `rstrip` if tokenizing drops spaces at those ends of a role's messages, or None."""

    def render(content: str) -> str:
        turns = [{"role": name, "content": content if name == role else "a"} for name in _ROLES_OF_A_PROMPT_WITH[role]]
        return template.try_render(turns, prompt=True)

    def is_swallowed(padded_content: str) -> bool:
        padded = render(padded_content)
        plain = render(SENTINEL)
        return padded != plain and template.tokenizer.encode(padded) == template.tokenizer.encode(plain)

    at_start = is_swallowed(f" {SENTINEL}")
    at_end = is_swallowed(f"{SENTINEL} ")
    if at_start and at_end:
        return "strip"
    if at_start:
        return "lstrip"
    return "rstrip" if at_end else None
