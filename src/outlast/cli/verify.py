"""`outlast verify`."""

import json
import sys
from dataclasses import asdict
from typing import Annotated

import typer

from outlast.cli.arguments import RunName
from outlast.errors import InputError
from outlast.text import counted, plain

app = typer.Typer()


@app.command()
def verify(
    run: RunName,
    replay: Annotated[
        bool, typer.Option("--replay", help="Also train again between the last two checkpoints.")
    ] = False,
    runtime: Annotated[
        bool, typer.Option("--runtime", help="Also send the held-out rows to each export, in its real runtimes.")
    ] = False,
    export: Annotated[str | None, typer.Option(help="With --runtime: only this export.")] = None,
    limit: Annotated[int | None, typer.Option(min=1, help="With --runtime: at most this many rows.")] = None,
    as_json: Annotated[bool, typer.Option("--json", help="With --runtime: print JSON.")] = False,
) -> None:
    """Check every stored hash: the journal, checkpoints, metrics, predictions and exports.

    Exits 1 and lists the files that are damaged or missing. With --replay, it also exits 1 unless the bits agree. With
    --runtime, it also exits 1 if a runtime has another prompt, decoding or answer than ours. It changes nothing.
    """
    from outlast.runs import layout
    from outlast.runs.journal.journal import Journal
    from outlast.runs.maintenance.verify import verify as find_problems
    from outlast.runs.views.reader import locate, open_run
    from outlast.storage.store import open_to_read

    if not runtime and (export or limit or as_json):
        raise InputError("--export, --limit and --json go with --runtime. Add it, or leave them out.")
    output = sys.stderr if as_json else sys.stdout
    store = open_to_read(locate(run))
    problems = find_problems(store) if store.names(layout.JOURNAL) else []
    if problems:
        print(*map(plain, problems), sep="\n", file=output)
        raise typer.Exit(1)
    found = open_run(run).status()
    counts = f"{counted(len(found['checkpoints']), 'checkpoint')} and {counted(len(found['exports']), 'export')}"
    print(f"{store.url} is intact: its journal, its metrics, {counts}.", file=output)
    agrees = True
    if replay:
        from outlast.supervisor import replay as replaying

        agrees, finding = replaying.replay(store, Journal.open(store).state)
        print(*map(plain, finding.splitlines()), sep="\n", file=output)
    if runtime:
        agrees &= _passes_in_runtimes(run, export, limit, as_json)
    raise typer.Exit(0 if agrees else 1)


def _passes_in_runtimes(run: str, export: str | None, limit: int | None, as_json: bool) -> bool:
    from outlast.api.runtime_checks import print_report, runtime_reports
    from outlast.runs.views.reader import open_run

    def tell(sentence: str) -> None:
        print(plain(sentence), file=sys.stderr if as_json else sys.stdout, flush=True)

    reports = []
    for report in runtime_reports(open_run(run), export, limit, tell):
        reports.append(report)
        if not as_json:
            print_report(report)
    if not reports:
        tell("No runtime was found, so no export has been checked in one.")
    if as_json:
        print(json.dumps([asdict(report) for report in reports]))
    return not any(report.faults for report in reports)
