import os
import signal
from pathlib import Path

import pytest
from support.runs import status_when, untimed_metrics

LOOPS = Path(__file__).parents[2] / "examples/loops"


@pytest.mark.parametrize(
    ("example", "settings"), [("torch_loop", ["compute.ranks=2"]), pytest.param("jax_loop", [], marks=pytest.mark.long)]
)
def test_an_example_learns_and_continues_bit_for_bit_after_a_kill(example, settings, run_job, start_job, tmp_path):
    job = LOOPS / f"{example}.yaml"
    calm = run_job(job, *settings, dir=tmp_path / "calm")
    future = start_job(job, *settings, "checkpoint.every=2%")
    status = status_when(tmp_path / "run", lambda status: status["checkpoints"])
    os.kill(status["attempts"][0]["pids"][-1], signal.SIGKILL)
    killed = future.result(300)
    assert 0 < killed.status()["attempts"][1]["resumes"] < killed.status()["steps"]
    rows = untimed_metrics(killed)
    assert rows == untimed_metrics(calm) and rows[-1]["loss"] < rows[0]["loss"] / 5
    files = [sorted(Path(run.checkpoints()[-1].path).glob("[mo]*.safetensors")) for run in (calm, killed)]
    assert files[0] and [file.read_bytes() for file in files[0]] == [file.read_bytes() for file in files[1]]
