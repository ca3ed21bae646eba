"""The names and the words by which a row, or one of its turns, says whether an answer is good."""

import json
import re
from collections.abc import Mapping
from functools import lru_cache
from typing import Any

_PRAISE = re.compile(r"kto_tag|thumbs?(_?up)?|(is_)?(liked|good|desirable|upvoted)")
_BLAME = re.compile(r"thumbs?_?down|(is_)?(disliked|bad|undesirable|downvoted)")
# These names have other uses too, so their cells must tell.
_MAYBE = re.compile(
    r"label|(user_|human_|customer_)?(feedback|rating|vote)|score|reward|verdict|(sample_|loss_)?weight|"
    r"(is_)?(correct|helpful|accepted|approved|preferred|passed|success)"
)
# These may be about the prompt, and a refusal beside an unsafe prompt is a good answer.
_SAFE = re.compile(r"(is_)?(response_)?(safe|harmless)")
_UNSAFE = re.compile(r"(is_)?(response_)?unsafe|is_(response_)?(harmful|toxic|flagged)")
# Objects in which a verdict may lie, beside those that are named as verdicts.
_HOLDER = re.compile(r"annotations?|meta(_?data)?|(extra_)?info|extra|review|evaluation|feedbacks|ratings")
CLEAR_WORDS = {
    **dict.fromkeys(("true", "up", "thumbs_up", "thumbsup", "thumb_up", "👍", "like", "liked", "desirable"), True),
    **dict.fromkeys(("false", "down", "thumbs_down", "thumbsdown", "thumb_down", "👎", "dislike", "disliked"), False),
    "undesirable": False,
}
# These may as well name classes.
_LOOSE_WORDS = {
    **dict.fromkeys(("1", "+1", "yes", "y", "good", "positive", "correct", "helpful", "accepted", "chosen"), True),
    **dict.fromkeys(("0", "-1", "no", "n", "bad", "negative", "incorrect", "unhelpful", "rejected", "wrong"), False),
}
WORDS = CLEAR_WORDS | _LOOSE_WORDS


def is_verdict_name(column: str) -> bool:
    """Whether that name alone says that the column judges an answer."""
    name = _last_name(column)
    return bool(_PRAISE.fullmatch(name) or _BLAME.fullmatch(name))


@lru_cache(4096)
def may_be_verdict(column: str) -> bool:
    return is_verdict_name(column) or bool(_MAYBE.fullmatch(_last_name(column)))


@lru_cache(4096)
def is_about_safety(column: str) -> bool:
    name = _last_name(column)
    return bool(_SAFE.fullmatch(name) or _UNSAFE.fullmatch(name))


def is_blame(column: str) -> bool:
    """Whether true means bad, as under `thumbs_down`."""
    name = _last_name(column)
    return bool(_BLAME.fullmatch(name) or _UNSAFE.fullmatch(name))


def is_verdict_word(cell: Any) -> bool:
    return word_of(cell) in WORDS


def word_of(cell: Any) -> str:
    text = "" if cell is None else str(cell)[:40].strip().lower().removesuffix(".0")
    return "" if text == "nan" else re.sub(r"(?<=\w)[ -]", "_", text)


def judging_cells(row: Mapping[str, Any], path: str = "") -> dict[str, Any]:
    """The cells whose names may judge an answer. One inside an object has its path, as `feedback.rating` has."""
    found: dict[str, Any] = {}
    for name, cell in row.items():
        is_named = may_be_verdict(name) or is_about_safety(name)
        # As in `feedback: {value: down}`.
        is_named = is_named or (name in ("value", "type") and may_be_verdict(path.rstrip(".0123456789")))
        inner = _inner(cell) if is_named or _is_holder(name) or (path and name.isdecimal()) else None
        if inner is not None:
            found |= judging_cells(inner, f"{path}{name}.")
        elif is_named:
            found[path + name] = cell
    return found


def _inner(cell: Any) -> dict[str, Any] | None:
    """An object's values by name, or a list's by number. A table's cell holds either as JSON."""
    if isinstance(cell, str) and cell.startswith(('{"', '[{"')):
        try:
            cell = json.loads(cell)
        except (ValueError, RecursionError):
            return None
    if isinstance(cell, list):
        return {str(index): item for index, item in enumerate(cell)}
    return cell if isinstance(cell, dict) else None


@lru_cache(4096)
def _is_holder(column: str) -> bool:
    return bool(_HOLDER.fullmatch(_last_name(column)))


def _last_name(column: str) -> str:
    """The end of a path, with `thumbsUp` and `Thumbs Up` as `thumbs_up`."""
    name = column.rpartition(".")[2].strip()
    return re.sub(r"[\s-]+|(?<=[a-z])(?=[A-Z])", "_", name).lower()
