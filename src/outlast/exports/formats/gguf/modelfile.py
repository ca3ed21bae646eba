"""What Ollama needs beside the file: the chat template in Go's language, the stop tokens and the decoding.

Ollama 0.24 renders only that template. Later ones choose between it and the file's Jinja, so both must be right.
"""

import re

from outlast.data.shared_form import prompt_form
from outlast.exports.decoding import Decoding
from outlast.exports.formats.gguf.go_template import go_template
from outlast.exports.formats.gguf.turn_table import TurnTable
from outlast.exports.formats.gguf.vocabulary import Vocabulary
from outlast.exports.tensors import Source
from outlast.models.chat.response_parser import response_parser_of
from outlast.models.chat.template import ChatTemplate, with_templates

# Unless told otherwise, Ollama may keep only this many tokens of a conversation.
_LEAST_CONTEXT = 4096


def check(source: Source, vocabulary: Vocabulary) -> list[str]:
    if not source.converses:
        return []
    table = _table(source, vocabulary)
    if not table.has_first_turn:
        refused = "every conversation"
    elif not table.has_later_turns:
        refused = "a conversation's later turns"
    elif table.shows_tools and not table.has_tools:
        refused = "tools"
    else:
        return []
    return [f"Ollama's own templates cannot follow this chat template, so it may refuse {refused}. Use llama-server."]


def settings(source: Source, vocabulary: Vocabulary, decoding: Decoding) -> str:
    tokenizer = source.tokenizer
    template = "{{ .Prompt }}"
    if source.converses:
        form = prompt_form(source.data, tokenizer)
        marks = response_parser_of(ChatTemplate(tokenizer)).marks
        template = go_template(
            _table(source, vocabulary), form, marks, tokenizer.bos_token if vocabulary.adds_bos else ""
        )
    parameters: dict[str, float] = {
        "temperature": decoding.temperature,
        # Ollama's OpenAI route sets a temperature of 1 for a client that gives none, and leaves top_k alone.
        "top_k": 1 if decoding.is_greedy else decoding.top_k,
        "top_p": decoding.top_p,
        "min_p": decoding.min_p,
        "repeat_penalty": decoding.repetition_penalty,
    }
    if decoding.repetition_penalty != 1:
        parameters["repeat_last_n"] = penalty_window(source)
    if _trained_length(source) > _LEAST_CONTEXT:
        parameters["num_ctx"] = _trained_length(source)
    stops = [stop for stop in tokenizer.convert_ids_to_tokens(vocabulary.stops) if not re.search(r'["\s]', stop)]
    lines = [f'TEMPLATE """{template}"""']
    lines += [f'PARAMETER stop "{stop}"' for stop in stops]
    lines += [f"PARAMETER {key} {value}" for key, value in parameters.items()]
    return "\n".join([*lines, ""])


def penalty_window(source: Source) -> int:
    """transformers punishes the repetition of any token so far, and llama.cpp by default of the last 64."""
    return max(_trained_length(source), _LEAST_CONTEXT)


def _trained_length(source: Source) -> int:
    return (source.data.seq_len or 0) if source.data and source.data.train else 0


def _table(source: Source, vocabulary: Vocabulary) -> TurnTable:
    return TurnTable(ChatTemplate(with_templates(source.tokenizer, vocabulary.templates)))
