"""Real runs that are killed, moved to other ranks, or branched."""

import shutil

import pytest
import torch
from support.killing import assert_same_bits, kills, resumed_from
from support.models import tiny_model
from support.runs import untimed_metrics
from support.training import plan_of, small_job, write_rows

from outlast.data.sampling.batches import Batch
from outlast.errors import InputError
from outlast.kernels.cpu import matmul_timing, native
from outlast.storage.cache import cache_folder


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return tiny_model(tmp_path_factory.mktemp("model"), tie_word_embeddings=True)


@pytest.fixture
def rows(tmp_path):
    return write_rows(tmp_path / "rows.jsonl", 12)


def column(run, name):
    assert run.state == "completed", (run.status()["message"], run.logs()[-30:])
    return [row[name] for row in run.metrics()]


def test_kills_in_warmup_on_an_epochs_end_and_in_a_later_epoch_change_no_bit(run_job, tmp_path, rows):
    model = tiny_model(tmp_path / "model", "gpt2", resid_pdrop=0.1, embd_pdrop=0.1)
    train = {"duration": "2.9epochs", "batch_size": 4, "warmup": "2steps", "micro_batch_tokens": 120}
    job = small_job(model, rows, train=train | {"precision": "auto"})
    killed = run_job(job, *kills(tmp_path / "run", [1, 3, 7]))
    assert resumed_from(killed) == [0, 1, 3, 7]
    assert killed.status()["facts"]["kernels"] != "plain"
    assert_same_bits(killed, run_job(job, dir=tmp_path / "calm"))


def test_a_kill_changes_no_bit_of_adapted_experts(run_job, tmp_path, rows):
    model = tiny_model(tmp_path / "model", "qwen3_moe")
    train = {"duration": "4steps", "precision": "auto"}
    job = small_job(model, rows, model={"lora": {}}, train=train, compute={"threads": 2})
    killed = run_job(job, *kills(tmp_path / "run", [2]))
    assert resumed_from(killed) == [0, 2] and killed.status()["facts"]["kernels"] == "fused"
    assert_same_bits(killed, run_job(job, dir=tmp_path / "calm"))


def test_a_run_keeps_its_matmuls_when_another_library_has_become_the_fastest(run_job, tmp_path, rows, monkeypatch):
    def make_fastest(*libraries):
        shutil.rmtree(cache_folder("matmuls"))
        timings = [dict.fromkeys(("own", "torch", "onednn"), 1.0) | {library: 0.5} for library in libraries]
        monkeypatch.setattr(matmul_timing, "time_libraries", lambda _: timings)
        return matmul_timing.fastest_matmuls(torch.float32, matmul_timing.MIN_TIMED_WIDTH)

    model = tiny_model(tmp_path / "model", hidden_size=matmul_timing.MIN_TIMED_WIDTH, intermediate_size=1024)
    job = small_job(model, rows, train={"duration": "4steps"}, compute={"threads": torch.get_num_threads()})
    assert make_fastest("onednn", "torch", "onednn") == "onednn torch onednn"
    calm = run_job(job, dir=tmp_path / "calm")
    assert run_job(job, *kills(tmp_path / "run", [2]), "compute.max_failures=0").state == "failed"
    make_fastest("own", "own", "own")
    resumed, later = run_job(job), run_job(job, dir=tmp_path / "later")
    assert_same_bits(resumed, calm)
    assert [run.status()["facts"]["matmuls"] for run in (resumed, later)] == ["onednn torch onednn", "own own own"]
    assert column(later, "grad_norm") != column(calm, "grad_norm")


def test_matmuls_are_timed_again_only_when_our_kernel_has_changed(monkeypatch, tmp_path):
    monkeypatch.setenv("OUTLAST_CACHE", str(tmp_path))
    timings = iter([{"own": 2.0, "torch": 1.0}, {"own": 1.0, "torch": 2.0}])
    monkeypatch.setattr(matmul_timing, "time_libraries", lambda _: [next(timings)])
    assert [matmul_timing.fastest_matmuls(torch.float32, matmul_timing.MIN_TIMED_WIDTH) for _ in range(2)] == [
        "torch",
        "torch",
    ]
    monkeypatch.setattr(native, "FLAGS", f"{native.FLAGS} -DNEWER")
    assert matmul_timing.fastest_matmuls(torch.float32, matmul_timing.MIN_TIMED_WIDTH) == "own"


def test_evals_do_not_change_training(run_job, tmp_path, model, rows):
    held_out = str(write_rows(tmp_path / "held_out.jsonl", 4, seed=77))
    job = small_job(model, rows, model={"lora": {"dropout": 0.2}}, data={"validation": held_out})
    often = run_job(job, "train.duration=4steps", "evals.val.every=1steps")
    assert [result["step"] for result in often.status()["evals"]] == [0, 1, 2, 3, 4]
    assert_same_bits(often, run_job(job, "train.duration=4steps", "data.validation=0", dir=tmp_path / "without"))


@pytest.mark.parametrize("parallelism", ["ddp", pytest.param("fsdp", marks=pytest.mark.slow)])
def test_three_ranks_continue_bit_for_bit(run_job, tmp_path, model, rows, parallelism):
    job = small_job(
        model,
        rows,
        model={"lora": {"dropout": 0.1} if parallelism == "fsdp" else None},
        train={"duration": "5steps", "batch_size": 5, "micro_batch_tokens": 80},
        compute={"ranks": 3, "parallelism": parallelism},
    )
    killed = run_job(job, *kills(tmp_path / "run", [2], every=2))
    assert resumed_from(killed) == [0, 2]
    assert_same_bits(killed, run_job(job, dir=tmp_path / "calm"))


def test_any_ranks_continue_any_others_with_the_same_rows_and_losses(run_job, tmp_path, model, rows):
    job = small_job(model, rows, train={"duration": "10steps", "batch_size": 3, "lr": 1e-3})
    layouts = [(2, "ddp"), (2, "fsdp"), (1, "ddp"), (2, "fsdp"), (4, "ddp")]
    for ranks, parallelism in layouts:
        compute = f"compute={{ranks: {ranks}, parallelism: {parallelism}, max_failures: 0}}"
        moved = run_job(job, compute, *kills(tmp_path / "run", [2, 4, 6, 8], every=2))
    assert resumed_from(moved) == [0, 2, 4, 6, 8]
    assert [attempt["ranks"] for attempt in moved.status()["attempts"]] == [ranks for ranks, _ in layouts]
    alone = run_job(job, dir=tmp_path / "alone")
    assert column(moved, "tokens") == column(alone, "tokens")
    assert column(moved, "loss") == pytest.approx(column(alone, "loss"), abs=1e-5)


def test_a_changed_file_or_setting_is_refused_by_name(run_job, tmp_path, model, rows):
    job = small_job(model, rows, train={"duration": "4steps"}, compute={"max_failures": 0})
    assert run_job(job, *kills(tmp_path / "run", [1])).state == "failed"
    with pytest.raises(InputError, match=r"train\.lr"):
        run_job(job, "train.lr=0.5")
    write_rows(tmp_path / "rows.jsonl", 12, seed=1)
    with pytest.raises(InputError, match=r"data\.train"):
        run_job(job)
    write_rows(tmp_path / "rows.jsonl", 12)
    assert run_job(job).state == "completed"


def test_a_rank_refuses_data_that_changed_between_attempts(run_job, tmp_path, model, rows):
    other = write_rows(tmp_path / "other.jsonl", 12, seed=1)
    swap = f"evals.kill.params.replace={[other, rows]}"
    run = run_job(small_job(model, rows, train={"duration": "4steps"}), *kills(tmp_path / "run", [1]), swap)
    assert (run.exit_status, run.status()["step"]) == (2, 1)
    assert "rows.jsonl): the content that rank 0 finds" in run.status()["message"]


def test_a_time_is_turned_into_steps_once_and_measuring_it_changes_nothing(run_job, tmp_path, model, rows):
    job = small_job(model, rows, train={"batch_size": 2, "warmup": "0"})
    timed = run_job(job, "train.duration=0.001s")
    assert timed.status()["steps"] == 1
    assert_same_bits(timed, run_job(job, "train.duration=1steps", dir=tmp_path / "counted"))
    # So long a warm-up shows the measured time in every rate.
    timing = ["train.duration=4steps", "train.warmup=1h", "train.lr=1"]
    killed = run_job(job, *timing, *kills(tmp_path / "killed", [2], every=2), dir=tmp_path / "killed")
    rates = column(killed, "lr")
    assert resumed_from(killed) == [0, 2]
    assert rates == pytest.approx([step * rates[0] for step in (1, 2, 3, 4)], rel=1e-12)
    assert rates[0] == pytest.approx(killed.status()["facts"]["step_seconds"] / 3600, rel=1e-2)


def test_a_branch_keeps_the_parents_state_and_takes_its_own_settings(run_job, tmp_path, model, rows):
    train = {"duration": "6steps", "batch_size": 2, "lr": 1e-2, "schedule": "constant", "warmup": "0"}
    job = small_job(model, rows, train=train, checkpoint={"keep_every": "3steps"})
    parent = run_job(job)

    def branch(name, *overrides):
        return run_job(job, *overrides, dir=tmp_path / name, parent=f"{parent.path}@3")

    same = branch("same")
    assert untimed_metrics(same)[-3:] == untimed_metrics(parent)[3:]

    changes = ["train.lr=1e-3", "train.duration=8steps", "data.skip_steps=2"]
    calmer = branch("calmer", *changes, *kills(tmp_path / "calmer", [5]))
    assert resumed_from(calmer) == [3, 5]
    assert column(calmer, "lr")[-5:] == [1e-3] * 5
    data = plan_of(job).data
    seen = data.indices(0, 6) + data.indices(10, 20)
    assert column(calmer, "tokens")[-5:] == [Batch.of(data.train, seen[: 2 * n]).tokens for n in range(4, 9)]

    assert "longer train.duration" in branch("short", "train.duration=3steps").status()["message"]


def test_skip_steps_passes_over_the_first_batches(run_job, model, rows):
    job = small_job(model, rows, data={"skip_steps": 2}, train={"duration": "1steps", "batch_size": 3})
    data = plan_of(job).data
    assert column(run_job(job), "tokens") == [Batch.of(data.train, data.indices(6, 9)).tokens]


def test_dpo_continues_from_its_checkpoints_reference_and_agrees_across_ranks(run_job, tmp_path, model):
    pairs = write_rows(tmp_path / "pairs.jsonl", 7, pairs=True)
    job = small_job(model, pairs, train={"duration": "5steps", "batch_size": 3, "lr": 1e-3})
    calm, killed = run_job(job, dir=tmp_path / "calm"), run_job(job, *kills(tmp_path / "run", [2], every=2))
    assert resumed_from(killed) == [0, 2]
    assert "reference" in calm.status()["facts"]["phases"] and "reference" not in killed.status()["facts"]["phases"]
    assert_same_bits(killed, calm)
    losses = column(calm, "loss")
    assert losses[0] == pytest.approx(torch.tensor(2.0).log().item(), abs=1e-5) and losses[-1] < 0.6
    sharded = run_job(job, "compute={ranks: 2, parallelism: fsdp}", dir=tmp_path / "sharded")
    assert column(sharded, "loss") == pytest.approx(losses, abs=1e-5)


def test_distillation_continues_bit_for_bit_on_two_ranks(run_job, tmp_path, model, rows):
    train = {"teacher": str(tiny_model(tmp_path / "teacher", seed=1)), "duration": "4steps"}
    job = small_job(model, rows, train=train, compute={"ranks": 2})
    killed = run_job(job, *kills(tmp_path / "run", [2], every=2))
    assert resumed_from(killed) == [0, 2]
    assert_same_bits(killed, run_job(job, dir=tmp_path / "calm"))


@pytest.mark.slow
def test_muon_learns_alike_on_any_ranks_and_continues_bit_for_bit(run_job, tmp_path, model, rows):
    job = small_job(model, rows, train={"optimizer": "muon", "duration": "5steps", "batch_size": 6, "lr": 1e-2})
    alone = column(run_job(job, dir=tmp_path / "alone"), "loss")
    assert alone[-1] < alone[0] - 0.5
    for ranks, parallelism in ((2, "ddp"), (3, "fsdp")):
        compute, folder = f"compute={{ranks: {ranks}, parallelism: {parallelism}}}", tmp_path / parallelism
        killed = run_job(job, compute, *kills(folder, [2], every=2), dir=folder)
        assert resumed_from(killed) == [0, 2] and column(killed, "loss") == pytest.approx(alone, abs=1e-3)
        assert_same_bits(killed, run_job(job, compute, dir=tmp_path / f"calm-{parallelism}"))


def test_depth_gives_the_sizes_and_flops_give_the_steps_and_cadences(run_job, tmp_path):
    (text := tmp_path / "text.txt").write_text("To be, or not to be. " * 200)
    job = {"model": {"architecture": {"model_type": "qwen3", "depth": 2}}, "exports": {}}
    job |= {"data": {"train": str(text), "seq_len": 16, "validation": 0}, "checkpoint": {"keep_every": "4e8flops"}}
    job["train"] = {"duration": "1e9flops", "batch_size": 4, "optimizer": "muon"}
    each_token = 6 * (2 * (4 * 128 * 128 + 3 * 128 * 384) + 128 * len(plan_of(job).tokenizer))
    for _ in range(2):
        tokens = column(run := run_job(job), "tokens")
        assert tokens[-2] < 1e9 / each_token <= tokens[-1] and len(run.status()["attempts"]) == 1
    assert [each.step for each in run.checkpoints()] == [3, 5, 6]
    for architecture, message in (({"depth": 0}, "whole number"), ({"model_type": "gpt2"}, "its own sizes")):
        with pytest.raises(InputError, match=message):
            plan_of(job | {"model": {"architecture": {"model_type": "qwen3", "depth": 2} | architecture}})
