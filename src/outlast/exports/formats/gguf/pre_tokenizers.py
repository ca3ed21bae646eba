"""Matching a byte-level tokenizer's way of splitting text into words with one that llama.cpp knows by name."""

from typing import NamedTuple

from outlast.storage.records import Json

_CONTRACTIONS = "(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_WHITESPACE = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_WORD_PREFIX = r"[^\r\n\p{L}\p{N}]?"
_UPPER_CASE = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]"
_LOWER_CASE = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
# The pairs of `behavior` and `invert` under which a Split step makes each match of its pattern a word.
_MATCHES_ARE_WORDS = (("Isolated", False), ("Removed", True))


class UnknownPreTokenizer(Exception):
    """llama.cpp has no pre-tokenizer like this tokenizer's. The message says why."""


class _PreTokenizer(NamedTuple):
    steps: list[str]
    """For each step, its regex, or else the name of its type in the tokenizers library."""
    ignores_merges: bool
    """Whether a word that is in the vocabulary is taken whole, without running the merges."""


def _letter_run_pattern(digits: str) -> str:
    """Return the regex of GPT-4's family of tokenizers, in which a word is any run of letters."""
    return rf"{_CONTRACTIONS}|{_WORD_PREFIX}\p{{L}}+|{digits}| ?[^\s\p{{L}}\p{{N}}]+[\r\n]*|{_WHITESPACE}"


def _case_aware_pattern(word_suffix: str, digits: str) -> str:
    """Return the regex of GPT-4o's family of tokenizers, in which a capital after a small letter begins a new word."""
    ends_in_lower_case = f"{_WORD_PREFIX}{_UPPER_CASE}*{_LOWER_CASE}+{word_suffix}"
    begins_in_upper_case = f"{_WORD_PREFIX}{_UPPER_CASE}+{_LOWER_CASE}*{word_suffix}"
    return rf"{ends_in_lower_case}|{begins_in_upper_case}|{digits}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_WHITESPACE}"


_PRE_TOKENIZERS = {
    "gpt-2": _PreTokenizer(["ByteLevel"], ignores_merges=False),
    "smollm": _PreTokenizer(["Digits", "ByteLevel"], ignores_merges=False),
    "llama-bpe": _PreTokenizer([_letter_run_pattern(r"\p{N}{1,3}")], ignores_merges=True),
    "dbrx": _PreTokenizer([_letter_run_pattern(r"\p{N}{1,3}")], ignores_merges=False),
    "qwen2": _PreTokenizer([_letter_run_pattern(r"\p{N}")], ignores_merges=False),
    "tekken": _PreTokenizer([_case_aware_pattern("", r"\p{N}")], ignores_merges=True),
    "gpt-4o": _PreTokenizer([_case_aware_pattern(f"{_CONTRACTIONS}?", r"\p{N}{1,3}")], ignores_merges=False),
}


def pre_tokenizer_name(tokenizer_json: Json) -> str:
    """Return llama.cpp's name for the pre-tokenizer of a byte-level BPE tokenizer, or raise UnknownPreTokenizer."""
    model = tokenizer_json["model"]
    pre_tokenizer = tokenizer_json["pre_tokenizer"] or {}
    steps = pre_tokenizer.get("pretokenizers", [pre_tokenizer])
    splitting_steps = _splitting_steps(steps)
    if not any(step.get("type") == "ByteLevel" and not step["add_prefix_space"] for step in steps):
        raise UnknownPreTokenizer(
            "it is neither byte-level with no added space, nor SentencePiece with a token for each byte"
        )
    if not model["merges"]:
        return "gpt-2"  # every byte is a token, so it does not matter where words are split
    names = [name for name, known in _PRE_TOKENIZERS.items() if known.steps == splitting_steps]
    if not names:
        raise UnknownPreTokenizer("it has a pattern of its own for words")
    ignores_merges = model.get("ignore_merges", False)
    return next((name for name in names if _PRE_TOKENIZERS[name].ignores_merges == ignores_merges), names[0])


def _splitting_steps(steps: list[Json]) -> list[str | None]:
    """Describe the steps of a pre-tokenizer that split text, in the form of `_PreTokenizer.steps`."""
    descriptions = []
    for step in steps:
        step_type = step.get("type")
        if step_type == "Split" and (step["behavior"], step["invert"]) in _MATCHES_ARE_WORDS:
            regex = step["pattern"].get("Regex", "")
            descriptions.append(regex.replace("\r", r"\r").replace("\n", r"\n"))
        elif step_type == "ByteLevel" and not step["use_regex"]:
            continue  # this step only maps bytes to characters
        elif step.get("individual_digits", True):
            descriptions.append(step_type)
        else:
            descriptions.append("Digits, with whole numbers kept together")
    return descriptions
