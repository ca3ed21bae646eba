"""The form that `data.format` gives every prompt of a job, where there is one."""

import re
from typing import Any

from outlast.data.formats.columns import Columns
from outlast.data.formats.interpret import interpret
from outlast.data.formats.stream import Source
from outlast.data.readers.rows import BadRow, Piece
from outlast.data.training_data import training_sources
from outlast.errors import InputError
from outlast.job.resolved import DataSpec
from outlast.models.chat.prompt_form import PromptForm, split_form
from outlast.models.chat.template import MARKER

_CELL = re.compile(rf"{MARKER}\d+{MARKER}")


def prompt_form(data: DataSpec | None, tokenizer: Any) -> PromptForm:
    """The form that all the job's prompts have. Where they have several, only a client can tell which one it means."""
    if not data or not (data.format or any(source.format for source in data.train)):
        # A model that is only converted keeps the form that it came with.
        return split_form(tokenizer.get_chat_template())[0]
    if not data.train:
        return _form_of(Columns.of(data)) or PromptForm()
    forms = [form for form in map(_form_of_rows, training_sources(data)) if form]
    pieces = {form.pieces for form in forms}
    systems = {form.system for form in forms}
    return PromptForm(pieces.pop() if len(pieces) == 1 else ("", ""), systems.pop() if len(systems) == 1 else "")


def _form_of_rows(rows: Source) -> PromptForm | None:
    """None for running text, which is no prompt."""
    columns = rows.columns
    if columns.strict:
        return _form_of(columns)
    # Among several sources, data.format may be meant for only some.
    try:
        first = next(
            (entry for entry in rows.entries(need_answer=False) if not isinstance(entry.meaning, BadRow)), None
        )
    except InputError as error:
        cause = f"Only the rows of {rows.key} show whether data.format builds their prompts, and they cannot be read"
        raise InputError(f"{cause}: {error}", rows.key) from None
    if not first or isinstance(first.meaning, Piece):
        return None
    filled = [name for name, setting in columns.named if setting == "format"]
    is_built = not filled or any(columns.has(first.row or {}, name) for name in filled)
    return _form_of(columns) if is_built else PromptForm()


def _form_of(columns: Columns) -> PromptForm | None:
    """Found by reading a row whose cells are markers."""
    row = {name: f"{MARKER}{number}{MARKER}" for number, (name, _) in enumerate(columns.named)}
    # A job need not name a column that has one of our own names.
    if "instruction" in columns.formats and not _CELL.search(_question(row, columns) or ""):
        row.setdefault("input", f"{MARKER}{len(columns.named)}{MARKER}")
    if "text" in {*columns.formats, *columns.renamed}:
        return None
    system = _system(row, columns)
    question = _question(row, columns) or ""
    pieces = tuple(_CELL.split(question))
    # With nothing at either end, a message that has the form could not be told from one that lacks it.
    has_one_column = len(set(_CELL.findall(question))) == 1 and bool(pieces[0] or pieces[-1])
    return PromptForm(pieces, system) if has_one_column else PromptForm(system=system)


def _question(row: dict[str, str], columns: Columns) -> str | None:
    """None unless the settings make a single question of the row."""
    try:
        _, meaning = interpret(row, columns, need_answer=False)
    except BadRow:
        return None
    turns = [] if isinstance(meaning, Piece) else [turn for turn in meaning[0].asked if turn["role"] != "system"]
    return str(turns[0]["content"]) if len(turns) == 1 else None


def _system(row: dict[str, str], columns: Columns) -> str:
    """One that is the same for every row."""
    system = str(columns.fields(row, need_answer=False).fields["system"]) if "system" in columns.formats else ""
    return system if system.strip() and not _CELL.search(system) else ""
