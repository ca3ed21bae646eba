"""Amounts of training: `500steps`, `2epochs`, `1e5examples`, `3e8tokens`, `1e15flops`, `45min`, `10%`."""

import math
import re
from dataclasses import dataclass
from typing import Annotated, Literal

from pydantic import AfterValidator, PlainSerializer, PlainValidator, WithJsonSchema

Unit = Literal["steps", "epochs", "examples", "tokens", "flops", "seconds", "share"]

_COUNTS: tuple[Unit, ...] = ("steps", "epochs", "examples", "tokens", "flops")
_UNITS: dict[str, tuple[Unit, float]] = {
    **{name: (unit, 1) for unit in _COUNTS for name in (unit.removesuffix("s"), unit)},
    **dict.fromkeys(("s", "sec", "second", "seconds"), ("seconds", 1)),
    **dict.fromkeys(("m", "min", "minute", "minutes"), ("seconds", 60)),
    **dict.fromkeys(("h", "hour", "hours"), ("seconds", 3600)),
    **dict.fromkeys(("d", "day", "days"), ("seconds", 86400)),
    "%": ("share", 0.01),
}
_PART = r"(\d[\d_]*(?:\.\d+)?(?:e[+-]?\d+)?|\.\d+) *([a-z]+|%) *"


@dataclass(frozen=True)
class Duration:
    amount: float
    unit: Unit

    @classmethod
    def parse(cls, text: object) -> "Duration":
        if isinstance(text, Duration):
            return text
        spelled = str(text).strip().lower()
        if spelled == "0":
            return cls(0, "steps")
        parts = re.findall(_PART, spelled) if len(spelled) < 50 and re.fullmatch(f"(?:{_PART})+", spelled) else []
        units = {_UNITS[name][0] for _, name in parts if name in _UNITS}
        if len(units) != 1 or any(name not in _UNITS for _, name in parts):
            raise ValueError(
                f"{text!r} is not a number with a unit. Write, for example, 500steps, 2epochs, 1e5examples, "
                "3e8tokens, 1e15flops, 45min or 10%"
            )
        amount, unit = sum(float(number) * _UNITS[name][1] for number, name in parts), units.pop()
        if not math.isfinite(amount) or (unit == "steps" and amount % 1):
            raise ValueError(f"{text!r} is not a whole number of {unit}")
        return cls(float(f"{amount:.15g}"), unit)

    def __str__(self) -> str:
        if self.unit == "share":
            return f"{self.amount * 100:.12g}%"
        if self.unit == "seconds":
            size, name = next(((s, n) for s, n in ((3600, "h"), (60, "min")) if self.amount % s == 0), (1, "s"))
            return f"{self.amount / size:.15g}{name}"
        return f"{self.amount:.15g}{self.unit}"

    def crossed(self, before: float, after: float) -> bool:
        """Whether, as a cadence, it fires while its count goes from `before` to `after`."""
        # The nudge makes 0.3 / 0.1 count as 3.
        return math.floor(after / self.amount + 1e-9) > math.floor(before / self.amount + 1e-9)


def _positive(duration: Duration) -> Duration:
    if duration.amount <= 0:
        raise ValueError("must be more than zero")
    return duration


def _in_time(duration: Duration) -> Duration:
    if duration.unit != "seconds":
        raise ValueError(f"{duration} is not a time. Write, for example, 30s, 45min or 1h30m")
    return duration


Span = Annotated[
    Duration, PlainValidator(Duration.parse), PlainSerializer(str, return_type=str), WithJsonSchema({"type": "string"})
]
Cadence = Annotated[Span, AfterValidator(_positive)]
Time = Annotated[Cadence, AfterValidator(_in_time)]
CadenceOrAuto = Annotated[
    Duration | Literal["auto"],
    PlainValidator(lambda text: text if text == "auto" else _positive(Duration.parse(text))),
    PlainSerializer(str, return_type=str),
    WithJsonSchema({"type": "string"}),
]
