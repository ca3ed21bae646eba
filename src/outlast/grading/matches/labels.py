"""The `label` match, for classification: accuracy, macro F1, and each class's precision and recall."""

import unicodedata
from collections import Counter
from collections.abc import Iterable, Sequence

import numpy as np

from outlast.errors import InputError
from outlast.grading.matches.base import ExactMatch, Reference
from outlast.grading.results import EvalResult

MAX_LABELS = 1000
_BOOTSTRAP_SAMPLES = 200
_NO_LABEL = -1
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
        self._labels = {_normalize(label): label for label, _ in reversed(counts.most_common())}
        if len(self._labels) > MAX_LABELS:
            raise InputError(f"{key}: the rows have over {MAX_LABELS:,} different answers. Use exact.", key)
        super().__init__(references, key)
        self._classes = sorted(set(self.expected))
        per_class = [f"{metric}/{label}" for label in self._classes for metric in ("precision", "recall")]
        self.metrics = ("accuracy", "macro_f1", "no_label", *per_class)

    def extract(self, text: str) -> str | None:
        return self._labels.get(_normalize(text))

    def score(self, result: EvalResult) -> None:
        """Judge each row, and add all of `metrics`. `no_label` is the share of answers that are no known label."""
        super().score(result)
        self._add_macro_f1(result)
        result.add_mean("no_label", [row["prediction"] is None for row in result.rows], lower_is_better=True)
        for label in self._classes:
            for metric, column in (("precision", "prediction"), ("recall", "answer")):
                verdicts = [row["correct"] for row in result.rows if row[column] == label]
                if verdicts:
                    result.add_mean(f"{metric}/{label}", verdicts)
                else:
                    result.add(f"{metric}/{label}", 0.0, rows=0, stderr=None)

    def _add_macro_f1(self, result: EvalResult) -> None:
        """Add macro F1 to a judged result. F1 is no mean over rows, so its standard error comes from a bootstrap."""
        label_ids = {label: index for index, label in enumerate(self._labels.values())}
        true_ids = np.array([label_ids[row["answer"]] for row in result.rows])
        predicted_ids = np.array([label_ids.get(row["prediction"], _NO_LABEL) for row in result.rows])
        count = len(result.rows)
        stderr = None
        if count > 1:
            resamples = np.random.default_rng(0).integers(count, size=(_BOOTSTRAP_SAMPLES, count))
            stderr = float(np.std([_macro_f1(true_ids[rows], predicted_ids[rows]) for rows in resamples]))
        result.add("macro_f1", _macro_f1(true_ids, predicted_ids), count, stderr)


def share_a_label(labels: Iterable[str], others: Iterable[str]) -> bool:
    """Return whether two sets of labels have one in common, as the match reads them."""
    return not set(map(_normalize, labels)).isdisjoint(map(_normalize, others))


def _normalize(label: str) -> str:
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


def _macro_f1(true_ids: np.ndarray, predicted_ids: np.ndarray) -> float:
    """Return the mean F1 score of the classes that occur in `true_ids`. A prediction may be `_NO_LABEL`."""
    class_count = max(true_ids.max(), predicted_ids.max()) + 1
    true_counts = np.bincount(true_ids, minlength=class_count)
    predicted_counts = np.bincount(predicted_ids[predicted_ids != _NO_LABEL], minlength=class_count)
    correct_counts = np.bincount(true_ids[true_ids == predicted_ids], minlength=class_count)
    occurs = true_counts > 0
    return float(np.mean(2 * correct_counts[occurs] / (true_counts + predicted_counts)[occurs]))
