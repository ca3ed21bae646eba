"""What a user should be told about a source that has loaded."""

from outlast.data.formats.catalog import METADATA
from outlast.data.formats.columns import listed
from outlast.data.formats.interpret import Kind
from outlast.data.tokenize.token_cache import Prepared
from outlast.text import counted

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


def warnings_of(prepared: Prepared, kind: Kind) -> list[str]:
    """`kind` is what the source is learned as."""
    found = [_NOTES[note].format(rows=counted(rows, "row")) + "." for note, rows in sorted(prepared.notes.items())]
    if prepared.bad_rows:
        rest = f"\n  All are listed in {prepared.folder / 'bad_rows.txt'}" if prepared.bad_rows > 5 else ""
        first = "".join(f"\n  {row}" for row in prepared.first_bad_rows[:5])
        found.append(f"skipped {counted(prepared.bad_rows, 'bad row')}:{first}{rest}")
    for column, rows in prepared.left_out.items():
        found.append(
            f"only the answers that {column!r} marks as good are learned, which leaves out {counted(rows, 'row')}. "
            f"If that column means something else, set data.ignore: [{column}]."
        )
    if passed := prepared.source.found[1]:
        named = ", ".join(passed[:5]) + (", ..." if len(passed) > 5 else "")
        found.append(f"passed over {counted(len(passed), 'file')}: {named}. To read one, name it by a path or a glob.")
    columns = prepared.source.columns
    is_unasked = prepared.kind == "text" and "text" not in {*columns.renamed, *columns.formats}
    if is_unasked and (unused := [name for name in prepared.unused_columns if not METADATA.fullmatch(name)]):
        found.append(
            f"text is learned as running text, without {listed(unused)}. To learn to answer with a column, set "
            f"data.columns: {{prompt: text, completion: {unused[0][:40]}}}; if running text is meant, {{text: text}}."
        )
    if prepared.kind != kind:
        found.append("the objective compares no pairs, so only the chosen reply of each pair is learned.")
    return [f"{prepared.source.path}: {warning}" for warning in found]
