from xml.etree import ElementTree

import numpy as np
import pytest
from support.scaling import TRUE, synthetic

from outlast.errors import InputError
from outlast.scaling.chart import draw_chart
from outlast.scaling.law import Law, fit_and_forecast
from outlast.scaling.sources import best_runs, points_in_folders


def test_exact_runs_give_the_constants_and_the_best_run():
    report = fit_and_forecast(synthetic(), 1e21, resamples=3)
    assert [report[key] for key in Law._fields] == pytest.approx(TRUE, rel=1e-3)
    sizes = np.geomspace(1e8, 1e11, 20001)
    losses = TRUE.loss(sizes, 1e21 / 6 / sizes)
    best = {"parameters": sizes[losses.argmin()], "tokens": 1e21 / 6 / sizes[losses.argmin()], "loss": losses.min()}
    assert {key: report["optimal"][key] for key in best} == pytest.approx(best, rel=2e-3)
    assert report["left_out"]["runs"] == 7 and report["left_out"]["largest_error"] < 1e-4
    lowest = [TRUE.optimal(each["flops"] / 6)["parameters"] for each in report["isoflop"]]
    assert len(lowest) == 5 and [each["parameters"] for each in report["isoflop"]] == pytest.approx(lowest, rel=0.05)


def test_each_budgets_curve_passes_through_its_runs_in_any_order():
    runs = synthetic().only(np.random.default_rng(0).permutation(35))
    chart = ElementTree.fromstring(draw_chart(runs, TRUE._asdict()))
    curves = {line.get("stroke"): line.get("points").split() for line in chart.findall("{*}polyline")}
    for dot in chart.findall("{*}circle")[::2]:
        xs, ys = np.array([point.split(",") for point in curves[dot.get("fill")]], float).T
        assert np.interp(float(dot.get("cx")), xs, ys) == pytest.approx(float(dot.get("cy")), abs=0.5)


def test_a_run_that_diverged_hardly_moves_the_fit():
    (runs := synthetic()).loss[10] *= 2
    assert fit_and_forecast(runs, resamples=3)["alpha"] == pytest.approx(TRUE.alpha, rel=0.01)


@pytest.mark.long
def test_intervals_hold_the_truth_about_as_often_as_they_should():
    truth, held = TRUE._asdict() | TRUE.optimal(1e20 / 6), []
    for seed in range(40):
        report = fit_and_forecast(synthetic(0.005, seed), 1e20, resamples=100)
        intervals = report["intervals"] | report["optimal"]["intervals"]
        held.append([low <= truth[key] <= high for key, (low, high) in intervals.items()])
    print(dict(zip(intervals, np.mean(held, 0).tolist(), strict=True)))
    assert 0.88 < np.mean(held) < 0.995 and np.mean(held, 0).min() > 0.8


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda runs: runs.only(np.arange(5)), "There are 5"),
        (lambda runs: runs._replace(parameters=np.full(35, 1e6)), "parameters.*Add runs with 500,000 and 2,000,000"),
        (lambda runs: runs._replace(tokens=20 * runs.parameters), "tokens follow from their sizes"),
        (lambda runs: runs._replace(loss=runs.loss * runs.parameters), "does not fall with more parameters"),
    ],
)
def test_runs_that_cannot_fix_the_law_are_refused(change, message):
    with pytest.raises(InputError, match=message):
        fit_and_forecast(change(synthetic()), resamples=3)


def test_a_folder_gives_each_completed_runs_last_validation_loss(run_job, tmp_path):
    (text := tmp_path / "text.txt").write_text("To be, or not to be. " * 200)
    job = {"model": {"architecture": {"model_type": "llama", "depth": 1}}, "exports": {}, "evals": {"val": {}}}
    job |= {
        "data": {"train": str(text), "seq_len": 16, "validation": 0.1},
        "train": {"duration": "2steps", "batch_size": 4},
    }
    status = (run := run_job(job)).status()
    size, each_token = status["facts"]["parameters"], status["facts"]["flops_per_token"]
    expected = [size, 128, 128 * each_token, status["evals"][-1]["metrics"]["loss"]]
    other = run_job(job, "model.tokenizer={vocab_size: 265}", dir=tmp_path / "other")
    share = run_job(job, "data.validation=0.2", dir=tmp_path / "share")
    found = points_in_folders(
        {"one": run.path, "again": run.path, "other": other.path, "share": share.path}, notes := []
    )
    assert np.ravel(best_runs(found)).tolist() == expected
    assert [note.partition(":")[0] for note in notes] == ["other is left out", "share is left out"]
