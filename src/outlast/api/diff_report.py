"""The rows that two models answer differently."""

import textwrap
from collections.abc import Iterator
from typing import Any

from outlast.text import printable

Row = dict[str, Any]
_SHOWN_CHARACTERS = 400


def differing(first: list[Row], second: list[Row]) -> list[tuple[Row, Row]]:
    """In the eval's order; rows of a `loss` eval, which predict nothing, by the size of their change."""
    others = {row["id"]: row for row in second}
    pairs = [(row, others[row["id"]]) for row in first if row["id"] in others]
    changed = [(a, b) for a, b in pairs if _answer(a) != _answer(b)]
    return sorted(changed, key=lambda pair: -abs(pair[0].get("loss", 0) - pair[1].get("loss", 0)))


def _answer(row: Row) -> Any:
    return row.get("prediction"), row.get("correct"), row.get("loss")


def report(name: str, labels: tuple[str, str], rows: int, pairs: list[tuple[Row, Row]], limit: int) -> Iterator[str]:
    summary = f"{name}: {len(pairs)} of {rows} rows differ."
    if any("correct" in a for a, _ in pairs):
        gained = sum(b.get("correct") is True and a.get("correct") is False for a, b in pairs)
        lost = sum(a.get("correct") is True and b.get("correct") is False for a, b in pairs)
        summary += f" Against {labels[0]}, {labels[1]} gains {gained} and loses {lost}."
    yield summary
    for a, b in pairs[:limit]:
        lines = [(f"row {a['id']}", a["input"]), *([("answer", a["answer"])] if "answer" in a else [])]
        for label, row in zip(labels, (a, b), strict=True):
            verdict = {True: " (right)", False: " (wrong)", None: ""}[row.get("correct")]
            said = row["prediction"] if "prediction" in row else f"loss {row.get('loss', float('nan')):.4f}"
            lines.append((label + verdict, "(no match)" if said is None else said))
        width = max(len(label) for label, _ in lines)
        yield ""
        for label, text in lines:
            yield f"  {label:<{width}}  " + textwrap.indent(_shown(str(text)), " " * (width + 4)).lstrip()
    if len(pairs) > limit:
        yield f"\n  {len(pairs) - limit} more; raise --limit, or use --json."


def _shown(text: str) -> str:
    if len(text) > _SHOWN_CHARACTERS:
        text = f"{text[: _SHOWN_CHARACTERS // 2]} [...] {text[-_SHOWN_CHARACTERS // 2 :]}"
    return printable(text)
