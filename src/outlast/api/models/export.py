"""`Run.export`: any kept checkpoint, in any format, into a folder or onto the Hugging Face hub."""

from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from pathlib import Path

from pydantic import ValidationError

from outlast.api.display import Display
from outlast.api.models.kept_model import unload_model
from outlast.api.process_state import in_callers_process
from outlast.api.scores import Score, scores_of_result
from outlast.errors import InputError, OutlastError
from outlast.job.settings.evals import Export
from outlast.runs.journal.entries import Score as EvalResult
from outlast.runs.views.reader import RunReader
from outlast.storage.records import Json
from outlast.system.scratch import exiting_on_signals, sweep_inside, temporary_folder


@dataclass(frozen=True)
class Upload:
    """What was done in a repository of the hub."""

    url: str
    card: str
    """The path of the export's card in the repository."""
    deleted: list[str]
    """The repository's files that were deleted, as parts of the model that the export replaces."""


@dataclass(frozen=True)
class ExportResult:
    """What `Run.export` wrote or uploaded."""

    step: int
    format: str
    path: Path | None = None
    """The new folder, or None if the export was only uploaded."""
    upload: Upload | None = None
    results: dict[str, EvalResult] = field(default_factory=dict, repr=False)
    """Each eval's result for the export, as a run would store it."""
    checkpoint_results: dict[str, EvalResult] = field(default_factory=dict, repr=False)

    def scores(self) -> list[Score]:
        """Return the checkpoint's scores and then the export's, as `Run.scores(stderr=True)` does.

        The export's have the name of the format as their `export`.
        """
        scores: list[Score] = []
        for export_name, results in ((None, self.checkpoint_results), (self.format, self.results)):
            for eval_name, result in results.items():
                scores += scores_of_result(eval_name, result, self.step, export_name)
        return scores


@dataclass(frozen=True)
class ExportRequest:
    """The arguments of `Run.export`. `settings` holds those keys of a job's export that the caller gave."""

    step: int | None
    settings: Json
    to: Path | None
    score: bool
    push: str | None
    public: bool
    existing: str | None
    """The name of one of the run's own exports, to upload in place of a new export."""


def export_run(run: RunReader, request: ExportRequest, display: Display) -> ExportResult:
    """Check the request, then write the export, upload it, or both. The run's folder is not changed."""
    _check_combination(request)
    settings = _validated(request.settings)
    if request.to:
        _require_free_folder(request.to)
    unload_model()
    with in_callers_process(display), exiting_on_signals(), ExitStack() as stack:
        if request.existing:
            return _upload_existing(run, request, stack)
        if request.push:
            return _write_and_upload(run, request, settings, display, stack)
        return _write(run, request, settings, display)


def _check_combination(request: ExportRequest) -> None:
    """Raise `InputError` if the request has arguments that do not go together."""
    if not request.push and (request.existing or request.public):
        flag = "--export" if request.existing else "--public"
        raise InputError(f"{flag} is for uploading. Add --push REPO.")
    if request.existing and (request.settings or request.to or request.step is not None):
        raise InputError("--export names one that is already written. Give only --push and --public with it.")


def _validated(settings: Json) -> Export:
    """Return the settings as an `Export`, or raise `InputError` with the first mistake, in terms of the flags."""
    try:
        return Export.model_validate(settings)
    except ValidationError as error:
        mistake = error.errors()[0]
        flag = "".join(f"--{key} {settings[str(key)]}: no such {key}. " for key in mistake["loc"][:1])
        cause = mistake["msg"].removeprefix("Value error, ").replace("Input should be", "Use")
        raise InputError(f"{flag}{cause.replace('group_size', '--group-size')}.") from None


def _require_free_folder(folder: Path) -> None:
    """Raise `InputError` unless `folder` is local, and new or empty."""
    if folder.parts and folder.parts[0].endswith(":"):
        raise InputError("--to takes a local folder, not a URL. Export there, then copy it.")
    # Whatever a killed export has left in the folder or beside it goes, even if this export is refused.
    sweep_inside(folder)
    sweep_inside(folder.resolve().parent)
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise InputError(f"{folder} is in use, and nothing is overwritten. Name a new or empty folder with --to.")


def _write(run: RunReader, request: ExportRequest, settings: Export, display: Display) -> ExportResult:
    """Write and score the export in the requested folder, or else in `./NAME-STEP-FORMAT`."""
    from outlast.api.models.export_writer import export_model
    from outlast.api.models.run_models import model_at

    with model_at(run, request.step) as model:
        target = request.to or Path(f"{model.job.name}-{model.step}-{settings.format}")
        _require_free_folder(target)
        display.note(f"Exporting step {model.step} as {settings.format}.")
        stored = run.read_state().scores(model.step)
        exported, reference = export_model(
            model, run.path, settings, target.resolve(), stored, request.score, display.note
        )
    return ExportResult(model.step, settings.format, target, results=exported, checkpoint_results=reference)


def _write_and_upload(
    run: RunReader, request: ExportRequest, settings: Export, display: Display, stack: ExitStack
) -> ExportResult:
    """Write the export and upload it. Unless the request names a folder, the files are written to a temporary one."""
    from outlast.exports.hub.push import open_repository

    assert request.push
    repository = open_repository(request.push, request.public, settings)  # first, so nothing is written in vain
    folder = request.to or stack.enter_context(temporary_folder()) / "export"
    written = _write(run, replace(request, to=folder), settings, display)
    try:
        upload = _upload(folder, repository, settings, settings.format)
    except OutlastError:
        if request.to:
            display.note(f"Wrote {request.to}, which is kept.")
        raise
    return replace(written, path=request.to, upload=upload)


def _upload_existing(run: RunReader, request: ExportRequest, stack: ExitStack) -> ExportResult:
    """Upload one of the exports that the run has made."""
    from outlast.api.models.run_models import job_and_metadata, local_export_folder
    from outlast.exports.hub.push import open_repository

    assert request.existing and request.push
    folder = local_export_folder(run, request.existing, stack)
    job, _ = job_and_metadata(run)
    settings = job.exports[request.existing]
    repository = open_repository(request.push, request.public, settings)
    upload = _upload(folder, repository, settings, request.existing)
    return ExportResult(run.export_named(request.existing).work.step, settings.format, upload=upload)


def _upload(folder: Path, repository: str, settings: Export, name: str) -> Upload:
    from outlast.exports.hub.push import push

    url, changes = push(folder, repository, settings, f"Export {name}")
    return Upload(url, changes.card, changes.deleted)
