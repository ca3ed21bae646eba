"""The built-in loop at ten times the data, the steps or the checkpoints: do a step's time and the memory stay level?

The model is tiny, so that whatever grows with the run is not hidden behind its matmuls. The first job takes 400 steps
of 4 shuffled conversations out of 40,000, and saves 20 checkpoints, which are all kept. For 200 checkpoints it saves at
the same cadence for 4,000 steps. The data is prepared beforehand; data.py measures that. A step's time is the median
over the run's last 300, and memory is the peak PSS.

Last, once: the fine-tuning workload of training.py for 4 steps and for 40, whose activations are large enough to show
holes in the heap.
"""

import argparse
import json
import os
import random
import statistics
import tempfile
from functools import partial
from itertools import pairwise
from pathlib import Path

from measure import OUTLAST, Figures, alternate, measure, print_table
from training_jobs import fine_tuning, prepare, run

SIZES = {"hidden_size": 64, "intermediate_size": 192, "num_hidden_layers": 2, "num_attention_heads": 2}
JOBS = {
    "first": {},
    "10x data": {"rows": 400_000},
    "10x steps": {"steps": 4000},
    "10x checkpoints": {"steps": 4000, "checkpoints": 200},
}


def write_rows(path: Path, count: int) -> None:
    numbers = random.Random(0)
    with path.open("w") as file:
        for _ in range(count):
            asked = [numbers.randrange(1000) for _ in range(numbers.randint(10, 40))]
            print(json.dumps({"prompt": f"Sort {asked}", "completion": str(sorted(asked))}), file=file)


def job_of(folder: Path, rows: int = 40_000, steps: int = 400, checkpoints: int = 20) -> dict:
    path, job_file = folder / f"{rows}.jsonl", folder / "job.json"
    job = {
        "model": {"architecture": {"model_type": "llama", **SIZES}},
        "data": {"train": str(path), "validation": 0},
        "train": {"duration": f"{steps}steps", "batch_size": 4, "optimizer": "adamw"},
        "checkpoint": {"keep_every": f"{steps // checkpoints}steps"},
        "exports": {},
    }
    if not path.exists():
        write_rows(path, rows)
        job_file.write_text(json.dumps(job))
        measure([*OUTLAST, "check", job_file])
    return job


def figures(job: dict) -> Figures:
    measured, lines, status = run("outlast", job)
    seconds = [after["time"] - before["time"] for before, after in pairwise(lines[-300:])]
    return {
        "step, ms": 1000 * statistics.median(seconds),
        "trainer, MB": measured.peaks[status["attempts"][-1]["pids"][0]] / 1e6,
        "supervisor, MB": measured.peaks[status["supervisor_pid"]] / 1e6,
        "all, MB": measured.peak / 1e6,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rounds", type=int, default=3)
    rounds = parser.parse_args().rounds
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["OUTLAST_CACHE"] = f"{scratch}/cache"
        jobs = {name: job_of(Path(scratch), **sizes) for name, sizes in JOBS.items()}
        results = alternate({name: partial(figures, job) for name, job in jobs.items()}, rounds)
        print_table("job", results)
        precision = prepare("auto")
        jobs = {f"{steps} steps": fine_tuning(Path(scratch), precision, steps) for steps in (4, 40)}
        print_table("fine-tuning", alternate({name: partial(figures, job) for name, job in jobs.items()}, 1))


if __name__ == "__main__":
    main()
