"""The ways in which `generate` holds an answer against a row."""

import json
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from decimal import Decimal
from numbers import Real
from typing import Any

import numpy as np

from outlast.errors import InputError, OutlastError
from outlast.evals.results import Scored
from outlast.job.directions import usual_mode
from outlast.job.match_settings import Function, Pattern
from outlast.job.user_code import load_function

MOST_LABELS = 1000
_MOST_FIELDS = 100
_RESAMPLES = 200
# A minus counts only where it is a sign, not in "10-3" or "COVID-19"; a comma only before exactly three digits.
_NUMBER = re.compile(r"(?:(?<![\w)])-\$?)?(?:(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?|(?<![\w.])\.\d+)")

Row = dict[str, Any]
"""One of `Scored.rows`. Its `prediction` is the model's answer until a match has judged it."""


class Match:
    """None: the answers are only stored."""

    metrics: Sequence[str] = ()
    expected: Sequence[Any] = ()
    """For each row, what the answer is held against."""

    def score(self, scored: Scored) -> None:
        pass


class Text(Match):
    metrics: Sequence[str] = ("accuracy",)

    def __init__(self, way: Pattern | str, answers: list[tuple[str, str]], key: str) -> None:
        self._way, self.expected = way, []
        for place, answer in answers:
            if (found := self.extract(answer)) is None and way == "last_number":
                raise InputError(f"{place}: the answer holds no number. Fix the row, or change {key}.")
            # An answer column often holds only what the pattern picks out of an output.
            self.expected.append(answer.strip() if found is None else found)

    def extract(self, text: str) -> str | None:
        return extract(text, self._way)

    def score(self, scored: Scored) -> None:
        for row, answer in zip(scored.rows, self.expected, strict=True):
            found = self.extract(said := row["prediction"])
            row |= {"prediction": found, "answer": answer, "correct": found == answer, "output": said}
        scored.add_mean("accuracy", [row["correct"] for row in scored.rows])


class Labels(Text):
    def __init__(self, answers: list[tuple[str, str]], known: Sequence[str], key: str) -> None:
        counts = Counter([*known, *(answer.strip() for _, answer in answers)])
        self._labels = {_plain(label): label for label, _ in reversed(counts.most_common())}
        if len(self._labels) > MOST_LABELS:
            raise InputError(f"{key}: the rows have over {MOST_LABELS:,} different answers. Use exact.", key)
        super().__init__("exact", answers, key)
        self._classes = sorted(set(self.expected))
        each = [f"{kind}/{label}" for label in self._classes for kind in ("precision", "recall")]
        self.metrics = ("accuracy", "macro_f1", "no_label", *each)

    def extract(self, text: str) -> str | None:
        return self._labels.get(_plain(text))

    def score(self, scored: Scored) -> None:
        super().score(scored)
        numbers = {label: number for number, label in enumerate(self._labels.values())}
        pairs = np.array([[numbers[it["answer"]], numbers.get(it["prediction"], -1)] for it in scored.rows])
        draws = np.random.default_rng(0).integers(len(pairs), size=(_RESAMPLES, len(pairs)))
        spread = float(np.std([_macro_f1(pairs[draw]) for draw in draws])) if len(pairs) > 1 else None
        scored.add("macro_f1", _macro_f1(pairs), len(pairs), spread)
        scored.add_mean("no_label", [row["prediction"] is None for row in scored.rows], lower_is_better=True)
        for label in self._classes:
            for kind, side in (("precision", "prediction"), ("recall", "answer")):
                if hits := [row["correct"] for row in scored.rows if row[side] == label]:
                    scored.add_mean(f"{kind}/{label}", hits)
                else:
                    scored.add(f"{kind}/{label}", 0.0, 0, None)


def _plain(label: str) -> str:
    """Case, quotes and a full stop make no other label."""
    return label.strip().strip("\"'`*").removesuffix(".").strip().casefold()


def _macro_f1(pairs: np.ndarray) -> float:
    """Over the classes that some row has. A prediction of -1 is no label."""
    truth, said = pairs.T
    true, predicted, hits = (
        np.bincount(it, minlength=pairs.max() + 1) for it in (truth, said[said >= 0], truth[truth == said])
    )
    return float(np.mean(2 * hits[true > 0] / (true + predicted)[true > 0]))


class Json(Match):
    def __init__(self, answers: list[tuple[str, str]], key: str) -> None:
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
        self._function, self._places = load_function(given.function, f"{key}.function"), [place for place, _ in rows]
        self._name, self.expected = given.function, [row for _, row in rows]

    def score(self, scored: Scored) -> None:
        for row, given, place in zip(scored.rows, self.expected, self._places, strict=True):
            try:
                returned = self._function(row["prediction"], dict(given))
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


def is_right(way: Pattern | str, prediction: str, answer: str | None, place: str, key: str) -> bool:
    """One answer by itself, as the eval of that match would judge it."""
    if answer is None:
        raise InputError(f"{place}: the row has no reply to compare with. Add one, or use a function in {key}.", key)
    rows, scored = [(place, answer)], Scored(rows=[{"prediction": prediction}])
    if way == "label":
        return _plain(prediction) == _plain(answer)
    (Json(rows, key) if way == "json" else Text(way, rows, key)).score(scored)
    return bool(scored.rows[0]["correct"])


def extract(text: str, match: Pattern | str) -> str | None:
    """The part of `text` that is compared."""
    if isinstance(match, Pattern):
        if found := re.search(match.regex, text):
            return next((group for group in found.groups() if group is not None), found[0]).strip()
        return None
    if match == "exact":
        return text.strip()
    if not (numbers := _NUMBER.findall(text)):
        return None
    number = Decimal(re.sub("[,$]", "", numbers[-1]))
    plain = f"{number:f}" if number else "0"
    return plain.rstrip("0").rstrip(".") if "." in plain else plain
