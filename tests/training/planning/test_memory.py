"""The memory estimate, and the choices that follow from it."""

import pytest
import torch
from support.families import save_tiny
from support.gradients import random_rows
from support.jobs import spec_of
from support.models import tiny_model
from support.training import plan_of, small_job, write_rows

from outlast.devices.hardware import choose_precision, peak_flops, room_in_control_groups
from outlast.job.loader import read_job
from outlast.job.resolved import TrainingJob
from outlast.kernels.forward import Forward
from outlast.models.chat.byte_level import bytes_tokenizer
from outlast.models.loading.loader import build_model
from outlast.models.sizes import describe
from outlast.training.planning import execution, memory

TOKENIZER = bytes_tokenizer()
GB = 10**9
BILLION = {"model_type": "llama", "hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16}


@pytest.fixture(scope="module")
def tune():
    job = {"model": {"architecture": BILLION}, "data": {"train": "text.txt"}, "train": {"batch_size": 64}}
    job["train"]["optimizer"] = "adamw"
    facts = describe(spec_of(read_job(job, ["compute.parallelism=fsdp"])), TOKENIZER)

    def tune(free, *overrides, ranks=1, longest=512, device="cpu", nodes=1):
        each = TrainingJob.of(read_job(job, overrides))
        return execution.choose_execution_plan(each, facts, longest, "bf16", device, ranks, ranks // nodes, free)

    return tune


def test_less_memory_shrinks_the_micro_batch_and_then_recomputes(tune):
    tunings = [tune(free * GB // 4) for free in range(240, 120, -1)]
    choices = list(dict.fromkeys((t.activation_checkpointing, t.micro_batch_tokens) for t in tunings))
    assert choices[:3] == [(False, 2048), (False, 1024), (False, 512)] and choices[-1] == (True, 512)
    assert tunings[0].evals_fit and not tunings[-1].evals_fit


def test_the_longest_row_always_fits_and_settings_are_obeyed(tune):
    assert tune(1000 * GB, longest=5000).micro_batch_tokens == tune(GB, longest=5000).micro_batch_tokens == 5000
    forced = tune(GB, "train.micro_batch_tokens=3000", "train.activation_checkpointing=false")
    assert (forced.micro_batch_tokens, forced.activation_checkpointing) == (3000, False)
    assert tune(1000 * GB, "train.activation_checkpointing=true").activation_checkpointing


def test_ranks_share_the_machine_and_sharding_divides_the_state(tune):
    whole, sharded = (
        tune(100 * GB, "compute.parallelism=ddp", ranks=4),
        tune(100 * GB, "compute.parallelism=fsdp", ranks=4),
    )
    assert whole.activation_checkpointing and not sharded.activation_checkpointing
    assert sharded.expected_memory < 25 * GB < whole.expected_memory


def test_a_gpu_recomputes_before_its_micro_batch_gets_tiny(tune):
    tunings = [tune(free * GB // 8, device="cuda", longest=256) for free in range(640, 200, -1)]
    assert min(each.micro_batch_tokens for each in tunings if not each.activation_checkpointing) >= 1024
    assert any(each.activation_checkpointing and each.micro_batch_tokens >= 4096 for each in tunings)


def test_auto_shards_no_more_than_it_must(tune):
    tunings = [tune(free * GB // 2, device="cuda", ranks=8, nodes=4) for free in range(80, 10, -1)]
    kinds = dict.fromkeys((each.parallelism, each.shard_ranks) for each in tunings)
    assert list(kinds) == [("ddp", 1), ("hsdp", 2), ("fsdp", 8)]
    assert tunings[0].pinned_memory == tunings[-1].pinned_memory > GB


def test_a_teacher_is_counted(tmp_path):
    job = {"model": {"pretrained": str(tiny_model(tmp_path))}, "data": {"train": "text.txt"}}
    sizes, expected = describe(spec_of(read_job(job)), TOKENIZER), []
    for train in ({"batch_size": 1}, {"batch_size": 1, "teacher": str(tmp_path)}):
        each = TrainingJob.of(read_job(job | {"train": train}))
        expected.append(execution.choose_execution_plan(each, sizes, 64, "fp32", "cpu", 1, 1).expected_memory)
    assert expected[1] - expected[0] == 4 * sizes.parameters


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize(
    ("model_type", "lora", "override"),
    [
        ("llama", {}, "seed=0"),
        ("qwen3", None, "seed=0"),
        ("llama", {"dropout": 0.1}, "seed=0"),
        ("llama", {}, "compute.parallelism=fsdp"),
        ("llama", None, "train.kernels=plain"),
        ("gemma2", None, "seed=0"),
        ("gpt2", None, "seed=0"),
    ],
)
def test_the_estimate_of_activations_is_above_what_is_saved_and_near_it(
    tmp_path, model_type, lora, override, precision
):
    folder = tiny_model(tmp_path, model_type, hidden_size=64, intermediate_size=192, num_hidden_layers=8)
    job = read_job({"model": {"pretrained": str(folder), "lora": lora}, "data": {"train": "text.txt"}}, [override])
    assert 1 < estimate_over_saved(job, precision, 200, 200, 200) < 2.2


def estimate_over_saved(job, precision, *lengths):
    facts, model, saved = describe(spec_of(job), TOKENIZER), build_model(spec_of(job), TOKENIZER, precision, "cpu"), {}

    def keep(tensor):
        saved[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
        Forward(model, precision, facts.kernels).summed_loss(random_rows(*lengths))
    weights = {weight.untyped_storage().data_ptr() for weight in model.parameters()}
    held = sum(storage.nbytes() for address, storage in saved.items() if address not in weights)
    return memory.activation_bytes(spec_of(job), facts, precision, sum(lengths), max(lengths), False, False) / held


@pytest.mark.parametrize(
    ("model_type", "config"),
    [
        ("bamba", {"mamba_chunk_size": 256, "mamba_d_state": 128}),
        ("jamba", {}),
        ("qwen3_5_moe_text", {"linear_key_head_dim": 128, "linear_value_head_dim": 128}),
        ("llama4", {}),
    ],
)
def test_the_estimate_holds_for_scans_and_experts(tmp_path, model_type, config):
    folder = save_tiny(tmp_path, model_type, **config)
    job = read_job({"model": {"pretrained": str(folder), "lora": {}}, "data": {"train": "text.txt"}})
    assert 1 < estimate_over_saved(job, "fp32", 256, 256) < 2.2


@pytest.mark.parametrize(
    ("membership", "files"),
    [
        (
            "0::/job/step",
            {"job/memory.max": "1000", "job/memory.stat": "anon 300\nfile 600", "job/step/memory.max": "max"},
        ),
        (
            "5:cpu:/\n4:memory:/host/job",
            {"memory/memory.limit_in_bytes": "1000", "memory/memory.stat": "total_rss 300"},
        ),
    ],
)
def test_a_containers_limit_is_seen(tmp_path, membership, files):
    for name, text in {"proc/self/cgroup": membership, **{f"sys/fs/cgroup/{n}": t for n, t in files.items()}}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert room_in_control_groups(tmp_path) == [700]


def test_auto_is_fp32_without_bf16_instructions(monkeypatch):
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: "AVX2")
    assert [choose_precision(setting, "cpu") for setting in ("auto", "bf16", "fp32")] == ["fp32", "bf16", "fp32"]


@pytest.mark.parametrize(("precision", "warns"), [("bf16", True), ("auto", False)])
def test_asking_for_bf16_where_it_is_emulated_gets_a_warning(precision, warns, monkeypatch, tmp_path):
    job = small_job(
        tiny_model(tmp_path / "model"),
        write_rows(tmp_path / "rows.jsonl", 4),
        train={"precision": precision, "kernels": "plain"},
    )
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: False)
    assert any("emulates" in warning for warning in plan_of(job).warnings) == warns


def test_a_recent_peak_is_reused():
    assert peak_flops("cpu", "fp32") == peak_flops("cpu", "fp32") > 0
