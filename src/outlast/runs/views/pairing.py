"""Pairing the rows that two models were scored on, and comparing an eval's metrics over those pairs.

Evals store their metrics and their rows apart. A metric's name says which rows and which of their fields it is the
mean of. That reading is used only if it gives the stored value again, so no other kind of metric gets a wrong interval.
"""

import math
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from outlast.runs.journal.entries import Score
from outlast.stats.f1 import paired_macro_f1
from outlast.stats.intervals import perplexity_of, ratio
from outlast.stats.paired import Difference, paired_means, paired_ratios
from outlast.storage.records import Json

SETTINGS_THAT_JUDGE = ("type", "split", "match", "schema", "rewards", "samples", "temperature", "top_p", "top_k")
"""What must be equal in two evals for their verdicts on one row to mean the same."""
LOSS_PER_ROW = "loss_per_row"
"""The cross-entropy of a row's whole answer. Unlike the loss a token, it compares between tokenizers."""


class RowPair(NamedTuple):
    """One row of an eval, as it was scored for model A and for model B."""

    a: Json
    b: Json


class Scored(NamedTuple):
    """One model's result of one eval, with its rows."""

    score: Score
    rows: list[Json]
    samples: int = 1
    """The number of answers to each prompt. Those answers are neighbours in `rows`."""

    def is_lower_better(self, metric: str) -> bool:
        """Return whether a lower value of one of the result's metrics is the better one."""
        return metric == LOSS_PER_ROW or bool(self.score.get("spread", {}).get(metric, {}).get("lower_is_better"))


Comparer = Callable[[Sequence[RowPair]], Difference | None]


def pair_by_id(rows_a: Sequence[Json], rows_b: Sequence[Json]) -> list[RowPair]:
    """Pair two models' rows of the very same eval, in A's order."""
    b_by_id = {row["id"]: row for row in rows_b}
    return [RowPair(row, b_by_id[row["id"]]) for row in rows_a if row["id"] in b_by_id]


def pair_by_content(rows_a: Sequence[Json], rows_b: Sequence[Json]) -> list[RowPair]:
    """Pair rows that have the same content, wherever each eval has them, in A's order. Repeated rows pair in turn."""
    b_by_content = dict(_by_content(rows_b))
    return [RowPair(row, b_by_content[content]) for content, row in _by_content(rows_a) if content in b_by_content]


def _by_content(rows: Sequence[Json]) -> Iterator[tuple[object, Json]]:
    """Yield each row after what identifies it: its key, or for a task's row its text, and how often that has come."""
    seen: Counter[str] = Counter()
    for row in rows:
        content = row.get("key") or repr([row["id"], row.get("input"), row.get("answer")])
        seen[content] += 1
        yield (content, seen[content]), row


def paired_metric(metric: str, scored: Scored, pairs: Sequence[RowPair], as_ratio: bool = False) -> Difference | None:
    """Compare one of the metrics of `scored` over some pairs of rows. Return None if the rows do not give the metric.

    That is so for a weighted average of several tasks, for example. A row that repeats an earlier row's prompt gets the
    same answers and so is no further evidence. It is left out. `as_ratio` is for a caller that divides by A's score:
    a perplexity's interval then leaves out A's own uncertainty, which cancels.
    """
    stored = scored.score["metrics"].get(metric)
    if stored is None:
        return None
    own_pairs = [RowPair(row, row) for row in scored.rows]
    for compare in _readings(metric, scored.samples, as_ratio):
        own = compare(own_pairs)
        if own and math.isclose(own.a, stored, rel_tol=1e-6, abs_tol=1e-9):
            return compare([pair for pair in pairs if not all("repeats" in row for row in pair)])
    return None


def paired_loss_per_row(pairs: Sequence[RowPair]) -> Difference:
    """Compare the rows of two `loss` evals by `LOSS_PER_ROW`."""
    return paired_means([summed_loss(pair.a) for pair in pairs], [summed_loss(pair.b) for pair in pairs])


def summed_loss(row: Json) -> float:
    """Return the cross-entropy of all the scored tokens of a `loss` eval's row. A row stores none that is infinite."""
    return float(row.get("cross_entropy", row.get("loss", math.nan)) * row["weight"])


def interval_text(difference: Difference) -> str:
    """Format a difference as `+0.075 (-0.012 to +0.171)`, or as a bare number if it has no interval."""
    if difference.low is None or difference.high is None:
        return f"{difference.difference:+.3g}"
    return f"{difference.difference:+.3g} ({difference.low:+.3g} to {difference.high:+.3g})"


def _readings(metric: str, samples: int, as_ratio: bool) -> Iterator[Comparer]:
    """Yield a comparer for each way to read a metric's name as `GROUP/FIELD/FILTER`, where only the field is needed."""
    parts = metric.split("/")
    for start in range(len(parts)):
        for stop in range(len(parts), start, -1):
            compare = _comparer("/".join(parts[start:stop]), samples, as_ratio)
            yield partial(_compare_group, compare, "/".join(parts[:start]), "/".join(parts[stop:]))


def _compare_group(compare: Comparer, group: str, ending: str, pairs: Sequence[RowPair]) -> Difference | None:
    """Compare the pairs of a group, such as a task or its category, whose ids have the `ending` of a harness filter."""
    chosen = [pair for pair in pairs if _is_in_group(pair.a, group) and str(pair.a["id"]).endswith(ending)]
    return compare(chosen) if chosen else None


def _is_in_group(row: Json, group: str) -> bool:
    task = group.removesuffix(f"/{row['category']}") if "category" in row else group
    return not task or str(row["id"]).startswith(f"{task}/")


def _comparer(field: str, samples: int, as_ratio: bool) -> Comparer:
    """Return the function that compares the metric which is named for this field of the rows."""
    if field == f"pass@{samples}":
        return partial(_compare_field, "accuracy", samples, max)
    if field == "macro_f1" and samples == 1:
        return _compare_macro_f1
    if field == "perplexity":
        return partial(_compare_perplexity, as_ratio)
    if field == "bits_per_byte":
        return _compare_bits_per_byte
    return partial(_compare_field, field, samples, lambda values: sum(values) / len(values))


def _compare_field(
    field: str, samples: int, combine: Callable[[list[float]], float], pairs: Sequence[RowPair]
) -> Difference | None:
    """Compare the means of a field. The answers to one prompt are not independent, so they are combined first."""
    values = [(_value(pair.a, field), _value(pair.b, field), pair) for pair in pairs]
    known = [(a, b, pair) for a, b, pair in values if a is not None and b is not None]
    if not known:
        return None
    values_a = [a for a, _, _ in known]
    values_b = [b for _, b, _ in known]
    weights_a = [pair.a.get("weight", 1) for _, _, pair in known]
    weights_b = [pair.b.get("weight", 1) for _, _, pair in known]
    if any(weight != 1 for weight in weights_a + weights_b):
        return paired_ratios(_times(values_a, weights_a), weights_a, _times(values_b, weights_b), weights_b)
    starts = range(0, len(known), samples)
    return paired_means(
        [combine(values_a[start : start + samples]) for start in starts],
        [combine(values_b[start : start + samples]) for start in starts],
    )


def _value(row: Json, field: str) -> float | None:
    """Return a row's value of a field: NaN if it was not finite, and None if the row has no such number."""
    fields = row | {"accuracy": row["correct"]} if "correct" in row else row
    fields = fields | row.get("scores", {})
    if field not in fields:
        return math.nan if "weight" in row else None
    value = math.nan if fields[field] is None else fields[field]
    return float(value) if isinstance(value, int | float) else None


def _times(values: Sequence[float], weights: Sequence[float]) -> list[float]:
    return [value * weight for value, weight in zip(values, weights, strict=True)]


def _compare_macro_f1(pairs: Sequence[RowPair]) -> Difference | None:
    if not all(isinstance(row.get("answer"), str) for pair in pairs for row in pair):
        return None
    true = [pair.a["answer"] for pair in pairs]
    # Two runs may spell a label differently, so a right answer is given A's spelling.
    predicted_b = [pair.a["answer"] if pair.b.get("correct") else pair.b["prediction"] for pair in pairs]
    return paired_macro_f1(true, [pair.a["prediction"] for pair in pairs], predicted_b)


def _compare_cross_entropy(pairs: Sequence[RowPair], unit: str, scale: float = 1) -> Difference | None:
    """Compare the cross-entropy for each `unit`, which is the field that counts a row's tokens or its bytes."""
    if not all(row.get(unit) for pair in pairs for row in pair):
        return None
    sums_a = [summed_loss(pair.a) * scale for pair in pairs]
    sums_b = [summed_loss(pair.b) * scale for pair in pairs]
    return paired_ratios(sums_a, [pair.a[unit] for pair in pairs], sums_b, [pair.b[unit] for pair in pairs])


def _compare_bits_per_byte(pairs: Sequence[RowPair]) -> Difference | None:
    return _compare_cross_entropy(pairs, "bytes", scale=1 / math.log(2))


def _compare_perplexity(as_ratio: bool, pairs: Sequence[RowPair]) -> Difference | None:
    """Compare perplexities. The interval is their ratio's applied to A's own, so it agrees with the loss's."""
    loss = _compare_cross_entropy(pairs, "weight")
    if not loss:
        return None
    a = perplexity_of(loss.a)
    b = perplexity_of(loss.b)
    if loss.low is None or loss.high is None:
        return replace(loss, a=a, b=b, difference=b - a)
    losses_of_a = [loss.a]
    if not as_ratio:
        own = ratio([summed_loss(pair.a) for pair in pairs], [pair.a["weight"] for pair in pairs])
        losses_of_a += [bound for bound in (own.low, own.high) if bound is not None]
    changes = (loss.low, loss.high)
    ends = [perplexity_of(of_a + change) - perplexity_of(of_a) for of_a in losses_of_a for change in changes]
    return replace(loss, a=a, b=b, difference=b - a, low=min(ends), high=max(ends))
