"""Laying out `check`'s report, as text for a terminal or a pipe, and as HTML for a notebook."""

import html
import io
import sys
from typing import TextIO

from rich.console import Console
from rich.padding import Padding
from rich.table import Table
from rich.text import Text

from outlast.api.check.sections import LEARNED_STYLE, Example, Section, report_parts, shown_text, verdict
from outlast.storage.records import Json
from outlast.text import escape_invisible

_UNWRAPPED_WIDTH = 10_000
_CELL_CSS = "text-align: left; vertical-align: top; white-space: pre-wrap; padding: 0.1em 1em 0.1em 0"
# These read well on a light page and on a dark page.
_CSS_OF_STYLE = {
    LEARNED_STYLE: "font-weight: bold; background: rgba(18, 160, 114, 0.25)",
    "yellow": "color: #c77700",
    "red": "color: #d9404c",
    "cyan": "color: #0e9bb5",
    "dim": "opacity: 0.65",
}


def print_report(report: Json, next_command: str) -> None:
    """Print the report, and then the command to type next. A terminal gets colour and wrapping, and a pipe neither."""
    console = Console(highlight=False, force_jupyter=False)
    _write_report(console if console.is_terminal else _plain_console(sys.stdout), report, next_command)


def report_text(report: Json) -> str:
    """Return the report as plain text."""
    text = io.StringIO()
    _write_report(_plain_console(text), report)
    return text.getvalue().rstrip("\n")


def _plain_console(file: TextIO) -> Console:
    """Return a console that writes whole lines without colour, even where `FORCE_COLOR` is set, as Jupyter sets it."""
    return Console(file=file, highlight=False, force_jupyter=False, force_terminal=False, width=_UNWRAPPED_WIDTH)


def _write_report(console: Console, report: Json, next_command: str = "") -> None:
    in_colour = console.color_system is not None and not console.no_color
    for part in report_parts(report, in_colour):
        if isinstance(part, Section):
            _write_section(console, part)
        else:
            _write_example(console, part, in_colour)
    for warning in report["warnings"]:
        console.print(Text("Warning: ", "bold yellow") + shown_text(warning), soft_wrap=True)
    if report["warnings"]:
        console.print()
    last_line = Text(verdict(report), "bold")
    if next_command:
        last_line += Text(escape_invisible(f" Next: {next_command}", but="\n"))
    console.print(last_line, soft_wrap=True)


def _write_section(console: Console, section: Section) -> None:
    table = Table.grid(padding=(0, 2))
    table.add_column(style="dim", min_width=14, no_wrap=True)
    table.add_column(overflow="fold")
    for label, value in section.lines:
        table.add_row(Text(label), value)
    console.print(Text(section.title, "bold"))
    # rich pads every line to the table's width, so the table is captured and its lines are trimmed.
    with console.capture() as captured:
        console.print(Padding.indent(table, 2))
    for line in captured.get().splitlines():
        console.file.write(f"{line.rstrip()}\n")
    console.file.write("\n")


def _write_example(console: Console, example: Example, in_colour: bool) -> None:
    legend = Text("learned tokens are ").append("green", LEARNED_STYLE) if in_colour else Text("⟦learned tokens⟧")
    console.print(Text.assemble(("Example ", "bold"), example.place, "  (", legend, ")"))
    for side in example.sides:
        console.print(Text(f"  {side.caption}", "dim"))
        for line in side.body.split("\n"):
            for wrapped in line.wrap(console, console.width - 4, overflow="fold") or [line]:
                console.print(Text.assemble(("  │ ", "dim"), wrapped), soft_wrap=True)
    console.print()


def report_html(report: Json) -> str:
    """Return the report as HTML, with all of its text escaped."""
    blocks = []
    for part in report_parts(report, in_colour=True):
        blocks.append(_section_html(part) if isinstance(part, Section) else _example_html(part))
    for warning in report["warnings"]:
        blocks.append(f"<p>{_text_html(Text.assemble(('Warning: ', 'yellow'), shown_text(warning)))}</p>")
    blocks.append(f"<p><b>{verdict(report)}</b></p>")
    # The classes keep a notebook from typesetting whatever lies between two dollar signs.
    return f'<div class="tex2jax_ignore mathjax_ignore">{"".join(blocks)}</div>'


def _section_html(section: Section) -> str:
    rows = []
    for label, value in section.lines:
        cells = [f'<td style="{_CELL_CSS}">{_text_html(text)}</td>' for text in (Text(label, "dim"), value)]
        rows.append(f"<tr>{''.join(cells)}</tr>")
    return f"<h4>{html.escape(section.title)}</h4><table>{''.join(rows)}</table>"


def _example_html(example: Example) -> str:
    legend = Text.assemble("(learned tokens are ", ("marked", LEARNED_STYLE), ")")
    blocks = [f"<h4>Example {_text_html(example.place)} <small>{_text_html(legend)}</small></h4>"]
    for side in example.sides:
        blocks.append(f"<div>{_text_html(Text(side.caption, 'dim'))}</div>")
        blocks.append(f'<pre style="white-space: pre-wrap">{_text_html(side.body)}</pre>')
    return "".join(blocks)


def _text_html(text: Text) -> str:
    """Return a rich `Text` as escaped HTML, with a `<span>` around each stretch that has a style."""
    edges = sorted({edge for span in text.spans for edge in (span.start, span.end)} - {0, len(text)})
    stretches = []
    for stretch in text.divide(edges):
        style = stretch.spans[-1].style if stretch.spans else text.style
        content = html.escape(stretch.plain)
        css = _CSS_OF_STYLE.get(str(style))
        stretches.append(f'<span style="{css}">{content}</span>' if css else content)
    return "".join(stretches)
