"""`outlast.run` and `outlast.stop`, and runs that were given frames and functions."""

import json
import os
import shutil
import signal
import subprocess
import sys
import time
from contextlib import closing
from importlib import import_module
from pathlib import Path

import pandas as pd
import pytest
from support import toy
from support.commands import Notes
from support.models import tiny_model
from support.runs import OUTLAST, untimed_metrics
from support.service import Routes
from support.training import small_job

import outlast
from outlast.api import launch, process_state
from outlast.api.edited_code import edited_code_warnings
from outlast.runs.maintenance.verify import verify
from outlast.storage.store import open_store
from outlast.system.signals import StoppedError

CSV = "question,stars,label\n" + "".join(f"Ticket {n}?,{n % 5 or ''},{n % 3}\n" for n in range(24))
FORMAT = {"prompt": "{question} {stars}", "completion": "{label}"}


class Borrowed:
    """The tests' shared spawner, which `outlast.run` must not close."""

    def __init__(self, spawner):
        self._spawner = spawner

    def __getattr__(self, name):
        return getattr(self._spawner, name)

    def close(self):
        pass


class AtFirstStep(outlast.Display):
    """Calls a function once, when the run has taken a step."""

    def __init__(self, act):
        self._act = act

    def run_progress(self, progress):
        if progress.metrics and self._act:
            act, self._act = self._act, None
            act()


def interrupt():
    os.kill(os.getpid(), signal.SIGINT)


@pytest.fixture(scope="module", autouse=True)
def borrowed_spawner(spawner):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(launch, "Spawner", lambda job: Borrowed(spawner))
        yield


@pytest.fixture(autouse=True)
def in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def in_notebook(monkeypatch):
    monkeypatch.setattr(launch, "is_in_notebook", lambda: True)
    monkeypatch.setattr(process_state, "is_in_notebook", lambda: True)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("frames")
    (folder / "rows.csv").write_text(CSV)
    tiny_model(folder / "base", num_hidden_layers=1)
    return folder


def job_on(folder, rows, **sections):
    job = small_job(folder / "base", "", train={"duration": "4steps", "batch_size": 4}, **sections)
    job["data"] |= {"train": rows, "validation": 0.25, "format": FORMAT}
    return job | {"workdir": folder, "evals": {"val": {"every": None, "baseline": False}} | job.get("evals", {})}


@pytest.fixture(scope="module")
def frame_run(folder):
    job = job_on(folder, pd.read_csv(folder / "rows.csv"), name="tickets")
    return outlast.run(job, dir=folder / "run", display=outlast.Display())


def empty_cache_of_inputs():
    shutil.rmtree(f"{os.environ['OUTLAST_CACHE']}/inputs")


def weights(run):
    return {name: value.tolist() for name, value in run.checkpoint().load()["model"].items()}


def test_a_frame_trains_as_the_file_that_it_came_from(frame_run, folder, capsys):
    from_file = outlast.run(job_on(folder, folder / "rows.csv"))
    assert weights(from_file) == weights(frame_run)
    assert from_file.status()["evals"][0]["metrics"] == frame_run.status()["evals"][0]["metrics"]
    assert "run: completed at step 4 of 4" in capsys.readouterr().out


def test_an_equal_frame_continues_the_run_and_a_changed_one_is_refused(frame_run, folder, capsys):
    frame = pd.read_csv(folder / "rows.csv")
    events = list(frame_run.events())
    again = outlast.run(job_on(folder, frame, name="tickets"), dir=frame_run.path, display=outlast.Display())
    assert list(again.events()) == events and capsys.readouterr().out == ""
    frame.loc[3, "label"] = 2
    with pytest.raises(outlast.InputError, match=r"the content of data\.train.* has changed"):
        outlast.run(job_on(folder, frame, name="tickets"), dir=frame_run.path)
    assert len(list(Path(frame_run.path, "inputs").iterdir())) == 1


def test_a_bad_row_is_named_by_its_position_and_leaves_no_folder(folder):
    frame = pd.read_csv(folder / "rows.csv").iloc[::-1]
    frame.loc[20, "label"] = None
    with pytest.raises(outlast.InputError, match=r"data\.train, position 3: "):
        outlast.run(job_on(folder, frame))
    assert not Path("runs").exists()


def test_a_copy_of_the_folder_is_all_that_the_command_needs(frame_run, shared_template, tmp_path):
    shutil.copytree(frame_run.path, tmp_path / "copy")
    command = [*OUTLAST, "run", "copy", "evals.again={type: loss, baseline: false}"]
    empty_cache_of_inputs()
    subprocess.run(command, check=True)
    scores = {result["name"]: result["metrics"] for result in outlast.open("copy").status()["evals"]}
    assert scores["again"] == scores["val"]


def test_verify_finds_a_damaged_copy_a_repeat_mends_it_and_rm_removes_it(frame_run, folder, tmp_path):
    copy = shutil.copytree(frame_run.path, tmp_path / "copy")
    (file,) = (copy / "inputs").iterdir()
    subprocess.run([*OUTLAST, "gc", copy, "--yes"], check=True)
    assert verify(open_store(copy)) == []
    file.write_bytes(file.read_bytes().replace(b"Ticket 1", b"Ticket 2"))
    (problem,) = verify(open_store(copy))
    assert str(file) in problem and "data.train" in problem
    empty_cache_of_inputs()
    with pytest.raises(outlast.InputError, match=r"missing or damaged\. Repeat the call from Python"):
        outlast.run(copy)
    outlast.run(job_on(folder, pd.read_csv(folder / "rows.csv"), name="tickets"), dir=copy)
    assert verify(open_store(copy)) == []
    subprocess.run([*OUTLAST, "rm", copy, "--yes"], check=True)
    assert not copy.exists()


def test_rewards_and_matches_may_be_functions_and_a_bucket_keeps_them(folder, s3):
    def first_byte(prediction, row):
        return sum(prediction.encode()[:1]) / 255

    evals = {"val": {"every": None, "baseline": False, "match": lambda prediction, row: {"stars": row["stars"] or 0}}}
    job = job_on(folder, pd.read_csv(folder / "rows.csv").assign(stars=3), evals=evals)
    job["train"] |= {"rewards": [first_byte], "duration": "1steps", "generations": 4, "max_new_tokens": 2}
    run = outlast.run(job, dir=s3)
    assert run.status()["evals"][0]["metrics"]["stars"] == 3
    assert next(run.metrics())["reward/first_byte"] > 0
    empty_cache_of_inputs()
    assert outlast.run(s3).state == "completed"


def test_evals_and_calibration_read_frames(folder):
    rows = pd.DataFrame({"prompt": ["a", "b"], "completion": ["c", "d"]})
    task = pd.DataFrame({"context": ["a", "b", "c"], "continuation": ["d", "e", "f"]})
    evals = {
        "named": {"type": "loss", "data": {"first": rows, "second": rows.head(1)}},
        "listed": {"type": "loss", "data": [rows, rows.tail(1)]},
        "task": {"type": "icl", "dataset_uri": task, "icl_task_type": "language_modeling"},
        "answers": {
            "type": "generate",
            "data": rows,
            "match": lambda text, row: row["prompt"] == "a",
            "max_new_tokens": 1,
        },
    }
    job = {"model": {"pretrained": folder / "base"}, "data": {"chat_template": "none"}}
    scores = {(score["eval"], score["metric"]): score for score in outlast.evaluate(job | {"evals": evals})}
    assert [scores["named", f"{name}/loss"]["rows"] for name in ("first", "second")] == [2, 1]
    assert scores["listed", "loss"]["rows"] == 3
    assert {score["rows"] for (name, _), score in scores.items() if name == "task"} == {3}
    assert 0.5 in [score["value"] for (name, _), score in scores.items() if name == "answers"]
    assert outlast.run(job | {"exports": {"small": {"format": "int4", "calibration": rows}}}).state == "completed"


def test_a_frame_is_uploaded_to_a_server(folder, tmp_path):
    frame = pd.read_csv(folder / "rows.csv")
    job = job_on(folder, frame, budget={"time": "1min"})
    with closing(Routes(tmp_path / "server")) as server:
        client = server.user("ada")
        assert client.submit(job).id == client.submit(job_on(folder, frame.copy(), budget={"time": "1min"})).id
    contents = [path.read_bytes() for path in (tmp_path / "server").rglob("*") if path.is_file()]
    uploaded = next(content for content in contents if content.startswith(b'{"question"'))
    assert json.loads(uploaded.splitlines()[1]) == {"question": "Ticket 1?", "stars": 1, "label": 1}


def endless_job():
    return toy.job(100_000, pause=0.02, every="1h")


def test_an_interrupt_saves_and_a_script_gets_the_stopped_run():
    handler = signal.getsignal(signal.SIGINT)
    run = outlast.run(endless_job(), display=AtFirstStep(interrupt))
    assert (run.state, run.checkpoint().step) == ("stopped", len(untimed_metrics(run)))
    assert signal.getsignal(signal.SIGINT) is handler


def test_in_a_notebook_an_interrupt_or_a_stop_ends_the_cell(in_notebook):
    with pytest.raises(KeyboardInterrupt, match=r"run: stopped at step \d+ of 100000\. Run the cell again"):
        outlast.run(endless_job(), display=AtFirstStep(interrupt))
    with pytest.raises(StoppedError, match="Run the cell again"):
        outlast.run(endless_job(), display=AtFirstStep(lambda: outlast.stop("run", wait=False)))
    assert outlast.stop("run").state == "stopped"


def test_in_a_notebook_an_interrupt_during_set_up_ends_the_cell(in_notebook):
    class AtSetUp(outlast.Display):
        def run_followed(self, path):
            interrupt()

    with pytest.raises(KeyboardInterrupt, match=r"Stopped during set-up\. Run the cell again"):
        outlast.run(endless_job(), display=AtSetUp())


def test_a_function_reaches_processes_that_have_another_cache(tmp_path):
    def one_step(ctx):
        ctx.report(1, {"loss": 0.5}, checkpoint={"step": 1})

    run = outlast.run({"entrypoint": one_step, "compute": {"env": {"OUTLAST_CACHE": str(tmp_path / "other")}}})
    assert [row["loss"] for row in run.metrics()] == [0.5]


def test_a_failure_is_returned_to_a_script_and_raised_in_a_notebook(request):
    def broken(ctx):
        raise RuntimeError("no such layer")

    job = {"entrypoint": broken, "compute": {"max_failures": 0}}
    assert outlast.run(job).state == "failed"
    request.getfixturevalue("in_notebook")
    with pytest.raises(outlast.OutlastError, match="no such layer"):
        outlast.run(job)


def test_a_display_that_raises_does_not_end_the_run(caplog):
    class Broken(outlast.Display):
        def run_progress(self, progress):
            raise KeyError("loss")

    assert outlast.run(toy.job(3), display=Broken()).state == "completed"
    assert "The display failed" in caplog.text


def test_a_mended_function_is_another_run_that_goes_on_from_the_failed_ones_checkpoint(in_notebook):
    def loop(ctx):
        ctx.report(1, {"loss": 0.5}, checkpoint={"step": 1})
        ctx.checkpoints()
        raise RuntimeError("no such layer")

    job = {"name": "first", "entrypoint": loop, "compute": {"max_failures": 0}}
    with pytest.raises(outlast.OutlastError, match=r"change the code of loop.*pass parent='.*/runs/first@1'"):
        outlast.run(job)

    def loop(ctx):
        ctx.report(ctx.checkpoint.step + 1, {"loss": 0.25}, checkpoint={"step": 2})

    job["entrypoint"] = loop
    with pytest.raises(outlast.InputError, match=r'the code of loop has changed\n.*parent=".*/runs/first@1"'):
        outlast.run(job)
    assert outlast.run(job, {"name": "second"}, parent="first@1").status()["step"] == 2


def test_an_edit_of_training_code_is_warned_of_and_an_edited_eval_scores_again(tmp_path, monkeypatch):
    def edit(file):
        os.utime(file, (time.time() + 1,) * 2)

    Path("judges.py").write_text("def judge(checkpoint, params):\n    return {'score': 1}\n")
    Path("losses.py").write_text("import constants\ndef loss():\n    return constants.LOSS\n")
    Path("constants.py").write_text("LOSS = 0.5\n")
    monkeypatch.syspath_prepend(tmp_path)
    losses = import_module("losses")

    def loop(ctx):
        ctx.report(1, {"loss": losses.loss()}, checkpoint={"step": 1})

    job = {"name": "fixed", "entrypoint": loop, "evals": {"judged": {"type": "python", "function": "judges.py:judge"}}}
    assert edited_code_warnings(outlast.run(job)) == []
    edit("constants.py")
    Path("judges.py").write_text("def judge(checkpoint, params):\n    return {'score': 22}\n")
    display = Notes()
    run = outlast.run(job, display=display)
    del sys.modules["losses"], sys.modules["constants"]
    (of_training,) = display.notes
    assert "constants.py was modified" in of_training and "give the job a new name" in of_training
    assert [result["metrics"] for result in run.status()["evals"]] == [{"score": 22}]


def test_a_run_follows_its_folder_when_that_is_removed_or_holds_another_run(frame_run):
    def loop(ctx):
        ctx.report(1, {"loss": 0.5}, checkpoint={"step": 1})

    run = outlast.run({"entrypoint": loop})
    outlast.rm(run, yes=True)
    with pytest.raises(outlast.InputError, match="has been removed"):
        run.status()
    shutil.copytree(frame_run.path, run.path)
    assert run.scores() == frame_run.scores() != []


def test_in_a_notebook_an_interrupted_call_shows_one_line(in_notebook):
    with pytest.raises(KeyboardInterrupt) as raised, process_state.in_callers_process(outlast.Display()):
        raise KeyboardInterrupt
    assert raised.value._render_traceback_() == ["Interrupted."]


def test_an_edited_match_file_scores_the_same_run_again(frame_run, folder, tmp_path):
    copy = shutil.copytree(frame_run.path, tmp_path / "copy")
    judged = {"type": "generate", "match": {"function": f"{tmp_path}/judge.py:judge"}, "max_new_tokens": 1}
    overrides = {"evals.judged": judged | {"baseline": False}, "exports": {}}
    for score in (1, 0.125):
        Path("judge.py").write_text(f"def judge(prediction, row):\n    return {score}\n")
        display = Notes()
        run = outlast.run(copy, overrides, display=display)
        assert [row["value"] for row in run.scores() if row["metric"] == "score"] == [score] and not display.notes
