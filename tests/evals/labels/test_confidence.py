"""Calibration on few rows, inputs that fit no label, and the report on both."""

import json
import math
from dataclasses import asdict

import numpy as np
import pytest

from outlast.evals.labels import report
from outlast.evals.labels.confidence import Calibration, Evidence, held_out_confidences
from outlast.runs.views.verdict import label_lines


def overconfident(rows, seed):
    """Evidence whose odds are the square of the true odds, and whether each row is right."""
    random = np.random.default_rng(seed)
    true_log_odds = random.uniform(-0.5, 5, rows)
    correct = random.random(rows) < 1 / (1 + np.exp(-true_log_odds))
    return list(map(Evidence, 2 * true_log_odds, random.normal(-5, 0.6, rows))), correct.tolist()


def error_of(calibration, evidence, correct):
    rows = [{"confidence": calibration.confidence(e), "correct": c} for e, c in zip(evidence, correct, strict=True)]
    return report.calibration_error(rows).value


def test_calibration_mends_a_model_that_is_too_sure():
    fresh = overconfident(4000, seed=0)
    assert error_of(Calibration(), *fresh) > 0.06
    assert error_of(Calibration.fit(*overconfident(500, seed=1)), *fresh) < 0.03


def test_forty_rows_that_are_all_right_prove_no_certainty():
    evidence, _ = overconfident(40, seed=2)
    calibration = Calibration.fit(evidence, [True] * 40)
    torn, leaning, sure = (calibration.confidence(Evidence(log_odds, -5)) for log_odds in (0, 2, 9))
    assert 0.5 < torn < 0.75 and torn < leaning < sure < 1


def test_an_input_on_which_the_model_strays_far_more_than_usual_is_not_trusted():
    calibration = Calibration.fit(*overconfident(40, seed=3))
    familiar = Evidence.of([math.log(0.99)], [math.log(0.003)])
    # One label has nearly all that the labels get, as the label that a model falls back on does.
    foreign = Evidence.of([math.log(0.84)], [math.log(0.003)])
    assert calibration.confidence(familiar) > 0.9 and calibration.confidence(foreign) < 0.1


def test_a_distant_state_lowers_the_confidence_unless_no_validation_row_got_that_label():
    random = np.random.default_rng(5)
    evidence, correct = overconfident(40, seed=5)
    seen = [row.seen_as("abcd"[index % 4], random.normal(0, 1, 64).tolist()) for index, row in enumerate(evidence)]
    calibration = Calibration(**json.loads(json.dumps(asdict(Calibration.fit(seen, correct)))))
    sure = Evidence(8, -4.5)
    assert calibration.confidence(sure.seen_as("a", random.normal(0, 1, 64).tolist())) > 0.9
    distant = random.normal(0, 5, 64).tolist()
    assert calibration.confidence(sure.seen_as("a", distant)) < 0.1
    assert calibration.confidence(sure.seen_as("rare", distant)) > 0.9


def test_a_rows_own_verdict_has_no_part_in_its_confidence():
    evidence, correct = overconfident(40, seed=4)
    before = held_out_confidences(evidence, correct)
    after = held_out_confidences(evidence, [not correct[0], *correct[1:]])
    assert after[0] == before[0] and after[1:10] != before[1:10]
    assert held_out_confidences(evidence[:1], [True]) == [Calibration().confidence(evidence[0])]


def test_thresholds_come_from_the_validation_rows_alone():
    rows = [{"confidence": p, "correct": p > 0.65} for p in (0.85, 0.7, 0.62, 0.3, 0.1)]
    curve = report.coverage_curve(rows, validation=[0.99, 0.8, 0.6, 0.4])
    found = [(it["min_confidence"], it["validation_coverage"], it["coverage"], it["accuracy"]) for it in curve]
    assert found == [(0.8, 0.5, 0.2, 1), (0.6, 0.75, 0.6, 2 / 3), (0, 1, 1, 0.4)]
    assert label_lines({"coverage": curve})[0].startswith(
        "The surest 60% of predictions, with a confidence from 0.6 (chosen on the validation rows), have accuracy 0.667"
    )


def test_the_report_follows_from_the_rows():
    cells = [(0.95, "a", "a")] * 6 + [(0.55, "a", "b")] * 3 + [(0.51, "b", "b")]
    rows = [{"confidence": p, "answer": a, "prediction": b, "correct": a == b} for p, a, b in cells]
    curve = [(it["coverage"], it["min_confidence"], it["accuracy"]) for it in report.coverage_curve(rows)]
    assert curve == [(0.6, 0.95, 1), (0.9, 0.55, 6 / 9), (1, 0.51, 0.7)]
    assert report.calibration_error(rows).value == pytest.approx((6 * 0.05 + (3 * 0.55 + 0.51 - 1)) / 10)
    assert [tuple(cell.values()) for cell in report.confusions(rows)] == [("a", "a", 6), ("a", "b", 3), ("b", "b", 1)]


def test_chance_alone_is_not_called_a_calibration_error_and_overconfidence_is():
    def lower_bound(rows, seed, excess):
        random = np.random.default_rng(seed)
        confidences = random.uniform(0.5, 1, rows)
        correct = random.random(rows) < confidences - excess
        judged = [{"confidence": p, "correct": c} for p, c in zip(confidences, correct, strict=True)]
        return report.calibration_error(judged).low

    assert sum(lower_bound(40, seed, excess=0) > 0 for seed in range(20)) <= 1
    assert 0.1 < lower_bound(400, 0, excess=0.25) < 0.25


def test_the_calibration_error_is_known_no_better_than_the_accuracy():
    error = report.calibration_error([{"confidence": 0.01, "correct": False}] * 31)
    assert (error.value, error.low, error.high) == pytest.approx((0.01, 0, 0.1), abs=0.001)
