"""The settings under `data` that say how the user's file is read: its encoding, its columns and its bad rows."""

import re
import shlex
from dataclasses import dataclass, replace

from outlast.api.init.draft import Draft, Setting
from outlast.data.formats.columns import Columns
from outlast.data.formats.source import Source
from outlast.data.inspect.guess import Guess, guess
from outlast.data.inspect.guess_header import missing_header
from outlast.data.inspect.survey import Survey
from outlast.errors import InputError
from outlast.job.loader import read_job
from outlast.text import counted

_MAX_BAD_SHARE = 0.1


@dataclass(frozen=True)
class ReadingOptions:
    """What the user has said about the file, through the arguments of `init`."""

    encoding: str
    has_header: bool | None
    columns: dict[str, str]
    formats: dict[str, str]
    ignore: list[str]
    skip_bad_rows: bool


def guess_reading(path: str, options: ReadingOptions) -> tuple[Guess, Draft]:
    """Read the file at `path`, and return a guess of what it holds, with the settings that read it that way."""
    given = {
        "train": path,
        "encoding": options.encoding,
        "columns": options.columns,
        "ignore": options.ignore,
        "format": options.formats,
    }
    # Reading a job checks the options. Its model is never loaded.
    data = read_job({"model": {"pretrained": "any"}, "data": given}).data
    source = Source(path, "FILE", replace(Columns.of(data), strict=True), encoding=data.encoding)
    source.columns = replace(source.columns, header=missing_header(source, options.has_header))
    guessed = guess(source)

    draft = Draft()
    if data.encoding != "utf-8":
        draft["data.encoding"] = Setting(data.encoding)
    draft |= _column_settings(guessed.columns, options)
    return guessed, draft | _bad_row_settings(guessed.survey, options.skip_bad_rows)


def _column_settings(columns: Columns, options: ReadingOptions) -> Draft:
    """Return the settings that map the file's columns to the job's fields, leaving out those that would be empty."""
    meaning = "what the model is given, and what it learns"
    if columns.renamed != options.columns or columns.formats != options.formats:
        meaning = f"a guess: {meaning}"
    draft = {
        "data.header": Setting(list(columns.header), "the first line is a row, so the columns get these names"),
        "data.columns": Setting(dict(columns.renamed), meaning),
        "data.format": Setting(dict(columns.formats), "" if columns.renamed else meaning),
        "data.ignore": Setting(list(columns.ignored)),
        "data.spellings": Setting(list(columns.spellings), "some rows write these labels a little differently"),
    }
    return {key: setting for key, setting in draft.items() if setting.value}


def _bad_row_settings(survey: Survey, skip_bad_rows: bool) -> Draft:
    """Return the setting that skips the file's bad rows, or raise `InputError` if skipping them is not safe.

    Unless the user asks, only a few rows that are empty or broken are skipped. Many bad rows, or a row that may have
    been misread, suggest that the guess of the columns is wrong.
    """
    if not survey.bad_rows:
        return {}
    cause = _settings_as_flags(survey.first_misread or survey.first_bad)
    if survey.bad_rows == survey.rows:
        raise InputError(f"{cause}.")
    if not skip_bad_rows and (survey.first_misread or survey.bad_rows > _MAX_BAD_SHARE * survey.rows):
        count = f"Of {counted(survey.rows, 'row')}, {survey.bad_rows:,} cannot be read, so no job was written"
        raise InputError(f"{cause}. {count}. Fix them, or leave them out with --skip-bad-rows.")
    without_folder = re.sub(r"^.*/(?=[^/]*?:\d+[: ])", "", survey.first_bad)
    return {
        "data.on_bad_row": Setting("skip", f"leaves out {counted(survey.bad_rows, 'row')}, as in {without_folder:.120}")
    }


def _settings_as_flags(message: str) -> str:
    """Rewrite the job settings that an error message proposes as flags of `outlast init`, since no job exists yet."""

    def format_flag(match: re.Match[str]) -> str:
        pattern = match[2].replace("\\n\\n", " ")
        return "--format " + shlex.quote(f"{match[1]}={pattern}")

    def ignore_flag(match: re.Match[str]) -> str:
        return "--ignore " + shlex.quote(match[1])

    def column_flags(match: re.Match[str]) -> str:
        flags = []
        for pair in match[1].split(", "):
            field, _, column = pair.partition(": ")
            flags.append("--column " + shlex.quote(f"{field}={column}"))
        return " ".join(flags)

    message = re.sub(r'data\.format: \{(\w+): "([^"]*)"\}', format_flag, message)
    message = re.sub(r"data\.ignore: \[(.*?)\]", ignore_flag, message)
    return re.sub(r"data\.columns: \{(.*?)\}", column_flags, message)
