"""Small tokenizers, trained on the licence to each family's scheme."""

import json
from functools import cache
from pathlib import Path

import transformers
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors, trainers

from support.templates import FOLDER

_TEXT = (
    Path(__file__).parents[2] / "LICENSE"
).read_text() + "héllo naïve café 12345 2024 def f(x):\n\n    return " * 30
_SPACES = r"|\s*[\r\n]+|\s+(?!\S)|\s+"
LLAMA_3 = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*" + _SPACES
TEKKEN = (
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+|[^\r\n\p{L}\p{N}]?"
    r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*" + _SPACES
)


_MISTRAL = (
    "{{ bos_token }}{% for turn in messages %}"
    "{{ '[INST] ' + turn.content + ' [/INST]' if turn.role == 'user' else turn.content + eos_token }}{% endfor %}"
)


@cache
def _trained(is_bytes):
    """Across words, so that a wrong split shows."""
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(False, use_regex=False) if is_bytes else pre_tokenizers.Metaspace()
    alphabet = pre_tokenizers.ByteLevel.alphabet() if is_bytes else []
    trainer = trainers.BpeTrainer(vocab_size=700, initial_alphabet=alphabet, show_progress=False, max_token_length=6)
    backend.train_from_iterator(_TEXT.splitlines(keepends=True), trainer)
    model = json.loads(backend.to_str())["model"]
    return model["vocab"], [tuple(pair) for pair in model["merges"]]


def byte_level(pattern, template, special, bos=None, whole_words=False, normalizer=None):
    backend = Tokenizer(models.BPE(*_trained(True), ignore_merges=whole_words))
    split = pre_tokenizers.Split(Regex(pattern), "isolated") if pattern else pre_tokenizers.Digits(True)
    backend.pre_tokenizer = pre_tokenizers.Sequence([split, pre_tokenizers.ByteLevel(False, use_regex=not pattern)])
    backend.decoder, backend.normalizer = decoders.ByteLevel(), normalizer
    backend.add_special_tokens(special)
    if bos:
        backend.post_processor = processors.TemplateProcessing(f"{bos} $A", None, [(bos, backend.token_to_id(bos))])
    fast = transformers.PreTrainedTokenizerFast(tokenizer_object=backend, bos_token=bos, eos_token=special[0])
    return _with(fast, template)


def _pieces(special):
    """As SentencePiece's are converted: every two tokens that make a third are a merge."""
    words = sorted(trained := _trained(False)[0], key=trained.get)
    tokens = [*special, *(f"<0x{byte:02X}>" for byte in range(256)), *words]
    merges = [(it[:at], it[at:]) for it in words for at in range(1, len(it)) if {it[:at], it[at:]} <= trained.keys()]
    return {"vocab": {token: number for number, token in enumerate(tokens)}, "merges": merges}


def _with(tokenizer, template, special=(), ordinary=()):
    tokenizer.add_tokens(list(special), special_tokens=True)
    tokenizer.add_tokens(list(ordinary))
    tokenizer.chat_template = (FOLDER / f"{template}.jinja").read_text()
    return tokenizer


def llama_3():
    special = ["<|eot_id|>", "<|begin_of_text|>", "<|start_header_id|>", "<|end_header_id|>"]
    return byte_level(LLAMA_3, "llama3", special, special[1], whole_words=True)


def tekken():
    return byte_level(TEKKEN, "mistral_v3", ["</s>", "<s>", "[INST]", "[/INST]"], "<s>", whole_words=True)


def smollm():
    return byte_level(None, "smollm2", ["<|im_end|>", "<|im_start|>"])


def qwen(template="qwen3"):
    vocabulary, merges = _trained(True)
    tokenizer = transformers.Qwen2Tokenizer(vocab=dict(vocabulary), merges=merges)
    return _with(tokenizer, template, ["<|im_start|>", "<|im_end|>"], ["<think>", "</think>", "<tool_call>"])


def mistral():
    tokenizer = transformers.LlamaTokenizer(**_pieces(["<unk>", "<s>", "</s>"]), legacy=True, add_bos_token=True)
    tokenizer.chat_template = _MISTRAL
    return tokenizer


def phi_3():
    tokenizer = transformers.LlamaTokenizer(**_pieces(["<unk>", "<s>", "</s>"]), eos_token="<|endoftext|>", legacy=True)
    roles = [AddedToken(f"<|{it}|>", rstrip=True, special=True) for it in ("user", "assistant", "system", "end")]
    return _with(tokenizer, "phi3", roles)


def llama_2():
    """Only the first text gets a space before it."""
    tokenizer = transformers.LlamaTokenizer(**_pieces(["<unk>", "<s>", "</s>"]), legacy=False, add_bos_token=True)
    return _with(tokenizer, "mistral")


def gemma():
    """Its runs of spaces are added tokens, and merges too."""
    pieces = _pieces(["<pad>", "<eos>", "<bos>", "<unk>", "<mask>"])
    runs = ["▁" * size for size in (2, 3, 4)]
    for run in runs:
        pieces["vocab"].setdefault(run, len(pieces["vocab"]))
    pieces["merges"] += [(run[:at], run[at:]) for run in runs for at in range(1, len(run))]
    tokenizer = transformers.GemmaTokenizer(**pieces, add_bos_token=True)
    ordinary = ["\n\n", "<table>", *(AddedToken(run, normalized=False) for run in runs)]
    return _with(tokenizer, "gemma3", ["<start_of_turn>", "<end_of_turn>"], ordinary)


def phi_4():
    """Its markers swallow the spaces around them, and so does a token that it keeps in reserve."""
    names = ("im_end", "im_start", "im_sep", "dummy_1")
    special = [AddedToken(f"<|{name}|>", lstrip=True, rstrip=True, special=True) for name in names]
    return byte_level(LLAMA_3, "phi4", special)


def lowercase():
    return byte_level(LLAMA_3, "smollm2", ["<|im_end|>", "<|im_start|>"], normalizer=normalizers.Lowercase())
