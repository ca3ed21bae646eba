"""`outlast verify`."""

import json
import sys
from typing import Annotated

import typer

import outlast
from outlast.cli.arguments import RunName
from outlast.errors import InputError
from outlast.storage.records import Json
from outlast.text import counted, strip_control_characters

app = typer.Typer()

_REPLAY = "Also train again between the last two checkpoints."
_RUNTIME = "Also send the held-out rows to each export, in its real runtimes."


@app.command()
def verify(
    run: RunName,
    replay: Annotated[bool, typer.Option("--replay", help=_REPLAY)] = False,
    runtime: Annotated[bool, typer.Option("--runtime", help=_RUNTIME)] = False,
    export: Annotated[str | None, typer.Option(help="With --runtime: only this export.")] = None,
    limit: Annotated[int | None, typer.Option(min=1, help="With --runtime: at most this many rows.")] = None,
    as_json: Annotated[bool, typer.Option("--json", help="With --runtime: print JSON.")] = False,
) -> None:
    """Check every stored hash: the journal, checkpoints, metrics, predictions and exports.

    Exits 1 and lists the files that are damaged or missing. With --replay, it also exits 1 unless the bits agree. With
    --runtime, it also exits 1 if a runtime has another prompt, decoding or answer than ours. It changes nothing.
    """
    from outlast.cli.displays import NotesToFile

    if not runtime and (export or limit or as_json):
        raise InputError("--export, --limit and --json go with --runtime. Add it, or leave them out.")
    display = NotesToFile(sys.stderr if as_json else sys.stdout)
    on_report = None if as_json else print_runtime_report
    verification = outlast.verify(
        run, replay=replay, runtime=runtime, export=export, limit=limit, on_report=on_report, display=display
    )
    for problem in verification.problems:
        display.note(problem)
    if as_json and not verification.problems:
        print(json.dumps(verification.runtimes))
    raise typer.Exit(0 if verification.passed else 1)


def print_runtime_report(report: Json) -> None:
    """Print whether one export passes in one runtime, how many rows agree, its faults, and the first difference."""

    def share(count: int) -> str:
        return f"{count:,} of {report['rows']:,} ({count / max(report['rows'], 1):.0%})"

    runtime = report["runtime"]
    lines = [
        f"Export {report['export']} in {runtime} {'fails' if report['faults'] else 'passes'}.",
        f"  The same prompt: {share(report['same_prompt'])}. The same answer: {share(report['same_answer'])}.",
    ]
    if report["near_ties"]:
        answers = counted(report["near_ties"], "other answer")
        lines.append(f"  Rounding explains {answers}: two tokens were nearly tied.")
    for fault in report["faults"]:
        lines += [f"  {line}" for line in fault.splitlines()]
    if difference := report["first_difference"]:
        lines.append(f"  The first difference is in the {difference['kind']} for {difference['place']}:")
        lines.append(f"    {'ours:'.ljust(len(runtime) + 1)} {difference['ours']}")
        lines.append(f"    {runtime}: {difference['theirs']}")
    print(strip_control_characters("\n".join(lines)), flush=True)
