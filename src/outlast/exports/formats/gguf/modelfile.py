"""What Ollama needs beside the file. It reads no Jinja, so the chat template is written again in Go's language."""

import json
import re
from typing import NamedTuple

from outlast.exports.formats.gguf.vocabulary import Vocabulary
from outlast.exports.tensors import Source
from outlast.models.chat_template import MARKER, ChatTemplate
from outlast.models.tokenizer import generation_settings

_SAMPLING = {"temperature": 1.0, "top_k": 50, "top_p": 1.0}


class _Pieces(NamedTuple):
    """The text around the turns of a conversation."""

    start: str
    """Up to the first question, where there is no system prompt."""
    before_system: str
    after_system: str
    before_answer: str
    after_answer: str
    end: str


def _between(template: ChatTemplate, *roles: str) -> list[str]:
    turns = [{"role": role, "content": f"{MARKER}{role[0]}"} for role in roles]
    text = template.attempt(turns, prompt=True)
    is_in_order = re.findall(f"{MARKER}(.)", text) == [role[0] for role in roles]
    return re.split(f"{MARKER}.", text) if is_in_order else []


def _pieces(template: ChatTemplate) -> _Pieces:
    start, end = _between(template, "user") or ("", "")
    system = _between(template, "system", "user") or (start, "\n\n")
    _, before_answer, after_answer, _ = _between(template, "user", "assistant", "user") or ("", end, start, "")
    return _Pieces(start, system[0], system[1], before_answer, after_answer, end)


def check(source: Source) -> list[str]:
    start, before, after, answer, question, end = _pieces(template := ChatTemplate(source.tokenizer))
    expected: dict[tuple[str, ...], list[str]] = {}
    expected["user", "assistant", "user", "assistant", "user"] = [start, answer, question, answer, question, end]
    if _between(template, "system", "user"):
        expected["system", "user", "assistant", "user"] = [before, after, answer, question, end]
    if not source.converses or all(_between(template, *roles) == pieces for roles, pieces in expected.items()):
        return []
    return ["Ollama's template follows the chat template only in a conversation's first turn."]


def settings(source: Source, vocabulary: Vocabulary) -> str:
    tokenizer, given = source.tokenizer, generation_settings(source.spec)
    pieces = _pieces(ChatTemplate(tokenizer))
    bos = tokenizer.bos_token if vocabulary.adds_bos else ""
    pieces = pieces._replace(start=pieces.start.removeprefix(bos), before_system=pieces.before_system.removeprefix(bos))
    start, before, after, answer, question, end = map(_printed, pieces)
    template = (
        f"{{{{ if .System }}}}{before}{{{{ .System }}}}{after}{{{{ else }}}}{start}{{{{ end }}}}"
        '{{ range .Messages }}{{ if eq .Role "user" }}{{ .Content }}{{ else if eq .Role "assistant" }}'
        f"{answer}{{{{ .Content }}}}{question}{{{{ end }}}}{{{{ end }}}}{end}"
    )
    # Without these Ollama would sample, and punish repetition, whatever the model's own settings say.
    sampling = (
        {key: given.get(key, it) for key, it in _SAMPLING.items()} if given.get("do_sample") else {"temperature": 0}
    )
    sampling["repeat_penalty"] = given.get("repetition_penalty", 1)
    stops = [stop for stop in tokenizer.convert_ids_to_tokens(vocabulary.stops) if not re.search(r'["\s]', stop)]
    lines = [f'TEMPLATE """{template if source.converses else "{{ .Prompt }}"}"""']
    lines += [f'PARAMETER stop "{stop}"' for stop in stops]
    lines += [f"PARAMETER {key} {value}" for key, value in sampling.items() if isinstance(value, int | float)]
    return "\n".join([*lines, ""])


def _printed(text: str) -> str:
    """As a string in Go, so that nothing in it can end the template or act in it."""
    quoted = json.dumps(text, ensure_ascii=False)[1:-1].replace('\\"', "\\u0022")
    return f'{{{{ "{quoted}" }}}}' if text else ""
