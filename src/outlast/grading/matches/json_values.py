"""The `json` match, which compares JSON values, whole and field by field."""

import json
import re
from collections import Counter
from collections.abc import Sequence
from decimal import Decimal

from outlast.errors import InputError
from outlast.grading.matches.base import Match, Reference
from outlast.grading.results import EvalResult

_MAX_FIELDS = 100
# Group 1 is the fence. An optional language name follows it, and group 2 is the code.
_CODE_FENCE = re.compile(r"(`{3,}+|~{3,}+)(?:[A-Za-z]\w*+(?=[\s{\[]))?(.*)\1", re.DOTALL)
_INVALID = object()
"""Stands for a text that is not JSON. None cannot, as it is JSON's `null`."""


class JsonMatch(Match):
    """Counts an answer as correct if it parses to the same JSON value as the reference."""

    def __init__(self, references: Sequence[Reference], key: str) -> None:
        self.expected = [reference.answer.strip() for reference in references]
        self._expected_values = [_parse_answer(answer) for answer in self.expected]
        field_counts: Counter[str] = Counter()
        for reference, value in zip(references, self._expected_values, strict=True):
            if value is _INVALID:
                raise InputError(f"{reference.place}: the answer is not JSON. Fix the row, or change {key}.")
            if isinstance(value, dict):
                field_counts.update(value.keys())
        self._fields = sorted(name for name, _ in field_counts.most_common(_MAX_FIELDS))
        self.metrics = ("valid", "accuracy", *(f"accuracy/{name}" for name in self._fields))

    def score(self, result: EvalResult) -> None:
        """Judge each row, and add the share of valid JSON, the accuracy, and the accuracy of each top-level field."""
        values = [_parse_answer(row["prediction"]) for row in result.rows]
        for row, value, expected, text in zip(result.rows, values, self._expected_values, self.expected, strict=True):
            row["answer"] = text
            row["correct"] = value == expected
            row["scores"] = {"valid": value is not _INVALID} | self._field_verdicts(value, expected)
        result.add_mean("valid", [row["scores"]["valid"] for row in result.rows])
        result.add_mean("accuracy", [row["correct"] for row in result.rows])
        for metric in (f"accuracy/{name}" for name in self._fields):
            rows = [row for row in result.rows if metric in row["scores"]]
            result.add_mean(metric, [row["scores"][metric] for row in rows], rows=rows)

    def _field_verdicts(self, value: object, expected: object) -> dict[str, bool]:
        """Return, by the metric of each field that a reference has, whether the model's JSON has the same there."""
        if not isinstance(expected, dict):
            return {}
        found = value if isinstance(value, dict) else {}
        names = [name for name in self._fields if name in expected]
        return {f"accuracy/{name}": found.get(name, _INVALID) == expected[name] for name in names}


def _parse_answer(text: str) -> object:
    """Return the JSON value of the whole text, or else of the one code fence in it, or else `_INVALID`."""
    value = _parse_json(text)
    if value is not _INVALID:
        return value
    fence = _CODE_FENCE.search(text)
    return _parse_json(fence[2]) if fence else _INVALID


def _parse_json(text: str) -> object:
    """Parse JSON into values whose `==` means what JSON's equality should, or return `_INVALID`.

    Numbers become decimals, so that 1 equals 1.0, and are wrapped in tuples, because Python takes 1 for true.
    """

    def parse_number(digits: str) -> tuple[Decimal]:
        return (Decimal(digits),)

    try:
        # NaN and Infinity are not JSON, and `int` raises ValueError for both.
        return json.loads(text, parse_int=parse_number, parse_float=parse_number, parse_constant=int)
    except (ValueError, ArithmeticError, RecursionError):
        return _INVALID
