"""`outlast verify --runtime`: each of a run's exports, in each runtime that is installed."""

import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import asdict
from pathlib import Path
from typing import Any

from outlast.api.run_models import export_folder, model_at
from outlast.devices.hardware import default_device, eval_precision
from outlast.errors import InputError
from outlast.exports.client_rows import client_rows, needs_greedy_options
from outlast.exports.formats import FORMATS
from outlast.exports.kept_update import kept_share
from outlast.exports.runtime_checks.check import RuntimeCheck, RuntimeReport
from outlast.exports.runtimes import RUNTIMES
from outlast.models.chat.tokenizer import load_tokenizer
from outlast.runs.views.reader import Run, export_named, open_run
from outlast.system.scratch import exiting_on_signals
from outlast.text import counted, plain
from outlast.training.objectives import data_spec
from outlast.workers.run_inputs import source_of

Tell = Callable[[str], object]


def verify_runtimes(
    run: Run | str | os.PathLike[str], export: str | None = None, limit: int | None = None
) -> list[dict[str, Any]]:
    """Start a run's exports in the runtimes that are installed, and compare their replies with ours.

    Returns one dict for each export and runtime, as `outlast verify --runtime --json` prints them.
    """
    opened = run if isinstance(run, Run) else open_run(run)
    return [asdict(report) for report in runtime_reports(opened, export, limit, lambda _: None)]


def runtime_reports(run: Run, export: str | None, limit: int | None, tell: Tell) -> Iterator[RuntimeReport]:
    """`tell` is given each sentence about what is checked, and what is not."""
    names = [export_named(run, export).work.name] if export else [each["name"] for each in run.status()["exports"]]
    if not names:
        raise InputError(f"{run.path} has no export yet. Let it finish, with one under exports in its job.")
    with exiting_on_signals(), model_at(run, 0 if run.settings["model"] else None) as start:
        job = start.job
        tokenizer = load_tokenizer(job.model_spec)
        origin, found = client_rows(job, data_spec(job), tokenizer)
        rows = list(found)
        count = min(limit or len(rows), len(rows))
        rows = [rows[number * len(rows) // count] for number in range(count)]
        tell(f"Sending {origin}: {counted(count, 'request')} to each runtime.")
        device = default_device()
        precision = eval_precision("auto", job.train.precision, device)
        for name in names:
            with ExitStack() as stack:
                folder = export_folder(run, name, stack)
                kind = FORMATS[job.exports[name].format]
                usage = kind.usage(job.model_spec, folder)
                missing = [runtime for runtime in usage if not RUNTIMES[runtime].is_installed()]
                if export and len(missing) == len(usage):
                    raise InputError(f"Export {name} runs in {' or '.join(missing)}. Put one of them on PATH.")
                if missing:
                    tell(f"Export {name} is not tried in {' or '.join(missing)}: not found on PATH.")
                if len(missing) == len(usage):
                    continue
                kept = _kept_update(run, name, folder, tell)
                model = kind.load(job.model_spec, folder, tokenizer, precision, device)
                check = RuntimeCheck(job, name, folder, model, tokenizer, rows)
                for runtime, lines in usage.items():
                    if runtime not in missing:
                        if needs_greedy_options(job, runtime):
                            tell(f"{runtime} is asked for greedy answers, since those of its own cannot be compared.")
                        yield check.in_runtime(runtime, lines, kept)
                del model, check


def _kept_update(run: Run, name: str, folder: Path, tell: Tell) -> float | None:
    step = export_named(run, name).work.step
    if step and step not in [each.step for each in run.checkpoints()]:
        tell(f"The checkpoint of export {name} has been freed, so their weights are not compared.")
        return None
    with model_at(run, step, with_rows=False) as trained:
        source = source_of(trained.job, None, trained.weights, trained.facts)
        return kept_share(source, trained.job.exports[name], folder)


def print_report(report: RuntimeReport) -> None:
    def share(count: int) -> str:
        return f"{count:,} of {report.rows:,} ({count / max(report.rows, 1):.0%})"

    lines = [f"Export {report.export} in {report.runtime} {'fails' if report.faults else 'passes'}."]
    lines.append(f"  The same prompt: {share(report.same_prompt)}. The same answer: {share(report.same_answer)}.")
    if report.near_ties:
        lines.append(f"  Rounding explains {counted(report.near_ties, 'other answer')}: two tokens were nearly tied.")
    lines += [f"  {line}" for fault in report.faults for line in fault.splitlines()]
    difference = report.first_difference
    if difference:
        width = len(report.runtime) + 1
        lines.append(f"  The first difference is in the {difference.kind} for {difference.place}:")
        lines.append(f"    {'ours:':<{width}} {difference.ours}")
        lines.append(f"    {report.runtime}: {difference.theirs}")
    print(*map(plain, lines), sep="\n", flush=True)
