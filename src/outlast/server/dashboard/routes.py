"""The dashboard's routes. The page holds no data, and every route that does depends on `visible`."""

import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Annotated, Any, TextIO

from fastapi import APIRouter, Depends, HTTPException, Query, Response
from fastapi.responses import StreamingResponse

from outlast.errors import InputError, OutlastError
from outlast.runs.views.listing import MOST_ROWS, Listing, write_rows
from outlast.runs.views.notes import notes_of
from outlast.server.dashboard.catalog import Catalog
from outlast.server.dashboard.scaling import scaling_of
from outlast.server.dashboard.views import RunView, Views, matching
from outlast.storage.records import Json
from outlast.storage.store import to_json

_STATIC = Path(__file__).with_name("static")
_TYPES = {".html": "text/html", ".js": "text/javascript", ".css": "text/css", ".svg": "image/svg+xml"}
_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-store",
}
_CSV: dict[str, Any] = {"response_class": Response, "responses": {200: {"content": {"text/csv": {}}}}}
_PROBLEMS: dict[int | str, Json] = {
    404: {"description": "No such run or result, or the run has not started."},
    409: {"description": "The run's folder is damaged or cannot be read."},
}
_ABSENT = "This run has not started, or has been deleted."
Count = Annotated[int, Query(ge=0, le=2**53)]
Buckets = Annotated[int, Query(ge=1, le=4000)]
Flops = Annotated[float | None, Query(ge=1, le=1e40)]
Limit = Annotated[int, Query(ge=1, le=MOST_ROWS)]


def dashboard_router(visible: Callable[..., Any]) -> APIRouter:
    """`visible` is a dependency that returns the caller's `Catalog`."""
    router, views, listing = APIRouter(), Views(), Listing()
    api = APIRouter(prefix="/api/dashboard", tags=["dashboard"], responses=_PROBLEMS)
    Runs = Annotated[Catalog, Depends(visible)]

    def opened(run: str, runs: Runs) -> Iterator[RunView | None]:
        """None for a run that has no journal."""
        if (location := runs.location(run)) is None:
            raise HTTPException(404, "There is no such run.")
        try:
            yield views.of(location)
        except FileNotFoundError:
            raise HTTPException(404, _ABSENT) from None
        except OutlastError as error:
            raise HTTPException(404 if isinstance(error, InputError) else 409, ascii(str(error))[1:-1]) from None

    View = Annotated[RunView | None, Depends(opened)]

    @api.get("/runs")
    def list_runs(runs: Runs, limit: Limit = 200) -> Response:
        """The newest runs, one short row each, and how many there are in all."""
        rows, total = runs.rows(listing, limit)
        return _json({"runs": rows, "total": total})

    @api.get("/runs.csv", **_CSV)
    def list_runs_as_csv(runs: Runs, limit: Limit = MOST_ROWS) -> Response:
        """The same rows."""
        return _csv(lambda file: write_rows(runs.rows(listing, limit)[0], file))

    @api.get("/scaling")
    def scaling(runs: Runs, filter: Annotated[str, Query(max_length=200)] = "", flops: Flops = None) -> Response:
        """What `outlast scaling --json` prints of the runs with those words in their names, and its chart."""
        return _json(scaling_of(runs, listing, filter, flops))

    @api.get("/status")
    def run_status(run: str, runs: Runs, view: View) -> Response:
        """What `outlast status --json` prints, and as `notes` what it says without `--json`."""
        status = runs.status(run) or _begun(view).status()
        return _json(status | {"notes": notes_of(status)})

    @api.get("/curves")
    def run_curves(view: View, start: Count = 0, end: Count = 2**53, buckets: Buckets = 500) -> Response:
        """Each metric between two steps. A long series keeps the lowest and highest point of each bucket."""
        return _json(view.series(start, end, buckets) if view else {"series": {}, "left_out": 0})

    @api.get("/events")
    def run_events(run: str, runs: Runs, view: View, after: Count = 0) -> Response:
        """The journal's entries as sentences."""
        events = view.events(after) if view else []
        return _json([event | {"text": runs.reworded(event["text"], run)} for event in events])

    @api.get("/logs")
    def run_logs(run: str, runs: Runs, view: View, contains: Annotated[str, Query(max_length=200)] = "") -> Response:
        """The last lines that ranks and workers printed."""
        return _json(matching((view and view.logs()) or runs.logs_without_folder(run), contains))

    @api.get("/answers")
    def run_answers(view: View, eval: str, step: Count, offset: Count = 0, wrong: bool = False) -> Response:
        """A page of one eval's rows at one step."""
        return _json(_begun(view).answers(eval, step, offset, wrong))

    @api.get("/rollouts")
    def run_rollouts(view: View, step: Count | None = None) -> Response:
        """The sampled answers that were kept of one step, with their rewards. By default the last step's."""
        return _json(view.rollouts(step) if view else {"rows": []})

    @api.get("/metrics.csv", **_CSV)
    def run_metrics_as_csv(view: View) -> Response:
        """Every step, not thinned."""
        return _csv(_begun(view).write_metrics)

    router.include_router(api)
    for file in _STATIC.rglob("*.*"):
        path = "/" if file.name == "index.html" else f"/dashboard/{file.relative_to(_STATIC).as_posix()}"
        router.add_api_route(path, _serving(file), include_in_schema=False)
    return router


def _begun(view: RunView | None) -> RunView:
    if not view:
        raise HTTPException(404, _ABSENT)
    return view


def _serving(file: Path) -> Callable[[], Response]:
    return lambda: Response(file.read_bytes(), media_type=_TYPES.get(file.suffix, "text/plain"), headers=_HEADERS)


def _json(value: Any) -> Response:
    return Response(to_json(value), media_type="application/json", headers=_HEADERS)


def _csv(write: Callable[[TextIO], None]) -> Response:
    """Through a file, so that a million rows need no memory and an error still gets its status."""
    file = tempfile.TemporaryFile("w+", encoding="utf-8", errors="replace", newline="")  # noqa: SIM115
    write(file)
    file.seek(0)

    def chunks() -> Iterator[str]:
        with file:
            yield from iter(lambda: file.read(1 << 20), "")

    return StreamingResponse(chunks(), media_type="text/csv", headers=_HEADERS)
