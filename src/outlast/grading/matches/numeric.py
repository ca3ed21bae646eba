"""The `last_number` and `math` matches, which compare numbers and expressions by their value."""

from collections.abc import Sequence

from outlast.data.formats.quantities import Quantity, ends_in_expression, is_list, last_number
from outlast.errors import InputError
from outlast.grading import math_answers, math_equality
from outlast.grading.matches.base import ExactMatch, Reference
from outlast.grading.results import EvalResult
from outlast.storage.records import Json


class LastNumberMatch(ExactMatch):
    """Compares the last number in the answer with the last number in the reference."""

    def extract(self, text: str) -> Quantity | None:
        return last_number(text)

    def read_reference(self, reference: Reference, key: str) -> Quantity:
        """Return the reference's last number. Raises InputError for a list, an expression or a text with no number."""
        place, answer = reference
        ending = answer.strip()[-40:]
        if is_list(answer):
            cause = f"the answer is a list, of which only the last number would count: {ending}"
            raise InputError(f"{place}: {cause}\nUse match: math in {key}, or fix the row.")
        number = last_number(answer)
        if number:
            return number
        if ends_in_expression(answer):
            cause = f"the answer ends in an expression that is no plain number or fraction: {ending}"
            raise InputError(f"{place}: {cause}\nUse match: math in {key}, or fix the row.")
        raise InputError(f"{place}: the answer holds no number. Fix the row, or in {key} use match: math or exact.")

    def judge(self, found: Quantity, expected: Quantity) -> Json:
        return {"correct": found.equals(expected)}


class MathMatch(ExactMatch):
    """Compares the final expression of the answer with that of the reference, for mathematical equality."""

    metrics = ("accuracy", "timed_out")

    def __init__(self, references: Sequence[Reference], key: str) -> None:
        super().__init__(references, key)
        texts = [reference.answer.strip() for reference in references]
        self._expression_of_reference = dict(zip(texts, self.expected, strict=True))
        math_equality.verifier_process()  # started now, so that a broken installation fails before any training

    def extract(self, text: str) -> str | None:
        return math_answers.final_expression(text)

    def read_reference(self, reference: Reference, key: str) -> str:
        expression = self.extract(reference.answer)
        if expression is None:
            fix = f"Put it in \\boxed{{}}, or change {key}."
            raise InputError(f"{reference.place}: the answer holds no expression. {fix}")
        return expression

    def judge(self, found: str, expected: str) -> Json:
        """Return `correct`, and also `timed_out` if the two expressions could not be compared in time."""
        # The model may box a reference word for word, although only one expression was extracted from that reference.
        if self._expression_of_reference.get(found) == expected:
            return {"correct": True}
        try:
            return {"correct": math_equality.are_equal(expected, found)}
        except (TimeoutError, ChildProcessError):
            # A tower of powers may also crash the verifier, by using up the memory before its time is over.
            return {"correct": False, "timed_out": True}

    def score(self, result: EvalResult) -> None:
        """Judge each row, and add `accuracy` and the share of comparisons that timed out."""
        super().score(result)
        for row in result.rows:
            row.setdefault("timed_out", False)
        timed_out = [row["timed_out"] for row in result.rows]
        result.add_mean("timed_out", timed_out, lower_is_better=True)
        if any(timed_out):
            result.notes.append(
                f"{sum(timed_out)} of {len(timed_out)} answers could not be compared in "
                f"{math_equality.TIMEOUT_SECONDS} s, and count as wrong."
            )
