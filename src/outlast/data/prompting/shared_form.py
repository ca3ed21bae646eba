"""Finding the form that `data.format` gives every prompt of a job: the text that it puts around one column."""

import re

from transformers import PreTrainedTokenizerBase

from outlast.data.formats.columns import Columns
from outlast.data.formats.interpret import parse_row
from outlast.data.formats.source import Source
from outlast.data.readers.rows import BadRow, Row, TextPiece
from outlast.data.sampling.training_data import training_sources
from outlast.errors import InputError
from outlast.job.resolved import DataSpec
from outlast.models.chat.prompt_form import PromptForm, split_form
from outlast.models.chat.template import SENTINEL

_SENTINEL_CELL = re.compile(rf"{SENTINEL}\d+{SENTINEL}")


def prompt_form(data: DataSpec | None, tokenizer: PreTrainedTokenizerBase) -> PromptForm:
    """Return the form that all of a job's prompts have.

    Where the sources have different forms, the result has none, since only a client can tell which one it means.
    """
    if not data or not (data.format or any(source.format for source in data.train)):
        # A model that is only converted keeps the form that it came with.
        form, _ = split_form(tokenizer.get_chat_template())
        return form
    if not data.train:
        return _form_of_settings(Columns.of(data)) or PromptForm()
    forms = [form for form in map(_form_of_source, training_sources(data)) if form]
    distinct_pieces = {form.pieces for form in forms}
    distinct_systems = {form.system for form in forms}
    return PromptForm(
        pieces=distinct_pieces.pop() if len(distinct_pieces) == 1 else ("", ""),
        system=distinct_systems.pop() if len(distinct_systems) == 1 else "",
    )


def _form_of_source(source: Source) -> PromptForm | None:
    """Return the form of one training source's prompts, or None if it is running text and has no prompts."""
    columns = source.columns
    if columns.strict:
        return _form_of_settings(columns)
    # Among several sources, data.format may be meant for only some, so a row has to show.
    try:
        first = source.first_good_entry()
    except InputError as error:
        cause = f"Only the rows of {source.key} show whether data.format builds their prompts, and they cannot be read"
        raise InputError(f"{cause}: {error}", source.key) from None
    if not first or isinstance(first.parsed, TextPiece):
        return None
    return _form_of_settings(columns) if columns.patterns_apply_to(first.row or {}) else PromptForm()


def _form_of_settings(columns: Columns) -> PromptForm | None:
    """Return the form that these column settings give a prompt, or None if they make running text.

    The form is found by parsing a row whose cells are sentinels, and seeing what surrounds them.
    """
    row = {name: _sentinel_cell(number) for number, name in enumerate(columns.named_columns)}
    # A job need not name a column that has one of our own names.
    if "instruction" in columns.formats and not _SENTINEL_CELL.search(_only_question(row, columns)):
        row.setdefault("input", _sentinel_cell(len(columns.named_columns)))
    if "text" in columns.mapped_fields:
        return None
    system = _constant_system_prompt(row, columns)
    question = _only_question(row, columns)
    pieces = tuple(_SENTINEL_CELL.split(question))
    has_one_column = len(set(_SENTINEL_CELL.findall(question))) == 1
    # With nothing at either end, a message that has the form could not be told from one that lacks it.
    if has_one_column and (pieces[0] or pieces[-1]):
        return PromptForm(pieces, system)
    return PromptForm(system=system)


def _sentinel_cell(number: int) -> str:
    return f"{SENTINEL}{number}{SENTINEL}"


def _only_question(row: Row, columns: Columns) -> str:
    """Return the text of a row's prompt if that is a single turn beside any system prompt, and else an empty string."""
    try:
        _, parsed = parse_row(row, columns, need_answer=False)
    except BadRow:
        return ""
    if isinstance(parsed, TextPiece):
        return ""
    turns = [turn for turn in parsed[0].prompt_turns if turn["role"] != "system"]
    return str(turns[0]["content"]) if len(turns) == 1 else ""


def _constant_system_prompt(row: Row, columns: Columns) -> str:
    """Return the system prompt that `data.format` builds, if it holds none of the sentinel cells of `row`."""
    if "system" not in columns.formats:
        return ""
    system = str(columns.map_row(row, need_answer=False).fields["system"])
    return system if system.strip() and not _SENTINEL_CELL.search(system) else ""
