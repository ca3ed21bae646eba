"""The kernels also pass their tests when they are built for an older processor than this machine's."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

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
