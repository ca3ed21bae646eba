"""`outlast.fit_scaling_law`, and the tables that it reads."""

import json
from functools import partial
from xml.etree import ElementTree

import numpy as np
import pandas
import pytest
from support.scaling import TRUE, synthetic

import outlast
from outlast.api.scaling import read_runs
from outlast.errors import InputError
from outlast.scaling import law


def test_the_command_prints_the_functions_forecast_and_replaces_only_its_own_chart(command, tmp_path, monkeypatch):
    monkeypatch.setattr(law, "fit_and_forecast", partial(law.fit_and_forecast, resamples=20))
    frame = pandas.DataFrame(synthetic(0.005)._asdict())
    frame.to_csv("runs.csv", index=False)
    scaling = ["scaling", "runs.csv", "--flops", "1e20", "--chart"]
    text = command(*scaling, "law.svg")
    assert len(ElementTree.parse("law.svg").findall("{*}circle")) == 2 * len(frame) + 1
    report = json.loads(command(*scaling, "law.svg", "--json"))
    loss = report["optimal"]["loss"]
    assert loss == pytest.approx(TRUE.optimal(1e20 / 6)["loss"], rel=0.02) and f"{loss:.4g}" in text
    assert outlast.fit_scaling_law(frame, flops=1e20) == report
    (tmp_path / "logo.svg").write_text("<svg/>")
    assert "not replaced" in command(*scaling, "logo.svg", status=2) and (tmp_path / "logo.svg").read_text() == "<svg/>"


def test_a_table_may_give_flops_and_a_score_and_has_its_best_run_of_each_kind_kept(tmp_path):
    rows = ["state,Parameters,flops,score", "completed,1e3,6e9,3", "completed,1000,6e9,2.5", "failed,,,"]
    (file := tmp_path / "runs.csv").write_text("\r\n".join(rows), "utf-8-sig")
    assert np.ravel(read_runs(file, notes := [])).tolist() == [1e3, 1e6, 6e9, 2.5] and "runs.csv:4" in notes[0]
    for row, message in (
        ("completed,1M,6e9,3", ":5: parameters is '1M'"),
        ("completed,1,1,", ":5: .* no loss or score"),
    ):
        file.write_text("\n".join([*rows, row]))
        with pytest.raises(InputError, match=message):
            read_runs(file, [])


@pytest.mark.parametrize(("cells", "message"), [("1,val/accuracy", "not a loss"), (",val/loss", "do not compare")])
def test_a_sweeps_table_is_fitted_only_by_a_loss_that_its_runs_share(cells, message, tmp_path):
    (tmp_path / "runs.csv").write_text(f"rank,metric,parameters,tokens,score\n{cells},10,90,0.5\n")
    with pytest.raises(InputError, match=message):
        read_runs(tmp_path / "runs.csv", [])


def test_a_spreadsheets_total_is_no_run(tmp_path):
    (file := tmp_path / "runs.csv").write_text("parameters,tokens,loss\n1,9,4\n2,9,3\n3,9,2.5\n6,9,2\n12,36,11.5\n")
    runs = read_runs(file, notes := [])
    assert runs.parameters.tolist() == [1, 2, 3, 6]
    assert notes == [f"{file}:6 is left out: it is the total of the rows above."]
