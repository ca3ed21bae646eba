"""The column names and the words by which a row, or one of its turns, gives a verdict: whether an answer is good."""

import json
import re
from collections.abc import Mapping
from functools import lru_cache
from typing import Any

from outlast.storage.records import Json

_GOOD_IF_TRUE = re.compile(r"kto_tag|thumbs?(_?up)?|(is_)?(liked|good|desirable|upvoted)")
_BAD_IF_TRUE = re.compile(r"thumbs?_?down|(is_)?(disliked|bad|undesirable|downvoted)")
# These names have other uses too, so their cells must tell.
_MAYBE_VERDICT = re.compile(
    r"label|(user_|human_|customer_)?(feedback|rating|vote)|score|reward|verdict|(sample_|loss_)?weight|"
    r"(is_)?(correct|helpful|accepted|approved|preferred|passed|success)"
)
# These may be about the prompt, and a refusal beside an unsafe prompt is a good answer.
_SAFE = re.compile(r"(is_)?(response_)?(safe|harmless)")
_UNSAFE = re.compile(r"(is_)?(response_)?unsafe|is_(response_)?(harmful|toxic|flagged)")
# Objects in which a verdict may lie, beside those that are themselves named as verdicts.
_MAY_HOLD_VERDICT = re.compile(r"annotations?|meta(_?data)?|(extra_)?info|extra|review|evaluation|feedbacks|ratings")

CLEAR_VERDICTS = {
    **dict.fromkeys(("true", "up", "thumbs_up", "thumbsup", "thumb_up", "👍", "like", "liked", "desirable"), True),
    **dict.fromkeys(("false", "down", "thumbs_down", "thumbsdown", "thumb_down", "👎", "dislike", "disliked"), False),
    "undesirable": False,
}
# These may as well name the classes of a classification task.
_LOOSE_VERDICTS = {
    **dict.fromkeys(("1", "+1", "yes", "y", "good", "positive", "correct", "helpful", "accepted", "chosen"), True),
    **dict.fromkeys(("0", "-1", "no", "n", "bad", "negative", "incorrect", "unhelpful", "rejected", "wrong"), False),
}
VERDICT_WORDS = CLEAR_VERDICTS | _LOOSE_VERDICTS
"""Each word that a verdict's cell may hold, and whether it says yes."""


def is_verdict_name(column: str) -> bool:
    """Return whether a column's name alone says that it judges an answer, as `thumbs_up` does."""
    name = _last_part(column)
    return bool(_GOOD_IF_TRUE.fullmatch(name) or _BAD_IF_TRUE.fullmatch(name))


@lru_cache(4096)
def may_be_verdict(column: str) -> bool:
    """Return whether a column of this name may judge an answer, as `label` and `rating` may."""
    return is_verdict_name(column) or bool(_MAYBE_VERDICT.fullmatch(_last_part(column)))


@lru_cache(4096)
def is_about_safety(column: str) -> bool:
    name = _last_part(column)
    return bool(_SAFE.fullmatch(name) or _UNSAFE.fullmatch(name))


def true_means_bad(column: str) -> bool:
    """Return whether a true cell in this column marks a bad answer, as under `thumbs_down`."""
    name = _last_part(column)
    return bool(_BAD_IF_TRUE.fullmatch(name) or _UNSAFE.fullmatch(name))


def is_verdict_word(cell: Any) -> bool:
    return normalized_word(cell) in VERDICT_WORDS


def normalized_word(cell: Any) -> str:
    """Spell a cell like a key of `VERDICT_WORDS`: `Thumbs Up` gives `thumbs_up`, 1.0 gives `1`, and NaN is empty."""
    text = "" if cell is None else str(cell)[:40].strip().lower().removesuffix(".0")
    return "" if text == "nan" else re.sub(r"(?<=\w)[ -]", "_", text)


def possible_verdict_cells(row: Mapping[str, Any], path: str = "") -> dict[str, Any]:
    """Return the cells of a row or a turn whose names may judge an answer.

    A cell inside an object is named by its path, as `feedback.rating` is. `path` is the start of that, with its dot.
    """
    cells: dict[str, Any] = {}
    for name, cell in row.items():
        # As in `feedback: {value: down}`.
        is_value_of_verdict = name in ("value", "type") and may_be_verdict(path.rstrip(".0123456789"))
        is_candidate = may_be_verdict(name) or is_about_safety(name) or is_value_of_verdict
        is_list_item = bool(path) and name.isdecimal()
        nested = _nested_values(cell) if is_candidate or _may_hold_verdict(name) or is_list_item else None
        if nested is not None:
            cells |= possible_verdict_cells(nested, f"{path}{name}.")
        elif is_candidate:
            cells[path + name] = cell
    return cells


def _nested_values(cell: Any) -> Json | None:
    """Return an object's values by key, or a list's by index. Either may be JSON text. None for any other cell."""
    if isinstance(cell, str) and cell.startswith(('{"', '[{"')):
        try:
            cell = json.loads(cell)
        except (ValueError, RecursionError):
            return None
    if isinstance(cell, list):
        return {str(index): item for index, item in enumerate(cell)}
    return cell if isinstance(cell, dict) else None


@lru_cache(4096)
def _may_hold_verdict(column: str) -> bool:
    return bool(_MAY_HOLD_VERDICT.fullmatch(_last_part(column)))


def _last_part(path: str) -> str:
    """Return the last name of a dotted path in snake case, so that `a.thumbsUp` and `Thumbs Up` give `thumbs_up`."""
    name = path.rpartition(".")[2].strip()
    return re.sub(r"[\s-]+|(?<=[a-z])(?=[A-Z])", "_", name).lower()
