"""Simulated populations of scored rows, for the tests of intervals and for benchmarks/intervals.py."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np
from scipy.stats import binom
from sklearn.metrics import f1_score

from outlast.stats.f1 import macro_f1, paired_macro_f1
from outlast.stats.intervals import mean, ratio, share
from outlast.stats.paired import paired_means, paired_ratios

POPULATION_ROWS = 200_000


@dataclass
class Case:
    """`draw(random, rows)` gives columns. `estimate` takes a sample's columns, and `score` the whole population's."""

    draw: Callable
    estimate: Callable
    score: Callable

    @cached_property
    def population(self):
        return self.draw(np.random.default_rng(1), POPULATION_ROWS)

    @cached_property
    def truth(self):
        return self.score(*self.population)

    def coverage(self, rows, trials):
        """The share of samples whose interval has the truth. A sample with no interval makes no false claim."""
        covered = 0
        for sample in np.random.default_rng(rows).integers(POPULATION_ROWS, size=(trials, rows)):
            found = self.estimate(*(column[sample].tolist() for column in self.population))
            covered += found.low is None or found.low <= self.truth <= found.high
        return covered / trials


def share_coverage(rows, accuracies):
    """The exact chance, at each true accuracy, that a share's interval has it."""
    coverage = np.zeros_like(accuracies)
    for right in range(rows + 1):
        found = share(right, rows)
        coverage += binom.pmf(right, rows, accuracies) * ((found.low <= accuracies) & (accuracies <= found.high))
    return coverage


def verdicts(random, rows, accuracies):
    """Each model's right and wrong rows. A row is as hard for one model as for another half of the time."""
    shared = random.random(rows)
    return [np.where(random.random(rows) < 0.7, shared, random.random(rows)) < accuracy for accuracy in accuracies]


def labels(random, rows, accuracies, count=10, rarity=0.0):
    """The true labels, and each model's, which mistakes a label for one of the next two."""
    shares = np.arange(1, count + 1) ** -rarity
    true = random.choice(count, size=rows, p=shares / shares.sum())
    mistaken = (true + random.integers(1, 3, size=rows)) % count
    return [true, *(np.where(right, true, mistaken) for right in verdicts(random, rows, accuracies))]


def text_losses(random, rows, scales):
    """Each model's summed loss and tokens, on replies whose lengths and difficulties vary widely."""
    tokens = np.ceil(random.lognormal(4, 0.6, rows))
    difficulty = random.gamma(6, 0.25, rows)
    return [part for scale in scales for part in (tokens * difficulty * random.gamma(50, scale / 50, rows), tokens)]


def label_losses(random, rows, accuracies):
    """Each classifier's summed loss and tokens: near 0 where it is right, and large where it is wrong."""
    tokens = random.integers(3, 9, rows)
    columns = []
    for right in verdicts(random, rows, accuracies):
        columns += [np.where(right, random.lognormal(-3, 1.5, rows), random.gamma(3, 1.5, rows)), tokens]
    return columns


def rewards(random, rows, tops):
    """Each model's partial credit for each row, mostly near the top."""
    return [random.beta(top, 0.6, rows) for top in tops]


def f1_of(true, predicted):
    return f1_score(true, predicted, average="macro")


def ratio_of(sums, weights):
    return sums.sum() / weights.sum()


def f1_case(**population):
    return Case(partial(labels, **population), macro_f1, f1_of)


def accuracy_gain(*accuracies):
    return Case(partial(verdicts, accuracies=accuracies), paired_means, lambda a, b: b.mean() - a.mean())


def no_difference(draw, estimate):
    return Case(draw, estimate, lambda *columns: 0.0)


CASES = {
    "Mean reward": Case(partial(rewards, tops=[2]), mean, np.mean),
    "Loss on text": Case(partial(text_losses, scales=[1]), ratio, ratio_of),
    "Loss of a classifier, 90% right": Case(partial(label_losses, accuracies=[0.9]), ratio, ratio_of),
    "Macro F1, 10 labels, 70% right": f1_case(accuracies=[0.7]),
    "Macro F1, 10 labels, 95% right": f1_case(accuracies=[0.95]),
    "Macro F1, 5 uneven labels, 85% right": f1_case(accuracies=[0.85], count=5, rarity=1.5),
    "Macro F1, 77 labels, 85% right": f1_case(accuracies=[0.85], count=77),
    "Gain in accuracy, 70% to 80%": accuracy_gain(0.7, 0.8),
    "Gain in accuracy, 93% to 98%": accuracy_gain(0.93, 0.98),
    "Gain in macro F1, 70% to 80%": Case(
        partial(labels, accuracies=[0.7, 0.8]), paired_macro_f1, lambda true, a, b: f1_of(true, b) - f1_of(true, a)
    ),
    "Fall in loss on text": Case(
        partial(text_losses, scales=[1, 0.95]),
        paired_ratios,
        lambda *columns: ratio_of(*columns[2:]) - ratio_of(*columns[:2]),
    ),
}
EQUAL_MODELS = {
    "Accuracy of 50%": no_difference(partial(verdicts, accuracies=[0.5, 0.5]), paired_means),
    "Accuracy of 95%": no_difference(partial(verdicts, accuracies=[0.95, 0.95]), paired_means),
    "Macro F1, 10 labels": no_difference(partial(labels, accuracies=[0.7, 0.7]), paired_macro_f1),
    "Macro F1, 5 uneven labels": no_difference(
        partial(labels, accuracies=[0.85, 0.85], count=5, rarity=1.5), paired_macro_f1
    ),
    "Mean reward": no_difference(partial(rewards, tops=[2, 2]), paired_means),
    "Loss on text": no_difference(partial(text_losses, scales=[1, 1]), paired_ratios),
    "Loss of a classifier": no_difference(partial(label_losses, accuracies=[0.9, 0.9]), paired_ratios),
}
