"""The kernels build for Apple's processors, and need nothing but the C library and the OpenMP of torch's own wheel.

It needs Debian's clang, lld and llvm. Apple's headers are not free, so the few declarations that we use are here.
"""

import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
import torch
from support.needs import lacking

from outlast.kernels.cpu import native
from outlast.system import machine

pytestmark = pytest.mark.long
HEADERS = {
    "math.h": "#define INFINITY __builtin_inff()\nfloat sqrtf(float);\nfloat logf(float);\n",
    "string.h": "#include <stddef.h>\nvoid *memcpy(void *, const void *, size_t), *memset(void *, int, size_t);\n",
}
C_LIBRARY = {"_logf", "_memcpy", "_memset", "_bzero", "_memset_pattern16", "dyld_stub_binder"}
C_LIBRARY |= {"___stack_chk_fail", "___stack_chk_guard", "___chkstk_darwin"}


def output(*command):
    done = subprocess.run(command, text=True, capture_output=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def llvm():
    if not shutil.which("clang"):
        lacking("needs clang, lld and llvm")
    return Path(shutil.which("clang")).resolve().parent


@pytest.fixture(scope="module")
def torchs_openmp(llvm, tmp_path_factory):
    """The names that the OpenMP library in torch's wheel for macOS defines."""
    folder = tmp_path_factory.mktemp("wheel")
    download = [sys.executable, "-m", "pip", "download", "--no-deps", "--only-binary=:all:", "--dest", folder]
    output(*download, "--platform=macosx_14_0_arm64", f"torch=={torch.__version__.partition('+')[0]}")
    with zipfile.ZipFile(next(folder.glob("*.whl"))) as wheel:
        library = wheel.extract("torch/lib/libomp.dylib", folder)
    return set(output(llvm / "llvm-nm", "--extern-only", "--defined-only", "--just-symbol-name", library).split())


@pytest.mark.parametrize(
    ("dtype", "has_bf16", "instruction"),
    [(torch.float32, False, "fmla"), (torch.bfloat16, False, "fmla"), (torch.bfloat16, True, "bfdot")],
    ids=["fp32", "bf16 on an M1", "bf16 on an M2"],
)
def test_clang_builds_a_library_for_macos(llvm, torchs_openmp, dtype, has_bf16, instruction, tmp_path, monkeypatch):
    monkeypatch.setattr(machine, "is_macos", lambda: True)
    monkeypatch.setattr(machine, "has_arm_bf16", lambda: has_bf16)
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: "DEFAULT")
    for name, text in HEADERS.items():
        (tmp_path / name).write_text(text)
    library = tmp_path / "kernels.so"
    for_macos = ["--target=arm64-apple-macos13", "-nostdlibinc", f"-I{tmp_path}", "-nostdlib", "-fuse-ld=lld"]
    sources = sorted(Path(native.__file__).with_name("csrc").glob("*.c"))
    strict = "-Werror=implicit-function-declaration"
    output(
        llvm / "clang",
        *for_macos,
        "-mlinker-version=820",
        strict,
        *native.compiler_flags(dtype),
        *sources,
        "-o",
        library,
    )

    needed = set(output(llvm / "llvm-nm", "--undefined-only", "--just-symbol-name", library).split())
    assert "___kmpc_fork_call" in needed and not needed - C_LIBRARY - torchs_openmp
    instructions = output(llvm / "llvm-objdump", "--disassemble", "--mattr=+bf16", library)
    assert instruction in instructions and ("bfdot" in instructions) == has_bf16
