"""The built-in loop at ten times the data, the steps or the checkpoints: do a step's time and the memory stay level?

The model is tiny, so that whatever grows with the run is not hidden behind its products. The first job takes 500 steps
of 8 shuffled conversations out of 40,000, with 20 checkpoints that are all kept. The data is prepared beforehand;
data.py measures that. A step's time is the median over the run's last fifth, and memory is the peak PSS.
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
from training_jobs import run

SIZES = {"hidden_size": 64, "intermediate_size": 192, "num_hidden_layers": 2, "num_attention_heads": 2}


def write_rows(path: Path, count: int) -> None:
    numbers = random.Random(0)
    with path.open("w") as file:
        for _ in range(count):
            asked = [numbers.randrange(1000) for _ in range(numbers.randint(10, 40))]
            print(json.dumps({"prompt": f"Sort {asked}", "completion": str(sorted(asked))}), file=file)


def job_of(folder: Path, rows: int = 40_000, steps: int = 500, checkpoints: int = 20) -> dict:
    path, job_file = folder / f"{rows}.jsonl", folder / "job.json"
    job = {
        "model": {"architecture": {"model_type": "llama", **SIZES}},
        "data": {"train": str(path), "validation": 0},
        "train": {"duration": f"{steps}steps", "batch_size": 8},
        "checkpoint": {"keep_every": f"{100 / checkpoints}%"},
        "exports": {},
    }
    if not path.exists():
        write_rows(path, rows)
        job_file.write_text(json.dumps(job))
        measure([*OUTLAST, "check", job_file])
    return job


def figures(job: dict) -> Figures:
    measured, lines, status = run("outlast", job)
    seconds = [after["time"] - before["time"] for before, after in pairwise(lines[-len(lines) // 5 :])]
    return {
        "step, ms": 1000 * statistics.median(seconds),
        "trainer, MB": measured.peaks[status["attempts"][-1]["pids"][0]] / 1e6,
        "supervisor, MB": measured.peaks[status["supervisor_pid"]] / 1e6,
        "all, MB": measured.peak / 1e6,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rounds", type=int, default=2)
    rounds = parser.parse_args().rounds
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["OUTLAST_CACHE"] = f"{scratch}/cache"
        larger = {"first": {}, "data": {"rows": 400_000}, "steps": {"steps": 5000}, "checkpoints": {"checkpoints": 200}}
        jobs = {name: job_of(Path(scratch), **sizes) for name, sizes in larger.items()}
        results = alternate({name: partial(figures, job) for name, job in jobs.items()}, rounds)
    print_table("ten times the", results, ours="first")


if __name__ == "__main__":
    main()
