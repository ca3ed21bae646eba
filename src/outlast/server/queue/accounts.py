"""Users, their keys and their budgets."""

import hashlib
import math
import re
import secrets

import sqlalchemy as sa

from outlast.errors import InputError
from outlast.job.durations import Duration
from outlast.server.queue.database import UserRow, users
from outlast.storage.records import Json

_MAX_HOURS = 10**9
_SELECT_BY_KEY = sa.select(users).where(users.c.key_hash == sa.bindparam("hash"))


def add_user(
    engine: sa.Engine, name: str, budget: str | None, trusted: bool | None = None, admin: bool | None = None
) -> str:
    """Add a user, and return their key, of which only a hash is stored.

    Adding a revoked user gives them a new key. They keep their budget and roles, except those that are given here.
    """
    if not re.fullmatch(r"\w[\w.@+-]{0,63}", name):
        raise InputError(f"{name!r} cannot be a user's name. Use up to 64 letters, digits and . _ @ + -")
    key = f"outlast_{secrets.token_urlsafe(32)}"
    columns = {
        "key_hash": key_hash(key),
        "trusted": trusted,
        "admin": admin,
        "budget": None if budget is None else parse_milliseconds(budget),
    }
    given: Json = {column: value for column, value in columns.items() if value is not None}
    try:
        with engine.begin() as connection:
            restore_revoked = users.update().where(users.c.name == name, users.c.key_hash.is_(None)).values(given)
            if not connection.execute(restore_revoked).rowcount:
                if budget is None:
                    raise InputError("A new user needs a budget. Add, for example, --budget 2h.")
                connection.execute(users.insert().values({"name": name, "trusted": False, "admin": False} | given))
    except sa.exc.IntegrityError:
        raise InputError(f"{name} is a user already. For a new key, revoke the old one and add them again.") from None
    return key


def set_budget(engine: sa.Engine, name: str, budget: str) -> UserRow:
    """Change a user's budget, and return their row. `10h` is a new total, and `+2h` is added to the total."""
    milliseconds = parse_milliseconds(budget.removeprefix("+"))
    if budget.startswith("+"):
        return _update_user(engine, name, budget=users.c.budget + milliseconds)
    return _update_user(engine, name, budget=milliseconds)


def revoke(engine: sa.Engine, name: str) -> UserRow:
    """Make a user's key useless, and return their row. Their account and their runs stay."""
    return _update_user(engine, name, key_hash=None)


def all_users(engine: sa.Engine) -> list[UserRow]:
    with engine.connect() as connection:
        return list(connection.execute(sa.select(users).order_by(users.c.name)))


def user_with_key(engine: sa.Engine, key: str) -> UserRow | None:
    with engine.connect() as connection:
        return connection.execute(_SELECT_BY_KEY, {"hash": key_hash(key)}).first()


def balance(user: UserRow) -> int:
    """Return the milliseconds of a user's budget that are neither charged nor reserved. This can be negative."""
    return int(user.budget - user.reserved - user.charged)


def account_of(user: UserRow) -> Json:
    """Return a user's roles and budget as the API shows them, in seconds."""
    return {
        "name": user.name,
        "trusted": user.trusted,
        "admin": user.admin,
        "revoked": user.key_hash is None,
        "budget_seconds": user.budget / 1000,
        "reserved_seconds": user.reserved / 1000,
        "charged_seconds": user.charged / 1000,
        "balance_seconds": balance(user) / 1000,
    }


def parse_milliseconds(text: str) -> int:
    """Return a time such as `45min` in whole milliseconds, rounded up. Raise InputError for steps or tokens."""
    try:
        duration = Duration.parse(text)
    except ValueError:
        duration = None
    if not duration or (duration.amount and duration.unit != "seconds") or duration.amount > _MAX_HOURS * 3600:
        raise InputError(f"{text!r} is not a time of at most {_MAX_HOURS:,} hours. Write, for example, 45min or 2h.")
    return math.ceil(round(duration.amount * 1000, 3))


def key_hash(key: str) -> str:
    """Return a key's stored hash. A key is 256 random bits, so a slow or salted hash would add nothing."""
    return hashlib.sha256(key.encode()).hexdigest()


def _update_user(engine: sa.Engine, name: str, **columns: object) -> UserRow:
    """Set columns of the user with this name, and return the changed row."""
    with engine.begin() as connection:
        if not connection.execute(users.update().where(users.c.name == name).values(**columns)).rowcount:
            raise InputError(f"There is no user named {name}. See outlast user list.")
        return connection.execute(sa.select(users).where(users.c.name == name)).one()
