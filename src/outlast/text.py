"""Numbers and users' text, as people read them."""

import difflib
import re
from collections.abc import Iterable, Mapping
from typing import Any


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


def did_you_mean(word: str, choices: Iterable[str]) -> str:
    """With a space in front, or empty if nothing is close."""
    return "".join(f" Did you mean {match}?" for match in difflib.get_close_matches(word, sorted(choices), n=1))


def number_text(value: object) -> str:
    """NaN is stored as None."""
    return "nan" if value is None else f"{value:.4g}" if isinstance(value, float) else str(value)


def metrics_text(metrics: Mapping[str, Any], most: int = 6) -> str:
    shown = [f"{name} {number_text(value)}" for name, value in list(metrics.items())[:most]]
    return ", ".join(shown) + ", ..." * (len(metrics) > most)


def score_text(value: Any, spread: Mapping[str, Any] | None) -> str:
    """`0.6800 ± 0.0469`, where the standard error is known."""
    if value is None or (stderr := (spread or {}).get("stderr")) is None:
        return number_text(value)
    places = 4 if abs(value) < 10 else 2
    return f"{value:.{places}f} ± {stderr:.{places}f}"


def size_text(size: float) -> str:
    scale, unit = next(((s, u) for s, u in ((1e9, "GB"), (1e6, "MB")) if size >= 0.9995 * s), (1e3, "kB"))
    return f"{size / scale:.3g} {unit}"


def clock_text(seconds: float) -> str:
    """A length of time: `8.2s`, `4m05s`, `2h03m`."""
    if seconds < 60:
        return f"{seconds:.1f}s"
    minutes, rest = divmod(round(seconds), 60)
    return f"{minutes}m{rest:02d}s" if minutes < 60 else f"{minutes // 60}h{minutes % 60:02d}m"


def plain(text: str) -> str:
    """Without the control characters that a terminal would obey, or the lone surrogates that it cannot be sent."""
    return re.sub(r"\x1b\[[0-9;?]*[A-Za-z]|[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]", "", text)


def printable(text: str) -> str:
    """With those characters spelt out, for what a model wrote."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", lambda char: repr(char[0])[1:-1], text)


def escaped(text: str, but: str = "") -> str:
    """With every invisible character spelt out, line breaks included."""
    return "".join(char if char.isprintable() or char in but else repr(char)[1:-1] for char in text)


def needs_extra(extra: str) -> str:
    return f"needs the {extra} extra. In outlast's folder, run: pip install '.[{extra}]'"
