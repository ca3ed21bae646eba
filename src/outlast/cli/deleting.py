"""The question and the report that `rm`, `gc` and `cache --free` share."""

import sys
from typing import TYPE_CHECKING

from outlast.errors import InputError, OutlastError
from outlast.text import size_text, strip_control_characters

if TYPE_CHECKING:
    from outlast import Deletion


def require_consent() -> None:
    """Ask on the terminal whether to delete, and raise an error unless the answer is yes."""
    print("Delete? [y/N] ", end="", flush=True)
    answer = sys.stdin.readline()
    if not answer:
        raise InputError("\nNobody answered, so nothing was deleted. Add --yes.")
    if answer.strip().lower() not in ("y", "yes"):
        raise OutlastError("Nothing was deleted.")


def show_and_ask(deletion: "Deletion") -> bool:
    """Print what would be deleted, and return True if the user agrees. Any other answer raises an error."""
    _print_plan(deletion)
    require_consent()
    return True


def print_outcome(deletion: "Deletion", was_shown: bool) -> None:
    """Print what was freed, or that there was nothing to free. `was_shown` says that the plan is already on screen."""
    if not deletion.deleted:
        print(strip_control_characters(f"{deletion.run} has nothing to free."))
        _print_kept(deletion)
        return
    if not was_shown:
        _print_plan(deletion)
    print(f"Freed {size_text(deletion.bytes)}.")


def _print_plan(deletion: "Deletion") -> None:
    print(strip_control_characters(f"{deletion.run}: {deletion.what}: {size_text(deletion.bytes)}."))
    _print_kept(deletion)


def _print_kept(deletion: "Deletion") -> None:
    for kept in deletion.kept:
        print(strip_control_characters(f"Kept: {kept}."))
