"""Finding added tokens around which llama.cpp would split text differently from transformers.

transformers lets an added token swallow the spaces beside it (`lstrip`, `rstrip`) or match only as a whole word
(`single_word`). llama.cpp looks only for the token's text.
"""

import re
from collections.abc import Callable
from itertools import islice

from tokenizers import AddedToken

from outlast.data.sampling.training_data import training_sources
from outlast.exports.source import ExportSource

_ROWS_SEARCHED = 50_000
_TRIAL_SURROUNDINGS = ("a {} b", "a{}b", "a\n{}\nb")


def find_missplit_token(
    source: ExportSource, turn_markers: set[str], is_missplit: Callable[[str], bool], strips_after_tokens: bool
) -> str | None:
    """Return an added token that the model may be given and that llama.cpp would handle differently, or None.

    `is_missplit(text)` says whether llama.cpp tokenizes a text differently. Turn markers are passed over, since the
    chat template fixes what surrounds them. `strips_after_tokens` says that llama.cpp treats every token as `rstrip`.
    """
    reserved = set()
    for token in source.tokenizer.added_tokens_decoder.values():
        has_other_rules = token.lstrip or token.single_word or token.rstrip != strips_after_tokens
        if not has_other_rules or token.content in turn_markers:
            continue
        if not any(is_missplit(text.format(token.content)) for text in _TRIAL_SURROUNDINGS):
            continue
        if not _is_reserved(token):
            return str(token.content)
        reserved.add(token.content)
    return _first_token_in_use(source, reserved)


def _is_reserved(token: AddedToken) -> bool:
    """Return whether a token is a special one, like `<mask>`, that matters only if the job happens to use it."""
    return bool(token.special or re.fullmatch(r"<\|.+\|>", token.content))


def _first_token_in_use(source: ExportSource, tokens: set[str]) -> str | None:
    """Return the first of these tokens found in the job's system prompt, new tokens or training rows, or None."""
    if not tokens:
        return None
    pattern = re.compile("|".join(map(re.escape, sorted(tokens))))
    if found := pattern.search(" ".join([source.spec.system or "", *source.spec.add_tokens])):
        return found[0]
    if not source.data:
        return None
    for data_source in training_sources(source.data):
        for entry in islice(data_source.entries(need_answer=False), _ROWS_SEARCHED):
            if found := pattern.search(str(entry.parsed)):
                return found[0]
    return None
