"""The job's tokenizer, carrying the chat template that training uses."""

import json
from pathlib import Path
from typing import Any

import jinja2
import tokenizers
from transformers import AutoTokenizer, PreTrainedTokenizerBase

from outlast.errors import InputError
from outlast.job.resolved import ModelSpec
from outlast.job.settings.section import as_list
from outlast.job.yaml_files import read_text
from outlast.models.chat.byte_level import bytes_tokenizer, trained_tokenizer
from outlast.models.chat.prompt_form import split_form
from outlast.models.chat.template import MARKER, QUESTION, ChatTemplate, as_parts, map_templates, with_defaults
from outlast.models.hub.origins import KEY, origin_of

GENERATION_CONFIG = "generation_config.json"

# Plain words and the model's own EOS: a base model has no token here that it never saw.
DEFAULT_TEMPLATE = r"""
{%- if tools %}
    {{- '### Tools:\n' }}
    {%- for tool in tools %}{{ tool | tojson }}{{ '\n' }}{% endfor %}
    {{- '\n' }}
{%- endif %}
{%- for message in messages %}
    {{- '### ' + message.role | capitalize + ':\n' + (message.content or '') }}
    {%- for call in message.tool_calls or [] %}
        {{- '\n' if message.content or not loop.first else '' }}
        {{- '<tool_call>' + {'name': call.function.name, 'arguments': call.function.arguments} | tojson }}
        {{- '</tool_call>' }}
    {%- endfor %}
    {{- eos_token if message.role == 'assistant' else '\n\n' }}
{%- endfor %}
{%- if add_generation_prompt %}{{ '### Assistant:\n' }}{% endif %}"""

JOIN_TEMPLATE = r"""
{%- for message in messages %}
    {{- (message.content or '') + (eos_token if message.role == 'assistant' else '') }}
{%- endfor %}"""


def load_tokenizer(spec: ModelSpec) -> PreTrainedTokenizerBase:
    if spec.own_tokenizer:
        tokenizer = trained_tokenizer(spec.own_tokenizer.merges or "")
    else:
        tokenizer = _stored_tokenizer(spec.tokenizer_name, spec) if spec.tokenizer_name else bytes_tokenizer()
    # Not special, or answers would be shown and scored without them.
    if new := [token for token in spec.add_tokens if token not in tokenizer.get_added_vocab()]:
        tokenizer.add_tokens([tokenizers.AddedToken(token, normalized=False) for token in new])
    if tokenizer.chat_template and (spec.trains or spec.formats_rows):
        # The model may be an export, whose template would put its old form around this job's prompts.
        tokenizer.chat_template = map_templates(tokenizer.chat_template, lambda source: split_form(source)[1])
    tokenizer.own_chat_template, tokenizer.model_stops = tokenizer.chat_template, _model_stops(spec, tokenizer)
    if spec.chat_template == "none":
        tokenizer.chat_template = _opening(tokenizer) + JOIN_TEMPLATE
    elif spec.chat_template:
        tokenizer.chat_template = _template_file(Path(spec.chat_template), tokenizer)
    elif not tokenizer.chat_template:
        tokenizer.chat_template = default_template(tokenizer)
    if spec.system or spec.template_kwargs:
        _set_defaults(tokenizer, spec)
    return tokenizer


def default_template(tokenizer: PreTrainedTokenizerBase) -> str:
    return _opening(tokenizer) + DEFAULT_TEMPLATE


def _opening(tokenizer: PreTrainedTokenizerBase) -> str:
    return "{{- bos_token }}" if opening_tokens(tokenizer) and tokenizer.bos_token else ""


def _set_defaults(tokenizer: PreTrainedTokenizerBase, spec: ModelSpec) -> None:
    template, own = ChatTemplate(tokenizer), tokenizer.chat_template
    asked = [{"role": "system", "content": MARKER}, QUESTION]
    if spec.system and MARKER not in template.attempt(asked, prompt=True):
        fix = "Put its text into the prompts with data.format, or set data.chat_template to one that has."
        raise InputError(f"data.system cannot be used: the chat template has no system turn. {fix}", "data.system")
    defaults = as_parts(spec.system) if spec.system and template.takes_parts else spec.system, spec.template_kwargs
    tokenizer.chat_template = map_templates(own, lambda source: with_defaults(source, *defaults))


def tokenizer_folder(spec: ModelSpec) -> Path | None:
    if not (name := spec.tokenizer_name):
        return None
    named, key = (spec if name == spec.pretrained else spec.about(name)), "model.tokenizer" if spec.tokenizer else KEY
    return origin_of(named, key=key).holding("tokenizer_config.json")


def _stored_tokenizer(name: str, spec: ModelSpec) -> PreTrainedTokenizerBase:
    key = "model.tokenizer" if spec.tokenizer else "model.pretrained"
    folder = tokenizer_folder(spec)
    fix = "Set model.tokenizer to a hub name, a folder with a tokenizer.json, or bytes."
    try:
        tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=spec.trust_remote_code)
    except Exception as error:  # tokenizers raises a bare Exception for a damaged file
        cause = str(error).partition("\n")[0]
        raise InputError(f"{key}: no tokenizer loads from {name} ({cause}). {fix}", key) from None
    # With no tokenizer files, transformers builds an empty tokenizer of the model's type.
    if not tokenizer.is_fast or len(tokenizer) <= len(tokenizer.added_tokens_decoder) + 1:
        raise InputError(f"{key}: {name} has no tokenizer that the tokenizers library can run. {fix}", key)
    if tokenizer.eos_token is None:
        raise InputError(f"{key}: the tokenizer of {name} has no eos_token. Name one in tokenizer_config.json.", key)
    if tokenizer.pad_token is None:
        tokenizer.pad_token = tokenizer.eos_token
    return tokenizer


def _model_stops(spec: ModelSpec, tokenizer: PreTrainedTokenizerBase) -> list[str]:
    """Those of the model's generation config. With another tokenizer than its own, they may be ordinary text."""
    ids = generation_settings(spec).get("eos_token_id")
    added = tokenizer.added_tokens_decoder
    return [added[token].content for token in as_list(ids) if token in added]


def generation_settings(spec: ModelSpec) -> dict[str, Any]:
    if not spec.pretrained:
        return {}
    file = origin_of(spec).holding(GENERATION_CONFIG) / GENERATION_CONFIG
    try:
        return dict(json.loads(file.read_bytes())) if file.exists() else {}
    except (ValueError, TypeError) as error:
        raise InputError(f"{file} is not a JSON object ({error}). Mend it, or remove it.", "model.pretrained") from None


def _template_file(path: Path, tokenizer: PreTrainedTokenizerBase) -> str:
    key = "data.chat_template"
    try:
        template = read_text(path).replace("\r\n", "\n")
        tokenizer.chat_template = template
        turn = {"role": "user", "content": as_parts(MARKER) if ChatTemplate(tokenizer).takes_parts else MARKER}
        text = tokenizer.apply_chat_template([turn], tokenize=False)
    except InputError as error:
        raise InputError(str(error), key) from None
    except jinja2.TemplateSyntaxError as error:
        raise InputError(f"{path}:{error.lineno}: {error.message} Fix the template's Jinja.", key) from None
    except Exception as error:  # a template is a program, and can raise anything
        raise InputError(f"{path}: the template fails on a single user turn: {error}", key) from None
    if MARKER not in text:
        raise InputError(f"{path}: the template prints no message. It must loop over `messages`.", key)
    return template


def template_source(spec: ModelSpec, tokenizer: PreTrainedTokenizerBase) -> str:
    """Where the chat template came from, in words."""
    if spec.chat_template:
        return "none: text is joined as written" if spec.chat_template == "none" else spec.chat_template
    return "the tokenizer's own" if tokenizer.own_chat_template else "outlast's default, as the tokenizer has none"


def opening_tokens(tokenizer: PreTrainedTokenizerBase) -> list[int]:
    """What the tokenizer puts before plain text: its BOS, or nothing."""
    marked, plain = tokenizer.encode("a"), tokenizer.encode("a", add_special_tokens=False)
    return list(marked[: marked.index(plain[0])]) if plain else []
