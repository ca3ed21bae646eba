"""The chat template of an export: that of training, with the form that `data.format` gave every prompt."""

from typing import Any

from outlast.data.shared_form import prompt_form
from outlast.exports.tensors import Source
from outlast.models.chat.prompt_form import split_form, with_form
from outlast.models.chat.template import ChatTemplate, map_templates, with_templates


def served_tokenizer(source: Source) -> Any:
    form = prompt_form(source.data, source.tokenizer)
    takes_parts = ChatTemplate(source.tokenizer).takes_parts
    templates = map_templates(
        source.tokenizer.chat_template, lambda it: with_form(split_form(it)[1], form, takes_parts)
    )
    return with_templates(source.tokenizer, templates)
