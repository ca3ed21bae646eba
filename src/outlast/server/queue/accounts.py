"""Users, their keys and their budgets."""

import hashlib
import math
import re
import secrets

import sqlalchemy as sa

from outlast.errors import InputError
from outlast.job.durations import Duration
from outlast.server.queue.database import users
from outlast.storage.records import Json

_MOST_HOURS = 10**9
_BY_KEY = sa.select(users).where(users.c.key_hash == sa.bindparam("hash"))


def add_user(
    engine: sa.Engine, name: str, budget: str | None, trusted: bool | None = None, admin: bool | None = None
) -> str:
    """Returns the key, which is not stored. A revoked user gets a new key, and keeps whatever is not given here."""
    if not re.fullmatch(r"\w[\w.@+-]{0,63}", name):
        raise InputError(f"{name!r} cannot be a user's name. Use up to 64 letters, digits and . _ @ + -")
    key = f"outlast_{secrets.token_urlsafe(32)}"
    values: Json = {"key_hash": key_hash(key), "trusted": trusted, "admin": admin}
    values["budget"] = None if budget is None else milliseconds(budget)
    values = {column: value for column, value in values.items() if value is not None}
    try:
        with engine.begin() as connection:
            revoked = users.update().where(users.c.name == name, users.c.key_hash.is_(None))
            if not connection.execute(revoked.values(values)).rowcount:
                if budget is None:
                    raise InputError("A new user needs a budget. Add, for example, --budget 2h.")
                connection.execute(users.insert().values({"name": name, "trusted": False, "admin": False} | values))
    except sa.exc.IntegrityError:
        raise InputError(f"{name} is a user already. For a new key, revoke the old one and add them again.") from None
    return key


def set_budget(engine: sa.Engine, name: str, budget: str) -> sa.Row:
    """`10h` is the new total, and `+2h` adds to the total."""
    amount = milliseconds(budget.removeprefix("+"))
    return _change(engine, name, budget=users.c.budget + amount if budget.startswith("+") else amount)


def revoke(engine: sa.Engine, name: str) -> sa.Row:
    return _change(engine, name, key_hash=None)


def all_users(engine: sa.Engine) -> list[sa.Row]:
    with engine.connect() as connection:
        return list(connection.execute(sa.select(users).order_by(users.c.name)))


def user_with_key(engine: sa.Engine, key: str) -> sa.Row | None:
    with engine.connect() as connection:
        return connection.execute(_BY_KEY, {"hash": key_hash(key)}).first()


def balance(user: sa.Row) -> int:
    return int(user.budget - user.reserved - user.charged)


def account_of(user: sa.Row) -> Json:
    amounts = {"budget": user.budget, "reserved": user.reserved, "charged": user.charged, "balance": balance(user)}
    flags = {"trusted": user.trusted, "admin": user.admin, "revoked": user.key_hash is None}
    return {"name": user.name, **flags, **{f"{name}_seconds": amount / 1000 for name, amount in amounts.items()}}


def milliseconds(time: str) -> int:
    try:
        duration = Duration.parse(time)
    except ValueError:
        duration = None
    if not duration or (duration.amount and duration.unit != "seconds") or duration.amount > _MOST_HOURS * 3600:
        raise InputError(f"{time!r} is not a time of at most {_MOST_HOURS:,} hours. Write, for example, 45min or 2h.")
    return math.ceil(round(duration.amount * 1000, 3))


def _change(engine: sa.Engine, name: str, **values: object) -> sa.Row:
    with engine.begin() as connection:
        if not connection.execute(users.update().where(users.c.name == name).values(**values)).rowcount:
            raise InputError(f"There is no user named {name}. See outlast user list.")
        return connection.execute(sa.select(users).where(users.c.name == name)).one()


def key_hash(key: str) -> str:
    # A key is 256 random bits, so a slow or salted hash would add nothing.
    return hashlib.sha256(key.encode()).hexdigest()
