"""The `{function: FILE.py:NAME}` match, in which the user's own function scores each answer."""

from collections.abc import Mapping, Sequence
from numbers import Real

import numpy as np

from outlast.errors import OutlastError
from outlast.grading.matches.base import Match
from outlast.grading.results import EvalResult
from outlast.job.directions import usual_mode
from outlast.job.settings.matches import Function
from outlast.job.stored.files import StoredFile
from outlast.job.user_code import HOW_FUNCTIONS_ARE_CALLED, load_function, with_reasoning
from outlast.storage.records import Json


class FunctionMatch(Match):
    """Calls the user's function with each answer and its row, and reports the mean of each number that it returns."""

    metrics = ("*",)

    def __init__(self, setting: Function, rows: Sequence[Json], places: Sequence[str], key: str) -> None:
        """`rows` are as the user's file has them, and `places` holds each row's file and line."""
        self._function = with_reasoning(load_function(setting.function, f"{key}.function"))
        is_stored = StoredFile.named_by(setting.function)
        self._name = setting.function.rpartition(":")[2] if is_stored else setting.function
        self._places = places
        self.expected = rows

    def score(self, result: EvalResult) -> None:
        """Store the function's numbers in each row as `scores`, and add each number's mean as a metric."""
        for row, source_row, place in zip(result.rows, self.expected, self._places, strict=True):
            row["scores"] = self._call(row["prediction"], row.get("reasoning", ""), source_row, place)
        names = dict.fromkeys(name for row in result.rows for name in row["scores"])
        for name in names:
            rows = [row for row in result.rows if name in row["scores"]]
            values = [row["scores"][name] for row in rows]
            result.add_mean(name, values, lower_is_better=usual_mode(name) == "min", rows=rows)

    def _call(self, prediction: str, reasoning: str, source_row: Json, place: str) -> dict[str, float]:
        """Return the function's numbers for one answer, by name. A bare number is named `score`."""
        try:
            returned = self._function(prediction, dict(source_row), reasoning)
        except Exception as error:  # the user's code can raise anything
            message = f"{self._name} fails on {place}: {type(error).__name__}: {error}"
            if isinstance(error, TypeError):
                message += f"\n{HOW_FUNCTIONS_ARE_CALLED}"
            raise OutlastError(message) from error
        numbers = returned if isinstance(returned, Mapping) else {"score": returned}
        if not all(isinstance(number, Real | np.bool_) for number in numbers.values()):
            cause = f"{self._name} must give a number or a dict of them, not {returned!r:.80} ({place})."
            raise OutlastError(f"{cause}\n{HOW_FUNCTIONS_ARE_CALLED}")
        return {str(name): float(number) for name, number in numbers.items()}
