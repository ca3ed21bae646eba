import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest
from support.runs import write_job

PROJECT = Path(__file__).parents[1]


@pytest.mark.slow
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_installed_outside_the_checkout_it_runs_a_job(source, tmp_path):
    def call(*command):
        return subprocess.run(command, cwd=tmp_path, check=True, stdout=subprocess.PIPE, text=True).stdout

    if source == "wheel":
        call(sys.executable, "-m", "build", "--outdir", tmp_path, PROJECT)
    elif not (PROJECT / ".git").exists():
        pytest.skip("not a git checkout")
    package = next(tmp_path.glob("*.whl")) if source == "wheel" else f"git+file://{PROJECT}"
    call(sys.executable, "-m", "venv", "--without-pip", "venv")
    python = tmp_path / "venv/bin/python"
    call(sys.executable, "-m", "pip", "--python", python, "install", "--quiet", "--no-deps", package)
    # The dependencies are borrowed. A .pth file is not followed from another, so the checkout stays out of sight.
    site = next(tmp_path.glob("venv/lib/*/site-packages"))
    (site / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    assert call(python, "-c", "import outlast; print(outlast.__file__)").startswith(str(site))

    def shipped(root):
        return {path.relative_to(root) for path in root.rglob("*.*") if "__pycache__" not in path.parts}

    assert source == "git" or shipped(site / "outlast") == shipped(PROJECT / "src/outlast")
    (tmp_path / "text.txt").write_text("All the world's a stage. " * 200)
    architecture = {"model_type": "qwen3", "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1}
    job = {"model": {"architecture": architecture}, "data": {"train": "text.txt", "seq_len": 32}}
    call(tmp_path / "venv/bin/outlast", "run", write_job(tmp_path, job), "train.duration=2steps")
    assert (tmp_path / "runs/job/exports/model/config.json").exists()
