"""The queue's rows, and the time that they reserve and are charged. Amounts are milliseconds of one rank.

Each change is one transaction, under a lock on the user whose budget it touches.
"""

import json
import math
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import sqlalchemy as sa

from outlast.runs.journal.migrate import upgrade_job
from outlast.server.protocol import UNFINISHED_STATES, RefusedError
from outlast.server.queue.accounts import balance, parse_milliseconds
from outlast.server.queue.database import RunRow, UserRow, charges, runs, users
from outlast.storage.records import Json
from outlast.text import counted, duration_text

MAX_UNFINISHED_PER_USER = 1000
# The job is left out, because it can be large and is seldom wanted.
_RUN_COLUMNS = [column for column in runs.c if column.name != "job"]
_SELECT_RUNS = sa.select(*_RUN_COLUMNS, users.c.name.label("user"), users.c.last_start).join(users)
_SELECT_RUN_BY_ID = _SELECT_RUNS.where(runs.c.id == sa.bindparam("id"))


def find(engine: sa.Engine, run_id: str, viewer: UserRow | None = None) -> RunRow | None:
    """Return a run's row, or None. A `viewer` who is not an administrator finds only their own runs."""
    with engine.connect() as connection:
        run = connection.execute(_SELECT_RUN_BY_ID, {"id": run_id}).first()
    if run and viewer and not viewer.admin and viewer.id != run.user_id:
        return None
    return run


def job_of(engine: sa.Engine, run_id: str) -> Json:
    """Return a run's stored job, in this release's form. Its uploaded files are `upload://` paths."""
    with engine.connect() as connection:
        text = connection.execute(sa.select(runs.c.job).where(runs.c.id == run_id)).scalar_one()
    return upgrade_job(json.loads(text))


def unfinished(engine: sa.Engine) -> list[RunRow]:
    """Return every user's queued and running runs, oldest first."""
    query = _SELECT_RUNS.where(runs.c.state.in_(UNFINISHED_STATES)).order_by(runs.c.submitted, runs.c.id)
    with engine.connect() as connection:
        return list(connection.execute(query))


def newest(engine: sa.Engine, viewer: UserRow, limit: int, offset: int) -> list[RunRow]:
    """Return one page of the runs that a user may see, newest first."""
    query = _visible_to(viewer, _SELECT_RUNS).order_by(runs.c.submitted.desc(), runs.c.id)
    with engine.connect() as connection:
        return list(connection.execute(query.limit(limit).offset(offset)))


def count_visible(engine: sa.Engine, viewer: UserRow) -> int:
    """Return how many runs a user may see."""
    query = _visible_to(viewer, sa.select(sa.func.count()).select_from(runs))
    with engine.connect() as connection:
        return connection.execute(query).scalar_one()


def runs_that_mention(engine: sa.Engine, run_id: str) -> list[RunRow]:
    """Return the runs whose stored jobs contain `run_id` anywhere in their text."""
    with engine.connect() as connection:
        return list(connection.execute(_SELECT_RUNS.where(runs.c.job.contains(run_id))))


def check_balance(user: UserRow, job: Json, already_charged: int = 0) -> int:
    """Return the milliseconds that a job must reserve, or refuse the job if the user's balance is less.

    That is the job's `budget.time` for each of its ranks, less what its run has been charged in earlier turns.
    """
    time_limit = job["budget"]["time"]
    ranks = job["compute"]["ranks"]
    needed = parse_milliseconds(time_limit) * ranks - already_charged
    if needed > balance(user):
        raise RefusedError(
            402,
            f"The job would reserve {_time_text(needed)} (budget.time {time_limit} x {counted(ranks, 'rank')}), "
            f"and {user.name}'s balance is {_time_text(balance(user))}: a budget of {_time_text(user.budget)}, "
            f"less {_time_text(user.charged)} charged and {_time_text(user.reserved)} reserved. "
            "Lower budget.time, wait for a refund, or ask for a larger budget.",
            "budget.time",
        )
    return needed


def submit(
    engine: sa.Engine,
    user_id: int,
    run_id: str,
    job: Json,
    install_files: Callable[[], None],
    removed_run: RunRow | None = None,
) -> bool:
    """Reserve a job's budget and queue its run. Return False, and change nothing, if the run exists already.

    `install_files` is called before the commit. `removed_run` is the row of a run with this id whose files have been
    deleted. That run begins again, in a new turn, unless another request has restarted it first.
    """
    with _user_locked(engine, user_id) as connection:
        existing = connection.execute(_SELECT_RUN_BY_ID, {"id": run_id}).first()
        if existing and not (removed_run and removed_run.turn == existing.turn):
            return False
        reserved = _reserve(connection, user_id, job, already_charged=0)
        install_files()
        columns = _queued_columns(job, reserved)
        if existing:
            _update_run(connection, existing, charged=0, **_next_turn_columns(existing, old_entries=0), **columns)
        else:
            columns |= {"id": run_id, "user_id": user_id, "name": job["name"], "ranks": job["compute"]["ranks"]}
            connection.execute(runs.insert().values(columns))
        return True


def requeue(engine: sa.Engine, run: RunRow, job: Json, old_entries: int) -> None:
    """Give an ended run another turn, and reserve what is left of its budget. `old_entries` is its journal's length."""
    with _user_locked(engine, run.user_id) as connection:
        if _reread(connection, run).turn == run.turn:
            reserved = _reserve(connection, run.user_id, job, already_charged=run.charged)
            _update_run(connection, run, **_next_turn_columns(run, old_entries), **_queued_columns(job, reserved))


def change_budget(engine: sa.Engine, run: RunRow, job: Json) -> None:
    """Replace a waiting run's reservation with one for the `budget.time` in `job`. The run keeps its place."""
    with _user_locked(engine, run.user_id) as connection:
        current = _reread(connection, run)
        if current.state != "queued" or current.turn != run.turn:
            raise RefusedError(
                409, f"{run.id} has started, so its time is fixed. Cancel it, then requeue it with --time."
            )
        _update_user(connection, run.user_id, reserved=users.c.reserved - current.reserved)
        needed = check_balance(_read_user(connection, run.user_id), job, current.charged)
        _update_user(connection, run.user_id, reserved=users.c.reserved + needed)
        _update_run(connection, run, job=json.dumps(job), reserved=needed)


def start(engine: sa.Engine, run: RunRow, slots: list[int]) -> bool:
    """Mark a waiting run as running in these slots. Return False if it has been cancelled since its row was read."""
    with _user_locked(engine, run.user_id) as connection:
        if _reread(connection, run).state != "queued":
            return False
        _update_run(connection, run, state="running", slots=slots)
        _update_user(connection, run.user_id, last_start=time.time())
        return True


def cancel(engine: sa.Engine, run: RunRow) -> None:
    """Cancel a run. A waiting run is refunded here. A started run is only marked, and the dispatcher stops it."""
    with _user_locked(engine, run.user_id) as connection:
        run = _reread(connection, run)
        if run.state in UNFINISHED_STATES:
            _update_run(connection, run, cancelled=True)
        if run.state == "queued":
            _charge_and_refund(connection, run, "stopped", "Cancelled while it waited", used_seconds=0)


def settle(engine: sa.Engine, run: RunRow, final_state: str, message: str, used_seconds: float) -> None:
    """End a run's turn, unless it has ended already: charge what the run used, and refund the rest.

    `used_seconds` is the run's total over all its turns.
    """
    with _user_locked(engine, run.user_id) as connection:
        current = _reread(connection, run)
        if current.state in UNFINISHED_STATES and current.turn == run.turn:
            _charge_and_refund(connection, current, final_state, message, used_seconds)


def _charge_and_refund(
    connection: sa.Connection, run: RunRow, final_state: str, message: str, used_seconds: float
) -> None:
    """Record the charge for a run's turn, release its reservation and slots, and give it its final state.

    The charge is the time that all the run's ranks have used since the last charge, but never more than was reserved.
    """
    uncharged = math.ceil(used_seconds * 1000) * run.ranks - run.charged
    charge = min(max(uncharged, 0), run.reserved)
    connection.execute(
        charges.insert().values(run_id=run.id, turn=run.turn, reserved=run.reserved, charged=charge, time=time.time())
    )
    _update_user(connection, run.user_id, reserved=users.c.reserved - run.reserved, charged=users.c.charged + charge)
    # PostgreSQL's text holds neither NUL nor a lone surrogate, and a message can quote a user's file.
    message = message.replace("\0", "").encode(errors="replace").decode()
    _update_run(connection, run, state=final_state, message=message, slots=[], reserved=0, charged=run.charged + charge)


def _reserve(connection: sa.Connection, user_id: int, job: Json, already_charged: int) -> int:
    """Reserve a job's time in its user's budget, and return the amount. Refuse a user who has too many runs."""
    needed = check_balance(_read_user(connection, user_id), job, already_charged)
    count_unfinished = sa.select(sa.func.count()).where(runs.c.state.in_(UNFINISHED_STATES), runs.c.user_id == user_id)
    if connection.execute(count_unfinished).scalar_one() >= MAX_UNFINISHED_PER_USER:
        fix = "Wait, or cancel some."
        raise RefusedError(402, f"You have {MAX_UNFINISHED_PER_USER} unfinished runs, which is the limit. {fix}")
    _update_user(connection, user_id, reserved=users.c.reserved + needed)
    return needed


def _visible_to(viewer: UserRow, query: sa.Select) -> sa.Select:
    """Narrow a query of runs to the viewer's own, unless the viewer is an administrator."""
    return query if viewer.admin else query.where(runs.c.user_id == viewer.id)


def _time_text(milliseconds: int) -> str:
    """Format an amount for a message. A negative amount is shown as zero."""
    return duration_text(max(milliseconds, 0) / 1000)


def _next_turn_columns(run: RunRow, old_entries: int) -> Json:
    """Return the column values that begin a run's next turn."""
    return {"turn": run.turn + 1, "old_entries": old_entries, "cancelled": False, "message": ""}


def _queued_columns(job: Json, reserved: int) -> Json:
    """Return the column values of a run that joins the back of the queue now."""
    return {"job": json.dumps(job), "state": "queued", "reserved": reserved, "submitted": time.time()}


def _reread(connection: sa.Connection, run: RunRow) -> RunRow:
    """Return a run's row as it is now, since it may have changed before the lock was taken."""
    return connection.execute(_SELECT_RUN_BY_ID, {"id": run.id}).one()


def _read_user(connection: sa.Connection, user_id: int) -> UserRow:
    return connection.execute(sa.select(users).where(users.c.id == user_id)).one()


def _update_run(connection: sa.Connection, run: RunRow, **columns: object) -> None:
    connection.execute(runs.update().where(runs.c.id == run.id).values(**columns))


def _update_user(connection: sa.Connection, user_id: int, **columns: object) -> None:
    connection.execute(users.update().where(users.c.id == user_id).values(**columns))


@contextmanager
def _user_locked(engine: sa.Engine, user_id: int) -> Iterator[sa.Connection]:
    """Begin a transaction that excludes every other change to this user's budget, until it commits."""
    with engine.begin() as connection:
        # A write that changes nothing takes PostgreSQL's lock on the row, and SQLite's lock on the file.
        _update_user(connection, user_id, reserved=users.c.reserved)
        yield connection
