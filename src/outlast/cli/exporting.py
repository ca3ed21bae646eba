"""`outlast export`."""

import sys
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from outlast.cli.arguments import ExportName, RunName, Step
from outlast.cli.text import print_table
from outlast.errors import InputError

if TYPE_CHECKING:
    from outlast.job.settings.evals import Export
    from outlast.runs.views.reader import Run

app = typer.Typer()


def _text(metavar: str, help: str) -> Any:
    return typer.Option(metavar=metavar, help=help)


@app.command()
def export(
    run: RunName,
    step: Step = None,
    format: Annotated[str | None, _text("F", "hf (the default), adapter, gguf, int8, int4, fp8 or w4a8.")] = None,
    to: Annotated[Path | None, _text("FOLDER", "A new or empty folder. By default ./NAME-STEP-FORMAT.")] = None,
    dtype: Annotated[str | None, _text("TYPE", "hf: bf16, fp16 or fp32.")] = None,
    quantization: Annotated[str | None, _text("TYPE", "gguf: q8_0 (the default), q4_0, q4_1, bf16 or f16.")] = None,
    group_size: Annotated[
        int | None, typer.Option(min=1, help="int4 and w4a8: the weights that share a scale.")
    ] = None,
    calibration: Annotated[str | None, _text("FILE", "4 bits: other rows than the training rows, or none.")] = None,
    no_score: Annotated[bool, typer.Option("--no-score", help="Load the files again, but run no evals.")] = False,
    push: Annotated[str | None, _text("REPO", "Upload it to this repository of the Hugging Face hub.")] = None,
    public: Annotated[bool, typer.Option("--public", help="With --push: not as a private repository.")] = False,
    existing: ExportName = None,
) -> None:
    """Export any kept checkpoint into a folder, with its scores and a model card.

    \b
    The files are loaded in a new process and scored by the job's evals. The folder appears whole or not at all,
    and the run is not changed, so this works while it trains.
      outlast export my-run --to model
      outlast export my-run --step 200 --format gguf --quantization q4_0
      outlast export my-run --export small --push me/my-model    upload one that the run has made
    """
    from outlast.job.paths import absolute
    from outlast.runs.views.reader import open_run

    rows = calibration if calibration in (None, "none") else absolute(str(calibration), "data", Path.cwd())
    given = {"format": format, "dtype": dtype, "quantization": quantization, "group_size": group_size}
    given = {key: value for key, value in (given | {"calibration": rows}).items() if value is not None}
    if (existing or public) and not push:
        raise InputError(f"--{'export' if existing else 'public'} is for uploading. Add --push REPO.")
    if existing and (given or to or step is not None):
        raise InputError("--export names one that is already written. Give only --push and --public with it.")
    settings, opened = _settings(given), open_run(run)
    _refuse_occupied(to)

    from outlast.api.run_models import export_folder, job_and_facts
    from outlast.exports.hub import push as pushing
    from outlast.system.scratch import exiting_on_signals, temporary_folder

    with exiting_on_signals(), ExitStack() as stack:
        folder = export_folder(opened, existing, stack) if existing else None
        settings = job_and_facts(opened)[0].exports[existing] if existing else settings
        repository = push and pushing.open_repository(push, public, settings)
        to = stack.enter_context(temporary_folder()) / "export" if push and not to else to
        folder = folder or _write(opened, step, settings, to, not no_score)
        if repository:
            address, changes = pushing.push(folder, repository, settings, f"Export {existing or settings.format}")
            print(f"Uploaded to {address}, with its card in {changes.card}.")
            if changes.deleted:
                print(f"Deleted there, as parts of the model that it replaces: {', '.join(changes.deleted)}.")


def _settings(given: dict[str, Any]) -> "Export":
    from pydantic import ValidationError

    from outlast.job.settings.evals import Export

    try:
        return Export.model_validate(given)
    except ValidationError as error:
        fault = error.errors()[0]
        flag = "".join(f"--{key} {given[str(key)]}: no such {key}. " for key in fault["loc"])
        cause = fault["msg"].removeprefix("Value error, ").replace("Input should be", "Use")
        raise InputError(f"{flag}{cause.replace('group_size', '--group-size')}.") from None


def _write(run: "Run", step: int | None, settings: "Export", to: Path | None, score: bool) -> Path:
    from outlast.api.export_folder import export_model
    from outlast.api.run_models import model_at
    from outlast.exports.card import score_rows, weights_text
    from outlast.runs.views.reader import journal_of
    from outlast.system import scratch

    with model_at(run, step) as model:
        target = to or Path(f"{model.job.name}-{model.step}-{settings.format}")
        _refuse_occupied(target)
        print(f"Exporting step {model.step} as {settings.format}.", file=sys.stderr)
        known = journal_of(run).state.scores(model.step)
        scores, reference = export_model(model, settings, target.resolve(), known, score)
    if scores:
        header = ("metric", "rows", f"step {model.step}", settings.format, "change")
        print_table([header, *score_rows(scores, reference)])
    if not scratch.holds(target):
        print(f"Wrote {target}: {weights_text(target)}, and a card in README.md.")
    return target


def _refuse_occupied(folder: Path | None) -> None:
    from outlast.system.scratch import sweep_inside

    if folder and folder.parts[:1] and folder.parts[0].endswith(":"):
        raise InputError("--to takes a local folder, not a URL. Export there, then copy it.")
    if folder:  # What a killed export has left there or beside it goes, even if this one is refused.
        sweep_inside(folder)
        sweep_inside(folder.resolve().parent)
    if folder and folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise InputError(f"{folder} is in use, and nothing is overwritten. Name a new or empty folder with --to.")
