"""Ranks that score between steps give a worker's scores, change no bit of training, and lose nothing to a fault."""

import json
from pathlib import Path

import pytest
import torch
from support.harness_tasks import MULTIPLE_CHOICE, harness_task
from support.killing import assert_same_bits, resumed_from
from support.models import tiny_model
from support.training import small_job, write_rows

from outlast import Run
from outlast.devices.hardware import CPU
from outlast.job.loader import read_job
from outlast.storage.store import open_store
from outlast.supervisor.start import start
from outlast.workers import rank_scoring

IN_RANK = f"compute.env.OUTLAST_TEST_IN_RANK={Path(__file__).parents[1] / 'support' / 'scoring_rank.py'}"
ON_RANKS = "compute.score_on=ranks"


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    folder = tmp_path_factory.mktemp("job")
    return small_job(
        tiny_model(folder / "model", num_hidden_layers=1),
        write_rows(folder / "rows.jsonl", 20),
        model={"lora": {"rank": 2, "dropout": 0.1}},
        data={"validation": 0.2},
        train={"duration": "4steps", "batch_size": 4, "lr": 0.01},
        evals={"val": {"type": "loss", "every": "2steps"}},
        compute={"max_failures": 0, "eval_backlog": 1},
    )


@pytest.fixture(scope="module")
def by_workers(job, spawner, tmp_path_factory):
    store = open_store(tmp_path_factory.mktemp("by-workers") / "run")
    start(read_job(job), store, spawner)
    return Run(store)


def scores(run):
    """Each result with its metrics, their intervals, and the hash of its rows."""
    results = run.read_state().results.values()
    return {(result.work.name, result.work.step): (result.state, result.score) for result in results}


def steps_tried_by_ranks(run):
    started = [event["fields"] for event in run.events() if event["kind"] == "TryStarted"]
    return [fields["work"]["step"] for fields in started if fields["attempt"]]


def test_where_no_worker_fits_one_attempt_gives_the_scores_and_the_bits_of_workers(job, by_workers, run_job):
    run = run_job(job, IN_RANK, "compute.env.SCORING_IS_TIGHT=1")
    assert_same_bits(run, by_workers)
    assert scores(run) == scores(by_workers) and len(scores(run)) == 3
    assert (steps_tried_by_ranks(run), steps_tried_by_ranks(by_workers), resumed_from(run)) == ([0, 2], [], [0])
    assert run.status()["time"]["scoring"] > 0 == by_workers.status()["time"]["scoring"]


@pytest.mark.parametrize(
    ("fault", "attempts", "gives_up"),
    [
        ("kill", ["failed", "completed"], False),
        ("memory", ["completed"], True),
        ("crash", ["preempted", "completed"], True),
        pytest.param("preemption", ["preempted", "completed"], False, marks=pytest.mark.long),
        pytest.param("hang", ["preempted", "completed"], True, marks=pytest.mark.long),
    ],
)
def test_a_fault_during_an_eval_loses_no_step_and_no_score(fault, attempts, gives_up, job, by_workers, run_job):
    """Without room for a worker beside the ranks, a worker repeats the eval before they start again."""
    overrides = ["compute.env.SCORING_IS_TIGHT=1", f"compute.env.SCORING_FAULT={fault}"]
    overrides += {"kill": ["compute.max_failures=1"], "hang": ["evals.val.timeout=15s"]}.get(fault, [])
    # With a full backlog, a rank that survives its eval would also exit, to make way for the worker.
    run = run_job(job, IN_RANK, *overrides, "compute.eval_backlog=4")
    status = run.status()
    assert_same_bits(run, by_workers)
    assert scores(run) == scores(by_workers)
    assert [attempt["outcome"] for attempt in status["attempts"]] == attempts
    assert not any(attempt["lost_steps"] for attempt in status["attempts"])
    assert any("workers run the evals from now on" in warning for warning in status["warnings"]) == gives_up


@pytest.mark.slow
@pytest.mark.parametrize("parallelism", ["fsdp", pytest.param("ddp", marks=pytest.mark.long)])
def test_several_ranks_wait_while_the_first_scores_each_kind_of_eval(parallelism, job, run_job, tmp_path):
    questions = [{"query": f"{n} + 1?", "choices": [str(n + 1), "none"], "gold": 0} for n in range(4)]
    (tmp_path / "sums.jsonl").write_text("".join(json.dumps(row) + "\n" for row in questions))
    sampled = {"type": "generate", "max_new_tokens": 4, "temperature": 1, "every": "2steps", "baseline": False}
    evals = job["evals"] | {"answers": sampled}
    if parallelism == "ddp":
        task = harness_task(tmp_path, "sums", tmp_path / "sums.jsonl", MULTIPLE_CHOICE)
        evals["bench"] = {"type": "harness", "tasks": [task], "every": "2steps", "baseline": False}
    job = job | {"evals": evals}
    overrides = ("compute.ranks=2", f"compute.parallelism={parallelism}", "model.lora=null")
    run = run_job(job, *overrides, IN_RANK, "compute.env.SCORING_IS_TIGHT=1")
    other = run_job(job, *overrides, dir=tmp_path / "other")
    assert_same_bits(run, other)
    assert scores(run) == scores(other) and {state for state, _ in scores(run).values()} == {"completed"}
    assert steps_tried_by_ranks(run) == [0] + [2] * len(evals) and resumed_from(run) == [0]


@pytest.mark.long
def test_scoring_takes_nothing_from_the_budget(job, run_job, tmp_path):
    """The eval outlasts the time at which the supervisor would kill the ranks."""
    (tmp_path / "slow.py").write_text("import time\n\ndef match(prediction, row):\n    time.sleep(22)\n    return 1\n")
    slow = {"type": "generate", "max_new_tokens": 2, "limit": 1, "every": "2steps", "baseline": False}
    slow["match"] = {"function": f"{tmp_path}/slow.py:match"}
    run = run_job(job | {"evals": job["evals"] | {"slow": slow}}, ON_RANKS, "budget.time=8s")
    status = run.status()
    assert (status["state"], resumed_from(run)) == ("completed", [0]), status["message"]
    assert status["used_seconds"] < 8 < 20 < status["time"]["scoring"]


def test_a_cpu_with_no_room_for_an_eval_says_how_much_it_needs():
    with pytest.raises(MemoryError, match=r"it needs 900 GB, and .* free between steps"):
        rank_scoring._room_for(900 * 10**9, CPU, [torch.ones(4)])
