"""Building the kernels: for older processors than this machine's, and with a compiler that fails."""

import os
import subprocess
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from outlast.kernels.cpu import native

HERE = Path(__file__).parent
KERNEL_TESTS = [HERE / "test_matmul.py", HERE / "test_model.py"]


@pytest.mark.slow
@pytest.mark.parametrize("capability", sorted({"avx2", "default"} - {torch.backends.cpu.get_cpu_capability().lower()}))
def test_the_kernels_of_older_processors_pass_too(capability):
    files = [*KERNEL_TESTS, HERE.parent / "test_forward.py"]
    chosen = "whole_numbers or beginnings or threads or (bf16 and qwen3) or rounding or not_finite"
    environment = os.environ | {"ATEN_CPU_CAPABILITY": capability}
    done = subprocess.run(
        [sys.executable, "-m", "pytest", "-q", *files, "-k", chosen], env=environment, text=True, capture_output=True
    )
    assert done.returncode == 0, done.stdout


@pytest.mark.slow
@pytest.mark.skipif(not torch.cpu._is_amx_tile_supported(), reason="the other tests take these kernels")
def test_the_bf16_kernels_of_processors_without_amx_pass_too():
    code = "import sys, pytest, torch; torch.cpu._init_amx = lambda: False; sys.exit(pytest.main(sys.argv[1:]))"
    command = [sys.executable, "-c", code, "-q", *KERNEL_TESTS, "-k", "whole_numbers or rounding"]
    done = subprocess.run(command, text=True, capture_output=True)
    assert done.returncode == 0, done.stdout


@pytest.fixture
def failing_compiler(tmp_path, monkeypatch):
    """Return a function that asks for the kernels in a new process's stead, and counts the builds so far."""
    compiler = tmp_path / "cc"
    compiler.write_text(f"#!/bin/sh\necho >> {tmp_path}/builds\necho 'error: no OpenMP' >&2\nexit 1\n")
    compiler.chmod(0o755)
    monkeypatch.setenv("CC", str(compiler))
    monkeypatch.setenv("OUTLAST_CACHE", str(tmp_path / "cache"))

    def builds_after_asking():
        native.library.cache_clear()
        assert "could not build" in native.why_not_compiled(torch.float32)
        return len((tmp_path / "builds").read_text())

    return builds_after_asking


def test_a_failed_build_is_repeated_only_with_another_compiler_or_after_an_hour(failing_compiler, monkeypatch):
    assert [failing_compiler(), failing_compiler()] == [1, 1]
    assert "error: no OpenMP" in native.why_not_compiled(torch.float32)
    compiler = Path(os.environ["CC"])
    compiler.write_text(compiler.read_text() + "# a newer version\n")
    assert [failing_compiler(), failing_compiler()] == [2, 2]
    later = time.time() + 3601
    monkeypatch.setattr(native, "time", SimpleNamespace(time=lambda: later))
    assert [failing_compiler(), failing_compiler()] == [3, 3]


def test_a_compiler_that_was_killed_is_tried_again(failing_compiler):
    compiler = Path(os.environ["CC"])
    compiler.write_text(compiler.read_text().replace("exit 1", "kill -KILL $$"))
    assert [failing_compiler(), failing_compiler()] == [1, 2]
