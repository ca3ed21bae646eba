"""The dashboard's routes. The pages hold no data, and every route that gives data asks for the caller's `Catalog`."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, TextIO, cast

from fastapi import APIRouter, Depends, HTTPException, Query, Response
from fastapi.responses import StreamingResponse

from outlast.errors import InputError, OutlastError
from outlast.runs.views.listing import MAX_ROWS, Listing, matching_rows, sorted_rows, status_before_journal, write_rows
from outlast.runs.views.notes import notes_of
from outlast.server.dashboard.catalog import Catalog
from outlast.server.dashboard.results import difference_between, without_label_metrics
from outlast.server.dashboard.scaling import fit_matching_runs
from outlast.server.dashboard.views import RunView, RunViewCache, filter_log
from outlast.storage.records import Json
from outlast.storage.store import open_to_read, to_json
from outlast.system.scratch import temporary_text_file

_STATIC_FOLDER = Path(__file__).with_name("static")
_PAGE_PATHS = {"index.html": "/", "api-page/index.html": "/docs"}
_MEDIA_TYPES = {".html": "text/html", ".js": "text/javascript", ".css": "text/css", ".svg": "image/svg+xml"}
_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-store",
}
_CSV_RESPONSES: dict[int | str, Json] = {200: {"content": {"text/csv": {}}}}
_ERROR_RESPONSES: dict[int | str, Json] = {
    404: {"description": "No such run or result, or the run has not started."},
    409: {"description": "The run's folder is damaged or cannot be read."},
}
_NOT_STARTED = "This run has not started, or has been deleted."

WholeNumber = Annotated[int, Query(ge=0, le=2**53)]
Buckets = Annotated[int, Query(ge=1, le=4000)]
Flops = Annotated[float | None, Query(ge=1, le=1e40)]
RowLimit = Annotated[int, Query(ge=1, le=MAX_ROWS)]
SearchText = Annotated[str, Query(max_length=200)]


def dashboard_router(catalog_of_caller: Callable[..., Catalog]) -> APIRouter:
    """Return all the dashboard's routes. `catalog_of_caller` is a FastAPI dependency, which may refuse the caller."""
    router = APIRouter()
    for data_routes in (_list_routes(catalog_of_caller), _run_routes(catalog_of_caller)):
        router.include_router(data_routes, prefix="/api/dashboard", tags=["dashboard"], responses=_ERROR_RESPONSES)
    for file in _STATIC_FOLDER.rglob("[!.]*.*"):
        name = file.relative_to(_STATIC_FOLDER).as_posix()
        path = _PAGE_PATHS.get(name, f"/dashboard/{name}")
        router.add_api_route(path, _static_file_route(file), include_in_schema=False)
    return router


def _list_routes(catalog_of_caller: Callable[..., Catalog]) -> APIRouter:
    """Return the routes that are about many runs at once."""
    router = APIRouter()
    listing = Listing()
    CallersCatalog = Annotated[Catalog, Depends(catalog_of_caller)]

    def requested_rows(catalog: CallersCatalog, limit: int, text: str, sort: str, rising: bool) -> Json:
        """Return the first `limit` rows that match, in order, with the numbers of runs that match and that exist."""
        wants_newest = not text.strip() and sort == "created" and not rising
        rows, total = catalog.newest_rows(listing, limit if wants_newest else MAX_ROWS)
        matching = sorted_rows(matching_rows(rows, text), sort, rising)
        return {"runs": matching[:limit], "matching": total if wants_newest else len(matching), "total": total}

    @router.get("/runs")
    def list_runs(
        catalog: CallersCatalog,
        limit: RowLimit = 200,
        filter: SearchText = "",
        sort: SearchText = "created",
        rising: bool = False,
    ) -> Response:
        """List runs, one short row each, in order of the key `sort`, and say how many match and how many there are.

        A run matches if every word of `filter` is in its id, name, state, model or owner.
        """
        return _json_response(requested_rows(catalog, limit, filter, sort, rising))

    @router.get("/runs.csv", response_class=Response, responses=_CSV_RESPONSES)
    def list_runs_as_csv(
        catalog: CallersCatalog,
        limit: RowLimit = MAX_ROWS,
        filter: SearchText = "",
        sort: SearchText = "created",
        rising: bool = False,
    ) -> Response:
        """List the same runs as CSV."""
        rows = requested_rows(catalog, limit, filter, sort, rising)["runs"]
        return _csv_response(lambda file: write_rows(rows, file))

    @router.get("/scaling")
    def scaling(catalog: CallersCatalog, filter: SearchText = "", flops: Flops = None) -> Response:
        """Return what `outlast scaling --json` prints, and its chart, for the runs with those words in their names."""
        return _json_response(fit_matching_runs(catalog, listing, filter, flops))

    return router


def _run_routes(catalog_of_caller: Callable[..., Catalog]) -> APIRouter:
    """Return the routes that are about one run, which the query parameter `run` names."""
    router = APIRouter()
    view_cache = RunViewCache()
    CallersCatalog = Annotated[Catalog, Depends(catalog_of_caller)]

    def requested_view(run: str, catalog: CallersCatalog) -> Iterator[RunView | None]:
        """Yield the view of the requested run, or None if it has no journal. Errors in reading it become 404 or 409."""
        location = catalog.location(run)
        if location is None:
            raise HTTPException(404, "There is no such run.")
        try:
            yield view_cache.get(location)
        except FileNotFoundError:
            raise HTTPException(404, _NOT_STARTED) from None
        except OutlastError as error:
            status = 404 if isinstance(error, InputError) else 409
            # Escaped, since the message can quote a path that is not valid Unicode.
            raise HTTPException(status, ascii(str(error))[1:-1]) from None

    View = Annotated[RunView | None, Depends(requested_view)]

    @router.get("/status")
    def run_status(run: str, catalog: CallersCatalog, view: View) -> Response:
        """Return what `outlast status --json` prints, and as `notes` the notes that it prints without `--json`.

        While a command prepares the run, `state` is `setting_up`. `eval_hashes` stand for what each eval scores.
        The precision and recall of single labels are left to `results`.
        """
        status = catalog.status(run)
        if not status and not view:
            status = status_before_journal(open_to_read(catalog.location(run) or ""))
        status = status or _require_started(view).status()
        additions = {
            "notes": notes_of(status),
            "eval_hashes": view.eval_hashes() if view else {},
            "has_rollouts": bool(view and view.has_rollouts()),
            "has_audit": bool(view and view.has_audit()),
        }
        return _json_response(without_label_metrics(status) | additions)

    @router.get("/curves")
    def run_curves(view: View, start: WholeNumber = 0, end: WholeNumber = 2**53, buckets: Buckets = 500) -> Response:
        """Return each metric between two steps. A long series keeps the lowest and highest point of each bucket."""
        if not view:
            return _json_response({"series": {}, "left_out": 0})
        return _json_response(view.series(start, end, buckets))

    @router.get("/events")
    def run_events(run: str, catalog: CallersCatalog, view: View, after: WholeNumber = 0) -> Response:
        """Return the entries of the run's journal as sentences, leaving out the first `after`."""
        events = view.events(after) if view else []
        return _json_response([event | {"text": catalog.adapt_advice(event["text"], run)} for event in events])

    @router.get("/logs")
    def run_logs(run: str, catalog: CallersCatalog, view: View, contains: SearchText = "") -> Response:
        """Return the last lines that the run's ranks and workers printed."""
        lines = view.logs() if view else []
        return _json_response(filter_log(lines or catalog.fallback_log(run), contains))

    @router.get("/answers")
    def run_answers(
        view: View,
        eval: str,
        step: WholeNumber,
        offset: WholeNumber = 0,
        wrong: bool = False,
        answer: str = "",
        prediction: str = "",
    ) -> Response:
        """Return a page of one eval's rows at one step: all, the `wrong` ones, or those with these labels."""
        labels = {column: label for column, label in (("answer", answer), ("prediction", prediction)) if label}
        return _json_response(_require_started(view).answers(eval, step, offset, wrong, labels))

    @router.get("/results")
    def run_results(view: View) -> Response:
        """Return, for the model that the run ships, its verdicts against baselines, its confusions, and its drift."""
        return _json_response(view.results() if view else {"verdicts": [], "classifiers": [], "drift": []})

    @router.get("/audit")
    def run_audit(view: View) -> Response:
        """Return the start of what `outlast audit --json` last printed for the run, or `{}` if it has no audit."""
        return _json_response(view.audit() if view else {})

    @router.get("/difference")
    def run_difference(other: str, catalog: CallersCatalog, view: View) -> Response:
        """Compare the run `other`, as B, with this run on the rows that both held out, or give the `problem`."""
        with contextmanager(requested_view)(other, catalog) as other_view:
            readers = _require_started(view).new_reader(), _require_started(other_view).new_reader()
            return _json_response(difference_between(*readers))

    @router.get("/rollouts")
    def run_rollouts(view: View, step: WholeNumber | None = None) -> Response:
        """Return the sampled answers that were kept of one step, by default the last, and the steps around it."""
        return _json_response(view.rollouts(step) if view else {"rows": []})

    @router.get("/metrics.csv", response_class=Response, responses=_CSV_RESPONSES)
    def run_metrics_as_csv(view: View) -> Response:
        """Return the metrics of every step as CSV, with nothing downsampled."""
        return _csv_response(_require_started(view).write_metrics)

    return router


def _require_started(view: RunView | None) -> RunView:
    if not view:
        raise HTTPException(404, _NOT_STARTED)
    return view


def _static_file_route(file: Path) -> Callable[[], Response]:
    """Return a route that serves one file, under the dashboard's content security policy."""
    media_type = _MEDIA_TYPES.get(file.suffix, "text/plain")
    return lambda: Response(file.read_bytes(), media_type=media_type, headers=_HEADERS)


def _json_response(value: Json | list[Json]) -> Response:
    return Response(to_json(value), media_type="application/json", headers=_HEADERS)


def _csv_response(write_csv: Callable[[TextIO], None]) -> Response:
    """Return a response with the CSV that `write_csv` writes.

    The CSV goes through a temporary file, so that a million rows need no memory and an error still gets its status.
    """
    file = cast(TextIO, temporary_text_file())
    write_csv(file)
    file.seek(0)

    def read_and_close() -> Iterator[str]:
        with file:
            while chunk := file.read(1 << 20):
                yield chunk

    return StreamingResponse(read_and_close(), media_type="text/csv", headers=_HEADERS)
