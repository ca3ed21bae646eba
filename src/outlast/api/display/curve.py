"""Drawing a training curve as SVG, in colours that read on both light and dark pages."""

import html
import math
from collections.abc import Mapping
from dataclasses import dataclass
from statistics import fmean

from outlast.text import strip_control_characters

Point = tuple[float, float]

_WIDTH = 560
_HEIGHT = 200
_LEFT = 56
_RIGHT = _WIDTH - 12
_TOP = 24
_BOTTOM = _HEIGHT - 24
_MAX_POINTS = 250
_TRAINING_COLOUR = "#3b82f6"
_VALIDATION_COLOUR = "#f97316"
_AXIS_COLOUR = "#888"


@dataclass(frozen=True)
class _Axes:
    """The ranges that the chart shows. Steps begin at 0."""

    last_step: int
    lowest: float
    highest: float

    def position(self, point: Point) -> Point:
        """Return the pixel at which a step and its value are drawn."""
        step, value = point
        span = self.highest - self.lowest
        height = (value - self.lowest) / span if span else 0.5
        return _LEFT + (_RIGHT - _LEFT) * step / self.last_step, _BOTTOM - (_BOTTOM - _TOP) * height


def curve_svg(metric: str, training: Mapping[int, float], validation: Mapping[int, float], steps: int | None) -> str:
    """Return a chart of a metric by step, as a line for training and dots for validation; or "" if there is no line.

    The axis of steps reaches `steps`, so that the line grows towards the run's end.
    """
    line = _averaged(_finite_points(training))
    dots = _finite_points(validation)
    if not line:
        return ""
    values = [value for _, value in line + dots]
    axes = _Axes(max(steps or 1, *training, *validation), min(values), max(values))
    positions = " ".join(f"{x:.1f},{y:.1f}" for x, y in map(axes.position, line))
    parts = [
        f'<path d="M{_LEFT} {_TOP}V{_BOTTOM}H{_RIGHT}" fill="none" stroke="{_AXIS_COLOUR}"/>',
        f'<polyline points="{positions}" fill="none" stroke="{_TRAINING_COLOUR}" stroke-width="1.5"/>',
        _dot(axes.position(line[-1]), _TRAINING_COLOUR, radius=2),
        *(_dot(axes.position(point), _VALIDATION_COLOUR, radius=3.5) for point in dots),
        _label(f"{axes.highest:.3g}", _LEFT - 6, _TOP + 4, "end"),
        _label(f"{axes.lowest:.3g}", _LEFT - 6, _BOTTOM + 4, "end"),
        _label("0", _LEFT, _HEIGHT - 6, "middle"),
        _label(f"step {axes.last_step:,}", _RIGHT, _HEIGHT - 6, "end"),
        _label(metric, _LEFT, 14, "start", _TRAINING_COLOUR),
    ]
    if dots:
        parts.append(_label(f"val/{metric}", _RIGHT, 14, "end", _VALIDATION_COLOUR))
    size = f'width="{_WIDTH}" height="{_HEIGHT}" viewBox="0 0 {_WIDTH} {_HEIGHT}"'
    font = 'font-family="sans-serif" font-size="12"'
    return f'<svg xmlns="http://www.w3.org/2000/svg" {size} {font}>{"".join(parts)}</svg>'


def _finite_points(values: Mapping[int, float]) -> list[Point]:
    return [(step, value) for step, value in sorted(values.items()) if math.isfinite(value)]


def _averaged(points: list[Point]) -> list[Point]:
    """Average neighbouring points until few enough are left to send to the page twice a second."""
    size = math.ceil(len(points) / _MAX_POINTS)
    if size <= 1:
        return points
    averages = []
    for start in range(0, len(points), size):
        steps, values = zip(*points[start : start + size], strict=True)
        averages.append((fmean(steps), fmean(values)))
    return averages


def _dot(position: Point, colour: str, radius: float) -> str:
    return f'<circle cx="{position[0]:.1f}" cy="{position[1]:.1f}" r="{radius}" fill="{colour}"/>'


def _label(text: str, x: float, y: float, anchor: str, colour: str = _AXIS_COLOUR) -> str:
    escaped = html.escape(strip_control_characters(text))
    return f'<text x="{x}" y="{y}" text-anchor="{anchor}" fill="{colour}">{escaped}</text>'
