"""The ways in which `generate` holds an answer against a row."""

import json
import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from decimal import Decimal
from numbers import Real
from typing import Any

import numpy as np

from outlast.data.quantities import Quantity, ends_in_expression, is_list, last_number
from outlast.errors import InputError, OutlastError
from outlast.evals.results import Scored
from outlast.grading import math_answers, math_equality
from outlast.job.directions import usual_mode
from outlast.job.settings.matches import Function, Pattern
from outlast.job.user_code import load_function, with_reasoning

VERSION = 2
"""Of the built-in matches. Raise it when one judges an answer differently, so that stored scores are made again."""
MOST_LABELS = 1000
_MOST_FIELDS = 100
_RESAMPLES = 200
_WRAPPERS = (*((mark, mark) for mark in "*_`\"'"), ("“", "”"), ("‘", "’"), ("„", "“"), ("«", "»"), ("「", "」"))
_FENCE = re.compile(r"(`{3,}+|~{3,}+)(?:[A-Za-z]\w*+(?=[\s{\[]))?(.*)\1", re.DOTALL)

Row = dict[str, Any]
"""One of `Scored.rows`. Its `prediction` is the model's answer until a match has judged it."""
Answers = list[tuple[str, str]]
"""Each row's place and reply."""


class Match:
    """None: the answers are only stored."""

    metrics: Sequence[str] = ()
    expected: Sequence[Any] = ()
    """For each row, what the answer is held against."""

    def score(self, scored: Scored) -> None:
        pass


class Exact(Match):
    metrics: Sequence[str] = ("accuracy",)

    def __init__(self, answers: Answers, key: str) -> None:
        self.expected = [self.read_reply(answer, place, key) for place, answer in answers]

    def extract(self, text: str) -> Any:
        """The part of a text that is compared, or None if it has none."""
        return text.strip()

    def read_reply(self, answer: str, place: str, key: str) -> Any:
        """What is expected of the model. Raises InputError if this match cannot use the row."""
        return self.extract(answer)

    def judge(self, found: Any, expected: Any) -> Row:
        return {"correct": found == expected}

    def score(self, scored: Scored) -> None:
        for row, expected in zip(scored.rows, self.expected, strict=True):
            output = row["prediction"]
            found = self.extract(output)
            row |= {"prediction": None if found is None else str(found), "answer": str(expected)}
            row |= {"correct": False} if found is None else self.judge(found, expected)
            row["output"] = output
        scored.add_mean("accuracy", [row["correct"] for row in scored.rows])


class Regex(Exact):
    def __init__(self, pattern: Pattern, answers: Answers, key: str) -> None:
        self._pattern = pattern
        super().__init__(answers, key)

    def extract(self, text: str) -> str | None:
        found = re.search(self._pattern.regex, text)
        if not found:
            return None
        return next((group for group in found.groups() if group is not None), found[0]).strip()

    def read_reply(self, answer: str, place: str, key: str) -> str:
        found = self.extract(answer)
        if found == "" and answer.strip():
            cause = "the pattern picks an empty text out of the answer, so wrong outputs would match it too"
            raise InputError(f"{place}: {cause}. Fix the row, or the regex in {key}.")
        # An answer column often holds only what the pattern picks out of an output.
        return answer.strip() if found is None else found


class LastNumber(Exact):
    def extract(self, text: str) -> Quantity | None:
        return last_number(text)

    def read_reply(self, answer: str, place: str, key: str) -> Quantity:
        if is_list(answer):
            cause = f"the answer is a list, of which only the last number would count: {answer.strip()[-40:]}"
            raise InputError(f"{place}: {cause}\nUse match: math in {key}, or fix the row.")
        number = last_number(answer)
        if number:
            return number
        if ends_in_expression(answer):
            cause = f"the answer ends in an expression that is no plain number or fraction: {answer.strip()[-40:]}"
            raise InputError(f"{place}: {cause}\nUse match: math in {key}, or fix the row.")
        raise InputError(f"{place}: the answer holds no number. Fix the row, or in {key} use match: math or exact.")

    def judge(self, found: Quantity, expected: Quantity) -> Row:
        return {"correct": found.equals(expected)}


class Math(Exact):
    metrics = ("accuracy", "timed_out")

    def __init__(self, answers: Answers, key: str) -> None:
        super().__init__(answers, key)
        self._readings = {answer.strip(): it for (_, answer), it in zip(answers, self.expected, strict=True)}
        math_equality.verifier()

    def extract(self, text: str) -> str | None:
        return math_answers.final_expression(text)

    def read_reply(self, answer: str, place: str, key: str) -> str:
        expression = self.extract(answer)
        if expression is None:
            raise InputError(f"{place}: the answer holds no expression. Put it in \\boxed{{}}, or change {key}.")
        return expression

    def judge(self, found: str, expected: str) -> Row:
        # A box may hold the reply word for word, and a reply with words in it was not read whole.
        if self._readings.get(found) == expected:
            return {"correct": True}
        try:
            return {"correct": math_equality.are_equal(expected, found)}
        except (TimeoutError, ChildProcessError):
            # A tower of powers may also use up the memory before its time is over.
            return {"correct": False, "timed_out": True}

    def score(self, scored: Scored) -> None:
        super().score(scored)
        timed_out = [row.setdefault("timed_out", False) for row in scored.rows]
        scored.add_mean("timed_out", timed_out, lower_is_better=True)
        if any(timed_out):
            scored.notes.append(
                f"{sum(timed_out)} of {len(timed_out)} answers could not be compared in "
                f"{math_equality.PATIENCE_SECONDS} s, and count as wrong."
            )


class Labels(Exact):
    def __init__(self, answers: Answers, key: str, known: Sequence[str] = ()) -> None:
        counts = Counter([*known, *(answer.strip() for _, answer in answers)])
        self._labels = {_plain(label): label for label, _ in reversed(counts.most_common())}
        if len(self._labels) > MOST_LABELS:
            raise InputError(f"{key}: the rows have over {MOST_LABELS:,} different answers. Use exact.", key)
        super().__init__(answers, key)
        self._classes = sorted(set(self.expected))
        each = [f"{kind}/{label}" for label in self._classes for kind in ("precision", "recall")]
        self.metrics = ("accuracy", "macro_f1", "no_label", *each)

    def extract(self, text: str) -> str | None:
        return self._labels.get(_plain(text))

    def score(self, scored: Scored) -> None:
        super().score(scored)
        numbers = {label: number for number, label in enumerate(self._labels.values())}
        pairs = np.array([[numbers[it["answer"]], numbers.get(it["prediction"], -1)] for it in scored.rows])
        spread = None
        if len(pairs) > 1:
            draws = np.random.default_rng(0).integers(len(pairs), size=(_RESAMPLES, len(pairs)))
            spread = float(np.std([_macro_f1(pairs[draw]) for draw in draws]))
        scored.add("macro_f1", _macro_f1(pairs), len(pairs), spread)
        scored.add_mean("no_label", [row["prediction"] is None for row in scored.rows], lower_is_better=True)
        for label in self._classes:
            for kind, side in (("precision", "prediction"), ("recall", "answer")):
                if hits := [row["correct"] for row in scored.rows if row[side] == label]:
                    scored.add_mean(f"{kind}/{label}", hits)
                else:
                    scored.add(f"{kind}/{label}", 0.0, 0, None)


def _plain(label: str) -> str:
    """Case, spacing, a full stop, and quotes or emphasis on both sides make no other label. A lone `*` or `+` does."""
    label = " ".join(unicodedata.normalize("NFC", label).replace("−", "-").casefold().split())
    while label != _unwrapped(label):
        label = _unwrapped(label)
    return label.replace("\\*", "*")


def _unwrapped(label: str) -> str:
    """Takes off one full stop, or one pair of marks. A label that is all marks, such as `***`, stays whole."""
    if label.endswith((".", "。")) and label[-2:-1] not in ("", "."):
        return label[:-1].strip()
    for opening, closing in _WRAPPERS:
        inner = label[len(opening) : -len(closing)].strip()
        if label.startswith(opening) and label.endswith(closing) and inner.strip(opening + " "):
            return inner
    return label


def _macro_f1(pairs: np.ndarray) -> float:
    """Over the classes that some row has. A prediction of -1 is no label."""
    truth, said = pairs.T
    true, predicted, hits = (
        np.bincount(it, minlength=pairs.max() + 1) for it in (truth, said[said >= 0], truth[truth == said])
    )
    return float(np.mean(2 * hits[true > 0] / (true + predicted)[true > 0]))


class Json(Match):
    def __init__(self, answers: Answers, key: str) -> None:
        self.expected = [answer.strip() for _, answer in answers]
        self._values = [_parsed(answer) for answer in self.expected]
        for (place, _), value in zip(answers, self._values, strict=True):
            if value is _INVALID:
                raise InputError(f"{place}: the answer is not JSON. Fix the row, or change {key}.")
        fields = Counter(name for value in self._values if isinstance(value, dict) for name in value)
        self._fields = sorted(name for name, _ in fields.most_common(_MOST_FIELDS))
        self.metrics = ("valid", "accuracy", *(f"accuracy/{name}" for name in self._fields))

    def score(self, scored: Scored) -> None:
        found = [_parsed(row["prediction"]) for row in scored.rows]
        for row, said, value, answer in zip(scored.rows, found, self._values, self.expected, strict=True):
            row |= {"answer": answer, "correct": said == value}
        scored.add_mean("valid", [said is not _INVALID for said in found])
        scored.add_mean("accuracy", [row["correct"] for row in scored.rows])
        for name in self._fields:
            hits = [
                isinstance(said, dict) and said.get(name, _INVALID) == value[name]
                for said, value in zip(found, self._values, strict=True)
                if isinstance(value, dict) and name in value
            ]
            scored.add_mean(f"accuracy/{name}", hits)


_INVALID = object()


def _parsed(text: str) -> Any:
    """The value of the whole text, or else of its one code fence."""
    value = _json_value(text)
    fence = _FENCE.search(text)
    return _json_value(fence[2]) if value is _INVALID and fence else value


def _json_value(text: str) -> Any:
    """Numbers are equal by value, and are wrapped because Python takes 1 for true. NaN is not JSON."""

    def number(digits: str) -> tuple[Decimal]:
        return (Decimal(digits),)

    try:
        return json.loads(text, parse_int=number, parse_float=number, parse_constant=int)
    except (ValueError, ArithmeticError, RecursionError):
        return _INVALID


class Own(Match):
    metrics = ("*",)

    def __init__(self, given: Function, rows: list[tuple[str, Row]], key: str) -> None:
        self._function = with_reasoning(load_function(given.function, f"{key}.function"))
        self._name = given.function
        self._places = [place for place, _ in rows]
        self.expected = [row for _, row in rows]

    def score(self, scored: Scored) -> None:
        for row, given, place in zip(scored.rows, self.expected, self._places, strict=True):
            try:
                returned = self._function(row["prediction"], dict(given), row.get("reasoning", ""))
            except Exception as error:  # the user's code can raise anything
                raise OutlastError(f"{self._name} fails on {place}: {type(error).__name__}: {error}") from error
            numbers = returned if isinstance(returned, Mapping) else {"score": returned}
            if not all(isinstance(number, Real | np.bool_) for number in numbers.values()):
                raise OutlastError(
                    f"{self._name} must give a number or a dict of them, not {returned!r:.80} ({place})."
                )
            row["scores"] = {str(name): float(number) for name, number in numbers.items()}
        for name in dict.fromkeys(name for row in scored.rows for name in row["scores"]):
            values = [row["scores"][name] for row in scored.rows if name in row["scores"]]
            scored.add_mean(name, values, lower_is_better=usual_mode(name) == "min")


_WAYS: dict[str, Callable[[Answers, str], Match]] = {
    "exact": Exact,
    "last_number": LastNumber,
    "math": Math,
    "label": Labels,
    "json": Json,
}


def built_in(way: Pattern | str, answers: Answers, key: str) -> Match:
    """Raises InputError for the first reply that this way cannot use."""
    return Regex(way, answers, key) if isinstance(way, Pattern) else _WAYS[way](answers, key)


def judge_one(way: Pattern | str, prediction: str, answer: str, place: str, key: str) -> Row:
    """One answer by itself, as the eval of that match would judge it."""
    scored = Scored(rows=[{"prediction": prediction}])
    built_in(way, [(place, answer)], key).score(scored)
    return scored.rows[0]


def fits_pattern(prediction: str, row: Row) -> bool:
    """A regex as a reward function, so that one which backtracks for ever meets a function's time-out."""
    return bool(judge_one(Pattern(regex=row["regex"]), prediction, row["answer"], "", "")["correct"])
