"""Liger's kernels are run under Triton's interpreter. Both are installed for this test alone, in 1 GB."""

import os
import subprocess
import sys
import tomllib
from pathlib import Path
from tempfile import TemporaryDirectory

import pytest

PROJECT = Path(__file__).parents[3]


@pytest.mark.long
def test_ligers_kernels_give_our_values_and_gradients():
    extra = tomllib.loads((PROJECT / "pyproject.toml").read_text())["project"]["optional-dependencies"]["liger"]
    with TemporaryDirectory(prefix="liger-") as folder:
        install = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--no-compile", "--target", folder]
        subprocess.run([*install, *extra, "triton"], check=True)
        environment = os.environ | {"PYTHONPATH": folder, "TRITON_INTERPRET": "1"}
        command = [sys.executable, "-m", "pytest", "-q", Path(__file__).with_name("interpreted_liger.py")]
        done = subprocess.run(command, env=environment, text=True, capture_output=True)
    assert done.returncode == 0, done.stdout + done.stderr
    print(done.stdout)
