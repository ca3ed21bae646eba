"""`outlast.init`, and the job file that it may write."""

import json
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from outlast.api.arguments import PathLike, as_list, model_location, rows_location
from outlast.api.display import Display, default_display
from outlast.api.init.draft import Draft, as_job_dict, as_yaml
from outlast.api.init.fields import columns_and_formats
from outlast.api.process_state import in_callers_process
from outlast.errors import InputError
from outlast.job.paths import PathKind, absolute
from outlast.job.stored.frames import Rows
from outlast.runs.views.reader import RunReader
from outlast.storage.records import Json
from outlast.text import escape_invisible
from outlast.wording import worded, worded_for_python

if TYPE_CHECKING:
    from outlast.api.init.training_settings import ChosenJob
    from outlast.data.inspect.guess import Guess

_PATH_SETTINGS: dict[str, PathKind] = {"model.pretrained": "model", "data.train": "data"}


@worded_for_python
def init(
    rows: Rows | PathLike,
    *,
    model: RunReader | PathLike | None = None,
    to: PathLike | None = None,
    encoding: str = "utf-8",
    header: bool | None = None,
    column: Mapping[str, str | Sequence[str]] | None = None,
    format: Mapping[str, str] | None = None,
    ignore: str | Sequence[str] = (),
    skip_bad_rows: bool = False,
    display: Display | None = None,
) -> Json:
    """Return a job for the rows as a dict, with a model and settings that fit this machine, and evals that suit them.

    `rows` is a path, or rows in memory, which the dict then holds under `data.train`. The columns are guessed, unless
    `column={"prompt": "question"}` names them or `format={"prompt": "Ticket: {body}"}` builds a field from them. With
    `to`, the job is also written to that new file. The job has passed `check`, whose warnings go to the display.
    """
    display = display or default_display()
    job_file = None if to is None else Path(to)
    is_path = isinstance(rows, str | os.PathLike)
    if job_file and (job_file.exists() or job_file.is_symlink()):
        raise InputError(f"{job_file} exists, and nothing is overwritten. Name a new file with --to.")
    if job_file and not is_path:
        raise InputError(f"{job_file} cannot hold rows that are in memory. Save them to a file, or leave out `to`.")
    columns, formats = columns_and_formats(column or {}, format or {})
    ignored = as_list(ignore)
    path = rows_location(rows, "rows", lambda name: name in ignored)
    with in_callers_process(display):
        from outlast.api.init.reading_settings import ReadingOptions, guess_reading
        from outlast.api.init.training_settings import choose_job

        options = ReadingOptions(encoding, header, columns, formats, ignored, skip_bad_rows)
        guessed, reading = guess_reading(path, options)
        chosen = choose_job(path, model_location(model), guessed, reading)
    job = as_job_dict(_with_paths_from(Path.cwd(), chosen.draft))
    if not is_path:
        job["data"]["train"] = rows
    if job_file:
        _write_job_file(chosen, job_file)
        if chosen.chat_template:
            job["data"]["chat_template"] = str(job_file.with_suffix(".jinja"))
    elif note := _note_on_columns(guessed):  # A job file has comments that say the same.
        display.note(note)
    for warning in chosen.warnings:
        display.note(f"Warning: {worded(warning)}")
    return job


def _note_on_columns(guessed: "Guess") -> str:
    """Return sentences that say where the job's fields come from and which columns it leaves out, or else ""."""
    sources = {**guessed.columns.renamed, **guessed.columns.formats}
    sentences = []
    if sources:
        fields = ", ".join(f"{field} from {source!r}" for field, source in sources.items())
        sentences.append(f"The job takes {fields}.")
    if guessed.unused:
        sentences.append(f"The model sees nothing of {', '.join(map(repr, guessed.unused))}.")
    return " ".join(sentences)


def _write_job_file(chosen: "ChosenJob", job_file: Path) -> None:
    """Write the job as YAML, and any chat template and schema that it needs beside it. None may exist already."""
    draft = _with_paths_from(job_file.absolute().parent, chosen.draft)
    files = {}
    if chosen.chat_template:
        template_file = job_file.with_suffix(".jinja")
        if template_file.exists():
            cause = f"{template_file} exists, and this job needs a template there."
            raise InputError(f"{cause} Name another job with --to.")
        files[template_file] = chosen.chat_template
        draft["data.chat_template"] = draft["data.chat_template"]._replace(value=template_file.name)
    answers = draft.get("evals.answers")
    if answers and isinstance(answers.value, dict) and "schema" in answers.value:
        schema_file = job_file.with_suffix(".schema.json")
        if schema_file.exists():
            raise InputError(f"{schema_file} exists, and this job needs a schema there. Name another job with --to.")
        schema_text = json.dumps(answers.value["schema"], indent=2, ensure_ascii=False)
        files[schema_file] = f"{schema_text}\n"
        draft["evals.answers"] = answers._replace(value=answers.value | {"schema": schema_file.name})
    heading = f"# For {escape_invisible(chosen.data_summary)}. outlast check shows how the model will see them."
    files[job_file] = f"{heading}\n{as_yaml(draft)}"
    try:
        job_file.parent.mkdir(parents=True, exist_ok=True)
        for path, text in files.items():
            with path.open("x", encoding="utf-8") as file:
                file.write(text)
    except OSError as error:
        raise InputError(f"{error.filename}: {error.strerror}. Name another file with --to.") from None


def _with_paths_from(folder: Path, draft: Draft) -> Draft:
    """Return a copy of the draft whose model and data paths are written as a job file in `folder` should have them."""
    copy = dict(draft)
    for key, kind in _PATH_SETTINGS.items():
        copy[key] = draft[key]._replace(value=_path_from(folder, str(draft[key].value), kind))
    return copy


def _path_from(folder: Path, path: str, kind: PathKind) -> str:
    """Return an absolute path relative to `folder` if it lies near, and else as it is. So are URLs and hub names."""
    if not path.startswith("/"):
        return path
    start = os.path.normpath(folder)
    relative = os.path.relpath(path, start)
    # From a folder that is reached through a link, `..` has two meanings.
    is_ambiguous = relative.startswith("..") and os.path.realpath(start) != start
    if is_ambiguous or relative.startswith(("../..", "~")):
        return path
    could_be_hub_name = absolute(relative, kind, Path(start)) != path
    return f"./{relative}" if could_be_hub_name else relative
