"""The server's routes. A run is reached only through `own_run`, and that only through `caller`."""

import json
import logging
from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from typing import Annotated, Any

import sqlalchemy as sa
from fastapi import APIRouter, Depends, HTTPException, Path, Query, Request, Response
from fastapi.responses import FileResponse, StreamingResponse
from fastapi.security import HTTPAuthorizationCredentials, HTTPBearer
from pydantic import Field, TypeAdapter, ValidationError

from outlast.errors import InputError
from outlast.runs import layout
from outlast.runs.journal.state import Result
from outlast.runs.views.reader import export_named
from outlast.server import messages
from outlast.server.admission import submission, uploads
from outlast.server.dashboard.routes import dashboard_router
from outlast.server.http.downloads import Downloads, chunks
from outlast.server.http.limits import RateLimit, Turns
from outlast.server.http.team_catalog import TeamCatalog
from outlast.server.protocol import RefusedError, is_run_id
from outlast.server.queue import accounts, ledger, removal
from outlast.server.queue.run_views import Views
from outlast.server.rules import Rules
from outlast.storage.records import Json
from outlast.storage.store import to_json

log = logging.getLogger("outlast")
Credentials = Annotated[HTTPAuthorizationCredentials | None, Depends(HTTPBearer(auto_error=False))]
_CURSOR = TypeAdapter(dict[str, Annotated[int, Field(ge=0, lt=2**40)]])
_OCTETS = "application/octet-stream"
_BYTES: Json = {"content": {_OCTETS: {"schema": {"type": "string", "format": "binary"}}}}
_LINES: dict[int | str, Json] = {200: {"content": {"application/x-ndjson": {}}}}


def routers(rules: Rules, engine: sa.Engine, wake: Callable[[], None]) -> list[APIRouter]:
    views, rate, turns = Views(rules, engine), RateLimit(rules.requests_per_second), Turns()

    def caller(request: Request, credentials: Credentials) -> sa.Row:
        user = credentials and accounts.user_with_key(engine, credentials.credentials)
        rate.check(user.id if user else request.client and request.client.host)
        if not user:
            cause = "The key is wrong or has been revoked." if credentials else "This server needs a key."
            raise HTTPException(401, f"{cause} Ask its administrator for one.", {"WWW-Authenticate": "Bearer"})
        return user

    def own_run(request: Request, credentials: Credentials, run: str) -> sa.Row:
        user = caller(request, credentials)  # called here, since each dependency costs a passage through a thread
        if not (found := is_run_id(run) and ledger.find(engine, run, user)):
            raise RefusedError(404, f"You have no run {run!r:.40} on this server. See outlast queue --all.")
        return found

    User = Annotated[Any, Depends(caller)]
    OwnRun = Annotated[Any, Depends(own_run)]
    api, downloads = APIRouter(prefix="/api"), Downloads()

    def visible(user: User) -> TeamCatalog:
        return TeamCatalog(rules, engine, views, user)

    def entry(run_id: str) -> Json:
        wake()
        run = ledger.find(engine, run_id)
        assert run
        return views.entry(run, views.waits() if run.state == "queued" else {})

    def published(run: sa.Row, export: str) -> Result:
        try:
            return export_named(views.open(run.id), export)
        except InputError as error:
            raise RefusedError(404, str(error).replace(rules.location(run.id), run.id)) from None

    @api.get("/me", response_model=messages.Account)
    def account(user: User) -> Json:
        """Your budget, and this server's limits."""
        limits = {"slots": rules.slots, "allowed": rules.allowed, "upload_bytes": rules.upload_bytes}
        return accounts.account_of(user) | limits

    @api.get("/team", response_model=messages.Team)
    def team(user: User) -> Json:
        """For an administrator: who holds which slots, and every account."""
        if not user.admin:
            raise RefusedError(403, "Only an administrator sees the team. For your own account, ask /api/me.")
        held = [run for run in ledger.unfinished(engine) if run.slots]
        holders = [{"run": run.id, "name": run.name, "user": run.user, "slots": run.slots} for run in held]
        everybody = list(map(accounts.account_of, accounts.all_users(engine)))
        return {"slots": rules.slots, "holders": holders, "accounts": everybody}

    @api.put("/files/{sha256}", status_code=204, openapi_extra={"requestBody": _BYTES})
    async def upload(user: User, sha256: Annotated[str, Path(pattern=messages.SHA256)], request: Request) -> None:
        """Store one file, whose bytes are the body, for jobs to name by its SHA-256."""
        await uploads.receive(rules.uploads(user.id), sha256, request.stream(), rules.upload_bytes, user.trusted)

    @api.post("/runs", response_model=messages.Submitted)
    def submit(user: User, body: messages.Submission) -> Json:
        """Reserve `budget.time` x ranks, and queue the job. An identical job returns its run, and reserves nothing.

        402: over the balance. 403: not open to a user who is not trusted. 409: upload the `missing` files first.
        """
        run_id, new = submission.submit(rules, engine, user, body.job, body.files)
        if new:
            log.info("%s of %s: submitted.", run_id, user.name)
        return entry(run_id) | {"new": new}

    @api.get("/runs", response_model=list[messages.Entry])
    def queue(
        user: User,
        all: bool = False,
        limit: Annotated[int, Query(ge=1, le=1000)] = 1000,
        offset: Annotated[int, Query(ge=0, le=10**9)] = 0,
    ) -> list[Json]:
        """Your unfinished runs in order of turn; with `all`, ended ones too, newest first."""
        return views.queue(user, all, limit, offset)

    @api.get("/runs/{run}", response_model=messages.Status)
    def status(request: Request, credentials: Credentials, run: str) -> Response:
        """What `outlast status --json` prints, with the fields of the queue's entry."""
        with turns.take():
            return Response(views.status_json(own_run(request, credentials, run)), media_type="application/json")

    @api.post("/runs/{run}/cancel", response_model=messages.Entry)
    def cancel(found: OwnRun) -> Json:
        """Take a run out of the queue, or ask it to save and stop. An ended run is left as it is."""
        ledger.cancel(engine, found)
        return entry(found.id)

    @api.post("/runs/{run}/requeue", response_model=messages.Entry)
    def requeue(found: OwnRun, body: messages.Requeue) -> Json:
        """Continue a run that was cancelled, failed or ran out of budget, reserving the rest of its `budget.time`.

        For a run that is waiting, `time` is its new total. 402: over the balance. 409: it cannot go on so.
        """
        submission.requeue(rules, engine, found, body.time)
        return entry(found.id)

    @api.delete("/runs/{run}", response_model=messages.Freed)
    def remove(found: OwnRun, dry_run: bool = False) -> Json:
        """Delete an ended run's files. Its charges stand. 409: it is live, or another run needs it."""
        return removal.remove(rules, engine, found, dry_run)

    @api.post("/runs/{run}/gc", response_model=messages.Freed)
    def collect(found: OwnRun, dry_run: bool = False, all: bool = False) -> Json:
        """Delete an ended run's checkpoints; without `all`, not milestones, or the only unquantized weights."""
        return removal.collect(rules, engine, found, dry_run, all)

    @api.get("/runs/{run}/logs", response_model=messages.Logs)
    def logs(found: OwnRun, cursor: str = "{}", limit: Annotated[int | None, Query(ge=1, le=10**6)] = None) -> Response:
        """What the run's ranks, evals and exports printed, in order of time: all of it, or the next `limit` lines."""
        try:
            read = _CURSOR.validate_json(cursor)
        except ValidationError:
            raise InputError("cursor: send the one from the last reply, or none.") from None
        lines = islice(views.logs(found, read), limit)

        def reply() -> Iterator[str]:
            yield '{"lines":['
            for number, batch in enumerate(iter(lambda: list(islice(lines, 1000)), [])):
                yield "," * bool(number) + to_json(batch)[1:-1]
            yield f'],"cursor":{json.dumps(json.dumps(read))}}}'

        return StreamingResponse(reply(), media_type="application/json")

    @api.get("/runs/{run}/metrics", response_class=StreamingResponse, responses=_LINES)
    def metrics(found: OwnRun) -> Response:
        """One JSON line a step."""
        return _lines(views.open(found.id).metrics() if views.has_journal(found.id) else ())

    @api.get("/runs/{run}/events", response_class=StreamingResponse, responses=_LINES)
    def events(found: OwnRun, after: Annotated[int, Query(ge=0)] = 0) -> Response:
        """One JSON line for each decision in the journal with a `number` above `after`."""
        return _lines(event for event in views.events(found.id) if event["number"] > after)

    @api.get("/runs/{run}/exports/{export}", response_model=dict[str, messages.ExportedFile])
    def export_files(found: OwnRun, export: str) -> Json:
        """The files of an export, by name."""
        return published(found, export).files

    @api.get("/runs/{run}/exports/{export}/{name:path}", response_class=FileResponse, responses={200: _BYTES})
    def export_file(found: OwnRun, export: str, name: str) -> Response:
        """One file of an export."""
        result = published(found, export)
        store, path = rules.store(found.id), f"{layout.exported(result.path)}/{name}"
        if name not in result.files or not store.exists(path):
            raise RefusedError(404, f"Export {export} of {found.id} has no file {name!r:.200}.")
        if store.is_local:
            return FileResponse(store.location(path), media_type=_OCTETS, filename=name.rpartition("/")[2])
        size = result.files[name]["size"]
        return StreamingResponse(chunks(store, path, size), headers={"Content-Length": str(size)}, media_type=_OCTETS)

    @api.post("/runs/{run}/exports/{export}", response_model=messages.Link)
    def export_link(found: OwnRun, export: str) -> Json:
        """An address that gives the export as one zip file, with no key: once, and within a minute."""
        result = published(found, export)
        files = {name: (f"{layout.exported(result.path)}/{name}", each["size"]) for name, each in result.files.items()}
        return {"path": downloads.offer(rules.store(found.id), files, f"{found.name}-{export}")}

    return [api, downloads.router, dashboard_router(visible)]


def _lines(rows: Iterable[Json]) -> StreamingResponse:
    def batches(rest: Iterator[Json]) -> Iterator[str]:
        while batch := "".join(to_json(row) + "\n" for row in islice(rest, 1000)):
            yield batch

    return StreamingResponse(batches(iter(rows)), media_type="application/x-ndjson")
