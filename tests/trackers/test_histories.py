import json
import os
import signal

from support.gated import gated_job, release
from support.models import tiny_model
from support.runs import is_gone, status_when, wait_for, write_job
from support.trackers import follower_pid, has_caught_up, tensorboard_scalars, wandb_items, wandb_records

from outlast.runs import layout
from outlast.runs.journal.entries import AttemptStarted, Work
from outlast.runs.journal.state import Result, RunState
from outlast.storage.store import open_store
from outlast.storage.streams import StreamWriter


def test_a_killed_and_continued_run_has_one_history_with_late_evals_at_their_own_steps(
    tmp_path, shared_template, start_command, start_job, receiver
):
    run, trackers = tmp_path / "run", {"wandb": True, "tensorboard": {}, "webhook": {"url": receiver.url}}
    job = write_job(tmp_path, gated_job(tmp_path, 60, holds=[(1, 50), (2, 50)], late_evals=True, trackers=trackers))
    supervisor = start_command("run", job, "--dir", run)
    status_when(
        run,
        lambda status: status["step"] == 50 and status["checkpoints"][-1:] and status["checkpoints"][-1]["step"] == 40,
    )
    wait_for(lambda: (49, 1049) in tensorboard_scalars(run).get("loss", ()))
    wait_for(lambda: list(run.glob("trackers/wandb/offline-run-*/*.wandb")))
    wait_for((run / "trackers/webhook-cursor.json").exists)  # until then, "started" would be sent again
    followers = [follower_pid(run, name) for name in trackers]
    supervisor.kill()
    wait_for(lambda: all(map(is_gone, followers)))
    supervisor.wait()

    continued = start_job(job)
    status_when(run, lambda status: len(status["attempts"]) == 2 and status["step"] == 50)
    release(tmp_path, "evals")
    status_when(run, lambda status: [result["state"] for result in status["evals"]] == ["completed"] * 2)
    release(tmp_path, 2, 50)
    status = continued.result().status()
    wait_for(lambda: all(has_caught_up(run, name) for name in trackers))

    losses = [(step, step + (1000 if step <= 40 else 2000)) for step in range(1, 61)]
    scalars = tensorboard_scalars(run)
    assert (scalars["loss"], scalars["val/loss"]) == (losses, [(20, 2), (40, 4), (60, 6)])

    (file,) = run.glob("trackers/wandb/offline-run-*/*.wandb")
    records = list(wandb_records(file))
    assert {record.run.run_id for record in records if record.HasField("run")} == {status["run_id"]}
    assert [r.metric.step_metric for r in records if r.metric.glob_name == "*"] == ["step"]
    rows = [wandb_items(record.history.item) for record in records if record.HasField("history")]
    assert [(row["step"], row["loss"]) for row in rows if "loss" in row] == losses
    assert sorted((row["step"], row["val/loss"]) for row in rows if "val/loss" in row) == [(20, 2), (40, 4), (60, 6)]
    assert ["val/loss" in row for row in rows[:41]] == [False] * 40 + [True], "no eval came before step 40"
    assert [row["_step"] for row in rows] == list(range(63)), "W&B's own step counts the rows, and is the cursor"
    summary = {name: value for record in records for name, value in wandb_items(record.summary.update).items()}
    assert (summary["state"], summary["live/step"]) == ("completed", 60)

    kinds = ["started", "started", "preempted", "validation", "validation", "validation", "finished"]
    assert [kind for kind, _ in receiver.story] == kinds
    assert [event["continued"] for event in receiver.of("started")] == [False, True]


def test_wandb_gets_each_layers_gradient_norm_if_asked(tmp_path, run_job):
    rows = [{"prompt": f"{number} and one", "completion": str(number + 1)} for number in range(8)]
    (tmp_path / "train.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    tiny_model(tmp_path / "model")
    job = {
        "model": {"pretrained": str(tmp_path / "model")},
        "data": {"train": str(tmp_path / "train.jsonl"), "validation": 0},
        "train": {"duration": "2steps", "batch_size": 4},
        "exports": {},
        "trackers": {"wandb": {"project": "layers", "layer_grad_norms": True}},
    }
    assert run_job(job).state == "completed"
    wait_for(lambda: has_caught_up(tmp_path / "run", "wandb"))
    (file,) = tmp_path.glob("run/trackers/wandb/offline-run-*/*.wandb")
    records = list(wandb_records(file))
    assert {record.run.project for record in records if record.HasField("run")} == {"layers"}
    row = next(wandb_items(record.history.item) for record in records if record.HasField("history"))
    layers = [value for name, value in row.items() if name.startswith("grad_norm/")]
    assert len(layers) > 2
    assert abs(sum(norm**2 for norm in layers) ** 0.5 / row["grad_norm"] - 1) < 1e-4


def test_tensorboard_on_s3_is_finished_even_if_its_process_was_killed(tmp_path, start_job, s3):
    running = start_job(gated_job(tmp_path, 30, holds=[(1, 10)], trackers={"tensorboard": True}), dir=s3)
    store = open_store(s3)
    wait_for(lambda: store.names("trackers/tensorboard/train"))
    os.kill(pid := store.read_json("trackers/tensorboard-follower.json")["pid"], signal.SIGKILL)
    wait_for(lambda: is_gone(pid))
    release(tmp_path, 1, 10)
    assert running.result().state == "completed"
    wait_for(lambda: store.read_json("trackers/tensorboard-caught-up.json"))
    for name in store.names("trackers/tensorboard/train"):
        (tmp_path / name).write_bytes(store.read(f"trackers/tensorboard/train/{name}"))
    assert tensorboard_scalars(tmp_path)["loss"] == [(step, 1000 + step) for step in range(1, 31)]


def test_tensorboard_goes_back_over_many_files_and_orders_evals(tmp_path, monkeypatch):
    from outlast.trackers import tensorboard as tensorboard_files

    monkeypatch.setattr(tensorboard_files, "_FILE_BYTES", 1)
    store, state = open_store(tmp_path / "run"), RunState(keys={"eval/val": "key"})
    tracker = tensorboard_files.TensorBoardFiles(store, None, True)

    def attempt(number, resumes, last):
        state.apply(AttemptStarted(number, 1, resumes), 0)
        state.attempts[-1].outcome = "lost"
        rows = ({"step": step, "loss": number, "note": "x" * 200, "time": 0} for step in range(resumes + 1, last + 1))
        StreamWriter(store, layout.metrics(number), durable=False).write(rows)

    def score(number, step):
        work = Work("eval", "val", "key", step)
        state.results[work.id] = Result(work, number, "", "completed", 0, score={"metrics": {"loss": number}})
        tracker.send(state)

    attempt(1, 0, 3500)
    for number, step in enumerate([1000, 3000, 500], 1):
        score(number, step)
    assert tensorboard_scalars(store.url)["val/loss"] == [(500, 3), (1000, 1), (3000, 2)]
    attempt(2, 2500, 2600)
    attempt(3, 1500, 1600)
    tracker.send(state)
    scalars = tensorboard_scalars(store.url)
    assert scalars["loss"] == [(step, 1 if step <= 1500 else 3) for step in range(1, 1601)]
    assert scalars["val/loss"] == [(500, 3), (1000, 1)]
