"""Tables and times, as the commands print them."""

import time
from collections.abc import Sequence

from outlast.storage.records import Json
from outlast.text import duration_text, strip_control_characters

_ACCOUNT_AMOUNTS = ("budget", "charged", "reserved", "balance")


def clock_time(seconds: float) -> str:
    """Return a Unix time as the local date and time of day."""
    return time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(seconds))


def print_table(rows: Sequence[Sequence[str]], indent: str = "") -> None:
    """Print rows of text with their columns aligned, and without any control characters."""
    from outlast.api.display.run_text import aligned

    for line in aligned(rows):
        print(indent + line)


def queue_entry_text(entry: Json) -> str:
    """Return a sentence that says in what state a server's run is, and how much time it holds or was charged."""
    amount = "reserved" if entry["reserved_seconds"] else "charged"
    state = entry["state"].replace("_", " ")
    duration = duration_text(entry[f"{amount}_seconds"])
    return strip_control_characters(
        f"{entry['run']} ({entry['name']}) is {state}, with {duration} {amount}. {entry['waiting']}".strip()
    )


def print_accounts(accounts: Sequence[Json]) -> None:
    """Print a table of a server's users, with their budgets, charges, balances and roles."""
    rows = [["user", *_ACCOUNT_AMOUNTS, ""]]
    for account in accounts:
        durations = [_signed_duration(account[f"{amount}_seconds"]) for amount in _ACCOUNT_AMOUNTS]
        roles = [role for role in ("admin", "trusted", "revoked") if account.get(role)]
        rows.append([account["name"], *durations, ", ".join(roles)])
    print_table(rows)


def _signed_duration(seconds: float) -> str:
    sign = "-" if seconds < 0 else ""
    return sign + duration_text(abs(seconds))
