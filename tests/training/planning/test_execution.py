"""The choices that follow from the memory estimate."""

from functools import cache

import pytest
from support.jobs import spec_of
from support.models import tiny_model

from outlast.job.loader import read_job
from outlast.job.resolved import TrainingJob
from outlast.kernels.backends import backend_for_job
from outlast.models.chat.byte_level import bytes_tokenizer
from outlast.models.configs import load_config
from outlast.models.sizes import model_sizes
from outlast.training.planning.execution import RankResources, choose_execution_plan

GB = 10**9
BILLION = {"model_type": "llama", "hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16}


def sizes_and_backend(job):
    spec = spec_of(job)
    tokenizer = bytes_tokenizer()
    return model_sizes(spec, tokenizer), backend_for_job(load_config(spec, tokenizer), spec)


@pytest.fixture(scope="module")
def choose():
    job = {"model": {"architecture": BILLION}, "data": {"train": "text.txt"}, "train": {"batch_size": 64}}
    job["train"]["optimizer"] = "adamw"
    sizes, backend_choice = sizes_and_backend(read_job(job, ["compute.parallelism=fsdp"]))

    @cache
    def job_with(*overrides):
        return TrainingJob.of(read_job(job, overrides))

    def choose(free, *overrides, ranks=1, longest=512, on_gpu=False, nodes=1):
        resources = RankResources("bf16", on_gpu, ranks, ranks // nodes, free)
        return choose_execution_plan(job_with(*overrides), sizes, backend_choice, longest, resources)

    return choose


def test_less_memory_shrinks_the_micro_batch_and_then_recomputes(choose):
    plans = [choose(free * GB // 4) for free in range(240, 120, -1)]
    choices = list(dict.fromkeys((t.activation_checkpointing, t.micro_batch_tokens) for t in plans))
    assert choices[:3] == [(False, 2048), (False, 1024), (False, 512)] and choices[-1] == (True, 512)
    assert plans[0].evals_fit and not plans[-1].evals_fit


def test_the_longest_row_always_fits_and_settings_are_obeyed(choose):
    assert choose(1000 * GB, longest=5000).micro_batch_tokens == choose(GB, longest=5000).micro_batch_tokens == 5000
    forced = choose(GB, "train.micro_batch_tokens=3000", "train.activation_checkpointing=false")
    assert (forced.micro_batch_tokens, forced.activation_checkpointing) == (3000, False)
    assert choose(1000 * GB, "train.activation_checkpointing=true").activation_checkpointing


def test_ranks_share_the_machine_and_sharding_divides_the_state(choose):
    whole, sharded = (
        choose(100 * GB, "compute.parallelism=ddp", ranks=4),
        choose(100 * GB, "compute.parallelism=fsdp", ranks=4),
    )
    assert whole.activation_checkpointing and not sharded.activation_checkpointing
    assert sharded.expected_memory < 25 * GB < whole.expected_memory


def test_a_gpu_recomputes_before_its_micro_batch_gets_tiny(choose):
    plans = [choose(free * GB // 8, on_gpu=True, longest=256) for free in range(640, 200, -1)]
    assert min(each.micro_batch_tokens for each in plans if not each.activation_checkpointing) >= 1024
    assert any(each.activation_checkpointing and each.micro_batch_tokens >= 4096 for each in plans)


def test_auto_shards_no_more_than_it_must(choose):
    plans = [choose(free * GB // 2, on_gpu=True, ranks=8, nodes=4) for free in range(80, 10, -1)]
    kinds = dict.fromkeys((each.parallelism, each.shard_ranks) for each in plans)
    assert list(kinds) == [("ddp", 1), ("hsdp", 2), ("fsdp", 8)]
    assert plans[0].pinned_memory == plans[-1].pinned_memory > GB


def test_an_eval_that_generates_is_counted_and_may_then_not_fit_beside_the_ranks(choose):
    answers = ("evals.answers.type=generate", "train.micro_batch_tokens=512")
    scoring = choose(32 * GB, answers[1], on_gpu=True)
    generating = choose(32 * GB, *answers, on_gpu=True)
    cache = 128 * (512 + 256) * 16 * 2 * 2048 * 2
    assert 0.7 * cache < generating.scoring_memory - scoring.scoring_memory < cache, (
        "a third of the GPU holds fewer rows"
    )
    assert scoring.evals_fit and not generating.evals_fit
    assert choose(32 * GB, *answers, "evals.answers.limit=8", on_gpu=True).evals_fit


def test_rollouts_are_counted_and_get_a_batch_that_fits(choose):
    grpo = ("train.rewards=[{match: exact}]", "train.max_new_tokens=400", "train.micro_batch_tokens=512")
    roomy, tight = (choose(free * GB, *grpo, on_gpu=True) for free in (80, 32))
    cache = 128 * 512 * 16 * 2 * 2048 * 4
    assert cache < roomy.rollout_memory < 1.2 * cache and tight.rollout_memory == roomy.rollout_memory // 4
    assert roomy.expected_memory - tight.expected_memory == roomy.rollout_memory - tight.rollout_memory
    assert tight.expected_memory < 0.85 * 32 * GB


def test_a_teacher_is_counted(tmp_path):
    job = {"model": {"pretrained": str(tiny_model(tmp_path))}, "data": {"train": "text.txt"}}
    sizes, backend_choice = sizes_and_backend(read_job(job))
    resources = RankResources("fp32", False, 1, 1, 100 * GB)
    expected = []
    for train in ({"batch_size": 1}, {"batch_size": 1, "teacher": str(tmp_path)}):
        each = TrainingJob.of(read_job(job | {"train": train}))
        expected.append(choose_execution_plan(each, sizes, backend_choice, 64, resources).expected_memory)
    assert expected[1] - expected[0] == 4 * sizes.parameters
