"""The kernels also pass their tests when they are built for an older processor than this machine's."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st
from support.gradients import assert_same_gradients, gradients, random_model, random_rows, stock_losses
from support.jobs import spec_of

from outlast.devices.allocator import empty_activations
from outlast.job.loader import read_job
from outlast.kernels.backends import PACKED, backend_for_job, decoder_for
from outlast.kernels.cpu import native
from outlast.kernels.cpu.matmul import (
    lora_a_gradient,
    grouped_gradient,
    grouped_matmul,
    matmul,
    grouped_kernel_suits,
    lora_b_gradient,
    weight_gradient,
    weight_gradients,
)
from outlast.kernels.cpu.operations import Attention
from outlast.kernels.cpu.prefixes import SharedPack
from outlast.kernels.forward import Forward
from outlast.models.sample import Sample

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
