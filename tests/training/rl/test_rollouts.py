"""Jobs with rewards: sampling, scoring, resuming, and what is refused."""

import json
from statistics import fmean
from types import SimpleNamespace

import pytest
from support.models import tiny_model
from support.runs import untimed_metrics
from support.samplers import ScriptedSampler
from support.training import plan_of, small_job

from outlast import InputError
from outlast.data.sampling.batches import Batch
from outlast.grading import rewards
from outlast.job.loader import read_job, validate_job
from outlast.server.admission import job_checks
from outlast.training.rl.environment import Environment
from outlast.training.rl.source import RolloutSource
from outlast.workers.prepare import prepare

REWARDS = """
import os, time
from pathlib import Path

def low(prediction, row):
    return sum("a" <= letter <= "z" for letter in prediction) / 8

def raises(prediction, row): return 1 / (row["n"] - 2)
def nan(prediction, row): return float("nan")
def nothing(prediction, row): pass
def late(prediction, row): return 1 / (prediction in ("", "An answer."))
def same(prediction, row): return 0.5
def at_first(prediction, row):
    # It fails once, in the fourth step. Only before that can it vary.
    folder = Path(__file__).parent
    if "RANK" in os.environ and not (folder / "failed").exists():
        calls.append(1)
        if len(calls) > 48:
            (folder / "failed").touch()
            raise ValueError
        return low(prediction, row) * (folder / "varies").exists()
    return 0
calls = []
def hangs(prediction, row):
    try:
        time.sleep(100)
    except Exception:
        return 0
"""


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return tiny_model(tmp_path_factory.mktemp("model"), "llama", hidden_size=64)


@pytest.fixture
def job(model, tmp_path):
    """Its rows have no reply, and its reward is for small letters."""
    (tmp_path / "rewards.py").write_text(REWARDS)
    (rows := tmp_path / "rows.jsonl").write_text(
        "".join(json.dumps({"prompt": f"Say {n}:", "n": n}) + "\n" for n in range(24))
    )

    def made(function="low", train=(), **sections):
        own = {"rewards": [{"function": f"{tmp_path}/rewards.py:{function}"}], "generations": 4, "max_new_tokens": 8}
        return small_job(model, rows, train=own | {"batch_size": 4, "lr": 1e-2} | dict(train), **sections)

    return made


def weights(run):
    return {name: value.tolist() for name, value in run.checkpoints()[-1].load()["model"].items()}


def steps_of(run):
    return [{name: value for name, value in row.items() if name != "generate_seconds"} for row in untimed_metrics(run)]


@pytest.mark.parametrize("ranks", [1, 2])
def test_it_learns_and_ends_with_the_same_bits_after_kills(job, ranks, tmp_path, run_job, monkeypatch):
    given = job(train={"duration": "30steps"}, compute={"ranks": ranks}, checkpoint={"every": "4steps"})
    given["data"]["validation"] = 0.25
    given["evals"] = {"val": {"every": "100%"}}
    calm = run_job(given, dir=tmp_path / "calm")
    rewarded = [row["reward"] for row in calm.metrics()]
    assert fmean(rewarded[-5:]) > fmean(rewarded[:5]) + 0.3
    first, *_, last = (each["metrics"]["reward"] for each in calm.status()["evals"])
    assert last > first and {"reward/low", "equal_groups", "truncated", "entropy"} < next(calm.metrics()).keys()

    (tmp_path / "kills.py").write_text(KILLS)
    monkeypatch.setenv("OUTLAST_TEST_IN_RANK", str(tmp_path / "kills.py"))
    for moment in ("generating", "scoring", "saving"):
        (tmp_path / f"kill-{moment}").touch()
    rough = run_job(given, dir=tmp_path / "rough")
    assert not list(tmp_path.glob("kill-*")) and len(rough.status()["attempts"]) == 4
    assert steps_of(rough) == steps_of(calm) and weights(rough) == weights(calm)
    assert list(rough.rollouts()) == list(calm.rollouts()) and len(list(calm.rollouts())) == 30


def test_a_resume_batches_each_steps_answers_as_the_attempt_that_ran_out_of_memory(job, tmp_path, run_job, monkeypatch):
    (tmp_path / "scarce.py").write_text(SCARCE)
    monkeypatch.setenv("OUTLAST_TEST_IN_RANK", str(tmp_path / "scarce.py"))
    given = job(train={"duration": "6steps", "kernels": "plain"}, compute={"ranks": 2}, checkpoint={"every": "2steps"})
    runs = {}
    for name, marks in {"calm": ["scarce"], "killed": ["scarce", "kill"]}.items():
        for mark in marks:
            (tmp_path / mark).touch()
        runs[name] = run_job(given, dir=tmp_path / name)
        assert runs[name].status()["facts"]["rollout_batch_limits"] == [[4, 4]]
        assert len(runs[name].status()["attempts"]) == len(marks)
    assert runs["killed"].status()["attempts"][1]["resumes"] == 2
    assert steps_of(runs["killed"]) == steps_of(runs["calm"]) and weights(runs["killed"]) == weights(runs["calm"])


# As on a GPU, the logits depend on the size of the batch. Rank 1 runs out of memory once, when step 4 is half answered.
SCARCE = """
import os, signal, time
from pathlib import Path

import torch
from outlast.inference import next_tokens
from outlast.runs.views.reader import open_reader
from outlast.training.rl.source import RolloutSource

folder = Path(__file__).parent
draws = []
real_draw, real_sample = RolloutSource.draw, next_tokens.sample_tokens

def draw(self, step, rows):
    draws.append([step, 0])
    samples = real_draw(self, step, rows)
    if step == 4 and os.environ["RANK"] == "1" and (folder / "kill").exists():
        (folder / "kill").unlink()
        for _ in range(600):
            if "rollout_batch_limits" in (status := open_reader(folder / "killed").status())["facts"]:
                if status["checkpoints"]:
                    break
            time.sleep(0.1)
        os.kill(os.getpid(), signal.SIGKILL)
    return samples

def sample_tokens(logits, *others):
    draws[-1][1] += 1
    if draws[-1] == [4, 5] and os.environ["RANK"] == "1" and (folder / "scarce").exists():
        (folder / "scarce").unlink()
        raise torch.OutOfMemoryError("CUDA out of memory.")
    return real_sample(logits * len(logits), *others)

RolloutSource.draw, next_tokens.sample_tokens = draw, sample_tokens
"""

KILLS = """
import os, signal
from pathlib import Path

if int(os.environ["RANK"]) == int(os.environ["WORLD_SIZE"]) - 1:
    from outlast.grading.rewards import Rewards
    from outlast.kernels.cpu.decoder import FusedDecoder
    from outlast.storage.store import Store

    def dying(function, moment, after, counts=lambda *_: True):
        calls = []
        def call(*arguments, **options):
            calls.extend([1] * counts(*arguments))
            file = Path(__file__).with_name(f"kill-{moment}")
            if len(calls) > after and file.exists():
                file.unlink()
                os.kill(os.getpid(), signal.SIGKILL)
            return function(*arguments, **options)
        return call

    FusedDecoder.logits = dying(FusedDecoder.logits, "generating", 45)
    Rewards.__call__ = dying(Rewards.__call__, "scoring", 110)
    Store.write = dying(Store.write, "saving", 8, lambda _, path, *more: path.endswith(".safetensors"))
"""


def test_ranks_do_not_change_the_samples_and_adapters_learn_over_4_bits(job, tmp_path, run_job):
    given = job(train={"duration": "1steps"})
    one, two = (run_job(given | {"compute": {"ranks": ranks}}, dir=tmp_path / str(ranks)) for ranks in (1, 2))
    assert list(one.rollouts()) == list(two.rollouts())
    assert steps_of(two)[0] == pytest.approx(steps_of(one)[0], rel=1e-4, abs=1e-6)
    small = run_job(job(train={"duration": "3steps", "beta": 0.1}, model={"lora": {}, "quantize": "nf4"}))
    kls = [row["kl"] for row in small.metrics()]
    assert small.state == "completed" and kls[0] < 1e-5 < kls[-1]


@pytest.mark.parametrize(
    ("function", "message"),
    [
        ("raises", r"raises fails on .*rows.jsonl:3.*ZeroDivisionError"),
        ("nan", r"nan gives nan on .*rows.jsonl:1"),
        ("nothing", "gives None"),
        ("hangs", r"hangs took over 0.2 s on .*rows.jsonl:1"),
        ("absent", "no function named absent"),
    ],
)
def test_check_calls_each_reward(job, function, message, monkeypatch):
    monkeypatch.setattr(rewards, "TIMEOUT_SECONDS", 0.2)
    with pytest.raises(InputError, match=message):
        plan_of(job(function))


def test_a_reward_that_fails_later_ends_the_run_with_its_row_and_can_be_mended(job, run_job, tmp_path):
    status = run_job(job("late")).status()
    assert (status["state"], len(status["attempts"])) == ("failed", 1) and "late fails on" in status["message"]
    assert "rows.jsonl:" in status["message"]
    (tmp_path / "rewards.py").write_text(REWARDS + "late = low")
    assert run_job(job("late")).state == "completed"


@pytest.mark.parametrize("has_learned", [False, True])
def test_a_run_fails_if_no_step_of_any_attempt_had_a_gradient(job, has_learned, run_job, tmp_path):
    if has_learned:
        (tmp_path / "varies").touch()
    given = job("at_first", train={"duration": "6steps", "beta": 0.1}, checkpoint={"every": "1steps"})
    given["exports"] = {} if has_learned else {"model": {"format": "hf"}}
    assert "at_first fails" in run_job(given).status()["message"]
    run = run_job(given)
    status = run.status()
    assert status["attempts"][-1]["resumes"] >= 2
    assert status["speed"]["tokens_per_second"] and status["speed"]["matrix_share"] is None
    if has_learned:
        assert status["state"] == "completed" and list(run.metrics())[-1]["learning_steps"] >= 2
    else:
        assert (status["state"], status["exports"]) == ("failed", [])
        assert "No step had a gradient" in status["message"] and "raise train.max_new_tokens" in status["message"]
        assert run_job(given).status()["message"] == status["message"]


def test_running_out_of_patience_without_a_gradient_is_no_success(job, run_job):
    given = job("same", train={"duration": "200steps"}, compute={"eval_backlog": 1})
    given["evals"] = {"val": {"every": "1steps", "baseline": False}}
    given["data"]["validation"] = 0.25
    status = run_job(given | {"best": {"metric": "val/reward", "patience": 1}}).status()
    assert status["state"] == "failed" and status["step"] < 200 and "(a mean of 0.5 " in status["message"]


def test_a_reward_sees_the_reasoning_and_a_sample_gets_its_answers_advantage(job, tmp_path):
    (tmp_path / "rewards.py").write_text("def thought(prediction, row, reasoning): return len(reasoning)")
    plan = plan_of(job("thought", train={"generations": 2, "max_new_tokens": 40}))
    source = RolloutSource(
        SimpleNamespace(rank=0, world_size=1, seed=0, checkpoint=None, facts={}, broadcast=lambda value, rank: value),
        Environment(plan.job.train, plan.data, plan.tokenizer),
        ScriptedSampler(plan.tokenizer, ["<think>abc</think>7", "7"]),
        max_example_tokens=4096,
        skip_truncated=False,
        keep_zero_advantages=False,
    )
    step = source.draw(1, Batch.of(plan.data.train, [0]))
    assert [(shown["answer"], shown["reward"]) for shown in step.rollouts] == [("7", 3), ("7", 0)]
    better, worse = step.batch.samples
    assert plan.tokenizer.decode(worse.tokens[worse.loss_mask][:-1]) == "7"
    assert better.advantages == pytest.approx([0.5**0.5] * better.loss_mask.sum(), abs=1e-3)
    assert worse.advantages == pytest.approx([-(0.5**0.5)] * 2, abs=1e-3)


def test_check_refuses_an_expression_in_any_training_row(job, tmp_path):
    rows = [{"prompt": f"Say {n}:", "completion": "2^{10}" if n == 20 else str(n)} for n in range(24)]
    (tmp_path / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    with pytest.raises(InputError, match=r"(?s)rows\.jsonl:21: the answer ends in an expression.*match: math"):
        plan_of(job(train={"rewards": [{"match": "last_number"}]}))
    plan_of(job(train={"rewards": [{"match": "math"}]}))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"train": {"rewards": [{"match": "last_number"}]}}, r"rows.jsonl:1: the row has no reply"),
        ({"train": {"rewards": [{"weight": 2}]}}, "a match, such as"),
        ({"train": {"rewards": [{"match": "exact"}] * 2}}, "the same name"),
        ({"train": {"objective": "dpo"}}, "no other objective"),
        ({"train": {"duration": "1e5tokens"}}, "is not known"),
        ({"train": {"max_new_tokens": 5000}}, "4,096 positions"),
        ({"compute": {"ranks": 2, "parallelism": "fsdp"}}, "a whole model"),
    ],
)
def test_what_could_not_learn_is_refused(job, changes, message):
    with pytest.raises(InputError, match=message):
        prepare(read_job(job(**changes)))


def test_on_a_server_only_a_trusted_user_may_give_a_function(job):
    job_checks.check_settings(validate_job(job(train={"rewards": [{"match": "exact", "weight": 2}]}), {}))
    for reward in ({"function": "os:system"}, {"match": {"function": "os:system"}}):
        for given in (
            job(train={"rewards": [reward]}),
            job(train={"rewards": []}, evals={"a": {"type": "generate", "rewards": [reward]}}),
        ):
            with pytest.raises(InputError, match="cannot run code"):
                job_checks.check_settings(validate_job(given, {}))
