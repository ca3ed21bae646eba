import csv
from contextlib import closing

import numpy as np
import pandas
import pytest
from support.commands import Notes
from support.runs import outlast as run_command
from support.runs import write_job
from support.service import Server, small_job
from support.tickets import labelling_job, tickets, write_tickets

import outlast
from outlast import InputError, SweepTable
from outlast.api.sweep.csv_file import require_own_table, write_table
from outlast.api.sweep.grid import grid, is_named_for
from outlast.api.sweep.runner import status_with_keys


@pytest.fixture
def job(tmp_path):
    return write_job(tmp_path, small_job(tmp_path, exports={}))


def table(path):
    with path.open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def names(job, *axes, existing=()):
    return [point.job.name for point in grid(job, axes, existing)[1]]


def test_a_runs_name_is_short_and_a_sweep_finds_the_runs_that_have_its_values(job):
    assert names(job, "train.lr=1e-4,0.0001,3e-4", "seed=1") == ["job_seed=1_lr=1e-4", "job_seed=1_lr=3e-4"]
    assert names(job, "seed=1,2", "train.lr=3e-4", "budget.time=9h")[0] == "job_seed=1_lr=3e-4"
    first = names(job, "train.lr=1e-4,3e-4", "seed=1", "data.train=/a/long/way/to/rows.jsonl")
    assert [name[:-6] for name in first] == ["job_lr=1e-4-", "job_lr=3e-4-"]
    more = ["seed=1,2", "train.lr=3e-4", "data.train=/a/long/way/to/rows.jsonl"]
    assert [name in first for name in names(job, *more, existing=first)] == [True, False]
    assert names(job, "train.teacher=org/small,org/large")[0][:-6] == "job_teacher=small-"
    awkward = names(job, f"params.x=a/b,a b,$(a) b,{'é' * 300},{'é' * 301}", "name=mine")
    assert len(set(awkward)) == 5 and all(
        n.startswith("mine_") and "/" not in n and len(n.encode()) < 200 for n in awkward
    )


def test_commas_inside_brackets_and_quotes_belong_to_the_value(job):
    points = grid(job, ["train.betas=[0.9,0.95], [0.8,0.9]", """params.x="a,b",it's,{y: ']', z: 1}"""])[1]
    assert [point.job.train.betas for point in points[::3]] == [(0.9, 0.95), (0.8, 0.9)]
    assert [point.job.params["x"] for point in points[:3]] == ["a,b", "it's", {"y": "]", "z": 1}]


def test_python_values_give_the_jobs_that_their_text_does(job):
    axes = {"seed": np.arange(2), "train.lr": [1e-05, 0.01], "train.betas": [(0.8, 0.9)], "params.x": "a"}
    arguments = ["seed=0,1", "train.lr=1e-05,0.01", "train.betas=[0.8, 0.9]", "params.x=a"]
    assert grid(job, axes) == grid(job, arguments) and len(grid(job, axes)[1]) == 4
    frames = [pandas.DataFrame({"prompt": [text], "completion": ["b"]}) for text in "ac"]
    assert len({point.job.data.train[0].path for point in grid(job, {"data.train": frames})[1]}) == 2
    assert [point.values["data.train"] for point in grid(job, {"data.train": frames})[1]] == ["frame 0", "frame 1"]


@pytest.mark.parametrize(
    ("axes", "message"),
    [
        (["train.lr=1e-4,fast"], "train.lr"),
        (["train.lr=1e-4,"], "its values"),
        (["seed=1", "seed=2"], "a new key"),
        ({"seed": []}, "no values to try"),
        ({"params.x": [object()]}, "cannot be swept"),
        (["name=a,b"], "Give one"),
        ([f"params.{key}=0,1,2,3,4,5,6,7,8,9" for key in "abcdefghi"], "limit is 1,000"),
    ],
)
def test_a_mistake_anywhere_in_the_grid_is_found_before_any_run(job, axes, message):
    with pytest.raises(InputError, match=message):
        grid(job, axes)


def test_runs_are_ranked_by_best_and_cells_stay_text(job, tmp_path):
    points, best = grid(job, ["params.x==SUM(A1),-1,c"])[1], {"metric": "a/accuracy", "mode": "max"}
    statuses = {
        point.job.name: {"state": "completed", "settings": {"best": best, "evals": {}}, "evals": [], "attempts": [{}]}
        | {"best": score and {"value": score}, "facts": {}}
        for point, score in zip(points, (None, 0.2, 0.7), strict=True)
    }
    write_table(SweepTable(points, statuses), tmp_path / "table.csv")
    rows = [(row["rank"], row["params.x"], row["score"]) for row in table(tmp_path / "table.csv")]
    assert rows == [("1", "c", "0.7"), ("2", "-1", "0.2"), ("", "'=SUM(A1)", "")]


OWN_TABLE = (
    "rank,run,train.lr,state,steps,parameters,tokens,flops,metric,score\n1,job_lr=1,1,completed,4,9,9,9,loss,2\n"
)


@pytest.mark.parametrize(
    "content",
    [
        "text,label\na,b\n",
        "caf\udce9",
        OWN_TABLE.replace("job_lr", "another_lr"),
        OWN_TABLE.replace("train.lr", "my notes"),
        OWN_TABLE.replace(",2\n", ",2 (lucky)\n"),
        OWN_TABLE + "ask Ann about this\n",
    ],
)
def test_a_sweep_replaces_only_its_own_table(content, tmp_path):
    file = tmp_path / "table.csv"
    file.write_text(OWN_TABLE)
    require_own_table(file, lambda run: is_named_for("job", run))
    file.write_text(content, errors="surrogateescape")
    with pytest.raises(InputError, match="is not this sweep's table"):
        require_own_table(file, lambda run: is_named_for("job", run))


def test_a_file_of_the_users_is_refused_before_any_run(job, tmp_path):
    rows = (tmp_path / "train.jsonl").read_bytes()
    with pytest.raises(InputError, match="nothing is overwritten"):
        outlast.sweep(job, ["train.lr=1e-3,1e-2"], dir=tmp_path / "runs", csv=tmp_path / "train.jsonl")
    assert (tmp_path / "train.jsonl").read_bytes() == rows and not (tmp_path / "runs").exists()


def test_runs_are_ranked_across_tokenizers_only_by_the_bits_of_one_text(tmp_path, run_job):
    (tmp_path / "train.txt").write_text("To be, or not to be. " * 100)
    (tmp_path / "other.txt").write_text("Not to be, or to be. " * 10)
    data = {"train": "train.txt", "validation": "other.txt", "seq_len": 16}
    job = write_job(tmp_path, small_job(tmp_path, data=data, exports={}))
    points = grid(job, ["model.tokenizer=bytes,{vocab_size: 265}"])[1]
    runs = {
        it.job.name: run_job(job, f"model.tokenizer={it.values['model.tokenizer']}", dir=tmp_path / it.job.name)
        for it in points
    }
    statuses = {name: status_with_keys(run) for name, run in runs.items()}
    bits = sorted(status["evals"][-1]["metrics"]["bits_per_byte"] for status in statuses.values())
    rows = [(row["rank"], row["metric"], row["score"]) for row in SweepTable(points, statuses)]
    assert rows == [(1, "val/bits_per_byte", bits[0]), (2, "val/bits_per_byte", bits[1])]
    for status in statuses.values():
        status["settings"]["data"]["validation"] = 0.1
    unranked = SweepTable(points, statuses)
    assert [row["rank"] for row in unranked] == [None, None]
    assert "not ranked, since their val/loss does not compare. These differ: the tokenizer" in unranked.notes[0]


def test_a_classifiers_runs_are_ranked_by_validation_accuracy_across_tokenizers_with_ties(tmp_path, run_job):
    job = labelling_job(write_tickets(tmp_path / "rows.csv", tickets(60)), 80, test=0.1)
    points = grid(job, ["train.lr=1e-9,1e-2"])[1] + grid(job, ["model.tokenizer={vocab_size: 265}"])[1]
    overrides = ["train.duration=1steps", "seed=0", "model.tokenizer={vocab_size: 265}"]
    runs = {
        point.job.name: run_job(job, override, dir=tmp_path / point.job.name)
        for point, override in zip(points, overrides, strict=True)
    }
    points = [point._replace(values={}) for point in points]
    statuses = {name: status_with_keys(run) for name, run in runs.items()}
    for readers in (runs, None):
        rows = SweepTable(points, statuses, readers)
        assert [(row["rank"], row["metric"], row["tied"]) for row in rows] == [
            (rank, "answers/accuracy", rank < 3) for rank in (1, 2, 3)
        ]
        assert rows[2]["run"] == points[0].job.name and rows[2]["low"] <= rows[2]["score"] < rows[2]["high"]
        assert rows.notes[0].startswith("2 runs are tied for the lead")
    leader = SweepTable(points, statuses, runs)[0]["run"]
    with_verdict = outlast.status(runs[leader])
    (verdict,) = with_verdict["verdicts"]
    assert "test rows" in verdict["sentence"] and "the best baseline, TF-IDF" in verdict["sentence"]
    expected = f"The leader is {leader}. {verdict['sentence']}"
    assert SweepTable(points, statuses, runs).notes[-1] == expected
    from_server = {
        name: status | {"verdicts": outlast.status(runs[name])["verdicts"]} for name, status in statuses.items()
    }
    assert SweepTable(points, from_server).notes[-1] == expected
    write_table(rows, tmp_path / "table.csv")
    require_own_table(tmp_path / "table.csv", lambda run: True)

    for status in statuses.values():
        del status["settings"]["evals"]["answers"]
    by_loss = SweepTable(points, statuses, runs)
    losses = [row["loss"] * row["weight"] for row in runs[by_loss[2]["run"]].predictions("val")]
    assert (by_loss[2]["rank"], by_loss[2]["metric"], by_loss[2]["tied"]) == (3, "val/loss_per_row", False)
    assert by_loss[2]["score"] == pytest.approx(np.mean(losses))


def test_a_sweep_goes_past_a_failure_and_when_repeated_does_only_what_is_new(job, tmp_path, shared_template):
    first = run_command("sweep", job, "model.architecture.hidden_size=0,16", "train.lr=1e-2", cwd=tmp_path)
    assert first.returncode == 1 and "hidden_size must be at least 1" in first.stderr
    assert [row["state"] for row in table(tmp_path / "job-sweep.csv")] == ["completed", "failed"]
    done = outlast.open(tmp_path / "runs/job_hidden_size=16_lr=1e-2")
    events = list(done.events())
    second = run_command("sweep", job, "model.architecture.hidden_size=16", "train.lr=1e-6,1e-2", cwd=tmp_path)
    assert second.returncode == 0 and "val/loss" in second.stdout and list(done.events()) == events
    best, other = table(tmp_path / "job-sweep.csv")
    status = done.status()
    assert (best["rank"], best["train.lr"], best["run"]) == ("1", "0.01", status["name"])
    assert float(best["score"]) == status["evals"][-1]["metrics"]["loss"] < float(other["score"])
    assert int(best["parameters"]) == status["facts"]["parameters"]
    assert int(best["tokens"]) == list(done.metrics())[-1]["tokens"]
    assert 4 < float(best["flops"]) / int(best["tokens"]) / int(best["parameters"]) <= 6

    display = Notes()
    axes = {"model.architecture.hidden_size": 16, "train.lr": ["1e-6", "1e-2"]}
    rows = outlast.sweep(job, axes, dir=tmp_path / "runs", display=display)
    assert [{key: str(value) for key, value in row.items()} for row in rows] == [best, other]
    assert (rows.exit_status, rows.csv, display.notes[1]) == (0, None, f"[2/2] {status['name']}")


@pytest.mark.slow
def test_a_sweep_through_a_server_waits_for_refunds_and_is_charged_once(job, tmp_path, shared_template):
    with closing(Server(tmp_path / "lab")) as server:
        server.user("ada", "15min")
        for _ in range(2):
            done = run_command(
                "sweep", job, "train.lr=1e-6,1e-2", "--submit", cwd=tmp_path, env=server.environment("ada")
            )
            assert done.returncode == 0, done.stderr
            assert [row["train.lr"] for row in table(tmp_path / "job-sweep.csv")] == ["0.01", "1e-06"]
        assert len(server.charges()) == 2
