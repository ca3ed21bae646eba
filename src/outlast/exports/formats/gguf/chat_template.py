"""The chat template as llama.cpp must have it to build the prompts of training."""

import re
from typing import Any

from outlast.exports.runtimes.llama_server import SERVERS_VARIABLES
from outlast.models.chat.prompt_form import literal, split_form
from outlast.models.chat.response_parser import THINK
from outlast.models.chat.template import MARKER, QUESTION, ChatTemplate, Templates, calling, map_templates

_CONTROL_ESCAPE = re.compile(r"(\\\\)|\\u(00[01][0-9a-f])")
_UNDEFINED = "not_given_in_training"

CONTINUING = "{{ messages[-1]['content'] }}"
"""For a model of running text, which goes on from the last message."""


def llama_cpp_templates(tokenizer: Any, kwargs: dict[str, Any], strips: bool) -> Templates:
    """Without the job's form. `strips` says that llama.cpp drops the spaces after added tokens by itself."""
    template = ChatTemplate(tokenizer)
    trimming = "" if strips else _trimming(template)

    def changed(source: str) -> str:
        source = trained_template(source)
        opening = "".join(_pin(name, template, kwargs) for name in SERVERS_VARIABLES if _reads(source, name))
        opening += _tokens(tokenizer, source) + trimming
        return f"{opening}\n{source}" if opening else source

    return map_templates(tokenizer.chat_template, changed)


def trained_template(source: str) -> str:
    """The end of the file's template. llama.cpp reads a control character in a string, but not its escape."""
    return _CONTROL_ESCAPE.sub(lambda found: found[1] or chr(int(found[2], 16)), split_form(source)[1])


def _reads(source: str, name: str) -> bool:
    return bool(re.search(rf"\b{name}\b", source))


def _pin(name: str, template: ChatTemplate, kwargs: dict[str, Any]) -> str:
    """Sets a variable as it was in training, since a template cannot tell the server's value from a client's."""
    if name == "enable_thinking" and _thinks_by_default(template):
        return ""
    # Undefined, it takes the template's own default, which may be that of the run that made the starting model.
    value = literal(kwargs[name]) if name in kwargs else _UNDEFINED
    return f"{{%- set {name} = force_{name} if force_{name} is defined else {value} %}}"


def _thinks_by_default(template: ChatTemplate) -> bool:
    """Whether servers turn thinking on for it, and that gives the prompts of training. Clients then keep the switch."""
    reasoned = {"role": "assistant", "content": "b", "reasoning_content": MARKER}
    turned_off = template.attempt([QUESTION], prompt=True, kwargs={"enable_thinking": False})
    if MARKER not in template.attempt([QUESTION, reasoned]) and THINK.closing not in turned_off:
        return False
    result = {"role": "tool", "name": "look", "tool_call_id": "call00000", "content": "d"}
    system = {"role": "system", "content": "c"}
    conversations = [[QUESTION], [system, QUESTION, reasoned, QUESTION], [QUESTION, calling("b"), result]]
    return all(
        template.attempt(turns, prompt=True) == template.attempt(turns, prompt=True, kwargs={"enable_thinking": True})
        for turns in conversations
    )


def _tokens(tokenizer: Any, source: str) -> str:
    """transformers gives a template every special token. llama.cpp gives it EOS, and a BOS even where there is none."""
    named = {name: it for name, it in tokenizer.special_tokens_map.items() if name not in ("bos_token", "eos_token")}
    values = {name: literal(token) for name, token in named.items()}
    if not tokenizer.bos_token:
        values["bos_token"] = _UNDEFINED
    return "".join(f"{{%- set {name} = {value} %}}" for name, value in values.items() if _reads(source, name))


def _trimming(template: ChatTemplate) -> str:
    """Takes from each message the spaces that a turn marker beside it would swallow, as llama.cpp's markers do not."""
    methods = {role: _swallowed(template, role) for role in ("system", "user", "assistant")}
    cases = "".join(
        f'{{%- elif turn["role"] == "{role}" %}}'
        f'{{%- set trimmed.turns = trimmed.turns + [{{"role": "{role}", "content": turn["content"].{method}()}}] %}}'
        for role, method in methods.items()
        if method
    )
    if not cases:
        return ""
    kept = "{%- set trimmed.turns = trimmed.turns + [turn] %}"
    return (
        "{%- set trimmed = namespace(turns=[]) %}{%- for turn in messages %}"
        f'{{%- if turn["content"] is not string or turn | length > 2 %}}{kept}{cases}{{%- else %}}{kept}{{%- endif %}}'
        "{%- endfor %}{%- set messages = trimmed.turns %}"
    )


def _swallowed(template: ChatTemplate, role: str) -> str:
    """The string method that removes them, if there are any."""
    roles = {"system": ["system", "user"], "user": ["user"], "assistant": ["user", "assistant", "user"]}[role]

    def rendered(content: str) -> str:
        return template.attempt([{"role": it, "content": content if it == role else "a"} for it in roles], prompt=True)

    def is_swallowed(content: str) -> bool:
        text, plain = rendered(content), rendered(MARKER)
        return text != plain and template.tokenizer.encode(text) == template.tokenizer.encode(plain)

    at_start = is_swallowed(f" {MARKER}")
    at_end = is_swallowed(f"{MARKER} ")
    return "strip" if at_start and at_end else "lstrip" if at_start else "rstrip" if at_end else ""
