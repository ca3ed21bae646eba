"""What every match has, and the `exact` match, on which most of the others build."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from outlast.grading.results import EvalResult
from outlast.storage.records import Json


class Reference(NamedTuple):
    """The answer that a row expects, and the row's file and line for error messages."""

    place: str
    answer: str


class Match:
    """A way to judge the answers to a fixed list of rows. This base class is `match: none`, which judges nothing."""

    metrics: Sequence[str] = ()
    """The names of the metrics that `score` adds."""
    expected: Sequence[Any] = ()
    """What each row's answer is compared with. The `repr` of these values is part of an eval's identity."""

    def score(self, result: EvalResult) -> None:
        """Judge the `prediction` of each row of `result`, write the verdicts into the rows, and add the metrics."""


class ExactMatch(Match):
    """Counts an answer as correct if it equals the reference, apart from white space at the ends.

    Subclasses change which part of a text is compared (`extract`), or how two parts are compared (`judge`).
    """

    metrics: Sequence[str] = ("accuracy",)

    def __init__(self, references: Sequence[Reference], key: str) -> None:
        self.expected = [self.read_reference(reference, key) for reference in references]

    def extract(self, text: str) -> Any:
        """Return the part of a text that is compared, or None if the text has no such part."""
        return text.strip()

    def read_reference(self, reference: Reference, key: str) -> Any:
        """Return the value that the model is expected to give. Raises InputError if this match cannot use the row."""
        return self.extract(reference.answer)

    def judge(self, found: Any, expected: Any) -> Json:
        """Compare the part extracted from an answer with the expected value, and return fields for the result row."""
        return {"correct": found == expected}

    def score(self, result: EvalResult) -> None:
        """Judge each row and add `accuracy`. A row's `prediction` becomes the extracted part; `output` keeps it all."""
        for row, expected in zip(result.rows, self.expected, strict=True):
            output = row["prediction"]
            found = self.extract(output)
            row["answer"] = str(expected)
            if found is None:
                row["prediction"] = None
                row["correct"] = False
            else:
                row["prediction"] = str(found)
                row |= self.judge(found, expected)
            row["output"] = output
        result.add_mean("accuracy", [row["correct"] for row in result.rows])
