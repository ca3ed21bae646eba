"""Finding the prompts of validation, test and eval rows that are also in the training data."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from itertools import chain
from typing import TypedDict

from outlast.data.formats.source import Entry, Source, read_rows
from outlast.data.readers.rows import BadRow, TextPiece
from outlast.data.sampling.training_data import TrainingData, source_at
from outlast.data.tokenize.examples import SourceSubset
from outlast.data.tokenize.loaded_source import SourcedExamples
from outlast.job.resolved import DataSpec

NGRAM_WORDS = 8  # shorter texts match only when they are equal
MAX_TRAINING_CHARS = 30_000_000
MAX_HELD_OUT_CHARS = 5_000_000
_MAX_LISTED = 3

_Texts = Iterator[tuple[str, str]]
"""The place of each row, and its prompt or else its running text."""


class OverlapReport(TypedDict):
    """How far one set of held-out rows overlaps the training data."""

    name: str
    rows: int
    shared: int
    """How many of the rows have a prompt that is also in the training data."""
    first: list[dict[str, str]]
    """The places of the first few such rows, as `row`, each with the training row that it is the `same_as`."""
    complete: bool
    """False if either side was too large to be searched to its end."""


class _TextIndex:
    """An index of held-out texts. One matches a training text if, but for case and spacing, either holds the other."""

    def __init__(self) -> None:
        self._texts: list[str] = []
        self._by_text: dict[str, list[int]] = defaultdict(list)
        self._by_last_ngram: dict[int, list[int]] = defaultdict(list)
        self._by_any_ngram: dict[int, list[int]] = defaultdict(list)

    def add(self, text: str) -> None:
        """Index a text under the next number, counting from 0."""
        number = len(self._texts)
        normalized, ngrams = _normalize(text)
        self._texts.append(normalized)
        self._by_text[normalized].append(number)
        if ngrams:
            # Prompts often share their opening instruction, so the last words tell them apart best.
            self._by_last_ngram[ngrams[-1]].append(number)
        for ngram in set(ngrams):
            self._by_any_ngram[ngram].append(number)

    def matches(self, text: str) -> set[int]:
        """Return the numbers of the indexed texts that equal `text`, lie within it, or contain it."""
        normalized, ngrams = _normalize(text)
        numbers = set(self._by_text.get(normalized, ())) if normalized.strip() else set()
        for ngram in self._by_last_ngram.keys() & ngrams:
            numbers.update(number for number in self._by_last_ngram[ngram] if self._texts[number] in normalized)
        if ngrams:
            candidates = min(self._by_any_ngram.get(ngrams[0], ()), self._by_any_ngram.get(ngrams[-1], ()), key=len)
            numbers.update(number for number in candidates if normalized in self._texts[number])
        return numbers


def _normalize(text: str) -> tuple[str, list[int]]:
    """Return a text in lowercase with one space around each word, and the hash of each n-gram of its words."""
    words = text.lower().split()
    ngrams = zip(*(words[start:] for start in range(NGRAM_WORDS)), strict=False)
    return f" {' '.join(words)} ", list(map(hash, ngrams))


def find_overlap(
    spec: DataSpec, data: TrainingData, evals: Mapping[str, object], task_files: dict[str, str]
) -> list[OverlapReport]:
    """Report, for the held-out rows and for each eval's files, how many of their prompts are in the training data.

    `evals` has the settings of each eval, and `task_files` the file of each in-context-learning task, by name.
    """
    index = _TextIndex()
    indexed_rows: list[tuple[OverlapReport, str]] = []
    reports = []
    tasks = ((f"eval {name}", _task_texts(path)) for name, path in task_files.items())
    for name, texts in chain(_held_out_sets(spec, data, evals), tasks):
        report = OverlapReport(name=name, rows=0, shared=0, first=[], complete=True)
        chars = 0
        for place, text in texts:
            chars += len(text)
            if chars > MAX_HELD_OUT_CHARS:
                report["complete"] = False
                break
            index.add(text)
            indexed_rows.append((report, place))
            report["rows"] += 1
        if report["rows"]:
            reports.append(report)
    if reports and not _count_matches(_training_texts(data), index, indexed_rows):
        for report in reports:
            report["complete"] = False
    return reports


def _count_matches(training_texts: _Texts, index: _TextIndex, indexed_rows: list[tuple[OverlapReport, str]]) -> bool:
    """Count each indexed row that matches a training text in its report. Return whether all texts were searched.

    `indexed_rows` has the report and the place of each text in `index`.
    """
    matched: set[int] = set()
    chars = 0
    for training_place, text in training_texts:
        chars += len(text)
        if chars > MAX_TRAINING_CHARS:
            return False
        for number in sorted(index.matches(text) - matched):
            matched.add(number)
            report, place = indexed_rows[number]
            report["shared"] += 1
            if len(report["first"]) < _MAX_LISTED:
                report["first"].append({"row": place, "same_as": training_place})
    return True


def overlap_warnings(reports: list[OverlapReport]) -> list[str]:
    """Return a warning for each set of held-out rows that shares prompts with the training data."""
    return [
        f"{report['name'].capitalize()}: {report['shared']:,} of {report['rows']:,} prompts are also in the training "
        "data, so its score may be too good."
        for report in reports
        if report["shared"]
    ]


def evals_with_overlap(reports: list[OverlapReport], evals: Iterable[str]) -> list[str]:
    """Return those of the named evals whose own files share a prompt with the training data."""
    overlapping = {report["name"] for report in reports if report["shared"]}
    return [name for name in evals if f"eval {name}" in overlapping]


def _held_out_sets(spec: DataSpec, data: TrainingData, evals: Mapping[str, object]) -> Iterator[tuple[str, _Texts]]:
    """Yield the name and the texts of the validation and test rows, and of each eval that has data of its own."""
    yield "validation", _held_out_texts(data.validation, data)
    yield "test", _held_out_texts(data.test, data)
    for name, settings in evals.items():
        paths = getattr(settings, "data", None) or []
        if isinstance(paths, dict):
            paths = paths.values()
        sources = [source_at(path, spec, f"evals.{name}.data") for path in paths]
        yield f"eval {name}", chain.from_iterable(map(_texts_of, sources))


def _held_out_texts(held_out: SourcedExamples | None, data: TrainingData) -> _Texts:
    """Yield the texts of the validation or test rows. Of running text, only a held-out file's are searched for."""
    if not held_out:
        return
    has_own_files = held_out.sources is not data.sources
    for loaded, part in zip(held_out.sources, held_out.parts, strict=True):
        if loaded.kind != "text":
            yield from _texts_of(loaded.prepared.source, only=part.rows())
        elif has_own_files:
            yield from _texts_of(loaded.prepared.source)


def _training_texts(data: TrainingData) -> _Texts:
    for loaded, part in zip(data.sources, data.train.parts, strict=True):
        held_out_rows = SourceSubset(part.all_examples, part.held_out, only_held_out=True).rows()
        yield from _texts_of(loaded.prepared.source, without=held_out_rows)


def _texts_of(
    source: Source, only: set[tuple[int, int]] | None = None, without: set[tuple[int, int]] | None = None
) -> _Texts:
    """Yield the texts of a source's good rows. `only` and `without` select rows by their file's index and number."""
    for entry in source.entries(need_answer=False):
        row = (entry.place.file, entry.place.number)
        is_selected = (only is None or row in only) and row not in (without or ())
        if is_selected and not isinstance(entry.parsed, BadRow):
            yield source.place(*entry.place), _prompt_text(entry)


def _prompt_text(entry: Entry) -> str:
    """Return a document's text, or all of a conversation's system and user turns.

    One turn alone, such as "Thank you" or "Summarize it", would be alike in unrelated conversations.
    """
    parsed = entry.parsed
    if isinstance(parsed, TextPiece):
        return parsed.text
    assert isinstance(parsed, tuple)
    return "\n".join(turn["content"] for turn in parsed[0].messages if turn["role"] in ("system", "user"))


def _task_texts(path: str) -> _Texts:
    """Yield the question of each row of an in-context-learning task: its query, or else its right context."""
    for place, row in read_rows(path):
        options = row.get("context_options")
        context = options[row["gold"]] if options and isinstance(row.get("gold"), int) else row.get("context")
        yield place, str(row.get("query", context) or "")
