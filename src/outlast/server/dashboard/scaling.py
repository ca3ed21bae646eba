"""Fitting a scaling law to the runs whose names match the dashboard's filter."""

from functools import lru_cache
from typing import NamedTuple

from outlast.errors import InputError, OutlastError
from outlast.runs.views.listing import Listing
from outlast.server.dashboard.catalog import Catalog
from outlast.storage.records import Json

_NEWEST_RUNS = 1000


class _CompletedRun(NamedTuple):
    id: str
    location: str
    last_step: int
    """This is only part of the cache's key, so that a run which has been trained further is read again."""


def fit_matching_runs(catalog: Catalog, listing: Listing, filter_text: str, flops: float | None) -> Json:
    """Fit the law to the completed runs whose id or name contains every word of `filter_text`, in any case.

    Return the fit with its chart and a forecast for `flops`, or else a `problem` that says why there is no fit.
    """
    words = filter_text.lower().split()
    rows, _ = catalog.newest_rows(listing, _NEWEST_RUNS)
    matching = []
    for row in rows:
        searched_text = f"{row['id']} {row['name']}".lower()
        if row["state"] == "completed" and all(word in searched_text for word in words):
            matching.append(_CompletedRun(row["id"], catalog.location(row["id"]) or "", row["reached_step"]))
    try:
        return _fit(tuple(matching), flops)
    except (OutlastError, FileNotFoundError):
        return {"problem": "One of these runs cannot be read. Narrow the filter."}


@lru_cache(8)
def _fit(runs: tuple[_CompletedRun, ...], flops: float | None) -> Json:
    """Fit the law to these runs. The result is cached, since the page asks for it again every few seconds."""
    # These import SciPy, which takes long.
    from outlast.scaling.chart import draw_chart
    from outlast.scaling.law import fit_and_forecast
    from outlast.scaling.sources import best_runs, points_in_folders

    notes: list[str] = []
    points = best_runs(points_in_folders({run.id: run.location for run in runs}, notes))
    try:
        report = fit_and_forecast(points, flops)
    except InputError as error:
        return {"problem": str(error), "notes": notes}
    return report | {"chart": draw_chart(points, report), "notes": notes}
