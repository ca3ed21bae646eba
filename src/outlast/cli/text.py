"""Tables and times, as the commands print them."""

import textwrap
import time
from collections.abc import Mapping, Sequence

from outlast.storage.records import Json
from outlast.text import duration_text, escape_control_characters, strip_control_characters

_ACCOUNT_AMOUNTS = ("budget", "charged", "reserved", "balance")
_SHOWN_CHARACTERS = 400


def clock_time(seconds: float) -> str:
    """Return a Unix time as the local date and time of day."""
    return time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(seconds))


def print_table(rows: Sequence[Sequence[str]], indent: str = "") -> None:
    """Print rows of text with their columns aligned, and without any control characters."""
    from outlast.api.display.run_text import aligned

    for line in aligned(rows):
        print(indent + line)


def print_fields(lines: Sequence[tuple[str, object]]) -> None:
    """Print the texts of one row of the user's data, each after its label, in aligned columns."""
    width = max(len(label) for label, _ in lines)
    for label, text in lines:
        indented = textwrap.indent(_shortened(str(text)), " " * (width + 4))
        print(f"  {label:<{width}}  {indented.lstrip()}")


def _shortened(text: str) -> str:
    """Return a text with its control characters spelt out, and without its middle if it is long."""
    if len(text) > _SHOWN_CHARACTERS:
        half = _SHOWN_CHARACTERS // 2
        text = f"{text[:half]} [...] {text[-half:]}"
    return escape_control_characters(text)


def place_text(row: Mapping[str, object]) -> str:
    """Return `file:line` for a dict that has both, with the file's path from the working directory."""
    from outlast.api.display.run_text import with_relative_paths

    return escape_control_characters(with_relative_paths(f"{row['file']}:{row['line']}"))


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
