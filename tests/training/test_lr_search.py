"""`train.lr: auto`."""

import math

import pytest
from safetensors.torch import load_file, save_file
from support.killing import assert_same_bits, kills, resumed_from
from support.models import tiny_model
from support.training import plan_of, small_job, write_rows

from outlast.errors import InputError
from outlast.job.loader import read_job
from outlast.runs.views.events import _lr_search_text
from outlast.training.lr_search import climb

NOISE = [0.3, -0.2, 0.1, 0.0, -0.4, 0.2]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return tiny_model(tmp_path_factory.mktemp("model"))


def last_loss(run):
    return list(run.metrics())[-1]["loss"]


@pytest.mark.parametrize(
    ("best", "chosen", "tried"),
    [
        (1e-3, 1e-3, [3.3e-4, 1e-3, 3e-3]),
        (3e-3, 3e-3, [1e-3, 3e-3, 9e-3]),
        (1.0, 9e-3, [1e-3, 3e-3, 9e-3]),
        (1e-9, 1.1e-4, [1.1e-4, 3.3e-4, 1e-3, 3e-3]),
    ],
)
def test_the_search_moves_towards_the_best_rate_at_most_twice(best, chosen, tried):
    lr, trials = climb(1e-3, lambda lr: [abs(math.log(lr / best)) + noise for noise in NOISE])
    assert (lr, sorted(trials)) == (chosen, tried)
    text = _lr_search_text({"lr": lr, "steps": 12, "trials": [{"lr": rate, "loss": 1.0} for rate in tried]})
    assert ("none higher" in text, "none lower" in text) == (best > 2 * lr, best < lr / 2)


def test_a_gain_within_the_noise_leaves_the_default():
    lr, _ = climb(1e-3, lambda lr: NOISE if lr == 1e-3 else [noise - 0.05 for noise in NOISE[::-1]])
    assert lr == 1e-3


def test_the_search_leaves_rates_that_diverge():
    lr, _ = climb(1e-3, lambda lr: [math.nan] * 6 if lr > 2e-4 else NOISE)
    assert lr == 1.1e-4


@pytest.mark.parametrize("pairs", [False, True])
def test_the_rate_is_chosen_once_and_its_trials_leave_no_trace(run_job, tmp_path, model, pairs):
    rows = write_rows(tmp_path / "rows.jsonl", 60, pairs=pairs)
    job = small_job(model, rows, model={"lora": {"dropout": 0.1}}, train={"duration": "14steps", "lr": "auto"})
    run = run_job(job, *kills(tmp_path / "run", [5]))
    assert resumed_from(run) == [0, 5]
    search = run.status()["facts"]["lr_search"]
    assert len(search["trials"]) >= 3
    assert max(row["lr"] for row in run.metrics()) == search["lr"]
    assert sum("chose the learning rate" in event["text"] for event in run.events()) == 1
    assert_same_bits(run, run_job(job, f"train.lr={search['lr']}", dir=tmp_path / "given"))


def test_a_rate_that_is_too_low_is_raised_and_a_branch_keeps_it(run_job, tmp_path, model):
    rows = write_rows(tmp_path / "rows.jsonl", 60)
    job = small_job(model, rows, train={"duration": "14steps"})
    default = plan_of(job).job.train.lr
    run = run_job(job, "train.lr=auto")
    chosen = run.status()["facts"]["lr_search"]["lr"]
    assert chosen > 2 * default
    assert last_loss(run) < last_loss(run_job(job, dir=tmp_path / "default"))

    for _ in range(2):  # The second time continues the branch.
        branch = run_job(job, "train.lr=auto", "train.duration=16steps", dir=tmp_path / "branch", parent=run.path)
        assert (branch.state, branch.settings["train"]["lr"]) == ("completed", chosen)


def test_fp16_loses_no_step_of_a_trial_to_finding_its_loss_scale(run_job, tmp_path):
    # Norms magnify the gradients of weights this small, so that they overflow at first.
    steep = tiny_model(tmp_path / "steep", initializer_range=0.002, num_hidden_layers=1)
    weights = load_file(file := tmp_path / "steep/model.safetensors")
    save_file(weights | {"lm_head.weight": 100 * weights["lm_head.weight"]}, file, {"format": "pt"})
    job = small_job(steep, write_rows(tmp_path / "rows.jsonl", 60), train={"duration": "14steps", "lr": "auto"})
    half, full = (run_job(job, f"train.precision={name}", dir=tmp_path / name) for name in ("fp16", "fp32"))
    assert list(half.metrics())[-1]["skipped"] >= 2
    ours, expected = (run.status()["facts"]["lr_search"]["trials"] for run in (half, full))
    assert ours == [pytest.approx(trial, rel=0.005) for trial in expected]


def test_rewards_cannot_choose_a_rate_by_their_loss(tmp_path, model):
    train = {"lr": "auto", "rewards": [{"match": "exact"}], "max_new_tokens": 4}
    with pytest.raises(InputError, match="try several with outlast sweep"):
        plan_of(small_job(model, write_rows(tmp_path / "rows.jsonl", 8), train=train))


def test_a_wrong_rate_is_one_mistake(model):
    with pytest.raises(InputError) as refusal:
        read_job(small_job(model, "rows.jsonl"), ["train.lr=-1"])
    assert str(refusal.value).count("train.lr") == 1
    assert "greater than 0" in str(refusal.value)
