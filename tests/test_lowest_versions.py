"""The lowest version of every dependency that pyproject.toml allows, all in one new virtual environment."""

import json
import os
import subprocess
import sys
import tomllib
from pathlib import Path
from tempfile import TemporaryDirectory

import pytest
from packaging.requirements import Requirement
from support.harness_tasks import MULTIPLE_CHOICE, harness_task
from support.models import tiny_model
from support.runs import write_job

from outlast import open as open_run
from outlast.storage.store import open_store

PROJECT = Path(__file__).parents[1]
TEST_TOOLS = ["httpx", "hypothesis", "pytest", "pytest-timeout"]
HOUR = 3600


def floors():
    """Each requirement of the package and of its extras, pinned to its lower bound."""
    project = tomllib.loads((PROJECT / "pyproject.toml").read_text())["project"]
    extras = [line for name, lines in project["optional-dependencies"].items() if name != "dev" for line in lines]
    for requirement in map(Requirement, [*project["dependencies"], *extras]):
        bounds = [clause.version for clause in requirement.specifier if clause.operator == ">="]
        assert bounds, f"{requirement} has no lower bound"
        yield f"{requirement.name}=={bounds[0]}"


def call(*command, cwd=PROJECT):
    environment = {name: value for name, value in os.environ.items() if not name.startswith(("PYTEST_", "PYTHONPATH"))}
    done = subprocess.run(
        command, cwd=cwd, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    )
    assert done.returncode == 0, done.stdout[-8000:]
    return done.stdout


@pytest.fixture(scope="module")
def programs():
    """The environment's `bin`. With torch's CUDA libraries it takes 9 GB, so it is not left among pytest's folders."""
    extras = set(tomllib.loads((PROJECT / "pyproject.toml").read_text())["project"]["optional-dependencies"]) - {"dev"}
    with TemporaryDirectory(prefix="lowest-versions-") as folder:
        call(sys.executable, "-m", "venv", folder)
        programs, package = Path(folder) / "bin", f"{PROJECT}[{','.join(extras)}]"
        call(programs / "pip", "install", "--quiet", "--no-compile", "--editable", package, *floors(), *TEST_TOOLS)
        yield programs


def test_every_dependency_has_a_floor():
    assert len({pin.partition("==")[0] for pin in floors()}) == len(list(floors())) > 0


@pytest.mark.long
@pytest.mark.timeout(HOUR)
def test_a_job_is_trained_scored_quantized_and_tracked_on_s3(programs, s3, tmp_path, monkeypatch):
    rows = [
        {"query": f"{number} + 1?", "answer": str(number + 1), "choices": [str(number + 1), "none"], "gold": 0}
        for number in range(40)
    ]
    (data := tmp_path / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    model = tiny_model(tmp_path / "base", "llama", hidden_size=64)
    job = {
        "model": {"pretrained": model, "quantize": "nf4", "lora": {"rank": 4}},
        "data": {"train": data, "columns": {"prompt": "query", "completion": "answer"}, "validation": 0.2},
        "train": {"duration": "8steps", "batch_size": 4, "lr": 0.02, "precision": "fp32"},
        "checkpoint": {"every": "4steps"},
        "evals": {"bench": {"type": "harness", "tasks": [harness_task(tmp_path, "sums", data, MULTIPLE_CHOICE)]}},
        "exports": {name: {"format": name} for name in ("hf", "adapter", "int8", "int4")},
        "trackers": {"tensorboard": True, "wandb": True},
        "compute": {"ranks": 2},
    }
    monkeypatch.setenv("WANDB_DIR", str(tmp_path))
    call(programs / "outlast", "run", write_job(tmp_path, job), "--dir", s3, cwd=tmp_path)
    call(programs / "outlast", "verify", s3)

    run = open_run(s3)
    status, losses = run.status(), [row["loss"] for row in run.metrics()]
    assert len(losses) == 8 and losses[-1] < losses[0]
    assert {result["state"] for result in status["evals"]} == {"completed"}
    scores = {export["name"]: export["metrics"]["val/loss"] for export in status["exports"]}
    assert scores == pytest.approx(dict.fromkeys(job["exports"], scores["hf"]), rel=0.05)
    assert list(tmp_path.glob("wandb/offline-run-*/*.wandb")) and open_store(s3).names("trackers/tensorboard/train")


@pytest.mark.long
@pytest.mark.timeout(HOUR)
@pytest.mark.parametrize(
    "tests",
    [
        "cli/test_commands.py",
        "exports/formats/test_compressed.py",
        "job/test_loader.py",
        "launchers/ray/test_cluster.py::test_a_run_outlasts_a_kill_a_stop_and_a_node_that_is_replaced",
        "storage/test_object_store.py",
        "server/queue/test_database.py",
        "server/test_server.py::test_from_a_new_user_to_a_downloaded_model_by_commands",
        "trackers/test_histories.py",
        "data/readers/test_file_formats.py",
        "data/readers/test_remote.py",
    ],
)
def test_the_tests_of_what_that_job_does_not_reach_pass(programs, tests):
    said = call(programs / "pytest", "-q", "-p", "no:cacheprovider", "-m", "not long and not slow", f"tests/{tests}")
    if " passed" not in said:
        pytest.skip(said)
