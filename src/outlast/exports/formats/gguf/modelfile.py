"""Ollama's Modelfile: the chat template in Go's template language, the stop tokens and the decoding.

Ollama 0.24 renders only the Go template. Later versions choose between it and the GGUF's Jinja, so both must be right.
"""

import re

from outlast.exports.decoding import Decoding
from outlast.exports.formats.gguf.go_template import go_template
from outlast.exports.formats.gguf.turn_table import TurnTable
from outlast.exports.formats.gguf.vocabulary import Vocabulary
from outlast.exports.source import ExportSource
from outlast.models.chat.response_parser import response_parser_of
from outlast.models.chat.template import ChatTemplate, with_templates

MODELFILE = "Modelfile"
# Unless told otherwise, Ollama may keep only this many tokens of a conversation.
_OLLAMA_DEFAULT_CONTEXT = 4096


def template_warnings(source: ExportSource, vocabulary: Vocabulary) -> list[str]:
    """Return a warning if the chat template does something that the Go template cannot, so that Ollama may refuse."""
    if not source.converses:
        return []
    table = _turn_table(source, vocabulary)
    if not table.supports_first_turn:
        refused = "every conversation"
    elif not table.supports_later_turns:
        refused = "a conversation's later turns"
    elif table.template_shows_tools and not table.supports_tools:
        refused = "tools"
    else:
        return []
    return [f"Ollama's own templates cannot follow this chat template, so it may refuse {refused}. Use llama-server."]


def instructions(source: ExportSource, vocabulary: Vocabulary, decoding: Decoding) -> list[str]:
    """Return the `TEMPLATE` and `PARAMETER` instructions of an export's Modelfile."""
    lines = [f'TEMPLATE """{_template(source, vocabulary)}"""']
    for stop in source.tokenizer.convert_ids_to_tokens(vocabulary.stop_token_ids):
        is_quotable = not re.search(r'["\s]', stop)
        if is_quotable:
            lines.append(f'PARAMETER stop "{stop}"')
    lines += [f"PARAMETER {name} {value}" for name, value in _parameters(source, decoding).items()]
    return lines


def penalty_window(source: ExportSource) -> int:
    """Return how many recent tokens a repetition penalty should cover: the whole context, as in transformers.

    llama.cpp's default is the last 64.
    """
    return max(_training_seq_len(source), _OLLAMA_DEFAULT_CONTEXT)


def _template(source: ExportSource, vocabulary: Vocabulary) -> str:
    """Return the Go template. For a model of running text, it passes the prompt through unchanged."""
    if not source.converses:
        return "{{ .Prompt }}"
    reasoning_marks = response_parser_of(ChatTemplate(source.tokenizer)).marks
    automatic_bos = source.tokenizer.bos_token if vocabulary.adds_bos else ""
    return go_template(_turn_table(source, vocabulary), source.prompt_form, reasoning_marks, automatic_bos)


def _parameters(source: ExportSource, decoding: Decoding) -> dict[str, float]:
    """Return the decoding settings under Ollama's names, and a context length if training's exceeds the default."""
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
    if _training_seq_len(source) > _OLLAMA_DEFAULT_CONTEXT:
        parameters["num_ctx"] = _training_seq_len(source)
    return parameters


def _training_seq_len(source: ExportSource) -> int:
    """Return the job's `data.seq_len`, or 0 if it has none or does not train."""
    if source.data and source.data.train:
        return source.data.seq_len or 0
    return 0


def _turn_table(source: ExportSource, vocabulary: Vocabulary) -> TurnTable:
    return TurnTable(ChatTemplate(with_templates(source.tokenizer, vocabulary.templates)))
