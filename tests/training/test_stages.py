import numpy as np
import pytest
from support.killing import assert_same_bits, kills
from support.models import TINY
from support.training import plan_of, write_rows

from outlast.errors import InputError
from outlast.job.resolved import TrainingJob
from outlast.training.data_position import fresh_start
from outlast.training.optim.schedule import TrainState
from outlast.training.stages import build_schedule


@pytest.fixture(scope="module")
def job_with(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sources")
    paths = [write_rows(folder / f"{seed}.jsonl", 300, seed=seed) for seed in (0, 1)]

    def job(*weights, **train):
        sources = [{"path": path, "weight": weight} for path, weight in zip(paths, weights, strict=True)]
        return {
            "model": {"architecture": {"model_type": "llama", "depth": 1}},
            "data": {"train": sources, "validation": 0},
            "train": {"duration": "20steps", "batch_size": 10, "precision": "fp32"} | train,
            "exports": {},
        }

    return job


def from_second(data, steps):
    return (np.reshape(data.indices(0, 10 * steps), (steps, 10)) >= 300).sum(1).tolist()


@pytest.mark.parametrize("later", ["80%", "16steps", "160examples"])
def test_the_mix_changes_at_its_step_and_no_row_comes_twice(job_with, later):
    data = plan_of(job_with(1, {"0%": 1, later: 4})).data
    assert from_second(data, 20) == [5] * 16 + [8] * 4 and len(set(data.indices(0, 200))) == 200


def test_sources_may_join_and_leave_in_a_run_of_tokens(job_with):
    plan = plan_of(job_with({"0%": 1, "50%": 0}, {"0%": 0, "50%": 2}, duration="12000tokens"))
    steps = plan.facts["steps"]
    assert from_second(plan.data, steps) == [0] * -(-steps // 2) + [10] * (steps // 2)


def test_a_longer_branch_moves_the_stage_and_repeats_no_row(job_with):
    plans = [plan_of(job_with(1, {"0%": 1, "50%": 4}, duration=f"{steps}steps")) for steps in (20, 30)]
    parent, child = (TrainingJob.of(plan.job) for plan in plans)
    start = fresh_start(parent, plans[0].data)
    position = build_schedule(parent, plans[0].data, start.progress, start.position).position
    progress = TrainState(12, 120, 120, 0)
    build_schedule(child, plans[1].data, progress, position.branch(child, plans[1].data, progress))
    assert from_second(plans[1].data, 30) == [5] * 10 + [8] * 2 + [5] * 3 + [8] * 15
    assert len(set(plans[0].data.indices(0, 120) + plans[1].data.indices(120, 300))) == 300


@pytest.mark.parametrize(
    ("weights", "message"),
    [
        ((1, {"80%": 4}), "stages begin at 0%"),
        ((1, {"0%": 1, "2h": 4}), "stages begin at 0%"),
        ((1, {"0%": 1, "late": 4}), "not a number with a unit"),
        ((1, {"0%": -1}), "greater than or equal to 0"),
        (({"0%": 0, "9%": 1},) * 2, "weight of 0 at the start"),
        (({"0%": 1, "50%": 0},) * 2, "weight of 0 after step 10"),
    ],
)
def test_stages_that_make_no_mix_are_refused(job_with, weights, message):
    with pytest.raises(InputError, match=message):
        plan_of(job_with(*weights))


def test_a_wsd_run_is_made_longer_or_cooled_early_without_a_jump(job_with, run_job, tmp_path):
    job = job_with(1, {"0%": 1, "6steps": 4}, schedule="wsd", lr=1e-2, warmup="10%", final_lr_ratio=0)
    job["checkpoint"] = {"keep_last": 1}
    # Rates are what is looked at, over hundreds of steps, so a step is as cheap as can be.
    job["model"] = {"architecture": {"model_type": "llama", **TINY, "num_hidden_layers": 1}}
    job["train"] |= {"batch_size": 2, "optimizer": "adamw"}
    run = run_job(job, *kills(tmp_path / "run", [4, 8], every=4))
    assert_same_bits(run, run_job(job, dir=tmp_path / "calm"))
    assert [each.step for each in run.checkpoints()] == [16, 20]

    def rates(steps, at):
        branch = run_job(job, f"train.duration={steps}steps", dir=tmp_path / f"{steps}-{at}", parent=f"{run.path}@{at}")
        return [row["lr"] * 100 for row in branch.metrics() if row["step"] > at], " ".join(branch.status()["warnings"])

    # A tenth of 200 steps would be a second warm-up, and the last fifth of 18 would have begun already.
    assert rates(200, 16)[0] == pytest.approx([1] * 144 + [n / 40 for n in range(39, -1, -1)])
    assert rates(18, 16)[0] == pytest.approx([0.5, 0])
    assert "The rate jumps from 0 to 0.01" in (warned := rates(30, 20)[1]) and "--from RUN@16" in warned
