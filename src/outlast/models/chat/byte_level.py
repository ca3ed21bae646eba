"""Our own tokenizers: one of plain bytes, and a byte-level BPE that is trained for a run."""

import json
from collections.abc import Iterable

import numpy as np
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import PreTrainedTokenizerBase, PreTrainedTokenizerFast
from transformers.convert_slow_tokenizer import bytes_to_unicode

from outlast.errors import InputError

END_OF_TEXT = "<|endoftext|>"
_SPECIAL_TOKENS = [END_OF_TEXT, "<|im_start|>", "<|im_end|>"]
# The character that stands for each byte, in the vocabulary of a byte-level tokenizer.
_BYTE_CHARS = [char for _, char in sorted(bytes_to_unicode().items())]
# Qwen2's way to split text into words, which llama.cpp knows by name. Each digit stands alone.
_WORD_PATTERN = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_MAX_TOKEN_BYTES = 32

_CHATML_TEMPLATE = r"""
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
    """Return the tokenizer in which token n is byte n of the UTF-8 text, and token 256 ends a document or a turn."""
    backend = Tokenizer(models.BPE(_byte_vocabulary(), []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    return _for_transformers(backend)


def trained_tokenizer(merges: str) -> PreTrainedTokenizerBase:
    """Build a run's own tokenizer from the result of `train_merges`.

    Its vocabulary is the 256 bytes, then the tokens that the merges make, then the special tokens.
    """
    vocabulary = _byte_vocabulary()
    tokens = list(_BYTE_CHARS)
    pairs = []
    try:
        ids = [int(number) for number in merges.split()]
        for left, right in zip(ids[::2], ids[1::2], strict=True):
            pairs.append((tokens[left], tokens[right]))
            merged = tokens[left] + tokens[right]
            if merged not in vocabulary:
                vocabulary[merged] = len(tokens)
                tokens.append(merged)
    except (IndexError, ValueError):
        raise InputError("model.tokenizer.merges is not a run's own. Remove it.", "model.tokenizer.merges") from None
    backend = _word_splitting_tokenizer(models.BPE(vocabulary, pairs))
    backend.add_special_tokens(_SPECIAL_TOKENS)
    return _for_transformers(backend, chat_template=_CHATML_TEMPLATE)


def train_merges(texts: Iterable[str], vocab_size: int) -> str:
    """Train a byte-level BPE on `texts`. Return its merges in order, as pairs of token ids with spaces between."""
    backend = _word_splitting_tokenizer(models.BPE())
    trainer = trainers.BpeTrainer(
        vocab_size=vocab_size - len(_SPECIAL_TOKENS),
        min_frequency=2,
        show_progress=False,
        initial_alphabet=_BYTE_CHARS,
        max_token_length=_MAX_TOKEN_BYTES,
    )
    backend.train_from_iterator(texts, trainer)
    vocabulary = _byte_vocabulary()
    ids = []
    for left, right in json.loads(backend.to_str())["model"]["merges"]:
        ids += [vocabulary[left], vocabulary[right]]
        vocabulary.setdefault(left + right, len(vocabulary))
    return " ".join(map(str, ids))


def token_bytes(tokenizer: PreTrainedTokenizerBase) -> np.ndarray:
    """Return, for each token id of any tokenizer, how many bytes of text it stands for. A special token has none."""
    is_byte_level = "ByteLevel" in repr(tokenizer.backend_tokenizer.decoder)
    vocabulary = tokenizer.get_vocab()
    sizes = np.zeros(max(vocabulary.values()) + 1, np.int64)
    for token, token_id in vocabulary.items():
        if is_byte_level:
            sizes[token_id] = len(token)
        elif len(token) == 6 and token.startswith("<0x"):  # SentencePiece's token for one byte, such as <0x0A>
            sizes[token_id] = 1
        else:
            sizes[token_id] = len(token.replace("▁", " ").encode())
    for token_id, added in tokenizer.added_tokens_decoder.items():
        sizes[token_id] = 0 if added.special else len(added.content.encode())
    return sizes


def _byte_vocabulary() -> dict[str, int]:
    return {char: byte for byte, char in enumerate(_BYTE_CHARS)}


def _word_splitting_tokenizer(model: models.Model) -> Tokenizer:
    """Return a tokenizer that splits text into words, and gives the bytes of each word to `model`."""
    backend = Tokenizer(model)
    into_words = pre_tokenizers.Split(Regex(_WORD_PATTERN), "isolated")
    into_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.pre_tokenizer = pre_tokenizers.Sequence([into_words, into_bytes])
    return backend


def _for_transformers(backend: Tokenizer, **settings: str) -> PreTrainedTokenizerBase:
    """Give a byte-level tokenizer its decoder and its EOS token, and wrap it in transformers' class."""
    backend.decoder = decoders.ByteLevel()
    return PreTrainedTokenizerFast(
        tokenizer_object=backend,
        eos_token=END_OF_TEXT,
        pad_token=END_OF_TEXT,
        clean_up_tokenization_spaces=False,
        model_input_names=["input_ids", "attention_mask"],
        **settings,
    )
