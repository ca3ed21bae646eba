"""The `label` match, for classification: accuracy, macro F1, and each class's precision and recall."""

import unicodedata
from collections import Counter
from collections.abc import Iterable, Sequence

from outlast.errors import InputError
from outlast.grading.matches.base import ExactMatch, Reference
from outlast.grading.results import EvalResult, prompt_groups
from outlast.stats.f1 import macro_f1

MAX_LABELS = 1000
_ENCLOSING_MARKS = (
    *((mark, mark) for mark in "*_`\"'"),
    *(("“", "”"), ("‘", "’"), ("„", "“"), ("«", "»"), ("「", "」")),
)


class LabelMatch(ExactMatch):
    """Reads each answer as one of a known set of labels, ignoring case, spacing, quotes and emphasis."""

    def __init__(self, references: Sequence[Reference], key: str, other_labels: Sequence[str] = ()) -> None:
        """`other_labels` are labels that the model may give although no reference has them."""
        counts = Counter([*other_labels, *(reference.answer.strip() for reference in references)])
        # Where several spellings normalize alike, the commonest comes last here and so names the label.
        self._labels = {normalize_label(label): label for label, _ in reversed(counts.most_common())}
        if len(self._labels) > MAX_LABELS:
            raise InputError(f"{key}: the rows have over {MAX_LABELS:,} different answers. Use exact.", key)
        super().__init__(references, key)
        self._classes = sorted(set(self.expected))
        per_class = [f"{metric}/{label}" for label in self._classes for metric in ("precision", "recall")]
        self.metrics = ("accuracy", "macro_f1", "no_label", *per_class)

    @property
    def labels(self) -> list[str]:
        """The name of every known label."""
        return sorted(self._labels.values())

    def add_labels(self, spellings: Iterable[str]) -> None:
        """Know further labels, unless there would then be too many. Those that are known keep their names."""
        labels = {normalize_label(spelling): spelling for spelling in spellings} | self._labels
        if len(labels) <= MAX_LABELS:
            self._labels = labels

    def extract(self, text: str) -> str | None:
        return self._labels.get(normalize_label(text))

    def score(self, result: EvalResult, likeliest: Sequence[str] = ()) -> None:
        """Judge each row, and add all of `metrics`. `no_label` is the share of answers that are no known label.

        Such an answer is wrong, unless `likeliest` has a label for each row, which is then judged in its place.
        """
        for index, (row, expected) in enumerate(zip(result.rows, self.expected, strict=True)):
            found = self.extract(row["prediction"])
            label = likeliest[index] if found is None and likeliest else found
            row |= {"answer": expected, "correct": label == expected, "output": row["prediction"]}
            row |= {"prediction": label, "no_label": found is None}
        result.add_mean("accuracy", [row["correct"] for row in result.rows])
        answers = [row["answer"] for row in result.rows]
        predictions = [row["prediction"] for row in result.rows]
        result.add("macro_f1", macro_f1(answers, predictions, prompt_groups(result.rows)))
        result.add_mean("no_label", [row["no_label"] for row in result.rows], lower_is_better=True)
        for label in self._classes:
            for metric, column in (("precision", "prediction"), ("recall", "answer")):
                rows = [row for row in result.rows if row[column] == label]
                result.add_mean(f"{metric}/{label}", [row["correct"] for row in rows], rows=rows)


def share_a_label(labels: Iterable[str], others: Iterable[str]) -> bool:
    """Return whether two sets of labels have one in common, as the match reads them."""
    return not set(map(normalize_label, labels)).isdisjoint(map(normalize_label, others))


def normalize_label(label: str) -> str:
    """Return a label without the differences that do not make it another label.

    Those are case, spacing, a final full stop, and quotes or emphasis on both sides. A mark on one side only is kept,
    so `A*` and `A+` stay apart from `A`.
    """
    label = unicodedata.normalize("NFC", label).replace("−", "-").casefold()
    label = " ".join(label.split())
    while (stripped := _strip_one_decoration(label)) != label:
        label = stripped
    return label.replace("\\*", "*")


def _strip_one_decoration(label: str) -> str:
    """Remove a final full stop, or else one pair of enclosing marks. A label of marks alone, like `***`, is kept."""
    ends_in_one_full_stop = label.endswith((".", "。")) and label[-2:-1] not in ("", ".")
    if ends_in_one_full_stop:
        return label[:-1].strip()
    for opening, closing in _ENCLOSING_MARKS:
        inner = label[len(opening) : -len(closing)].strip()
        if label.startswith(opening) and label.endswith(closing) and inner.strip(opening + " "):
            return inner
    return label
