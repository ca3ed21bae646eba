"""`outlast cache`."""

import json
from typing import Annotated

import typer

import outlast
from outlast.cli.arguments import AsJson, Yes
from outlast.cli.deleting import require_consent
from outlast.cli.text import print_table
from outlast.errors import InputError
from outlast.text import size_text, strip_control_characters

app = typer.Typer()


@app.command()
def cache(
    free: Annotated[bool, typer.Option("--free", help="Empty it.")] = False, yes: Yes = False, as_json: AsJson = False
) -> None:
    """Show or free this machine's cache, which holds the rows of past runs.

    What is freed is made again from its files when a run needs it. Freeing is refused while a run or another command
    uses the cache. Files that outlast did not write there stay.
    """
    from outlast.storage.cache_usage import KINDS

    if yes and not free:
        raise InputError("--yes answers the question of --free. Add --free.")
    if as_json:
        if free and not yes:
            raise InputError("With --json nothing is asked. Add --yes.")
        print(json.dumps(outlast.free_cache() if free else outlast.cache_usage()))
        return
    usage = outlast.cache_usage()
    if not usage["kinds"]:
        print(strip_control_characters(f"{usage['path']} holds nothing of outlast's."))
        return
    print(strip_control_characters(f"{usage['path']}: {size_text(usage['bytes'])}."))
    print_table([(kind, size_text(size), KINDS.get(kind, "")) for kind, size in usage["kinds"].items()], indent="  ")
    if not free:
        print("Empty it with outlast cache --free.")
        return
    if not yes:
        require_consent()
    print(f"Freed {size_text(outlast.free_cache()['bytes'])}.")
