"""Added tokens that transformers finds by rules of their own, where llama.cpp looks only for their text."""

import re
from collections.abc import Callable
from itertools import islice

from outlast.data.training_data import training_sources
from outlast.exports.tensors import Source

_ROWS_SEARCHED = 50_000
_SURROUNDINGS = ("a {} b", "a{}b", "a\n{}\nb")


def missplit_token(source: Source, markers: set[str], is_missplit: Callable[[str], bool], strips: bool) -> str | None:
    """One that the model may be given, and around which llama.cpp would split text otherwise.

    `markers` are the template's, whose surroundings are known. `strips` says that llama.cpp drops the spaces after all.
    """
    tokens = source.tokenizer.added_tokens_decoder.values()
    suspects = [it for it in tokens if it.lstrip or it.single_word or it.rstrip != strips]
    faulty = [
        token
        for token in suspects
        if token.content not in markers and any(is_missplit(text.format(token.content)) for text in _SURROUNDINGS)
    ]
    # Tokenizers keep many special tokens in reserve, such as <mask>, and those matter only if the job uses them.
    reserved = {token.content for token in faulty if token.special or re.fullmatch(r"<\|.+\|>", token.content)}
    ordinary = [token.content for token in faulty if token.content not in reserved]
    return ordinary[0] if ordinary else _first_used(source, reserved)


def _first_used(source: Source, tokens: set[str]) -> str | None:
    if not tokens:
        return None
    pattern = re.compile("|".join(map(re.escape, sorted(tokens))))
    if found := pattern.search(" ".join([source.spec.system or "", *source.spec.add_tokens])):
        return found[0]
    for rows in training_sources(source.data) if source.data else ():
        for entry in islice(rows.entries(need_answer=False), _ROWS_SEARCHED):
            if found := pattern.search(str(entry.meaning)):
                return found[0]
    return None
