"""The scaling law of the runs that a filter finds."""

from functools import lru_cache
from importlib.util import find_spec

from outlast.errors import InputError, OutlastError
from outlast.runs.views.listing import Listing
from outlast.server.dashboard.catalog import Catalog
from outlast.storage.records import Json
from outlast.text import needs_extra

_NEWEST_RUNS = 1000


def scaling_of(runs: Catalog, listing: Listing, words: str, flops: float | None) -> Json:
    if not find_spec("scipy"):
        return {"problem": f"Fitting {needs_extra('scaling')}"}
    found = [
        (row["id"], runs.location(row["id"]) or "", row["reached_step"])
        for row in runs.rows(listing, _NEWEST_RUNS)[0]
        if row["state"] == "completed"
        and all(word in f"{row['id']} {row['name']}".lower() for word in words.lower().split())
    ]
    try:
        return _fitted(tuple(found), flops)
    except (OutlastError, FileNotFoundError):
        return {"problem": "One of these runs cannot be read. Narrow the filter."}


@lru_cache(8)
def _fitted(found: tuple[tuple[str, str, int], ...], flops: float | None) -> Json:
    from outlast.scaling.chart import draw
    from outlast.scaling.law import analyse
    from outlast.scaling.sources import best_of, in_folders

    notes: list[str] = []
    runs = best_of(in_folders({name: location for name, location, _ in found}, notes))
    try:
        report = analyse(runs, flops)
    except InputError as error:
        return {"problem": str(error), "notes": notes}
    return report | {"chart": draw(runs, report), "notes": notes}
