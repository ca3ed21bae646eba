"""Amounts of training: `500steps`, `2epochs`, `1e5examples`, `3e8tokens`, `1e15flops`, `45min`, `10%`."""

import math
import re
from dataclasses import dataclass
from typing import Annotated, Literal

from pydantic import AfterValidator, PlainSerializer, PlainValidator, WithJsonSchema

Unit = Literal["steps", "epochs", "examples", "tokens", "flops", "seconds", "share"]

# For each spelling of a unit: the unit in which the amount is held, and the factor that converts to it.
_UNITS: dict[str, tuple[Unit, float]] = {
    **dict.fromkeys(("step", "steps"), ("steps", 1)),
    **dict.fromkeys(("epoch", "epochs"), ("epochs", 1)),
    **dict.fromkeys(("example", "examples"), ("examples", 1)),
    **dict.fromkeys(("token", "tokens"), ("tokens", 1)),
    **dict.fromkeys(("flop", "flops"), ("flops", 1)),
    **dict.fromkeys(("s", "sec", "second", "seconds"), ("seconds", 1)),
    **dict.fromkeys(("m", "min", "minute", "minutes"), ("seconds", 60)),
    **dict.fromkeys(("h", "hour", "hours"), ("seconds", 3600)),
    **dict.fromkeys(("d", "day", "days"), ("seconds", 86400)),
    "%": ("share", 0.01),
}
_NUMBER_AND_UNIT = r"(\d[\d_]*(?:\.\d+)?(?:e[+-]?\d+)?|\.\d+) *([a-z]+|%) *"
_MAX_LENGTH = 50


@dataclass(frozen=True)
class Duration:
    """An amount of training in one unit. A time is held in seconds, and a percentage as a share of 1."""

    amount: float
    unit: Unit

    @classmethod
    def parse(cls, text: object) -> "Duration":
        """Read text such as `2epochs` or `1h30m`, or raise `ValueError`. Only 0 may come without a unit."""
        if isinstance(text, Duration):
            return text
        spelled = str(text).strip().lower()
        if spelled == "0":
            return cls(0, "steps")
        parts = _numbers_and_units(spelled)
        units = {_UNITS[name][0] for _, name in parts if name in _UNITS}
        if len(units) != 1 or any(name not in _UNITS for _, name in parts):
            raise ValueError(
                f"{text!r} is not a number with a unit. Write, for example, 500steps, 2epochs, 1e5examples, "
                "3e8tokens, 1e15flops, 45min or 10%"
            )
        unit = units.pop()
        amount = sum(float(number) * _UNITS[name][1] for number, name in parts)
        if not math.isfinite(amount) or (unit == "steps" and amount % 1):
            raise ValueError(f"{text!r} is not a whole number of {unit}")
        # Rounding to the digits that `__str__` writes lets a duration survive being stored as text.
        return cls(float(f"{amount:.15g}"), unit)

    def __str__(self) -> str:
        if self.unit == "share":
            return f"{self.amount * 100:.12g}%"
        if self.unit != "seconds":
            return f"{self.amount:.15g}{self.unit}"
        for seconds, name in ((3600, "h"), (60, "min")):
            if self.amount % seconds == 0:
                return f"{self.amount / seconds:.15g}{name}"
        return f"{self.amount:.15g}s"

    def crossed(self, before: float, after: float) -> bool:
        """Return whether a count that rises from `before` to `after` reaches a further multiple of this amount."""
        # The small addition makes 0.3 / 0.1 count as 3.
        return math.floor(after / self.amount + 1e-9) > math.floor(before / self.amount + 1e-9)


def _numbers_and_units(text: str) -> list[tuple[str, str]]:
    """Split text such as `1h30m` into pairs of a number and a unit. Text of any other form gives none."""
    if len(text) >= _MAX_LENGTH or not re.fullmatch(f"(?:{_NUMBER_AND_UNIT})+", text):
        return []
    return re.findall(_NUMBER_AND_UNIT, text)


def _require_positive(duration: Duration) -> Duration:
    if duration.amount <= 0:
        raise ValueError("must be more than zero")
    return duration


def _require_time(duration: Duration) -> Duration:
    if duration.unit != "seconds":
        raise ValueError(f"{duration} is not a time. Write, for example, 30s, 45min or 1h30m")
    return duration


def _parse_cadence_or_auto(text: object) -> Duration | Literal["auto"]:
    return "auto" if text == "auto" else _require_positive(Duration.parse(text))


_AS_TEXT = PlainSerializer(str, return_type=str)
_TEXT_SCHEMA = WithJsonSchema({"type": "string"})

Span = Annotated[Duration, PlainValidator(Duration.parse), _AS_TEXT, _TEXT_SCHEMA]
"""The type of a setting that holds any duration, 0 included."""
Cadence = Annotated[Span, AfterValidator(_require_positive)]
"""The type of a setting that holds a duration above 0."""
Time = Annotated[Cadence, AfterValidator(_require_time)]
"""The type of a setting that holds a time above 0."""
CadenceOrAuto = Annotated[Duration | Literal["auto"], PlainValidator(_parse_cadence_or_auto), _AS_TEXT, _TEXT_SCHEMA]
