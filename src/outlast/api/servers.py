"""Keeping a team's server and its users, and the dashboard for one person. All of these need the `service` extra."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from outlast.api.arguments import PathLike, as_list, location_of, require_at_least
from outlast.errors import InputError
from outlast.runs.views.reader import RunReader, locate
from outlast.storage.records import Json
from outlast.text import needs_extra
from outlast.wording import worded_for_python

if TYPE_CHECKING:
    from sqlalchemy import Engine

    from outlast.job.loader import Overrides
    from outlast.server.web_server import WebServer

DATABASE_VARIABLE = "OUTLAST_DATABASE_URL"
_MAX_PORT = 65535


@worded_for_python
def dashboard(folder: RunReader | PathLike | None = None, *, port: int = 8765) -> "WebServer":
    """Start the dashboard of a run, or of the runs in a folder or URL, on 127.0.0.1. The default folder is ./runs.

    It returns at once, with a server that has the address to open as `url`, and runs until its `stop()`.
    """
    require_port(port)
    with needing_service_extra("The dashboard"):
        from outlast.server.dashboard.local import start_dashboard

    location = location_of(folder) if folder else "runs"
    if folder and "://" not in location and not Path(location).expanduser().is_dir():
        if not Path(locate(location)).is_dir():
            raise InputError(f"{location}: no such folder. Give a folder or URL that holds runs.")
        location = locate(location)
    return start_dashboard(location, port)


@worded_for_python
def serve(
    dir: PathLike,
    overrides: "Overrides" = (),
    *,
    port: int = 8000,
    host: str = "127.0.0.1",
    slots: int | None = None,
    allow: str | Sequence[str] = (),
    upload_limit: int = 2000,
    rate_limit: int = 200,
    database: str | None = None,
    runs: str | None = None,
) -> "WebServer":
    """Start a team's server on the folder `dir`, which holds its runs, uploads and database.

    It returns at once, with a server that has its address as `url`, and runs until its `stop()`, which stops no run.

    `overrides` are `compute` and `trackers` settings for every job. `slots` is how many ranks run at once, and `allow`
    lists what jobs may read beside their uploads. `upload_limit` is in MB for one job, and `rate_limit` in requests a
    second for one user. `database` is a PostgreSQL URL and `runs` a bucket's, both of which the folder remembers.
    """
    require_port(port)
    for name, value in (("slots", slots), ("upload_limit", upload_limit), ("rate_limit", rate_limit)):
        require_at_least(name, value, 1)
    with needing_service_extra("A server"):
        from outlast.server.config import read_server_config
        from outlast.server.http.app import start_server

    rules = read_server_config(Path(dir), overrides, slots, as_list(allow), upload_limit, rate_limit, runs)
    return start_server(rules, database or os.environ.get(DATABASE_VARIABLE), host, port)


@worded_for_python
def add_user(
    name: str,
    *,
    dir: PathLike,
    budget: str | None = None,
    trusted: bool | None = None,
    admin: bool | None = None,
    database: str | None = None,
) -> Json:
    """Add a user to the server in the folder `dir`, and return their account with their `key`, which is not stored.

    `budget` is time of one rank, such as "2h". A `trusted` user's jobs may run code, and an `admin` sees and may cancel
    every run. Adding a revoked user gives them a new key, and keeps whatever is not given here.
    """
    with _server_database(dir, database, create=True) as engine:
        from outlast.server.queue import accounts

        key = accounts.add_user(engine, name, budget, trusted, admin)
        user = accounts.user_with_key(engine, key)
        assert user
        return accounts.account_of(user) | {"key": key}


@worded_for_python
def list_users(*, dir: PathLike, database: str | None = None) -> list[Json]:
    """Return one flat dict for each user of the server in the folder `dir`: roles, budget, charges and balance."""
    with _server_database(dir, database) as engine:
        from outlast.server.queue import accounts

        return [accounts.account_of(user) for user in accounts.all_users(engine)]


@worded_for_python
def set_budget(name: str, time: str, *, dir: PathLike, database: str | None = None) -> Json:
    """Set a user's total budget, as in "10h", or add to it, as in "+2h", and return their account."""
    with _server_database(dir, database) as engine:
        from outlast.server.queue import accounts

        return accounts.account_of(accounts.set_budget(engine, name, str(time)))


@worded_for_python
def revoke_user(name: str, *, dir: PathLike, database: str | None = None) -> Json:
    """Make a user's key useless at once, and return their account. Their runs go on."""
    with _server_database(dir, database) as engine:
        from outlast.server.queue import accounts

        return accounts.account_of(accounts.revoke(engine, name))


@contextmanager
def _server_database(server_folder: PathLike, url: str | None, create: bool = False) -> Iterator["Engine"]:
    """Yield the database of a server's folder, and close its connections afterwards. The server need not be running."""
    with needing_service_extra("A server"):
        from outlast.server.queue.database import open_database

    folder = Path(server_folder)
    if not create and not any((folder / name).exists() for name in ("outlast.sqlite", "database-url")):
        raise InputError(f"{folder} is not a server's folder. Give the --dir of outlast serve.")
    engine = open_database(folder.resolve(), url or os.environ.get(DATABASE_VARIABLE))
    try:
        yield engine
    finally:
        engine.dispose()


@contextmanager
def needing_service_extra(what: str) -> Iterator[None]:
    """Turn a failed import in the block into an `InputError` that says that `what` needs the `service` extra."""
    try:
        yield
    except ModuleNotFoundError:
        raise InputError(f"{what} {needs_extra('service')}") from None


def require_port(port: int) -> None:
    require_at_least("port", port, 0)
    if port > _MAX_PORT:
        raise InputError(f"port must be at most {_MAX_PORT}, not {port}. 0 takes any free port.")
