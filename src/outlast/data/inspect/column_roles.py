"""What a column's name and cells suggest that it is for, in a table of no known dataset format."""

import re

from outlast.data.formats.catalog import (
    ANSWER_NAMES,
    BETTER_ANSWER_NAME,
    CLASS_NAMES,
    METADATA_NAME,
    SHARED_FIELDS,
    WORSE_ANSWER_NAME,
    field_of,
    is_part_of_prompt,
    normalized_name,
    why_unsupported,
)
from outlast.data.formats.verdict_words import is_verdict_name, may_be_verdict
from outlast.data.inspect.survey import ColumnStats, ColumnTable

LIKELY_ANSWER_NAMES = (
    *ANSWER_NAMES,
    *CLASS_NAMES,
    *("answers", "solution", "translation", "ground_truth", "json", "entities"),
)
"""The names that mark a column as the answer, with the likeliest first."""
REJECTED_FIELDS = ("rejected", "rejected_response", "non_preferred_output")
CHOSEN_FIELDS = ("chosen", "preferred_output")

# Also an empty name, and a name with braces, which no pattern of data.format could hold.
_ID_OR_DATE = re.compile(r"(|.*_)(idx|index|uuid|url|date|time|timestamp)|id|unnamed:_\d+||.*[{}].*")
_CLASS_NUMBER = re.compile(r"(class|label|category|intent|answer)_(id|idx|index)")
# A model that is given these in training would need them in use, where there are none.
_ABOUT_THE_ANSWER = re.compile(r".*(chosen|rejected).*|reasoning(_content)?|thinking|rationale|explanation|cot")
# Matched against a name without its underscores.
_INPUT_NAME = re.compile(
    r"(user|customer|ticket|e?mail|review|article|product|issue|post|question|input|source)?"
    r"(prompt|instruction|question|query|problem|input|context|passage|paragraph|document|article|knowledge|schema|"
    r"subject|title|headline|body|text|content|description|message|sentence|premise|hypothesis|claim|evidence)s?[12ab]?"
)


def has_input_name(name: str, table: ColumnTable) -> bool:
    """Return whether a column's name is a usual one for what a model is given, such as `question` or `review_text`."""
    return is_part_of_prompt(name, table) or bool(_INPUT_NAME.fullmatch(normalized_name(name).replace("_", "")))


def is_id_or_date(name: str) -> bool:
    """Return whether a column's name marks it as an index, a URL or a time, or is not usable in a job at all."""
    return bool(_ID_OR_DATE.fullmatch(normalized_name(name)))


def is_metadata(name: str) -> bool:
    """Return whether a column is named like a corpus's notes on its text. The number of a class is not among those."""
    normalized = normalized_name(name)
    return bool(METADATA_NAME.fullmatch(normalized)) and not _CLASS_NUMBER.fullmatch(normalized)


def is_bookkeeping(name: str, stats: ColumnStats) -> bool:
    """Return whether a column can be neither in the prompt nor the answer.

    Such a column is an id or a verdict, explains the answer, or is read under its own name, as `system` is.
    """
    normalized = normalized_name(name)
    field = field_of(name)
    if normalized in LIKELY_ANSWER_NAMES or _CLASS_NUMBER.fullmatch(normalized):
        return False
    if is_id_or_date(name) or normalized.endswith("_id") or _ABOUT_THE_ANSWER.fullmatch(normalized):
        return True
    if why_unsupported(field) or field in SHARED_FIELDS or (field == "history" and not stats.are_scalars):
        return True
    return is_verdict_name(name) or (may_be_verdict(name) and stats.are_verdicts)


def is_worse_answer(name: str, stats: ColumnStats) -> bool:
    """Return whether a column holds a rejected answer. One named `wrong` with true and false in it is a verdict."""
    has_loose_name = bool(WORSE_ANSWER_NAME.fullmatch(normalized_name(name)))
    return field_of(name) in REJECTED_FIELDS or (has_loose_name and not stats.are_verdicts)


def is_better_answer(name: str, stats: ColumnStats) -> bool:
    """Return whether a column holds a chosen answer. One named `correct` with true and false in it is a verdict."""
    has_loose_name = bool(BETTER_ANSWER_NAME.fullmatch(normalized_name(name)))
    return field_of(name) in CHOSEN_FIELDS or (has_loose_name and not stats.are_verdicts)


def may_be_in_prompt(name: str, stats: ColumnStats) -> bool:
    return not (is_bookkeeping(name, stats) or is_worse_answer(name, stats) or is_better_answer(name, stats))


def may_be_prompt_or_answer(name: str, stats: ColumnStats, row_count: int) -> bool:
    """Return whether a column could be the answer or the whole prompt: it is readable, and most rows fill it."""
    normalized = normalized_name(name)
    if is_bookkeeping(name, stats):
        return False
    if normalized in LIKELY_ANSWER_NAMES:
        return True
    holds_data = stats.are_structured and not METADATA_NAME.fullmatch(normalized)
    is_readable = stats.are_scalars or stats.are_turns or holds_data
    return is_readable and (stats.count > row_count / 2 or field_of(name) in ("input", "context"))
