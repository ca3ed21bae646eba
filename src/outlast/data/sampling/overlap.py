"""Finding held-out rows that training also sees."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from itertools import chain
from typing import Any

from outlast.data.formats.stream import Source, read_rows
from outlast.data.readers.rows import BadRow, Piece
from outlast.data.tokenize.examples import Part
from outlast.data.training_data import TrainingData, other_source
from outlast.job.resolved import DataSpec

MIN_WORDS = 8  # shorter texts match only when they are equal
MAX_TRAINING_CHARS = 30_000_000
MAX_HELD_OUT_CHARS = 5_000_000

Texts = Iterator[tuple[str, str]]
"""Each row's place, and its prompt or else its text."""


class Index:
    """Held-out texts. One matches a training text when, but for case and spacing, either holds the other."""

    def __init__(self) -> None:
        self.texts: list[str] = []
        self._equal: dict[str, list[int]] = defaultdict(list)
        self._ending: dict[int, list[int]] = defaultdict(list)
        self._holding: dict[int, list[int]] = defaultdict(list)

    def add(self, text: str) -> None:
        words, number = text.lower().split(), len(self.texts)
        self.texts.append(f" {' '.join(words)} ")
        self._equal[self.texts[-1]].append(number)
        # Prompts often share their opening instruction, so the last words tell them apart best.
        if runs := _runs(words):
            self._ending[runs[-1]].append(number)
        for run in set(runs):
            self._holding[run].append(number)

    def matches(self, text: str) -> set[int]:
        words = text.lower().split()
        joined, runs = f" {' '.join(words)} ", _runs(words)
        found = {n for run in self._ending.keys() & runs for n in self._ending[run] if self.texts[n] in joined}
        if runs:
            candidates = min(self._holding.get(runs[0], ()), self._holding.get(runs[-1], ()), key=len)
            found |= {number for number in candidates if joined in self.texts[number]}
        return found | set(self._equal.get(joined, ()) if words else ())


def _runs(words: list[str]) -> list[int]:
    return list(map(hash, zip(*(words[start:] for start in range(MIN_WORDS)), strict=False)))


def shared_rows(
    spec: DataSpec, data: TrainingData, evals: Mapping[str, Any], task_files: dict[str, str]
) -> list[dict[str, Any]]:
    """For the validation rows and each eval's files: how many of their prompts are in the training data.

    `task_files` are the in-context-learning tasks' files, by name.
    """
    held = [Part(part.whole, part.left_out, only=True).rows() for part in data.train.parts]
    tasks = ((f"eval {name}", _task_texts(path)) for name, path in task_files.items())
    index, entries, reports = Index(), [], []
    for name, texts in chain(_held_out_sets(spec, data, evals), tasks):
        report: dict[str, Any] = {"name": name, "rows": 0, "shared": 0, "first": [], "complete": True}
        size = 0
        for place, text in texts:
            if (size := size + len(text)) > MAX_HELD_OUT_CHARS:
                report["complete"] = False
                break
            index.add(text)
            entries.append((report, place))
            report["rows"] += 1
        reports += [report] if report["rows"] else []
    found: set[int] = set()
    size = 0
    sources = zip(data.sources, held, strict=True) if entries else ()
    for place, text in (row for source, rows in sources for row in _texts(source.prepared.source, rows, False)):
        if (size := size + len(text)) > MAX_TRAINING_CHARS:
            return [report | {"complete": False} for report in reports]
        for number in sorted(index.matches(text) - found):
            found.add(number)
            report, held_place = entries[number]
            report["shared"] += 1
            report["first"] = [*report["first"], {"row": held_place, "same_as": place}][:3]
    return reports


def overlap_warnings(reports: list[dict[str, Any]]) -> list[str]:
    """For what `shared_rows` found."""
    return [
        f"{found['name'].capitalize()}: {found['shared']:,} of {found['rows']:,} prompts are also in the training "
        "data, so its score may be too good."
        for found in reports
        if found["shared"]
    ]


def _held_out_sets(spec: DataSpec, data: TrainingData, evals: Mapping[str, Any]) -> Iterator[tuple[str, Texts]]:
    yield "validation", _validation_texts(data)
    for name, settings in evals.items():
        if paths := getattr(settings, "data", None):
            listed = paths.values() if isinstance(paths, dict) else paths
            sources = [other_source(path, spec, f"evals.{name}.data") for path in listed]
            yield f"eval {name}", (row for source in sources for row in _texts(source))


def _validation_texts(data: TrainingData) -> Texts:
    """Windows of running text are not searched for, but the documents of a validation file are."""
    for source, part in zip(data.validation_sources, data.validation.parts if data.validation else (), strict=False):
        if source.kind != "text":
            yield from _texts(source.prepared.source, part.rows(), among=True)
        elif data.validation_sources is not data.sources:
            yield from _texts(source.prepared.source)


def _texts(source: Source, rows: set[tuple[int, int]] | None = None, among: bool = False) -> Texts:
    """Of the rows that are `among` these, or else of the others."""
    for place, _, meaning, *_ in source.entries(need_answer=False):
        if not isinstance(meaning, BadRow) and ((place.file, place.number) in (rows or ())) == among:
            if isinstance(meaning, Piece):
                yield source.place(*place), meaning.text
            else:
                # One turn alone, such as "Thank you" or "Summarize it", is alike in unrelated conversations.
                turns = [turn["content"] for turn in meaning[0].messages if turn["role"] in ("system", "user")]
                yield source.place(*place), "\n".join(turns)


def _task_texts(path: str) -> Texts:
    for place, row in read_rows(path):
        options = row.get("context_options")
        context = options[row["gold"]] if options and isinstance(row.get("gold"), int) else row.get("context")
        yield place, str(row.get("query", context) or "")
