"""Our own tokenizers: one of plain bytes, and a byte-level BPE that is trained for a run."""

import json
from collections.abc import Iterable
from typing import Any

import numpy as np
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import PreTrainedTokenizerBase, PreTrainedTokenizerFast
from transformers.convert_slow_tokenizer import bytes_to_unicode

from outlast.errors import InputError

END_OF_TEXT = "<|endoftext|>"
_SPECIAL = [END_OF_TEXT, "<|im_start|>", "<|im_end|>"]
_BYTES = [char for _, char in sorted(bytes_to_unicode().items())]
# Qwen2's way to split, which llama.cpp knows by name. Each digit stands alone.
_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_LONGEST_TOKEN = 32

_CHATML = r"""
{%- if tools %}
    {{- '<|im_start|>tools' }}
    {%- for tool in tools %}{{ '\n' }}{{ tool | tojson }}{% endfor %}
    {{- '<|im_end|>\n' }}
{%- endif %}
{%- for message in messages %}
    {{- '<|im_start|>' + message.role + '\n' + (message.content or '') }}
    {%- for call in message.tool_calls or [] %}
        {{- '\n' if message.content or not loop.first else '' }}
        {{- '<tool_call>' + {'name': call.function.name, 'arguments': call.function.arguments} | tojson }}
        {{- '</tool_call>' }}
    {%- endfor %}
    {{- '<|im_end|>\n' }}
{%- endfor %}
{%- if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}{% endif %}"""


def bytes_tokenizer() -> PreTrainedTokenizerBase:
    """Token n is byte n of the UTF-8 text, and token 256 ends a document or a turn."""
    backend = Tokenizer(models.BPE({char: byte for byte, char in enumerate(_BYTES)}, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    return _wrapped(backend)


def trained_tokenizer(merges: str) -> PreTrainedTokenizerBase:
    """The bytes, then what `merges` makes of them, then the special tokens."""
    ids, tokens, numbers, pairs = {it: n for n, it in enumerate(_BYTES)}, list(_BYTES), map(int, merges.split()), []
    try:
        for left, right in zip(numbers, numbers, strict=True):
            pairs.append((tokens[left], tokens[right]))
            if ids.setdefault(joined := "".join(pairs[-1]), len(ids)) == len(tokens):
                tokens.append(joined)
    except (IndexError, ValueError):
        raise InputError("model.tokenizer.merges is not a run's own. Remove it.", "model.tokenizer.merges") from None
    backend = _splitting(models.BPE(ids, pairs))
    backend.add_special_tokens(_SPECIAL)
    return _wrapped(backend, chat_template=_CHATML)


def train_merges(texts: Iterable[str], vocab_size: int) -> str:
    backend, size = _splitting(models.BPE()), vocab_size - len(_SPECIAL)
    trainer = trainers.BpeTrainer(
        vocab_size=size, min_frequency=2, show_progress=False, initial_alphabet=_BYTES, max_token_length=_LONGEST_TOKEN
    )
    backend.train_from_iterator(texts, trainer)
    ids, numbers = {it: n for n, it in enumerate(_BYTES)}, []
    for left, right in json.loads(backend.to_str())["model"]["merges"]:
        numbers += [ids[left], ids[right]]
        ids.setdefault(left + right, len(ids))
    return " ".join(map(str, numbers))


def token_bytes(tokenizer: PreTrainedTokenizerBase) -> np.ndarray:
    """How many bytes of text each token stands for. A special token stands for none."""
    is_byte_level = "ByteLevel" in repr(tokenizer.backend_tokenizer.decoder)
    vocabulary = tokenizer.get_vocab()
    sizes = np.zeros(max(vocabulary.values()) + 1, np.int64)
    for token, number in vocabulary.items():
        is_byte = len(token) == 6 and token.startswith("<0x")
        sizes[number] = len(token) if is_byte_level else 1 if is_byte else len(token.replace("▁", " ").encode())
    for number, added in tokenizer.added_tokens_decoder.items():
        sizes[number] = 0 if added.special else len(added.content.encode())
    return sizes


def _splitting(model: Any) -> Tokenizer:
    backend, as_bytes = Tokenizer(model), pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.Split(Regex(_WORDS), "isolated"), as_bytes])
    return backend


def _wrapped(backend: Tokenizer, **settings: Any) -> PreTrainedTokenizerBase:
    backend.decoder = decoders.ByteLevel()
    return PreTrainedTokenizerFast(
        tokenizer_object=backend,
        eos_token=END_OF_TEXT,
        pad_token=END_OF_TEXT,
        clean_up_tokenization_spaces=False,
        model_input_names=["input_ids", "attention_mask"],
        **settings,
    )
