"""The runs and their law as an SVG chart. Its only text is numbers and our own words, so nothing is escaped."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from outlast.scaling.law import Law, Runs, ScalingReport, group_near_equal

SIZE_PANEL_TITLE = "Loss by parameters, for each budget"
_FLOPS_PANEL_TITLE = "Loss by flops, and the law's lowest"
_COLORS = ("#3563e9", "#e07b00", "#12a072", "#cc3340", "#8a56d8", "#0e9bb5")
_GRID_COLOR = "#8883"
# In pixels.
_LEFT = 56
_TOP = 34
_WIDTH = 400
_HEIGHT = 300
_PANEL_STRIDE = 480


@dataclass(frozen=True)
class _Panel:
    """One of the chart's two log-log panels, counted from the left. Its axes span `x_values` and `losses`."""

    number: int
    x_values: np.ndarray
    losses: np.ndarray

    def x_pixels(self, values: ArrayLike) -> np.ndarray:
        return self.number * _PANEL_STRIDE + _LEFT + _WIDTH * _share_of_axis(values, self.x_values)

    def y_pixels(self, losses: ArrayLike) -> np.ndarray:
        return _TOP + _HEIGHT * (1 - _share_of_axis(losses, self.losses))

    def curve(self, values: ArrayLike, losses: ArrayLike, color: str) -> str:
        """Return an SVG line through the points (value, loss)."""
        return _polyline(self.x_pixels(values), self.y_pixels(losses), color)

    def dot(self, value: float, loss: float, color: str, tooltip: str) -> str:
        """Return an SVG circle at the point (value, loss)."""
        centre = f'cx="{self.x_pixels(value):.1f}" cy="{self.y_pixels(loss):.1f}"'
        return f'<circle {centre} r="3.5" fill="{color}"><title>{tooltip}</title></circle>'

    def axes(self, title: str) -> Iterator[str]:
        """Yield the SVG elements of the panel's title, grid lines and tick labels."""
        left = float(self.x_pixels(self.x_values.min())) - 0.04 * _WIDTH
        yield f'<text x="{left:.1f}" y="20" font-size="13" font-weight="600">{title}</text>'
        for tick in _ticks(self.x_values, digits=2):
            x = float(self.x_pixels(tick))
            yield _polyline([x, x], [_TOP, _TOP + _HEIGHT], _GRID_COLOR)
            yield f'<text x="{x:.1f}" y="{_TOP + _HEIGHT + 16}" text-anchor="middle">{tick:.2g}</text>'
        for tick in _ticks(self.losses, digits=3):
            y = float(self.y_pixels(tick))
            yield _polyline([left, left + _WIDTH], [y, y], _GRID_COLOR)
            yield f'<text x="{left - 6:.1f}" y="{y + 4:.1f}" text-anchor="end">{tick:g}</text>'


def draw_chart(runs: Runs, report: ScalingReport) -> str:
    """Return an SVG of two panels: each budget's loss by size, and the lowest loss by FLOPs with the forecast."""
    law = Law(report["E"], report["A"], report["B"], report["alpha"], report["beta"])
    forecast = report.get("optimal")
    all_flops = np.append(runs.flops, [forecast["flops"]] if forecast else [])
    frontier_flops = np.geomspace(all_flops.min(), all_flops.max(), 40)
    frontier_losses = law.optimal(frontier_flops / runs.flops_per_parameter_token())["loss"]
    all_losses = np.concatenate([runs.loss, frontier_losses, forecast["intervals"]["loss"] if forecast else []])
    by_size = _Panel(0, runs.parameters, all_losses)
    by_flops = _Panel(1, all_flops, all_losses)

    elements = [*by_size.axes(SIZE_PANEL_TITLE), *by_flops.axes(_FLOPS_PANEL_TITLE)]
    elements.append(by_flops.curve(frontier_flops, frontier_losses, "currentColor"))
    for number, indices in enumerate(group_near_equal(runs.flops)):
        budget = runs.only(indices[runs.parameters[indices].argsort()])
        elements += _draw_budget(budget, law, by_size, by_flops, _COLORS[number % len(_COLORS)])
    if forecast:
        elements.append(by_flops.curve([forecast["flops"]] * 2, forecast["intervals"]["loss"], "currentColor"))
        elements.append(by_flops.dot(forecast["flops"], forecast["loss"], "currentColor", f"{forecast['loss']:.4g}"))
    box = f'viewBox="0 0 {2 * _PANEL_STRIDE} {_HEIGHT + 2 * _TOP}" font-family="sans-serif" font-size="11"'
    return f'<svg xmlns="http://www.w3.org/2000/svg" role="img" {box} fill="currentColor">{"".join(elements)}</svg>\n'


def _draw_budget(budget: Runs, law: Law, by_size: _Panel, by_flops: _Panel, color: str) -> Iterator[str]:
    """Yield the law's curve for one budget, whose runs are sorted by size, and a dot in both panels for each run."""
    sizes = np.geomspace(min(budget.parameters), max(budget.parameters), 30)
    # Tokens are interpolated, not computed: in a small model the embeddings, which cost no FLOPs, are a larger share.
    tokens = np.exp(np.interp(np.log(sizes), np.log(budget.parameters), np.log(budget.tokens)))
    yield by_size.curve(sizes, law.loss(sizes, tokens), color)
    for parameters, flops, loss in zip(budget.parameters, budget.flops, budget.loss, strict=True):
        tooltip = f"{parameters:.3g} parameters, {flops:.3g} flops: {loss:.4g}"
        yield by_size.dot(parameters, loss, color, tooltip)
        yield by_flops.dot(flops, loss, color, tooltip)


def _share_of_axis(values: ArrayLike, spanned: np.ndarray) -> np.ndarray:
    """Return where the values lie, from 0 to 1, on a log axis that spans `spanned` with a 4% margin at each end."""
    log_span = np.log(spanned.max() / spanned.min()) or 1
    return 0.04 + 0.92 * np.log(np.divide(values, spanned.min())) / log_span


def _ticks(spanned: np.ndarray, digits: int) -> list[float]:
    """Return five values that are evenly spaced on a log axis, rounded to `digits` significant digits."""
    return [float(f"{value:.{digits}g}") for value in np.geomspace(spanned.min(), spanned.max(), 5)]


def _polyline(x_pixels: ArrayLike, y_pixels: ArrayLike, color: str) -> str:
    pairs = zip(np.ravel(x_pixels), np.ravel(y_pixels), strict=True)
    points = " ".join(f"{x:.1f},{y:.1f}" for x, y in pairs)
    return f'<polyline points="{points}" fill="none" stroke="{color}" stroke-width="1.3"/>'
