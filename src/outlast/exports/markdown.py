"""Writing Markdown in which users' text stays text."""

import html
import re
from collections.abc import Iterable, Sequence


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> list[str]:
    """Return the lines of a Markdown table, with every cell escaped."""

    def line(cells: Sequence[str]) -> str:
        return f"| {' | '.join(map(escape, cells))} |"

    return [line(header), "|---" * len(header) + "|", *map(line, rows)]


def escape(text: str) -> str:
    """Put text on one line, and escape whatever Markdown or HTML would act on."""
    one_line = " ".join(text.split())
    return re.sub(r"([\\`*\[\]|])", r"\\\1", html.escape(one_line, quote=False))
