"""The kernels' own tests pass on aarch64: Python and torch for that processor run them under qemu.

It needs Debian's qemu-user, crossbuild-essential-arm64 and clang. Python and torch are installed for this test alone.
"""

import os
import shutil
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import pytest
from support.needs import lacking

HERE = Path(__file__).parent
PROJECT = HERE.parents[2]
PYTHON = "{}.{}".format(*sys.version_info)
# Later releases of torch for aarch64 need CUDA's libraries.
TORCH = "torch==2.10.0"
PACKAGES = "numpy sympy networkx typing-extensions psutil xxhash filelock hypothesis pytest-timeout"
WITHOUT_BF16 = "neoverse-n1"
WITH_BF16 = "max,sve=off,sme=off,pauth=off"
KERNEL_TESTS = [HERE / "test_matmul.py", HERE / "test_operations.py"]


@pytest.fixture(scope="module")
def arm_folder():
    for program in ("qemu-aarch64", "aarch64-linux-gnu-gcc", "clang", "micromamba"):
        if not shutil.which(program):
            lacking(f"needs {program}")
    with TemporaryDirectory(prefix="aarch64-") as name:
        folder = Path(name)
        conda = ["micromamba", "create", "-qy", "--platform=linux-aarch64", "-c", "conda-forge"]
        subprocess.run([*conda, "-p", folder / "python", f"python={PYTHON}", "libgomp"], check=True)
        pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-compile", "--target", folder / "packages"]
        pip += ["--only-binary=:all:", "--platform=manylinux_2_28_aarch64", "--platform=manylinux2014_aarch64"]
        subprocess.run([*pip, "--no-deps", TORCH], check=True)
        subprocess.run([*pip, "--constraint", PROJECT / "constraints.txt", *PACKAGES.split()], check=True)
        yield folder


def compiler_in(folder, name):
    """Return the program for `CC`, which runs on this machine and builds for aarch64."""
    if name == "gcc":
        return "aarch64-linux-gnu-gcc"
    # LLVM's OpenMP library is not at hand for aarch64, so clang's build has its vector code but only one thread.
    script = folder / "clang"
    script.write_text('#!/bin/sh\nexec clang --target=aarch64-linux-gnu "$@" -fno-openmp -fopenmp-simd -lgomp\n')
    script.chmod(0o755)
    return str(script)


@pytest.mark.long
@pytest.mark.timeout(3600)
@pytest.mark.parametrize(
    ("processor", "compiler", "chosen"),
    [(WITH_BF16, "gcc", ""), (WITH_BF16, "clang", ""), (WITHOUT_BF16, "gcc", "adapters or torchs")],
    ids=["gcc", "clang", "without_bf16"],
)
def test_the_kernels_pass_their_tests_on_aarch64(arm_folder, processor, compiler, chosen):
    qemu = ["qemu-aarch64", "-L", "/usr/aarch64-linux-gnu", "-cpu", processor, arm_folder / "python/bin/python"]
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join(map(str, (arm_folder / "packages", PROJECT / "src"))),
        "PYTHONDONTWRITEBYTECODE": "",
        "KERNEL_TEST_EXAMPLES": "12",
        "CC": compiler_in(arm_folder, compiler),
        "OUTLAST_CACHE": str(arm_folder / f"cache-{compiler}"),
    }
    command = [*qemu, "-m", "pytest", "-q", "--noconftest", "--timeout=0", *KERNEL_TESTS, "-k", chosen]
    done = subprocess.run(command, env=environment, text=True, capture_output=True)
    print(done.stdout)
    # A processor whose instructions went unnoticed would skip the test of groups.
    assert done.returncode == 0 and "skipped" not in done.stdout, done.stdout + done.stderr
