"""The intervals against other implementations, and on odd input."""

import math
import subprocess
import sys

import numpy as np
import pytest
from scipy import stats
from sklearn.metrics import f1_score

from outlast.stats.f1 import macro_f1, paired_macro_f1
from outlast.stats.intervals import Estimate, bootstrap, mean, normal, ratio, share, share_of_parts
from outlast.stats.paired import paired_means, paired_ratios, tango_bounds


@pytest.mark.parametrize(("successes", "rows"), [(0, 1), (3, 3), (0, 40), (7, 20), (180, 200)])
def test_a_share_has_wilsons_interval(successes, rows):
    found = share(successes, rows)
    assert (found.low, found.high) == pytest.approx(stats.binomtest(successes, rows).proportion_ci(method="wilson"))
    assert mean([True] * successes + [False] * (rows - successes)) == found


def test_a_mean_of_symmetric_rows_has_students_interval():
    values = [1.0, 2.0, 2.5, 3.0, 4.0]
    found = mean(values)
    assert (found.low, found.high) == pytest.approx(stats.ttest_1samp(values, 0).confidence_interval())
    assert found.stderr == pytest.approx(stats.sem(values))


def test_an_interval_leans_towards_the_few_large_losses_and_stays_in_range():
    loss = mean([0.01] * 36 + [2.0, 3.0, 4.0, 6.0])
    assert loss.low >= 0 and loss.high - loss.value > 2 * (loss.value - loss.low)
    assert mean([1.0, 1.0, 0.9, 0.2]).high <= 1


def test_rows_that_cannot_tell_give_no_interval():
    assert mean([0.5]) == Estimate(0.5, 1) == normal(0.5, None, 1) == bootstrap(lambda rows: 0.5, 1)
    assert share(0, 0) == Estimate(0.0, 0)
    assert ratio([math.inf, 1.0], [1, 2]) == Estimate(math.inf, 2)
    assert ratio([math.nan, 1.0], [1, 2]).low is None
    assert macro_f1(["a"], ["a"]) == Estimate(1.0, 1)
    assert not paired_ratios([math.inf, 1.0], [1, 1], [1.0, 1.0], [1, 1]).is_clear
    assert not paired_means([0.0] * 3, [0.5] * 3).is_clear and paired_means([0.0] * 6, [0.5] * 6).is_clear


def test_perplexitys_interval_is_the_exponential_of_the_losss():
    loss = ratio([3.0, 9.0, 4.0], [2, 5, 4])
    perplexity = loss.map(math.exp)
    assert (perplexity.value, perplexity.low, perplexity.high) == tuple(map(math.exp, (16 / 11, loss.low, loss.high)))


def test_the_bootstrap_repeats_and_agrees_with_the_formula_for_a_mean():
    values = np.random.default_rng(0).normal(5, 1, 300)
    found = bootstrap(lambda rows: values[rows].mean(), len(values))
    assert found == bootstrap(lambda rows: values[rows].mean(), len(values))
    assert (found.low, found.high) == pytest.approx((mean(values).low, mean(values).high), abs=0.02)


def test_macro_f1_and_its_jackknife_agree_with_scikit_learn():
    true = np.array(list("aaaabbbbbccd"))
    predicted = np.array(list("aab?bbbcecdd"))

    def f1(rows):
        return f1_score(true[rows], predicted[rows], labels=sorted(set(true[rows])), average="macro")

    every = np.arange(len(true))
    left_out = [f1(every != row) for row in every]
    found = macro_f1(true.tolist(), [None if label == "?" else label for label in predicted])
    assert found.value == pytest.approx(f1(every))
    assert found.stderr == pytest.approx(np.std(left_out) * math.sqrt(len(true) - 1))
    assert macro_f1("aabb", "aabb").low == share(4, 4).low


def test_tangos_interval_leaves_out_zero_exactly_where_mcnemars_test_does():
    for wins in range(13):
        for losses in range(13 - wins):
            low, high = tango_bounds(wins, losses, 12)
            assert -1 <= low <= (wins - losses) / 12 <= high <= 1
            assert (low > 0 or high < 0) == ((wins - losses) ** 2 > stats.chi2.ppf(0.95, 1) * (wins + losses))


def test_a_paired_difference_says_which_model_is_better():
    found = paired_means([1] * 20 + [0] * 9 + [1], [1] * 29 + [0])
    assert (found.wins, found.losses, found.ties, found.difference) == (9, 1, 20, 8 / 30)
    assert (found.better(), found.better(lower_is_better=True)) == ("b", "a")
    assert paired_means([1, 0, 0], [1, 1, 0]).better() is None
    same = paired_macro_f1("aabb", "aabb", "aabb")
    assert same.low < 0 == same.difference < same.high


def test_a_paired_mean_has_the_interval_of_the_paired_t_test():
    a, b = [0.1, 0.5, 0.9, 2.0], [0.3, 0.6, 0.8, 2.4]
    found = paired_means(a, b)
    assert (found.low, found.high) == pytest.approx(stats.ttest_rel(b, a).confidence_interval())


def test_importing_the_statistics_loads_neither_numpy_nor_scipy():
    code = "import sys, outlast.stats.f1; sys.exit('numpy' in sys.modules or 'scipy' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


@pytest.mark.parametrize("values", [[1, 1, 0, 1, 0, 1], [0.2, 0.9, 0.4, 1, 0.7, 0.1], [3.0, 5.5, 1.0, 9.0, 2.0, 4.0]])
def test_copies_of_every_row_leave_a_means_interval_as_it_was(values):
    once = mean(values)
    thrice = mean(values * 3, list(range(6)) * 3)
    assert (thrice.value, thrice.low, thrice.high) == pytest.approx((once.value, once.low, once.high))
    assert (thrice.stderr, thrice.rows) == (pytest.approx(once.stderr), 18)


def test_a_common_prompt_counts_in_a_share_as_often_as_it_comes_and_widens_the_interval():
    # Groups of 3, 1, 1 and 1 rows are worth 6**2 / 12 = 3 independent rows.
    found = mean([1, 1, 1, 1, 0, 0], "aaabcd")
    assert (found.value, found.low, found.high) == pytest.approx((2 / 3, share(2, 3).low, share(2, 3).high))
    assert mean([1, 1], "aa").low == share(1, 1).low


def test_a_share_of_tokens_reaches_no_higher_than_one():
    hits, tokens = [32, 32, 20], [32, 32, 32]
    assert ratio(hits, tokens).high > 1
    assert (share_of_parts(hits, tokens).low, share_of_parts(hits, tokens).high) == (ratio(hits, tokens).low, 1)
    assert share_of_parts([3], [4]) == Estimate(0.75, 1)
