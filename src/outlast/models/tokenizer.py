"""The job's tokenizer, carrying the chat template that training uses."""

import os
import re
from pathlib import Path

import jinja2
import tokenizers
from transformers import AutoTokenizer, PreTrainedTokenizerBase, PreTrainedTokenizerFast
from transformers.convert_slow_tokenizer import bytes_to_unicode

from outlast.errors import InputError
from outlast.job.resolved import ModelSpec
from outlast.job.yaml_files import read_text
from outlast.models.hub import model_folder

END_OF_TEXT = "<|endoftext|>"
MARKER = "Zq7marker7qZ"  # stands in for a turn's text; no template escapes, trims or splits it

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
    name = spec.tokenizer or spec.pretrained or "bytes"
    tokenizer = bytes_tokenizer() if name == "bytes" else _stored_tokenizer(name, spec)
    tokenizer.own_chat_template = tokenizer.chat_template
    start = "{{- bos_token }}" if opening_tokens(tokenizer) and tokenizer.bos_token else ""
    if spec.chat_template == "none":
        tokenizer.chat_template = start + JOIN_TEMPLATE
    elif spec.chat_template:
        tokenizer.chat_template = _template_file(Path(spec.chat_template), tokenizer)
    elif not tokenizer.chat_template:
        tokenizer.chat_template = start + DEFAULT_TEMPLATE
    return tokenizer


def bytes_tokenizer() -> PreTrainedTokenizerBase:
    """Token n is byte n of the UTF-8 text, and token 256 ends a document or a turn."""
    backend = tokenizers.Tokenizer(tokenizers.models.BPE({char: byte for byte, char in bytes_to_unicode().items()}, []))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    return PreTrainedTokenizerFast(
        tokenizer_object=backend,
        eos_token=END_OF_TEXT,
        pad_token=END_OF_TEXT,
        clean_up_tokenization_spaces=False,
        model_input_names=["input_ids", "attention_mask"],
    )


def _stored_tokenizer(name: str, spec: ModelSpec) -> PreTrainedTokenizerBase:
    key = "model.tokenizer" if spec.tokenizer else "model.pretrained"
    folder, _ = model_folder(name, spec.revision if name == spec.pretrained else None, weights=False, key=key)
    fix = "Set model.tokenizer to a hub name, a folder with a tokenizer.json, or bytes."
    try:
        tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=spec.trust_remote_code)
    except Exception as error:  # tokenizers raises a bare Exception for a damaged file
        raise InputError(f"{key}: no tokenizer loads from {name} ({str(error).splitlines()[0]}). {fix}", key) from None
    # With no tokenizer files, transformers builds an empty tokenizer of the model's type.
    if not tokenizer.is_fast or len(tokenizer) <= len(tokenizer.added_tokens_decoder) + 1:
        raise InputError(f"{key}: {name} has no tokenizer that the tokenizers library can run. {fix}", key)
    if tokenizer.eos_token is None:
        raise InputError(f"{key}: the tokenizer of {name} has no eos_token. Name one in tokenizer_config.json.", key)
    if tokenizer.pad_token is None:
        tokenizer.pad_token = tokenizer.eos_token
    return tokenizer


def _template_file(path: Path, tokenizer: PreTrainedTokenizerBase) -> str:
    key = "data.chat_template"
    try:
        template = read_text(path).replace("\r\n", "\n")
        turn = {"role": "user", "content": MARKER}
        text = tokenizer.apply_chat_template([turn], chat_template=template, tokenize=False)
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


def added_token_pattern(tokenizer: PreTrainedTokenizerBase) -> re.Pattern[str]:
    texts = [token.content for token in tokenizer.added_tokens_decoder.values() if token.content.strip()]
    return re.compile("|".join(map(re.escape, sorted({*texts, tokenizer.eos_token}, key=len, reverse=True))))


def turn_endings(tokenizer: PreTrainedTokenizerBase) -> tuple[str, str]:
    """How the template ends the last assistant turn, and an earlier one: a token, or else plain text or nothing."""
    question, answer = {"role": "user", "content": "a"}, {"role": "assistant", "content": MARKER}
    try:
        last, earlier = (
            tokenizer.apply_chat_template(turns, tokenize=False).rpartition(MARKER)[2]
            for turns in ([question, answer], [question, answer, question, {**answer, "content": "b"}])
        )
    except Exception:  # no template, or one that refuses these turns; real rows will say why
        return tokenizer.eos_token, tokenizer.eos_token
    if tokenizer.eos_token in os.path.commonprefix([last, earlier]):  # noqa: RUF071 (these are not paths)
        return tokenizer.eos_token, tokenizer.eos_token
    added = added_token_pattern(tokenizer)
    final = token[0] if (token := added.search(last)) else last.strip()
    return final, token[0] if (token := added.match(earlier.lstrip())) else final


def stop_token_ids(tokenizer: PreTrainedTokenizerBase) -> list[int]:
    """The tokens at which generation ends: the end of a turn first, then EOS."""
    added = tokenizer.get_added_vocab()
    ids = [added[ending] for ending in turn_endings(tokenizer) if ending in added]
    return list(dict.fromkeys([*ids, tokenizer.eos_token_id]))
