import json
from xml.etree import ElementTree

import numpy as np
import pytest
from typer.testing import CliRunner

from outlast.cli.main import build_app
from outlast.errors import InputError
from outlast.scaling.chart import draw
from outlast.scaling.law import Law, Runs, analyse
from outlast.scaling.sources import best_of, in_folders
from outlast.scaling.tables import in_table

TRUE = Law(1.8172, 482.01, 2085.43, 0.3478, 0.3658)  # Besiroglu et al. 2024


def synthetic(noise=0.0, seed=0):
    flops = np.repeat([1e17, 3e17, 1e18, 3e18, 1e19], 7)
    parameters = np.round((flops / 120) ** 0.5 * np.tile(2.0 ** np.arange(-3, 4), 5))
    loss = TRUE.loss(parameters, tokens := flops / 6 / parameters)
    return Runs(parameters, tokens, flops, loss * np.exp(np.random.default_rng(seed).normal(0, noise, len(loss))))


def test_exact_runs_give_the_constants_and_the_best_run():
    report = analyse(synthetic(), 1e21, resamples=3)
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
    chart = ElementTree.fromstring(draw(runs, TRUE._asdict()))
    curves = {line.get("stroke"): line.get("points").split() for line in chart.findall("{*}polyline")}
    for dot in chart.findall("{*}circle")[::2]:
        xs, ys = np.array([point.split(",") for point in curves[dot.get("fill")]], float).T
        assert np.interp(float(dot.get("cx")), xs, ys) == pytest.approx(float(dot.get("cy")), abs=0.5)


def test_a_run_that_diverged_hardly_moves_the_fit():
    (runs := synthetic()).loss[10] *= 2
    assert analyse(runs, resamples=3)["alpha"] == pytest.approx(TRUE.alpha, rel=0.01)


@pytest.mark.long
def test_intervals_hold_the_truth_about_as_often_as_they_should():
    truth, held = TRUE._asdict() | TRUE.optimal(1e20 / 6), []
    for seed in range(40):
        report = analyse(synthetic(0.005, seed), 1e20, resamples=100)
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
        analyse(change(synthetic()), resamples=3)


def test_a_table_may_give_flops_and_a_score_and_has_its_best_run_of_each_kind_kept(tmp_path):
    rows = ["state,Parameters,flops,score", "completed,1e3,6e9,3", "completed,1000,6e9,2.5", "failed,,,"]
    (file := tmp_path / "runs.csv").write_text("\r\n".join(rows), "utf-8-sig")
    assert (
        np.ravel(best_of(in_table(str(file), notes := []))).tolist() == [1e3, 1e6, 6e9, 2.5]
        and "runs.csv:4" in notes[0]
    )
    for row, message in (
        ("completed,1M,6e9,3", ":5: parameters is '1M'"),
        ("completed,1,1,", ":5: .* no loss or score"),
    ):
        file.write_text("\n".join([*rows, row]))
        with pytest.raises(InputError, match=message):
            list(in_table(str(file), []))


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
    found = in_folders({"one": run.path, "again": run.path, "other": other.path, "share": share.path}, notes := [])
    assert np.ravel(best_of(found)).tolist() == expected
    assert [note.partition(":")[0] for note in notes] == ["other is left out", "share is left out"]


@pytest.mark.parametrize(("cells", "message"), [("1,val/accuracy", "not a loss"), (",val/loss", "do not compare")])
def test_a_sweeps_table_is_fitted_only_by_a_loss_that_its_runs_share(cells, message, tmp_path):
    (tmp_path / "runs.csv").write_text(f"rank,metric,parameters,tokens,score\n{cells},10,90,0.5\n")
    with pytest.raises(InputError, match=message):
        list(in_table(str(tmp_path / "runs.csv"), []))


def test_the_command_prints_the_forecast(tmp_path):
    runs = synthetic(0.005)
    np.savetxt(
        file := tmp_path / "runs.csv", np.transpose(runs), delimiter=",", header=",".join(Runs._fields), comments=""
    )
    text, as_json = (
        CliRunner().invoke(build_app(), ["scaling", str(file), "--flops", "1e20", *more]).stdout
        for more in (["--chart", str(tmp_path / "law.svg")], ["--json"])
    )
    assert len(ElementTree.parse(tmp_path / "law.svg").findall("{*}circle")) == 2 * len(runs.loss) + 1
    optimal = json.loads(as_json)["optimal"]
    assert (
        optimal["loss"] == pytest.approx(TRUE.optimal(1e20 / 6)["loss"], rel=0.02) and f"{optimal['loss']:.4g}" in text
    )
    (tmp_path / "logo.svg").write_text("<svg/>")
    for name, is_replaced in (("law.svg", True), ("logo.svg", False)):
        done = CliRunner().invoke(build_app(), ["scaling", str(file), "--chart", str(tmp_path / name)])
        assert (done.exit_code == 0) == is_replaced == ("circle" in (tmp_path / name).read_text())


def test_a_spreadsheets_total_is_no_run(tmp_path):
    (file := tmp_path / "runs.csv").write_text("parameters,tokens,loss\n1,9,4\n2,9,3\n3,9,2.5\n6,9,2\n12,36,11.5\n")
    rows = in_table(str(file), notes := [])
    assert [row[0] for row in rows] == [1, 2, 3, 6]
    assert notes == [f"{file}:6 is left out: it is the total of the rows above."]
