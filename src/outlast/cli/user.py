"""`outlast user`."""

import json
import shlex
from typing import Annotated

import typer

import outlast
from outlast.cli.arguments import AsJson, Database, ServerFolder
from outlast.cli.text import print_accounts

app = typer.Typer()
user = typer.Typer(help="Manage a server's users, on its own machine. It need not be running.", no_args_is_help=True)
app.add_typer(user, name="user")

UserName = Annotated[str, typer.Argument(metavar="NAME")]


@user.command("add")
def add_user(
    name: UserName,
    folder: ServerFolder,
    budget: Annotated[str | None, typer.Option(metavar="TIME", help="Time of one rank, such as 2h.")] = None,
    trusted: Annotated[bool | None, typer.Option(help="Their jobs may run code, as the server's account.")] = None,
    admin: Annotated[bool | None, typer.Option(help="They see every account and run, and may cancel any.")] = None,
    database: Database = None,
    as_json: AsJson = False,
) -> None:
    """Add a user, and print their key. It is stored only as a hash, so it cannot be shown again.

    Adding a revoked user gives them a new key, and keeps their runs, charges and roles.
    """
    account = outlast.add_user(name, dir=folder, budget=budget, trusted=trusted, admin=admin, database=database)
    if as_json:
        print(json.dumps({"name": name, "key": account["key"]}))
        return
    roles = "".join(f" ({role})" for role in ("admin", "trusted") if account[role])
    print(f"The key of {name}{roles}, which is shown only now:\n\n  export OUTLAST_KEY={account['key']}\n")


@user.command("list")
def list_users(folder: ServerFolder, database: Database = None, as_json: AsJson = False) -> None:
    """Show each user's budget, charges and balance."""
    accounts = outlast.list_users(dir=folder, database=database)
    if as_json:
        print(json.dumps(accounts))
    else:
        print_accounts(accounts)


# Unknown options are let through, so that `-1h` gets the message about times.
@user.command("budget", context_settings={"ignore_unknown_options": True})
def set_budget(
    name: UserName,
    time: Annotated[str, typer.Argument(metavar="TIME", help="The new total, such as 10h; or +2h to add to it.")],
    folder: ServerFolder,
    database: Database = None,
    as_json: AsJson = False,
) -> None:
    """Change a user's budget. Runs that hold a reservation keep it."""
    account = outlast.set_budget(name, time, dir=folder, database=database)
    if as_json:
        print(json.dumps(account))
    else:
        print_accounts([account])


@user.command("revoke")
def revoke_user(name: UserName, folder: ServerFolder, database: Database = None) -> None:
    """Make a user's key useless, at once. Their runs go on unless an administrator cancels them."""
    outlast.revoke_user(name, dir=folder, database=database)
    print(f"The key of {name} is revoked. For a new one: outlast user add {name} --dir {shlex.quote(str(folder))}")
