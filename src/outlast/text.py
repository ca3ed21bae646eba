"""Formatting numbers for people, and making users' text safe to print."""

import difflib
import math
import re
from collections.abc import Iterable, Mapping
from typing import Any


def counted(number: int, noun: str) -> str:
    """Return a number with its noun, as in `1 step` or `1,200 steps`."""
    plural = "" if number == 1 else "s"
    return f"{number:,} {noun}{plural}"


def shortened(text: str, width: int) -> str:
    """Return a text, or its start and `...` if it has more than `width` characters."""
    return text if len(text) <= width else f"{text[: width - 3]}..."


def did_you_mean(word: str, choices: Iterable[str]) -> str:
    """Return ` Did you mean X?`, to append to an error message, or an empty string if no choice is close to `word`."""
    matches = difflib.get_close_matches(word, sorted(choices), n=1)
    return f" Did you mean {matches[0]}?" if matches else ""


def number_text(value: object) -> str:
    """Format a metric's value, a float to four significant digits. None is `nan`, since NaN is stored as null."""
    if value is None:
        return "nan"
    if isinstance(value, float):
        return f"{value:.4g}"
    return str(value)


def metrics_text(metrics: Mapping[str, object], limit: int = 6) -> str:
    """Format the first `limit` metrics on one line, as in `loss 1.25, accuracy 0.5, ...`."""
    parts = [f"{name} {number_text(value)}" for name, value in list(metrics.items())[:limit]]
    if len(metrics) > limit:
        parts.append("...")
    return ", ".join(parts)


def score_text(value: Any, statistics: Mapping[str, Any] | None) -> str:
    """Format a score as `0.680 (0.583 to 0.763)`, or as a bare number if its `statistics` have no interval."""
    if value is None or not statistics or statistics.get("low") is None:
        return number_text(value)
    low = statistics["low"]
    high = statistics["high"]
    if max(abs(low), abs(high)) >= 1e6:
        return f"{value:.3g} ({low:.3g} to {high:.3g})"
    decimals = _decimals_for(value, high - low)
    return f"{value:.{decimals}f} ({low:.{decimals}f} to {high:.{decimals}f})"


def _decimals_for(value: float, width: float) -> int:
    """Return how many decimals show a score, and tell apart the ends of its interval, which is `width` wide."""
    usual = 3 if abs(value) < 10 else 1
    if not width:
        return usual
    return min(max(usual, 1 - math.floor(math.log10(width))), 6)


def size_text(size: float) -> str:
    """Format a number of bytes to three significant digits, in kB, MB or GB."""
    for scale, unit in ((1e9, "GB"), (1e6, "MB")):
        # From here on, the next smaller unit would round to 1000.
        if size >= 0.9995 * scale:
            return f"{size / scale:.3g} {unit}"
    return f"{size / 1e3:.3g} kB"


def duration_text(seconds: float) -> str:
    """Format a length of time as `8.2s`, `4m05s` or `2h03m`."""
    if seconds < 60:
        return f"{seconds:.1f}s"
    minutes, rest = divmod(round(seconds), 60)
    if minutes < 60:
        return f"{minutes}m{rest:02d}s"
    return f"{minutes // 60}h{minutes % 60:02d}m"


def strip_control_characters(text: str) -> str:
    """Remove the escape codes and control characters that a terminal would obey. Tabs and newlines stay.

    Lone surrogates are removed too, because they cannot be encoded for printing.
    """
    return re.sub(r"\x1b\[[0-9;?]*[A-Za-z]|[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]", "", text)


def escape_control_characters(text: str) -> str:
    """Replace control characters, other than tabs and newlines, by their Python escapes.

    This suits what a model wrote, where removing the characters would hide that they are there.
    """
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", lambda match: _escape(match[0]), text)


def escape_invisible(text: str, but: str = "") -> str:
    """Replace every invisible character, newlines included, by its Python escape. Characters in `but` stay."""
    return "".join(char if char.isprintable() or char in but else _escape(char) for char in text)


def _escape(char: str) -> str:
    return repr(char)[1:-1]


def needs_extra(extra: str) -> str:
    """Return the end of an error message that says how to install one of the package's optional extras."""
    return f"needs the {extra} extra. In outlast's folder, run: pip install '.[{extra}]'"
