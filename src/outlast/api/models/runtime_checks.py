"""`outlast verify --runtime`: starting each of a run's exports in each runtime that is installed."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from pathlib import Path

from transformers import PreTrainedTokenizerBase

from outlast.api.models.run_models import export_locations, local_export_folder, model_at
from outlast.devices.hardware import default_device
from outlast.errors import InputError
from outlast.exports.client_rows import ClientRow, client_rows
from outlast.exports.formats import FORMATS
from outlast.exports.kept_update import kept_update_share
from outlast.exports.runtime_checks.check import RuntimeCheck, RuntimeReport
from outlast.exports.runtimes import RUNTIMES
from outlast.job.resolved import ModelJob
from outlast.models.chat.tokenizer import load_tokenizer
from outlast.models.precision import eval_precision
from outlast.runs.views.reader import RunReader
from outlast.system.scratch import exiting_on_signals
from outlast.text import counted
from outlast.training.objectives import data_spec
from outlast.workers.run_inputs import export_source_of

Note = Callable[[str], object]


def runtime_reports(run: RunReader, export: str | None, limit: int | None, note: Note) -> Iterator[RuntimeReport]:
    """Send up to `limit` of the job's rows to each export in each of its runtimes, and yield a report on each pair.

    With `export`, only that export is checked, and it is an error if none of its runtimes is installed. `note` is
    called with each sentence about what is checked and what is not.
    """
    names = [run.export_named(export).work.name] if export else list(export_locations(run))
    if not names:
        raise InputError(f"{run.path} has no export yet. Let it finish, with one under exports in its job.")
    # Only the job is needed here. A Trainer's run names no model, so a checkpoint must describe it.
    with exiting_on_signals(), model_at(run, 0 if run.settings["model"] else None) as model:
        tokenizer = load_tokenizer(model.job.model_spec)
        origin, all_rows = client_rows(model.job, data_spec(model.job), tokenizer)
        rows = _evenly_spaced(list(all_rows), limit)
        note(f"Sending {origin}: {counted(len(rows), 'request')} to each runtime.")
        for name in names:
            yield from _check_export(run, model.job, name, tokenizer, rows, bool(export), note)


def _evenly_spaced(rows: list[ClientRow], limit: int | None) -> list[ClientRow]:
    """Return at most `limit` rows, taken at even intervals, so that the whole file is sampled."""
    count = min(limit or len(rows), len(rows))
    return [rows[number * len(rows) // count] for number in range(count)]


def _check_export(
    run: RunReader,
    job: ModelJob,
    name: str,
    tokenizer: PreTrainedTokenizerBase,
    rows: Sequence[ClientRow],
    needs_a_runtime: bool,
    note: Note,
) -> Iterator[RuntimeReport]:
    """Yield a report on the export `name` for each installed runtime that loads its format."""
    with ExitStack() as stack:
        folder = local_export_folder(run, name, stack)
        export_format = FORMATS[job.exports[name].format]
        start_lines = export_format.usage(job.model_spec, folder)
        installed = [runtime for runtime in start_lines if RUNTIMES[runtime].is_installed()]
        missing = " or ".join(runtime for runtime in start_lines if runtime not in installed)
        if needs_a_runtime and not installed:
            raise InputError(f"Export {name} runs in {missing}. Put one of them on PATH.")
        if missing:
            note(f"Export {name} is not tried in {missing}: not found on PATH.")
        if not installed:
            return
        kept_update = _kept_update(run, name, folder, note)
        device = default_device()
        precision = eval_precision("auto", job.model_spec, device)
        model = export_format.load(job.model_spec, folder, tokenizer, precision, device)
        check = RuntimeCheck(job, name, folder, model, tokenizer, rows)
        for runtime in installed:
            if check.needs_greedy_options(runtime):
                note(f"{runtime} is asked for greedy answers, since those of its own cannot be compared.")
            yield check.in_runtime(runtime, start_lines[runtime], kept_update)


def _kept_update(run: RunReader, name: str, folder: Path, note: Note) -> float | None:
    """Return the share of training's change to the weights that the export has, or None if that cannot be measured."""
    step = run.export_named(name).work.step
    if step and all(commit.step != step for commit in run.read_state().stored):
        note(f"The checkpoint of export {name} has been freed, so their weights are not compared.")
        return None
    with model_at(run, step, with_rows=False) as trained:
        source = export_source_of(trained.job, None, trained.weights, trained.metadata)
        return kept_update_share(source, trained.job.exports[name], folder)
