"""Matches: the ways to compare a model's answer with the answer that its row expects.

`base.py` defines `Match`, and `BUILT_IN_MATCHES` below has a row for each name that a job may give as `match`.
"""

from collections.abc import Callable, Sequence

from outlast.grading.matches.base import ExactMatch, Match, Reference
from outlast.grading.matches.json_values import JsonMatch
from outlast.grading.matches.labels import LabelMatch
from outlast.grading.matches.numeric import LastNumberMatch, MathMatch
from outlast.grading.matches.regex import RegexMatch
from outlast.grading.results import EvalResult
from outlast.job.settings.matches import Pattern
from outlast.storage.records import Json

VERSION = 2
"""The version of the built-in matches. Raise it when any verdict changes, so that stored scores are made again."""

BUILT_IN_MATCHES: dict[str, Callable[[Sequence[Reference], str], Match]] = {
    "exact": ExactMatch,
    "last_number": LastNumberMatch,
    "math": MathMatch,
    "label": LabelMatch,
    "json": JsonMatch,
}


def make_match(kind: Pattern | str, references: Sequence[Reference], key: str) -> Match:
    """Return the built-in match that a job names under `key`, bound to the rows' reference answers.

    Raises InputError for the first reference answer that this kind of match cannot use.
    """
    if isinstance(kind, Pattern):
        return RegexMatch(kind, references, key)
    return BUILT_IN_MATCHES[kind](references, key)


def judge_one(kind: Pattern | str, prediction: str, reference: Reference, key: str) -> Json:
    """Judge a single answer exactly as an eval would, and return its result row, whose `correct` is the verdict."""
    result = EvalResult(rows=[{"prediction": prediction}])
    make_match(kind, [reference], key).score(result)
    return result.rows[0]


def regex_reward(prediction: str, row: Json) -> bool:
    """Return whether the prediction matches `row["answer"]` under the pattern `row["regex"]`.

    This has the signature of a user's reward function so that it can run in a `FunctionProcess`, whose time limit
    stops a pattern that backtracks for ever.
    """
    reference = Reference(place="", answer=row["answer"])
    return bool(judge_one(Pattern(regex=row["regex"]), prediction, reference, key="")["correct"])
