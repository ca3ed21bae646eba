"""The warnings that a user gets about a source that has loaded: what in it is skipped, left out or not learned."""

from outlast.data.formats.catalog import METADATA_NAME
from outlast.data.formats.columns import quoted_names
from outlast.data.formats.conversation import RowKind
from outlast.data.tokenize.token_cache import BAD_ROWS_FILE, PreparedSource
from outlast.text import counted

_MAX_LISTED = 5
# The text for each note that tokenizing a row can leave.
_NOTES = {
    "reasoning_dropped": "the chat template leaves out the reasoning of {rows}, so it is not learned",
    "reasoning_off": "the chat template's prompt turns thinking off, so the reasoning of {rows} is not learned. To "
    "learn it, set the template's switch, as in data.template_kwargs: {{enable_thinking: true}}",
    "text_dropped": "the chat template leaves out the text beside a tool call in {rows}, so it is not learned",
    "kwargs_unread": "the chat template does not read all the chat_template_kwargs of {rows}",
    "special_tokens": "the chat template's turn markers are quoted in {rows}, and stay text there. If the rows are "
    "already in a chat format, set data.chat_template=none",
    "empty_turn": "a user turn is empty in {rows}",
    "same_sides": "chosen and rejected are the same in {rows}, which teaches nothing and is left out",
}


def source_warnings(prepared: PreparedSource, learned_as: RowKind, is_scored: bool = False) -> list[str]:
    """Return the warnings about one source, each of which begins with the source's name.

    `is_scored` says that the source is an eval's, and so is not trained on.
    """
    warnings = [_NOTES[note].format(rows=counted(rows, "row")) + "." for note, rows in sorted(prepared.notes.items())]
    if prepared.bad_rows:
        warnings.append(_bad_rows_warning(prepared))
    for column, rows in prepared.rows_marked_bad.items():
        warnings.append(
            f"only the answers that {column!r} marks as good are learned, which leaves out {counted(rows, 'row')}. "
            f"If that column means something else, set data.ignore: [{column}]."
        )
    if prepared.source.passed_over_files:
        warnings.append(_passed_over_warning(prepared.source.passed_over_files))
    if prepared.kind == "text" and "text" not in prepared.source.columns.mapped_fields:
        unused = [name for name in prepared.unused_columns if not METADATA_NAME.fullmatch(name)]
        if unused:
            warnings.append(_running_text_warning(unused, is_scored))
    if prepared.kind != learned_as:
        warnings.append("the objective compares no pairs, so only the chosen reply of each pair is learned.")
    return [f"{prepared.source.name}: {warning}" for warning in warnings]


def _bad_rows_warning(prepared: PreparedSource) -> str:
    lines = [f"skipped {counted(prepared.bad_rows, 'bad row')}:", *prepared.first_bad_rows[:_MAX_LISTED]]
    if prepared.bad_rows > _MAX_LISTED:
        lines.append(f"All are listed in {prepared.folder / BAD_ROWS_FILE}")
    return "\n  ".join(lines)


def _passed_over_warning(files: list[str]) -> str:
    names = files[:_MAX_LISTED]
    if len(files) > _MAX_LISTED:
        names.append("...")
    return f"passed over {counted(len(files), 'file')}: {', '.join(names)}. To read one, name it by a path or a glob."


def _running_text_warning(unused_columns: list[str], is_scored: bool) -> str:
    answer = unused_columns[0][:40]
    use = "scored" if is_scored else "learned"
    aim = "score answers against" if is_scored else "learn to answer with"
    return (
        f"text is {use} as running text, without {quoted_names(unused_columns)}. "
        f"To {aim} a column, set "
        f"data.columns: {{prompt: text, completion: {answer}}}; if running text is meant, {{text: text}}."
    )
