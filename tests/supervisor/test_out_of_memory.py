import errno
import json
import signal

import psutil
import pytest
import torch
from support import toy
from support.models import tiny_model
from support.runs import status_when
from support.training import small_job, write_rows

from outlast.devices.failures import is_out_of_memory
from outlast.system import oom_kills


def raised_from(cause):
    error = RuntimeError("the step failed")
    error.__cause__ = cause
    return error


@pytest.mark.parametrize(
    ("error", "expected"),
    [
        (MemoryError(), True),
        (torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB."), True),
        (RuntimeError("CUDA error: out of memory\nCUDA kernel errors might be asynchronously reported"), True),
        (RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`"), True),
        (RuntimeError("RESOURCE_EXHAUSTED: Out of memory allocating 8 bytes."), True),
        (OSError(errno.ENOMEM, "Cannot allocate memory"), True),
        (raised_from(MemoryError()), True),
        (RuntimeError("the replay buffer is out of memory slots"), False),
        (RuntimeError("row 7 reads 'CUDA out of memory. Tried to allocate'"), False),
        (RuntimeError("RESOURCE_EXHAUSTED: quota exceeded"), False),
        (raised_from(ValueError("not enough memory cells")), False),
    ],
)
def test_only_an_allocators_own_error_means_out_of_memory(error, expected):
    assert is_out_of_memory(error) is expected


@pytest.fixture
def system(tmp_path, monkeypatch):
    """Writes a file under a stand-in for `/`."""
    monkeypatch.setattr(oom_kills, "ROOT", tmp_path / "root")

    def write(path, text):
        (target := tmp_path / "root" / path).parent.mkdir(parents=True, exist_ok=True)
        target.with_suffix(".new").write_text(text)
        target.with_suffix(".new").replace(target)

    return write


@pytest.mark.parametrize(
    ("groups", "counter"),
    [
        ("0::/job/7\n", "job/7/memory.events.local"),
        ("0::/\n", "memory.events"),
        ("4:memory:/job/7\n0::/\n", "memory/job/7/memory.oom_control"),
        ("4:memory:/docker/abc\n", "memory/memory.oom_control"),
    ],
)
def test_only_our_own_cgroups_kills_are_counted(groups, counter, system):
    system("proc/self/cgroup", groups)
    system("proc/vmstat", "oom_kill 9\n")
    system("sys/fs/cgroup/job/8/memory.events.local", "oom_kill 9\n")
    assert oom_kills.count() == 0
    system(f"sys/fs/cgroup/{counter}", "oom_kill_disable 0\noom_kill 2\n")
    assert oom_kills.count() == 2


def test_a_kill_counts_only_if_the_counter_rises_as_the_rank_dies(start_job, system, monkeypatch, tmp_path):
    def running(number):
        status = status_when(tmp_path / "run", lambda s: len(s["attempts"]) == number and s["attempts"][-1]["pids"])
        return psutil.Process(status["attempts"][-1]["pids"][0])

    system("proc/self/cgroup", "0::/\n")
    system("sys/fs/cgroup/memory.events", "oom_kill 0\n")
    future = start_job(toy.job(10_000, pause=0.02, compute={"max_failures": 1}, every="1h"))
    first = running(1)
    system("sys/fs/cgroup/memory.events", "oom_kill 1\n")  # a neighbour's
    seen = status_when(tmp_path / "run", bool)["used_seconds"]
    status_when(tmp_path / "run", lambda status: status["used_seconds"] > seen + 1.5)
    first.send_signal(signal.SIGKILL)
    second = running(2)
    monkeypatch.setattr(oom_kills, "count", lambda: 1 + oom_kills.is_being_killed(second.pid))
    second.send_signal(signal.SIGKILL)
    assert [attempt["cause"] for attempt in future.result(60).status()["attempts"]] == ["killed", "out_of_memory"]


HUGE = """
import os, torch, transformers

class Huge(transformers.LlamaForCausalLM):
    def __init__(self, config):
        torch.empty(1 << 50 if "RANK" in os.environ else 0)
        super().__init__(config)
"""


def test_a_model_too_large_to_load_ends_the_run_and_says_so(run_job, tmp_path):
    base = tiny_model(tmp_path / "base", "llama")
    (base / "huge.py").write_text(HUGE)
    config = json.loads((base / "config.json").read_text()) | {"auto_map": {"AutoModelForCausalLM": "huge.Huge"}}
    (base / "config.json").write_text(json.dumps(config))
    compute = {"max_failures": 1, "env": {"HF_MODULES_CACHE": str(tmp_path / "modules")}}
    run = run_job(
        small_job(base, write_rows(tmp_path / "rows.jsonl", 8), compute=compute), "model.trust_remote_code=true"
    )
    status = run.status()
    assert [attempt["cause"] for attempt in status["attempts"]] == ["out_of_memory"] * 2, status["message"]
    assert run.exit_status == 1 and "no smaller micro-batch can help" in status["message"]
    assert status["changes"] == []
