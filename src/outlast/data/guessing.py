"""What a file's first rows suggest, for `outlast init`: which columns to read, and how to score answers."""

import json
import re
from collections import Counter
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any

from outlast.data.columns import Columns
from outlast.data.reading import Source
from outlast.data.shapes import ANSWER_NAMES, Conversation
from outlast.data.turns import is_turns

_ROWS = 5000
_MOST_LABELS = 100
_ANSWERS = (*ANSWER_NAMES, "label_text", "category", "class", "intent", "sentiment", "solution", "translation")
_NOT_INPUT = re.compile(r"(|.*[ _-])(id|idx|index|uuid|url|date|time|timestamp)|unnamed: \d+||.*[{}].*")
_FINAL_NUMBER = re.compile(r"(^|####|answer( is)?:?|\\boxed\{)\s*\$?-?[\d,]*\.?\d+\W*$", re.IGNORECASE)


@dataclass(frozen=True)
class Guess:
    columns: Columns
    conversations: list[Conversation]
    """Those of the first rows, unless they are documents or pairs."""

    @property
    def answers(self) -> list[str]:
        last = (each.messages[each.learned[-1]] for each in self.conversations)
        return [str(turn.get("content") or "").strip() for turn in last]

    @property
    def labels(self) -> list[str]:
        """All the answers, if they are few and short."""
        counts = Counter(self.answers)
        is_few = 2 <= len(counts) <= min(_MOST_LABELS, counts.total() / 3)
        return sorted(counts) if is_few and all(0 < len(each) <= 60 and each[0] not in "{[" for each in counts) else []

    @property
    def match(self) -> str:
        """Every answer must allow it, or the eval would refuse the row."""
        if self.labels:
            return "label"
        if all(map(_is_json, self.answers)):
            return "json"
        if all(_FINAL_NUMBER.search(answer[-80:]) for answer in self.answers):
            return "last_number"
        # A turn with no text is a tool call.
        return "exact" if all(len(answer.split()) <= 4 for answer in self.answers) else "none"


def guess(path: str) -> Guess:
    source = Source(path, "FILE")
    entries = list(islice(source.entries(), _ROWS))
    rows = [entry.row for entry in entries if entry.row is not None]
    shape = next(iter(Counter(entry.shape for entry in entries if entry.shape).most_common(1)), ("",))[0]
    if rows and shape in ("", "text") and (columns := _columns(rows, is_text=bool(shape))):
        entries = list(islice((source := replace(source, columns=columns)).entries(), _ROWS))
    meanings = (entry.meaning for entry in entries)
    return Guess(source.columns, [each[0] for each in meanings if isinstance(each, tuple) and len(each) == 1])


def _columns(rows: list[dict[str, Any]], is_text: bool) -> Columns | None:
    """None where the row's own names are best, or where only its user can say."""
    cells: dict[str, list[Any]] = {}
    for row in rows:
        for name, value in row.items():
            cells.setdefault(name, []).extend([] if value in (None, "") else [value])
    filled = {name: values for name, values in cells.items() if len(values) > len(rows) / 2}
    if not is_text and (turns := [name for name, values in filled.items() if all(map(is_turns, values))]):
        return Columns({"messages": turns[0]})
    names = [
        name
        for name, values in filled.items()
        if not _NOT_INPUT.fullmatch(name.strip().lower()) and not isinstance(values[0], list | dict | bytes)
    ]
    named = sorted((name for name in names if _plain(name) in _ANSWERS), key=lambda name: _ANSWERS.index(_plain(name)))
    # `label` is often the number of a class that another column spells out.
    named.sort(key=lambda name: str(filled[name][0]).isdigit())
    if not names or (is_text and not named):
        return None
    if len(names) == 1:
        return Columns({"text": names[0]}) if len(filled) == 1 or not named else None
    answer = named[0] if named else names[-1]
    inputs = [name for name in names if name != answer and name not in named] or [it for it in names if it != answer]
    # Beside sentences, a column of single words is more often a note about the row than a part of the task.
    inputs = [name for name in inputs if any(" " in str(value).strip() for value in filled[name])] or inputs
    if len(inputs) == 1:
        return Columns({"prompt": inputs[0], "completion": answer})
    return Columns(formats={"prompt": "\n".join(f"{it}: {{{it}}}" for it in inputs), "completion": f"{{{answer}}}"})


def _plain(name: str) -> str:
    return name.strip().lower()


def _is_json(text: str) -> bool:
    try:
        return isinstance(json.loads(text, parse_constant=int), dict | list)
    except (ValueError, RecursionError):
        return False
