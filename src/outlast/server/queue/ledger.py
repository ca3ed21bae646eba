"""The queue's rows and the time that they hold. Each change is one transaction, under a lock on its user."""

import json
import math
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import sqlalchemy as sa

from outlast.runs.journal.migrate import upgraded
from outlast.server.protocol import LIVE, RefusedError
from outlast.server.queue.accounts import balance, milliseconds
from outlast.server.queue.database import charges, runs, users
from outlast.storage.records import Json
from outlast.text import clock_text, counted

MOST_UNFINISHED = 1000
# Without the job, which can be large and is seldom wanted.
_ROWS = sa.select(*(c for c in runs.c if c.name != "job"), users.c.name.label("user"), users.c.last_start).join(users)
_BY_ID = _ROWS.where(runs.c.id == sa.bindparam("id"))


def find(engine: sa.Engine, run_id: str, viewer: sa.Row | None = None) -> sa.Row | None:
    """With a `viewer`, another user's run is as good as absent."""
    with engine.connect() as connection:
        run = connection.execute(_BY_ID, {"id": run_id}).first()
    return run if run and (not viewer or viewer.admin or viewer.id == run.user_id) else None


def job_of(engine: sa.Engine, run_id: str) -> Json:
    with engine.connect() as connection:
        stored = connection.execute(sa.select(runs.c.job).where(runs.c.id == run_id)).scalar_one()
    return upgraded(json.loads(stored))


def unfinished(engine: sa.Engine) -> list[sa.Row]:
    """Everybody's, oldest first."""
    with engine.connect() as connection:
        return list(connection.execute(_ROWS.where(runs.c.state.in_(LIVE)).order_by(runs.c.submitted, runs.c.id)))


def newest(engine: sa.Engine, viewer: sa.Row, limit: int, offset: int) -> list[sa.Row]:
    query = _ROWS if viewer.admin else _ROWS.where(runs.c.user_id == viewer.id)
    with engine.connect() as connection:
        return list(connection.execute(query.order_by(runs.c.submitted.desc(), runs.c.id).limit(limit).offset(offset)))


def count(engine: sa.Engine, viewer: sa.Row) -> int:
    query = sa.select(sa.func.count()).select_from(runs)
    with engine.connect() as connection:
        return connection.execute(query if viewer.admin else query.where(runs.c.user_id == viewer.id)).scalar_one()


def naming(engine: sa.Engine, run_id: str) -> list[sa.Row]:
    """The runs whose jobs have that id in them."""
    with engine.connect() as connection:
        return list(connection.execute(_ROWS.where(runs.c.job.contains(run_id))))


def check_balance(user: sa.Row, job: Json, paid: int = 0) -> int:
    """What the job must reserve, if the user has that much. `paid` is what its run has been charged so far."""
    limit, ranks = job["budget"]["time"], job["compute"]["ranks"]
    needed = milliseconds(limit) * ranks - paid
    if needed > balance(user):
        asked, left, budget, charged, reserved = (
            clock_text(max(amount, 0) / 1000)
            for amount in (needed, balance(user), user.budget, user.charged, user.reserved)
        )
        raise RefusedError(
            402,
            f"The job would reserve {asked} (budget.time {limit} x {counted(ranks, 'rank')}), and {user.name}'s "
            f"balance is {left}: a budget of {budget}, less {charged} charged and {reserved} reserved. "
            "Lower budget.time, wait for a refund, or ask for a larger budget.",
            "budget.time",
        )
    return needed


def submit(
    engine: sa.Engine, user_id: int, run_id: str, job: Json, install: Callable[[], None], removed: sa.Row | None = None
) -> bool:
    """Reserve and queue, unless the run is there already. `install` puts its files in place before the commit.

    A run that has been `removed` begins again, in a new turn.
    """
    with _locked(engine, user_id) as connection:
        if (run := connection.execute(_BY_ID, {"id": run_id}).first()) and not (removed and removed.turn == run.turn):
            return False
        reserved = _reserve(connection, user_id, job, paid=0)
        install()
        if run:
            _update(connection, run, charged=0, **_next_turn(run, 0), **_waiting(job, reserved))
            return True
        row = {"id": run_id, "user_id": user_id, "name": job["name"], "ranks": job["compute"]["ranks"]}
        connection.execute(runs.insert().values(**row, **_waiting(job, reserved)))
        return True


def requeue(engine: sa.Engine, run: sa.Row, job: Json, old_entries: int) -> None:
    """Give an ended run another turn, reserving what is left of the job's budget."""
    with _locked(engine, run.user_id) as connection:
        if _current(connection, run).turn == run.turn:
            reserved = _reserve(connection, run.user_id, job, paid=run.charged)
            _update(connection, run, **_next_turn(run, old_entries), **_waiting(job, reserved))


def change_budget(engine: sa.Engine, run: sa.Row, job: Json) -> None:
    """Reserve for a waiting run's new `budget.time`. It keeps its place."""
    with _locked(engine, run.user_id) as connection:
        if (now := _current(connection, run)).state != "queued" or now.turn != run.turn:
            raise RefusedError(
                409, f"{run.id} has started, so its time is fixed. Cancel it, then requeue it with --time."
            )
        owner = users.c.id == run.user_id
        connection.execute(users.update().where(owner).values(reserved=users.c.reserved - now.reserved))
        needed = check_balance(connection.execute(sa.select(users).where(owner)).one(), job, now.charged)
        connection.execute(users.update().where(owner).values(reserved=users.c.reserved + needed))
        _update(connection, run, job=json.dumps(job), reserved=needed)


def start(engine: sa.Engine, run: sa.Row, slots: list[int]) -> bool:
    """False if it has been cancelled since it was read."""
    with _locked(engine, run.user_id) as connection:
        if _current(connection, run).state != "queued":
            return False
        _update(connection, run, state="running", slots=slots)
        connection.execute(users.update().where(users.c.id == run.user_id).values(last_start=time.time()))
        return True


def cancel(engine: sa.Engine, run: sa.Row) -> None:
    """A waiting run is refunded here. A started one is only marked, and the dispatcher stops it."""
    with _locked(engine, run.user_id) as connection:
        run = _current(connection, run)
        if run.state in LIVE:
            _update(connection, run, cancelled=True)
        if run.state == "queued":
            _settle(connection, run, "stopped", "Cancelled while it waited", 0)


def settle(engine: sa.Engine, run: sa.Row, state: str, message: str, used_seconds: float) -> None:
    """End the run's turn: charge what it used, and refund the rest. `used_seconds` is the total over all turns."""
    with _locked(engine, run.user_id) as connection:
        now = _current(connection, run)
        if now.state in LIVE and now.turn == run.turn:
            _settle(connection, now, state, message, used_seconds)


def _settle(connection: sa.Connection, run: sa.Row, state: str, message: str, used_seconds: float) -> None:
    charge = min(max(math.ceil(used_seconds * 1000) * run.ranks - run.charged, 0), run.reserved)
    row = {"run_id": run.id, "turn": run.turn, "reserved": run.reserved, "charged": charge, "time": time.time()}
    connection.execute(charges.insert().values(row))
    totals = {"reserved": users.c.reserved - run.reserved, "charged": users.c.charged + charge}
    connection.execute(users.update().where(users.c.id == run.user_id).values(totals))
    # PostgreSQL's text holds neither NUL nor a lone surrogate, and a message can quote a user's file.
    message = message.replace("\0", "").encode(errors="replace").decode()
    _update(connection, run, state=state, message=message, slots=[], reserved=0, charged=run.charged + charge)


def _reserve(connection: sa.Connection, user_id: int, job: Json, paid: int) -> int:
    needed = check_balance(connection.execute(sa.select(users).where(users.c.id == user_id)).one(), job, paid)
    waiting = sa.select(sa.func.count()).where(runs.c.state.in_(LIVE), runs.c.user_id == user_id)
    if connection.execute(waiting).scalar_one() >= MOST_UNFINISHED:
        fix = "Wait, or cancel some."
        raise RefusedError(402, f"You have {MOST_UNFINISHED} unfinished runs, which is the limit. {fix}")
    connection.execute(users.update().where(users.c.id == user_id).values(reserved=users.c.reserved + needed))
    return needed


def _next_turn(run: sa.Row, old_entries: int) -> Json:
    return {"turn": run.turn + 1, "old_entries": old_entries, "cancelled": False, "message": ""}


def _waiting(job: Json, reserved: int) -> Json:
    return {"job": json.dumps(job), "state": "queued", "reserved": reserved, "submitted": time.time()}


def _current(connection: sa.Connection, run: sa.Row) -> sa.Row:
    return connection.execute(_BY_ID, {"id": run.id}).one()


def _update(connection: sa.Connection, run: sa.Row, **values: object) -> None:
    connection.execute(runs.update().where(runs.c.id == run.id).values(**values))


@contextmanager
def _locked(engine: sa.Engine, user_id: int) -> Iterator[sa.Connection]:
    """A write that changes nothing takes PostgreSQL's lock on the row, and SQLite's on the file, until the commit."""
    with engine.begin() as connection:
        connection.execute(users.update().where(users.c.id == user_id).values(reserved=users.c.reserved))
        yield connection
