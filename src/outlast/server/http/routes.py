"""The routes of the server's API. The docstring of each route is its description on the API page."""

import json
import logging
from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from typing import Annotated

import sqlalchemy as sa
from fastapi import APIRouter, Depends, Path, Query, Request, Response
from fastapi.responses import FileResponse, StreamingResponse
from pydantic import Field, TypeAdapter, ValidationError

from outlast.errors import DamagedError, InputError
from outlast.runs import layout
from outlast.runs.journal.state import Result
from outlast.server import messages, uploads
from outlast.server.admission import submission
from outlast.server.config import ServerConfig
from outlast.server.dashboard.routes import dashboard_router
from outlast.server.http.authentication import Authenticator, Credentials
from outlast.server.http.downloads import DownloadLinks, FileToZip, read_in_chunks
from outlast.server.http.limits import OneAtATime
from outlast.server.http.team_catalog import TeamCatalog
from outlast.server.protocol import RefusedError
from outlast.server.queue import accounts, ledger, removal
from outlast.server.queue.database import RunRow, UserRow
from outlast.server.queue.run_views import RunViews
from outlast.storage.hashed_files import check_file
from outlast.storage.records import Json
from outlast.storage.store import to_json

log = logging.getLogger("outlast")
_LOG_CURSOR = TypeAdapter(dict[str, Annotated[int, Field(ge=0, lt=2**40)]])
_BINARY = "application/octet-stream"
_BINARY_BODY: Json = {"content": {_BINARY: {"schema": {"type": "string", "format": "binary"}}}}
_JSON_LINES_RESPONSES: dict[int | str, Json] = {200: {"content": {"application/x-ndjson": {}}}}
_ROWS_PER_WRITE = 1000


def build_routers(config: ServerConfig, engine: sa.Engine, on_queue_change: Callable[[], None]) -> list[APIRouter]:
    """Return the routers of the API, of download links and of the dashboard, which shows each user their own runs."""
    auth = Authenticator(engine, config.requests_per_second)
    views = RunViews(config, engine)
    links = DownloadLinks()

    def catalog_of_caller(user: Annotated[UserRow, Depends(auth.current_user)]) -> TeamCatalog:
        return TeamCatalog(config, engine, views, user)

    return [
        _account_routes(config, engine, auth),
        _queue_routes(config, engine, auth, views, on_queue_change),
        _reading_routes(auth, views),
        _export_routes(config, auth, views, links),
        links.router,
        dashboard_router(catalog_of_caller),
    ]


def _account_routes(config: ServerConfig, engine: sa.Engine, auth: Authenticator) -> APIRouter:
    """Return the routes that show users' budgets."""
    router = APIRouter(prefix="/api", tags=["accounts"])
    User = Annotated[UserRow, Depends(auth.current_user)]

    @router.get("/me", response_model=messages.Account)
    def account(user: User) -> Json:
        """Return your budget, and this server's limits."""
        limits = {"slots": config.slots, "allowed": config.allowed, "upload_bytes": config.upload_bytes}
        return accounts.account_of(user) | limits

    @router.get("/team", response_model=messages.Team)
    def team(user: User) -> Json:
        """Return who holds which slots, and every user's account. Only an administrator may ask."""
        if not user.admin:
            raise RefusedError(403, "Only an administrator sees the team. For your own account, ask /api/me.")
        started = [run for run in ledger.unfinished(engine) if run.slots]
        return {
            "slots": config.slots,
            "holders": [{"run": run.id, "name": run.name, "user": run.user, "slots": run.slots} for run in started],
            "accounts": [accounts.account_of(member) for member in accounts.all_users(engine)],
        }

    return router


def _queue_routes(
    config: ServerConfig, engine: sa.Engine, auth: Authenticator, views: RunViews, on_queue_change: Callable[[], None]
) -> APIRouter:
    """Return the routes that submit, list, cancel, continue and delete runs."""
    router = APIRouter(prefix="/api", tags=["queue"])
    User = Annotated[UserRow, Depends(auth.current_user)]
    RequestedRun = Annotated[RunRow, Depends(auth.requested_run)]

    def entry_after_change(run_id: str) -> Json:
        """Tell the dispatcher that the queue has changed, and return the run's entry as it is now."""
        on_queue_change()
        row = ledger.find(engine, run_id)
        assert row
        return views.entry(row)

    @router.put("/files/{sha256}", status_code=204, openapi_extra={"requestBody": _BINARY_BODY})
    async def upload(user: User, sha256: Annotated[str, Path(pattern=messages.SHA256)], request: Request) -> None:
        """Store one file, whose bytes are the body, for jobs to name by its SHA-256."""
        folder = config.uploads_folder(user.id)
        await uploads.receive(folder, sha256, request.stream(), config.upload_bytes, executable=user.trusted)

    @router.post("/runs", response_model=messages.Submitted)
    def submit(user: User, body: messages.Submission) -> Json:
        """Reserve `budget.time` x ranks, and queue the job. An identical job returns its run, and reserves nothing.

        402: over the balance. 403: not open to a user who is not trusted. 409: upload the `missing` files first.
        """
        run_id, is_new = submission.submit(config, engine, user, body.job, body.files)
        if is_new:
            log.info("%s of %s: submitted.", run_id, user.name)
        return entry_after_change(run_id) | {"new": is_new}

    @router.get("/runs", response_model=list[messages.Entry])
    def queue(
        user: User,
        all: bool = False,
        limit: Annotated[int, Query(ge=1, le=1000)] = 1000,
        offset: Annotated[int, Query(ge=0, le=10**9)] = 0,
    ) -> list[Json]:
        """List your unfinished runs in order of turn. With `all`, list your ended runs too, newest first."""
        return views.queue(user, include_ended=all, limit=limit, offset=offset)

    @router.post("/runs/{run}/cancel", response_model=messages.Entry)
    def cancel(row: RequestedRun) -> Json:
        """Take a run out of the queue, or ask it to save and stop. An ended run is left as it is."""
        ledger.cancel(engine, row)
        return entry_after_change(row.id)

    @router.post("/runs/{run}/requeue", response_model=messages.Entry)
    def requeue(row: RequestedRun, body: messages.Requeue) -> Json:
        """Continue a run that was cancelled, failed or ran out of budget, reserving the rest of its `budget.time`.

        For a run that is waiting, `time` is its new total. 402: over the balance. 409: the run cannot go on so.
        """
        submission.requeue(config, engine, row, body.time)
        return entry_after_change(row.id)

    @router.delete("/runs/{run}", response_model=messages.Freed)
    def remove(row: RequestedRun, dry_run: bool = False) -> Json:
        """Delete an ended run's files. Its charges stand. 409: the run has not ended, or another run needs it."""
        return removal.remove(config, engine, row, dry_run)

    @router.post("/runs/{run}/gc", response_model=messages.Freed)
    def collect(row: RequestedRun, dry_run: bool = False, all: bool = False) -> Json:
        """Delete an ended run's checkpoints. Without `all`, keep milestones and the only unquantized weights."""
        return removal.free_checkpoints(config, engine, row, dry_run, everything=all)

    return router


def _reading_routes(auth: Authenticator, views: RunViews) -> APIRouter:
    """Return the routes that read a run's status, logs, metrics and events."""
    router = APIRouter(prefix="/api", tags=["runs"])
    RequestedRun = Annotated[RunRow, Depends(auth.requested_run)]
    status_requests = OneAtATime()

    @router.get("/runs/{run}", response_model=messages.Status)
    def status(request: Request, credentials: Credentials, run: str) -> Response:
        """Return what `outlast status --json` prints, with the fields of the run's entry in the queue."""
        with status_requests.turn():
            row = auth.requested_run(request, credentials, run)
            return Response(views.status_json(row), media_type="application/json")

    @router.get("/runs/{run}/logs", response_model=messages.Logs)
    def logs(
        row: RequestedRun, cursor: str = "{}", limit: Annotated[int | None, Query(ge=1, le=10**6)] = None
    ) -> Response:
        """Return what the run's ranks, evals and exports printed, in order of time: all lines, or the next `limit`."""
        try:
            log_cursor = _LOG_CURSOR.validate_json(cursor)
        except ValidationError:
            raise InputError("cursor: send the one from the last reply, or none.") from None
        lines = islice(views.logs(row, log_cursor), limit)
        return StreamingResponse(_stream_logs_body(lines, log_cursor), media_type="application/json")

    @router.get("/runs/{run}/metrics", response_class=StreamingResponse, responses=_JSON_LINES_RESPONSES)
    def metrics(row: RequestedRun) -> Response:
        """Return one line of JSON with the metrics of each training step."""
        return _json_lines_response(views.open(row.id).metrics() if views.has_journal(row.id) else ())

    @router.get("/runs/{run}/events", response_class=StreamingResponse, responses=_JSON_LINES_RESPONSES)
    def events(row: RequestedRun, after: Annotated[int, Query(ge=0)] = 0) -> Response:
        """Return one line of JSON for each decision in the run's journal whose `number` is above `after`."""
        return _json_lines_response(event for event in views.events(row.id) if event["number"] > after)

    return router


def _export_routes(config: ServerConfig, auth: Authenticator, views: RunViews, links: DownloadLinks) -> APIRouter:
    """Return the routes that list and download a run's exported models."""
    router = APIRouter(prefix="/api", tags=["exports"])
    RequestedRun = Annotated[RunRow, Depends(auth.requested_run)]

    def find_export(row: RunRow, export: str) -> Result:
        """Return a finished export, or raise status 404 with a message that names the run by its id, not its path."""
        try:
            return views.open(row.id).export_named(export)
        except InputError as error:
            raise RefusedError(404, str(error).replace(config.run_url(row.id), row.id)) from None

    @router.get("/runs/{run}/exports/{export}", response_model=dict[str, messages.ExportedFile])
    def export_files(row: RequestedRun, export: str) -> Json:
        """List the files of an export, by name."""
        return find_export(row, export).files

    @router.get("/runs/{run}/exports/{export}/{name:path}", response_class=FileResponse, responses={200: _BINARY_BODY})
    def export_file(row: RequestedRun, export: str, name: str) -> Response:
        """Download one file of an export."""
        result = find_export(row, export)
        store = config.store(row.id)
        path = f"{layout.exported(result.path)}/{name}"
        if name not in result.files or not store.exists(path):
            raise RefusedError(404, f"Export {export} of {row.id} has no file {name!r:.200}.")
        if store.is_local:
            return FileResponse(store.location(path), media_type=_BINARY, filename=name.rpartition("/")[2])
        size = result.files[name]["size"]
        headers = {"Content-Length": str(size)}
        return StreamingResponse(read_in_chunks(store, path, size), headers=headers, media_type=_BINARY)

    @router.post("/runs/{run}/exports/{export}", response_model=messages.Link)
    def export_link(row: RequestedRun, export: str) -> Json:
        """Return an address that gives the export as one zip file. It needs no key, and works once, within a minute.

        Every file's hash is checked first, so a large export takes a while. 409: a file is damaged or missing.
        """
        result = find_export(row, export)
        store = config.store(row.id)
        folder = layout.exported(result.path)
        try:
            for name, file in result.files.items():
                check_file(store, f"{folder}/{name}", file)
        except DamagedError as error:
            problem = str(error).removeprefix(store.location(f"{folder}/"))
            raise RefusedError(
                409, f"Export {export} of {row.id} is damaged: {problem}. Tell the administrator."
            ) from None
        files = [FileToZip(name, f"{folder}/{name}", file["size"]) for name, file in result.files.items()]
        return {"path": links.create(store, files, zip_name=f"{row.name}-{export}")}

    return router


def _batches(rows: Iterable[Json]) -> Iterator[list[Json]]:
    """Yield the rows in lists of `_ROWS_PER_WRITE`, since each piece of a streamed response costs a thread switch."""
    remaining = iter(rows)
    while batch := list(islice(remaining, _ROWS_PER_WRITE)):
        yield batch


def _stream_logs_body(lines: Iterable[Json], cursor: dict[str, int]) -> Iterator[str]:
    """Yield the JSON of a `Logs` body in pieces. Reading `lines` moves `cursor` on, so the cursor is written last."""
    yield '{"lines":['
    separator = ""
    for batch in _batches(lines):
        items_without_brackets = to_json(batch)[1:-1]
        yield separator + items_without_brackets
        separator = ","
    cursor_as_text = json.dumps(cursor)
    yield f'],"cursor":{json.dumps(cursor_as_text)}}}'


def _json_lines_response(rows: Iterable[Json]) -> StreamingResponse:
    """Return a response that streams each row as one line of JSON."""

    def pieces() -> Iterator[str]:
        for batch in _batches(rows):
            yield "".join(to_json(row) + "\n" for row in batch)

    return StreamingResponse(pieces(), media_type="application/x-ndjson")
