"""A metric is compared only by the rows and fields that give its stored value."""

import math

import pytest

from outlast.runs.views.pairing import Scored, pair_by_content, pair_by_id, paired_metric


def compare(metric, stored, rows_a, rows_b, samples=1):
    return paired_metric(metric, Scored({"metrics": {metric: stored}}, rows_a, samples), pair_by_id(rows_a, rows_b))


def rows(ids, **columns):
    return [{"id": id} | {name: values[n] for name, values in columns.items()} for n, id in enumerate(ids)]


@pytest.mark.parametrize(
    ("metric", "ids", "categories", "count"),
    [
        ("0-shot/accuracy", ["0-shot/0", "0-shot/1", "5-shot/0", "5-shot/1"], None, 2),
        ("0-shot/x/y/accuracy", ["0-shot/0", "0-shot/1", "0-shot/2", "5-shot/0"], ["x/y", "x/y", "z", "x/y"], 2),
        ("gsm/accuracy/strict", ["gsm/0/strict", "gsm/1/strict", "gsm/0/loose", "gsm/1/loose"], None, 2),
        ("accuracy", "0123", None, 4),
    ],
)
def test_a_metrics_name_chooses_its_rows(metric, ids, categories, count):
    extra = {"category": categories} if categories else {}
    a = rows(ids, correct=[True, False, False, False], **extra)
    found = compare(metric, 1 / count, a, rows(ids, correct=[True] * 4, **extra))
    assert (found.rows, found.wins, found.b) == (count, count - 1, 1)


def test_a_metric_that_is_no_mean_of_its_rows_gets_no_interval():
    scored = rows(["wmt/0", "wmt/1"], scores=[{"bleu": 0.2, "pairs": ["a", "b"]}, {"bleu": 0.4, "pairs": []}])
    assert compare("wmt/bleu", 0.3, scored, scored).rows == 2
    assert compare("wmt/bleu", 0.25, scored, scored) is None and compare("wmt/pairs", 1, scored, scored) is None
    assert compare("average", 0.3, scored, scored) is None


def test_the_answers_to_one_prompt_count_as_one_row():
    ids = ["0/0", "0/1", "1/0", "1/1"]
    a = rows(ids, correct=[True, False, False, False])
    b = rows(ids, correct=[True, True, True, False])
    accuracy = compare("accuracy", 0.25, a, b, samples=2)
    passed = compare("pass@2", 0.5, a, b, samples=2)
    assert (accuracy.rows, accuracy.difference, passed.rows, passed.wins) == (2, 0.5, 2, 1)


def test_losses_are_weighed_by_their_tokens_or_bytes_and_a_diverged_row_is_not_dropped():
    a = rows("012", loss=[1, 2, 2], weight=[1, 3, 4], bytes=[4, 4, 8])
    b = rows("012", loss=[1, 1, 1.5], weight=[1, 3, 4], bytes=[4, 4, 8])
    loss = compare("loss", 15 / 8, a, b)
    perplexity = compare("perplexity", math.exp(15 / 8), a, b)
    assert (loss.b, perplexity.b, perplexity.is_clear) == (10 / 8, math.exp(10 / 8), loss.is_clear)
    assert compare("bits_per_byte", 15 / 16 / math.log(2), a, b).b == pytest.approx(10 / 16 / math.log(2))
    del b[0]["loss"]
    diverged = compare("loss", 15 / 8, a, b)
    assert math.isnan(diverged.b) and diverged.better() is None


def test_repeated_rows_pair_in_turn_wherever_they_are():
    pairs = pair_by_content(rows("0123", key="xyxz"), rows("abc", key="yxx"))
    assert [pair.a["id"] + pair.b["id"] for pair in pairs] == ["0b", "1a", "2c"]


def test_a_repeated_prompt_counts_once_in_a_difference():
    def rows(right):
        return [{"id": str(index), "correct": right} | ({"repeats": "1"} if index > 1 else {}) for index in range(30)]

    scored = Scored({"metrics": {"accuracy": 0.0}}, rows(False))
    difference = paired_metric("accuracy", scored, pair_by_id(scored.rows, rows(True)))
    assert (difference.rows, difference.wins, difference.is_clear) == (2, 2, False)


def test_a_difference_in_perplexity_is_as_unsure_as_the_perplexity_of_a():
    a = rows("012345", loss=[2, 2.2, 2.4, 2.6, 2.8, 3], weight=[2] * 6)
    b = [row | {"loss": row["loss"] - 2 + 0.001 * int(row["id"])} for row in a]
    scored = Scored({"metrics": {"perplexity": math.exp(2.5)}}, a)
    plain, for_ratio = (paired_metric("perplexity", scored, pair_by_id(a, b), as_ratio) for as_ratio in (False, True))
    assert for_ratio.high - for_ratio.low < 0.1
    assert plain.low < plain.difference - 2 and plain.difference + 2 < plain.high < 0
