"""The commands of a server's administrator, which work on its folder."""

import json
import shlex
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from outlast.cli.arguments import AsJson
from outlast.cli.team import print_accounts
from outlast.errors import InputError
from outlast.text import needs_extra

if TYPE_CHECKING:
    from sqlalchemy import Engine

app = typer.Typer()
user = typer.Typer(help="Manage a server's users, on its own machine. It need not be running.", no_args_is_help=True)
app.add_typer(user, name="user")

Folder = Annotated[
    Path, typer.Option("--dir", metavar="FOLDER", help="The server's folder: runs, uploads and database.")
]
Database = Annotated[
    str | None,
    typer.Option(
        envvar="OUTLAST_DATABASE_URL",
        metavar="URL",
        help="postgresql://USER@HOST/NAME, which the folder remembers. Give a password only through the environment. "
        "By default SQLite, in the folder.",
    ),
]
UserName = Annotated[str, typer.Argument(metavar="NAME")]


@app.command()
def serve(
    folder: Folder,
    overrides: Annotated[
        list[str] | None,
        typer.Argument(metavar="[KEY=VALUE]...", help="compute and trackers settings for every job."),
    ] = None,
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 takes any free port.")] = 8000,
    host: Annotated[str, typer.Option(help="For other machines, put a TLS proxy in front.")] = "127.0.0.1",
    slots: Annotated[
        int | None, typer.Option(min=1, max=100_000, help="Ranks at once.  [default: the GPUs, or else the cores]")
    ] = None,
    allow: Annotated[
        list[str] | None,
        typer.Option(metavar="WHAT", help="A folder, s3:// prefix, hub name or harness task that jobs may read."),
    ] = None,
    upload_limit: Annotated[int, typer.Option(min=1, metavar="MB", help="The most that one job may upload.")] = 2000,
    rate_limit: Annotated[int, typer.Option(min=1, metavar="N", help="Requests a second, for each user.")] = 200,
    database: Database = None,
    runs: Annotated[
        str | None,
        typer.Option(metavar="URL", help="A bucket for the runs, which the folder remembers. Modal needs one."),
    ] = None,
) -> None:
    """Queue a team's jobs on shared machines, and charge each to its user's budget.

    The dashboard is at /, and the API is described at /docs. Stopping the server stops no run, and the next one picks
    them up.

    \b
      outlast serve --dir lab --allow 'HuggingFaceTB/*' --allow /data/corpora
      outlast serve --dir /shared/lab --slots 16 compute.launcher=slurm compute.partition=gpu
    """
    with _service_extra():
        from outlast.server.http.app import serve as run_server
        from outlast.server.rules import read_rules

    run_server(
        read_rules(folder, overrides or (), slots, allow or (), upload_limit, rate_limit, runs), database, host, port
    )


@user.command("add")
def add_user(
    name: UserName,
    folder: Folder,
    budget: Annotated[str | None, typer.Option(metavar="TIME", help="Time of one rank, such as 2h.")] = None,
    trusted: Annotated[bool | None, typer.Option(help="Their jobs may run code, as the server's account.")] = None,
    admin: Annotated[bool | None, typer.Option(help="They see every account and run, and may cancel any.")] = None,
    database: Database = None,
    as_json: AsJson = False,
) -> None:
    """Add a user, and print their key. It is stored only as a hash, so it cannot be shown again.

    Adding a revoked user gives them a new key, and keeps their runs, charges and roles.
    """
    engine = _open_database(folder, database, create=True)
    from outlast.server.queue import accounts

    key = accounts.add_user(engine, name, budget, trusted, admin)
    account = accounts.user_with_key(engine, key)
    roles = "".join(f" ({role})" for role in ("admin", "trusted") if getattr(account, role))
    text = f"The key of {name}{roles}, which is shown only now:\n\n  export OUTLAST_KEY={key}\n"
    print(json.dumps({"name": name, "key": key}) if as_json else text)


@user.command("list")
def list_users(folder: Folder, database: Database = None, as_json: AsJson = False) -> None:
    """Show each user's budget, charges and balance."""
    engine = _open_database(folder, database)
    from outlast.server.queue import accounts

    found = [accounts.account_of(row) for row in accounts.all_users(engine)]
    print(json.dumps(found)) if as_json else print_accounts(found)


# So that `-1h` is met by the message about times.
@user.command("budget", context_settings={"ignore_unknown_options": True})
def set_budget(
    name: UserName,
    time: Annotated[str, typer.Argument(metavar="TIME", help="The new total, such as 10h; or +2h to add to it.")],
    folder: Folder,
    database: Database = None,
    as_json: AsJson = False,
) -> None:
    """Change a user's budget. Runs that hold a reservation keep it."""
    engine = _open_database(folder, database)
    from outlast.server.queue import accounts

    account = accounts.account_of(accounts.set_budget(engine, name, time))
    print(json.dumps(account)) if as_json else print_accounts([account])


@user.command("revoke")
def revoke(name: UserName, folder: Folder, database: Database = None) -> None:
    """Make a user's key useless, at once. Their runs go on unless an administrator cancels them."""
    engine = _open_database(folder, database)
    from outlast.server.queue import accounts

    accounts.revoke(engine, name)
    print(f"The key of {name} is revoked. For a new one: outlast user add {name} --dir {shlex.quote(str(folder))}")


def _open_database(folder: Path, url: str | None, create: bool = False) -> "Engine":
    with _service_extra():
        from outlast.server.queue.database import open_database

    if not create and not any((folder / name).exists() for name in ("outlast.sqlite", "database-url")):
        raise InputError(f"{folder} is not a server's folder. Give the --dir of outlast serve.")
    return open_database(folder.resolve(), url)


@contextmanager
def _service_extra() -> Iterator[None]:
    try:
        yield
    except ModuleNotFoundError:
        raise InputError(f"A server {needs_extra('service')}") from None
