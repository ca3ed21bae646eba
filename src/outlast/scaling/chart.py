"""The runs and their law as SVG. Its only text is numbers and our own words."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from outlast.scaling.law import Law, Runs, groups

_COLORS = ("#3563e9", "#e07b00", "#12a072", "#cc3340", "#8a56d8", "#0e9bb5")
_LEFT, _TOP, _WIDTH, _HEIGHT, _STRIDE = 56, 34, 400, 300, 480
Place = Callable[[Any, Any], tuple[Any, Any]]


def draw(runs: Runs, report: dict[str, Any]) -> str:
    """Each budget's runs by size, and the best loss by compute with the forecast."""
    law, optimal = Law(*(report[key] for key in Law.__annotations__)), report.get("optimal")
    each_product = np.median(runs.flops / runs.parameters / runs.tokens)
    reach = np.append(runs.flops, [optimal["flops"]] if optimal else [])
    compute = np.geomspace(reach.min(), reach.max(), 40)
    frontier = law.optimal(compute / each_product)["loss"]
    losses = np.concatenate([runs.loss, frontier, optimal["intervals"]["loss"] if optimal else []])
    by_size, by_compute = _placing(0, runs.parameters, losses), _placing(1, reach, losses)
    parts = [*_axes(by_size, runs.parameters, losses, "Loss by parameters, for each budget")]
    parts += _axes(by_compute, reach, losses, "Loss by flops, and the law's lowest")
    parts.append(_line(*by_compute(compute, frontier), "currentColor"))
    for number, budget in enumerate(runs.only(it[runs.parameters[it].argsort()]) for it in groups(runs.flops)):
        color, sizes = _COLORS[number % len(_COLORS)], np.geomspace(min(budget.parameters), max(budget.parameters), 30)
        # In a small model the embeddings, which cost no flops, are a larger share.
        tokens = np.exp(np.interp(np.log(sizes), np.log(budget.parameters), np.log(budget.tokens)))
        parts.append(_line(*by_size(sizes, law.loss(sizes, tokens)), color))
        for parameters, _, flops, loss in zip(*budget, strict=True):
            title = f"{parameters:.3g} parameters, {flops:.3g} flops: {loss:.4g}"
            parts += [_dot(*place, color, title) for place in (by_size(parameters, loss), by_compute(flops, loss))]
    if optimal:
        parts.append(_line(*by_compute([optimal["flops"]] * 2, optimal["intervals"]["loss"]), "currentColor"))
        parts.append(_dot(*by_compute(optimal["flops"], optimal["loss"]), "currentColor", f"{optimal['loss']:.4g}"))
    box = f'viewBox="0 0 {2 * _STRIDE} {_HEIGHT + 2 * _TOP}" font-family="sans-serif" font-size="11"'
    return f'<svg xmlns="http://www.w3.org/2000/svg" role="img" {box} fill="currentColor">{"".join(parts)}</svg>\n'


def _placing(panel: int, across: np.ndarray, losses: np.ndarray) -> Place:
    def share(values: Any, among: np.ndarray) -> Any:
        return 0.04 + 0.92 * np.log(np.divide(values, among.min())) / (np.log(among.max() / among.min()) or 1)

    return lambda x, y: (panel * _STRIDE + _LEFT + _WIDTH * share(x, across), _TOP + _HEIGHT * (1 - share(y, losses)))


def _axes(place: Place, across: np.ndarray, losses: np.ndarray, title: str) -> Iterator[str]:
    xs, ys = ([float(f"{it:.{n}g}") for it in np.geomspace(v.min(), v.max(), 5)] for v, n in ((across, 2), (losses, 3)))
    left = place(across.min(), 1)[0] - 0.04 * _WIDTH
    yield f'<text x="{left:.1f}" y="20" font-size="13" font-weight="600">{title}</text>'
    for value, x in zip(xs, place(xs, 1)[0], strict=True):
        yield _line([x, x], [_TOP, _TOP + _HEIGHT], "#8883")
        yield f'<text x="{x:.1f}" y="{_TOP + _HEIGHT + 16}" text-anchor="middle">{value:.2g}</text>'
    for value, y in zip(ys, place(1, ys)[1], strict=True):
        yield _line([left, left + _WIDTH], [y, y], "#8883")
        yield f'<text x="{left - 6:.1f}" y="{y + 4:.1f}" text-anchor="end">{value:g}</text>'


def _line(xs: Any, ys: Any, color: str) -> str:
    points = " ".join(f"{x:.1f},{y:.1f}" for x, y in zip(xs, ys, strict=True))
    return f'<polyline points="{points}" fill="none" stroke="{color}" stroke-width="1.3"/>'


def _dot(x: float, y: float, color: str, title: str) -> str:
    return f'<circle cx="{x:.1f}" cy="{y:.1f}" r="3.5" fill="{color}"><title>{title}</title></circle>'
