import json
import math
import os
import random
import socket
import subprocess
import sys
from pathlib import Path

import pytest
from support.killing import assert_same_bits, kills, resumed_from

import outlast
from outlast.training.spikes import RecentRange

POISONED = 41
FAULTY = os.pathsep.join(filter(None, [str(Path(__file__).parents[1] / "support/faulty"), os.getenv("PYTHONPATH")]))


def job_of(tmp_path, steps=50, poisoned=()):
    """Four rows a step, in the file's order. The poisoned steps' rows are noise."""
    draw = random.Random(0)

    def row(number):
        if number // 4 + 1 in poisoned:
            return {"prompt": "Say:", "completion": "".join(draw.choices("QXZJ#@%&", k=20))}
        return {"prompt": "Say:", "completion": " ".join(draw.choices(["red", "green", "stone", "river"], k=4))}

    (tmp_path / "rows.jsonl").write_text("".join(json.dumps(row(n)) + "\n" for n in range(4 * steps)))
    return {
        "model": {"architecture": {"model_type": "llama", "depth": 1}},
        "data": {"train": str(tmp_path / "rows.jsonl"), "validation": 0, "shuffle": False, "chat_template": "none"},
        "train": {"duration": f"{steps}steps", "batch_size": 4, "lr": 5e-3, "precision": "fp32", "on_spike": "replay"},
        "checkpoint": {"every": "15steps"},
        "exports": {},
    }


def decisions(run):
    return [fact for name, fact in sorted(run.status()["facts"].items()) if name.startswith("spike.")]


def command(*words, **environment):
    words = [sys.executable, "-m", "outlast", *map(str, words)]
    return subprocess.run(words, env=os.environ | environment, capture_output=True, text=True)


def test_a_spike_is_far_outside_the_range_however_the_loss_falls_or_wavers():
    draw = random.Random(0)
    for noise in (0.001, 0.05, 0.3):
        recent = RecentRange(watches_loss=True)
        for step in range(1, 2000):
            loss, norm = (2 + 8 / step**0.5) * draw.lognormvariate(0, noise), draw.lognormvariate(0, 1.5 * noise)
            assert not recent.describe_spike(loss, norm), (noise, step)
            recent.add(loss, norm)
        assert "the loss was" in recent.describe_spike(2.2 * (1.4 + 400 * noise**2), 1)
        assert "norm was 5e+03" in recent.describe_spike(2.2, 5000) and "nan" in recent.describe_spike(2.2, math.nan)


def test_a_poisoned_batch_is_named_and_skipped_the_same_way_after_kills(run_job, tmp_path):
    job = job_of(tmp_path, poisoned=[POISONED, POISONED + 1])
    calm = run_job(job, dir=tmp_path / "calm")
    assert resumed_from(calm) == [0, 30] and list(calm.metrics())[-1]["skipped"] == 2
    found = [(each["verdict"], each["skips"]) for each in decisions(calm)]
    assert found == [("replay", []), ("skipped", [POISONED]), ("skipped", [POISONED + 1])]
    said = next(line for line in command("events", calm.path).stdout.splitlines() if "Rows: " in line)
    assert "with the same bits" in said and "rows.jsonl:160" not in said
    assert all(f"rows.jsonl:{4 * POISONED - n}" in said for n in range(4))

    before_spike = kills(tmp_path / "run", [20, POISONED - 1], every=20)
    between_spikes = kills(tmp_path / "run", [POISONED], every=POISONED, name="kill_again")
    killed = run_job(job, *before_spike, *between_spikes)
    assert len(list(tmp_path.glob("run.killed-*"))) == 3
    assert_same_bits(killed, calm)
    assert decisions(killed) == decisions(calm)


def test_where_skipping_does_not_help_earlier_steps_go_too_and_then_the_run_goes_on(run_job, tmp_path):
    run = run_job(job_of(tmp_path, 60, poisoned=range(POISONED, 61)), "checkpoint.every=35steps")
    assert [each["verdict"] for each in decisions(run)] == ["replay", *["skipped"] * 5, "look back", "accepted"]
    assert decisions(run)[-2]["skips"] == list(range(36, 41)) and list(run.metrics())[-1]["skipped"] == 10
    assert run.state == "completed" and any("Skipping steps did not help" in it for it in run.status()["warnings"])


@pytest.mark.slow
@pytest.mark.parametrize("parallelism", ["ddp", pytest.param("fsdp", marks=pytest.mark.long)])
def test_a_flipped_bit_is_blamed_on_its_rank_and_leaves_no_trace(run_job, tmp_path, parallelism):
    job = job_of(tmp_path) | {"compute": {"ranks": 2, "parallelism": parallelism}}
    (tmp_path / "job.json").write_text(json.dumps(job))
    command("run", tmp_path / "job.json", "--dir", tmp_path / "hit", PYTHONPATH=FAULTY, FAULT=f"1,37,{tmp_path}/done")
    run, calm = outlast.open(tmp_path / "hit"), run_job(job)
    assert [each["verdict"] for each in decisions(run)] == ["replay", "hardware"] and not decisions(calm)
    assert f"step 37, so the hardware erred: rank 1 on {socket.gethostname()}. " in decisions(run)[1]["message"]
    assert_same_bits(run, calm)


@pytest.mark.slow
def test_verify_replays_and_finds_a_step_that_went_wrong(tmp_path):
    job = job_of(tmp_path, poisoned=[48])
    (tmp_path / "job.json").write_text(json.dumps(job))
    command("run", tmp_path / "job.json", "--dir", tmp_path / "sound")
    before = sorted((tmp_path / "sound").rglob("*"))
    verified = command("verify", tmp_path / "sound", "--replay")
    assert verified.returncode == 0 and "Steps 46 to 50, trained again, gave the same bits" in verified.stdout
    assert sorted((tmp_path / "sound").rglob("*")) == before

    unwatched = "train.on_spike=ignore", "--dir", tmp_path / "hit"
    command("run", tmp_path / "job.json", *unwatched, PYTHONPATH=FAULTY, FAULT=f"0,47,{tmp_path}/done")
    verified = command("verify", tmp_path / "hit", "--replay")
    assert verified.returncode == 1 and "gave other bits" in verified.stdout, verified


@pytest.mark.long
def test_a_healthy_run_of_2000_steps_replays_nothing(run_job, real_data):
    job = {"model": {"architecture": {"model_type": "qwen3", "depth": 1}}, "exports": {}}
    job["data"] = {"train": str(real_data / "text/tinyshakespeare.txt"), "seq_len": 64, "validation": 0}
    run = run_job(job | {"train": {"duration": "2000steps", "batch_size": 8, "on_spike": "replay"}})
    assert (run.state, resumed_from(run), decisions(run)) == ("completed", [0], [])
