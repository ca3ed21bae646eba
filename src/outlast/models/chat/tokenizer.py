"""Loading a job's tokenizer, and giving it the chat template that the job trains and generates with."""

import json
from pathlib import Path

import jinja2
import tokenizers
from transformers import AutoTokenizer, PreTrainedTokenizerBase

from outlast.errors import InputError
from outlast.job.resolved import ModelSpec
from outlast.job.settings.section import as_list
from outlast.job.yaml_files import read_text
from outlast.models.chat.byte_level import bytes_tokenizer, trained_tokenizer
from outlast.models.chat.prompt_form import split_form
from outlast.models.chat.template import SAMPLE_QUESTION, SENTINEL, ChatTemplate, as_parts, map_templates, with_defaults
from outlast.models.hub.origins import PRETRAINED_KEY, origin_of
from outlast.storage.records import Json

GENERATION_CONFIG = "generation_config.json"

# For a tokenizer that has no chat template. It uses plain words and EOS, so a base model meets no unknown token.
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

# For `chat_template: none`, where the rows are already in a chat format.
JOIN_TEMPLATE = r"""
{%- for message in messages %}
    {{- (message.content or '') + (eos_token if message.role == 'assistant' else '') }}
{%- endfor %}"""


def load_tokenizer(spec: ModelSpec) -> PreTrainedTokenizerBase:
    """Load the job's tokenizer, with its added tokens, its chat template and that template's defaults.

    The result has two attributes of ours: `own_chat_template` is the template that it came with, if any, and
    `model_stops` lists the stop tokens in the model's generation config.
    """
    if spec.own_tokenizer:
        tokenizer = trained_tokenizer(spec.own_tokenizer.merges or "")
    elif spec.tokenizer_name:
        tokenizer = _stored_tokenizer(spec.tokenizer_name, spec)
    else:
        tokenizer = bytes_tokenizer()

    new_tokens = [token for token in spec.add_tokens if token not in tokenizer.get_added_vocab()]
    if new_tokens:
        # They are not special, or answers would be shown and scored without them.
        tokenizer.add_tokens([tokenizers.AddedToken(token, normalized=False) for token in new_tokens])
    if tokenizer.chat_template and (spec.trains or spec.formats_rows):
        # The model may be an export, whose template would put its old prompt form around this job's prompts.
        tokenizer.chat_template = map_templates(tokenizer.chat_template, lambda source: split_form(source)[1])
    tokenizer.own_chat_template = tokenizer.chat_template
    tokenizer.model_stops = _model_stops(spec, tokenizer)

    if spec.chat_template == "none":
        tokenizer.chat_template = _bos_jinja(tokenizer) + JOIN_TEMPLATE
    elif spec.chat_template:
        _set_template_from_file(tokenizer, Path(spec.chat_template))
    elif not tokenizer.chat_template:
        tokenizer.chat_template = default_template(tokenizer)
    if spec.system or spec.template_kwargs:
        _set_template_defaults(tokenizer, spec)
    return tokenizer


def default_template(tokenizer: PreTrainedTokenizerBase) -> str:
    """Return our own chat template for a tokenizer, beginning with BOS if the tokenizer begins a text with it."""
    return _bos_jinja(tokenizer) + DEFAULT_TEMPLATE


def opening_tokens(tokenizer: PreTrainedTokenizerBase) -> list[int]:
    """Return the tokens that a tokenizer puts before plain text: its BOS, or none."""
    with_special = tokenizer.encode("a")
    plain = tokenizer.encode("a", add_special_tokens=False)
    return list(with_special[: with_special.index(plain[0])]) if plain else []


def template_source(spec: ModelSpec, tokenizer: PreTrainedTokenizerBase) -> str:
    """Say in words where the job's chat template comes from."""
    if spec.chat_template:
        return "none: text is joined as written" if spec.chat_template == "none" else spec.chat_template
    return "the tokenizer's own" if tokenizer.own_chat_template else "outlast's default, as the tokenizer has none"


def tokenizer_folder(spec: ModelSpec) -> Path | None:
    """Return the local folder with the tokenizer's files, downloading them if need be. None for our own tokenizers."""
    name = spec.tokenizer_name
    if not name:
        return None
    model = spec if name == spec.pretrained else spec.for_other_model(name)
    return origin_of(model, key=_tokenizer_key(spec)).folder_with("tokenizer_config.json")


def generation_settings(spec: ModelSpec) -> Json:
    """Return the content of the pretrained model's `generation_config.json`, or an empty dict if there is none."""
    if not spec.pretrained:
        return {}
    file = origin_of(spec).folder_with(GENERATION_CONFIG) / GENERATION_CONFIG
    try:
        return dict(json.loads(file.read_bytes())) if file.exists() else {}
    except (ValueError, TypeError) as error:
        raise InputError(f"{file} is not a JSON object ({error}). Mend it, or remove it.", PRETRAINED_KEY) from None


def _tokenizer_key(spec: ModelSpec) -> str:
    """Return the job setting that decides the tokenizer, for errors."""
    return "model.tokenizer" if spec.tokenizer else PRETRAINED_KEY


def _stored_tokenizer(name: str, spec: ModelSpec) -> PreTrainedTokenizerBase:
    """Load the tokenizer of a folder or hub model. It must be a fast one with an EOS token, which pads by default."""
    key = _tokenizer_key(spec)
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
    """Return the stop tokens that the model's generation config names, where they are added tokens of `tokenizer`.

    Under another tokenizer than the model's own, those ids may be ordinary text.
    """
    stop_ids = as_list(generation_settings(spec).get("eos_token_id"))
    added_tokens = tokenizer.added_tokens_decoder
    return [added_tokens[token_id].content for token_id in stop_ids if token_id in added_tokens]


def _bos_jinja(tokenizer: PreTrainedTokenizerBase) -> str:
    """Return the Jinja that prints BOS, if the tokenizer puts BOS before plain text, and else an empty string."""
    return "{{- bos_token }}" if opening_tokens(tokenizer) and tokenizer.bos_token else ""


def _set_template_from_file(tokenizer: PreTrainedTokenizerBase, path: Path) -> None:
    """Give a tokenizer the chat template in a user's file. Raises `InputError` unless it renders a single question."""
    key = "data.chat_template"
    try:
        tokenizer.chat_template = read_text(path).replace("\r\n", "\n")
        content = as_parts(SENTINEL) if ChatTemplate(tokenizer).takes_parts else SENTINEL
        text = tokenizer.apply_chat_template([{"role": "user", "content": content}], tokenize=False)
    except InputError as error:
        raise InputError(str(error), key) from None
    except jinja2.TemplateSyntaxError as error:
        raise InputError(f"{path}:{error.lineno}: {error.message} Fix the template's Jinja.", key) from None
    except Exception as error:  # a template is a program, and can raise anything
        raise InputError(f"{path}: the template fails on a single user turn: {error}", key) from None
    if SENTINEL not in text:
        raise InputError(f"{path}: the template prints no message. It must loop over `messages`.", key)


def _set_template_defaults(tokenizer: PreTrainedTokenizerBase, spec: ModelSpec) -> None:
    """Write the job's `data.system` and `data.template_kwargs` into the tokenizer's chat template, as its defaults."""
    template = ChatTemplate(tokenizer)
    if spec.system and SENTINEL not in template.try_render(
        [{"role": "system", "content": SENTINEL}, SAMPLE_QUESTION], prompt=True
    ):
        fix = "Put its text into the prompts with data.format, or set data.chat_template to one that has."
        raise InputError(f"data.system cannot be used: the chat template has no system turn. {fix}", "data.system")
    system = as_parts(spec.system) if spec.system and template.takes_parts else spec.system
    tokenizer.chat_template = map_templates(
        tokenizer.chat_template, lambda source: with_defaults(source, system, spec.template_kwargs)
    )
