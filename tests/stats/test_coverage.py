"""In seeded simulations, 95% intervals cover the truth 93% to 97% of the time, and equal models are seldom told apart.

`benchmarks/intervals.py` prints the same figures for more sizes, with those at which an interval falls short.
"""

import numpy as np
import pytest
from scipy.stats import multinomial
from support.populations import CASES, EQUAL_MODELS, share_coverage

from outlast.stats.paired import tango_bounds

ROWS = 60
TRIALS = 1500
# These need more rows: several errors of the classifier, or several rows of every label.
NEEDS_MORE_ROWS = {
    "Macro F1, 5 uneven labels, 85% right": 150,
    "Macro F1, 77 labels, 85% right": 300,
    "Gain in accuracy, 93% to 98%": 100,
    "Loss of a classifier, 90% right": 200,
}


@pytest.mark.parametrize("rows", [5, 20, 100, 400])
@pytest.mark.parametrize("accuracies", [(0.5, 0.9), (0.9, 0.995)])
def test_a_shares_interval_covers_the_truth_on_average_over_accuracies(rows, accuracies):
    """The count of right rows is whole, so the coverage at any one accuracy jumps about. This sum is exact."""
    assert 0.93 <= share_coverage(rows, np.linspace(*accuracies, 200)).mean() <= 0.97


@pytest.mark.parametrize("name", CASES)
def test_an_interval_covers_the_truth(name):
    assert 0.93 <= CASES[name].coverage(NEEDS_MORE_ROWS.get(name, ROWS), TRIALS) <= 0.97


@pytest.mark.parametrize("rows", [5, 10, 20, 40])
def test_equally_accurate_models_are_seldom_called_different(rows):
    """The sum is exact, for models that disagree on up to half of the rows."""
    outcomes = [(wins, losses, rows - wins - losses) for wins in range(rows + 1) for losses in range(rows + 1 - wins)]
    called_better = [outcome for outcome in outcomes if tango_bounds(*outcome[:2], rows)[0] > 0]
    for disagreement in np.linspace(0.02, 0.5, 25):
        chances = [disagreement / 2, disagreement / 2, 1 - disagreement]
        assert 2 * multinomial.pmf(called_better, rows, chances).sum() <= 0.06


@pytest.mark.parametrize("name", [name for name in EQUAL_MODELS if not name.startswith("Accuracy")])
def test_equal_models_are_seldom_called_different(name):
    assert 1 - EQUAL_MODELS[name].coverage(30, 2 * TRIALS) <= 0.06
