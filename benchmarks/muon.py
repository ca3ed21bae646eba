"""Muon against tuned AdamW, pretraining on Tiny Shakespeare's bytes at 16 x 128 tokens a step, within one epoch.

Each optimizer's rate is searched at each size with the first seed, in steps of two until a rate beats both neighbours.
Muon gets a share of AdamW's steps, and its own whole schedule within them. The figure is the last validation loss.
The runs of the search share the processor, so the time of a step is measured apart, in alternating rounds.
"""

import json
import subprocess
import tempfile
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial
from pathlib import Path

from measure import OUTLAST, Figures, alternate, data_folder, measure, print_table
from training_jobs import arguments, run

FIRST_RATES = {"adamw": 2e-3, "muon": 8e-3}


def job_of(depth: int, optimizer: str, steps: int, precision: str, lr: float, seed: int = 0) -> dict:
    train = {"duration": f"{steps}steps", "batch_size": 16, "optimizer": optimizer, "lr": lr, "precision": precision}
    return {
        "seed": seed,
        "model": {"architecture": {"model_type": "qwen3", "depth": depth}},
        "data": {"train": str(data_folder() / "text/tinyshakespeare.txt"), "seq_len": 128, "validation": 0.04},
        "train": train,
        "evals": {"val": {"every": "100%"}},
        "exports": {},
    }


@cache
def loss_of(*settings) -> float:
    """Train the job that `job_of` makes of `settings`, and return its last validation loss."""
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder) / "job.json"
        file.write_text(json.dumps(job_of(*settings)))
        measure([*OUTLAST, "run", file, "--dir", f"{folder}/run"], {"OMP_NUM_THREADS": "1"}, interval=5)
        status = json.loads(subprocess.check_output([*OUTLAST, "status", f"{folder}/run", "--json"]))
    loss = status["evals"][-1]["metrics"]["loss"]
    print(*settings, loss, flush=True)
    return loss


def tuned(seeds: int, depth: int, optimizer: str, *settings) -> tuple[float, list[float]]:
    """Search for the best learning rate with the first seed, and return it with each seed's loss at that rate."""
    loss = partial(loss_of, depth, optimizer, *settings)
    rate = FIRST_RATES[optimizer]
    while (best := min((rate, rate * 2, rate / 2), key=lambda candidate: loss(candidate, 0))) != rate:
        rate = best
    return rate, [loss(rate, seed) for seed in range(seeds)]


def seconds(depth: int, optimizer: str, steps: int, precision: str) -> Figures:
    """Return the seconds that so many steps would take, from timing the last 40 steps of a run of 50."""
    _, rows, _ = run(
        "outlast", job_of(depth, optimizer, 50, precision, 1e-3) | {"evals": {"val": {"limit": 1, "every": "100%"}}}
    )
    return {"steps": steps, "seconds": steps * (rows[-1]["time"] - rows[9]["time"]) / 40}


def main() -> None:
    parser = arguments(__doc__)
    parser.add_argument("--depths", type=int, nargs="+", default=[2, 3])
    parser.add_argument("--steps", type=int, default=450, help="AdamW's")
    parser.add_argument("--share", type=float, default=0.45, help="of those steps, for Muon")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--rounds", type=int, default=2)
    options = parser.parse_args()
    steps = {"muon": round(options.steps * options.share), "adamw": options.steps}
    cases = [(depth, name, steps[name], options.precision) for depth in options.depths for name in steps]
    with ThreadPoolExecutor(2) as pool:
        found = list(pool.map(lambda case: tuned(options.seeds, *case), cases))
    print("\n| Depth | Optimizer | Steps | Best rate | Each seed's loss |\n|---|---|---|---|---|")
    for (depth, name, count, _), (rate, losses) in zip(cases, found, strict=True):
        print(f"| {depth} | {name} | {count} | {rate} | {', '.join(f'{loss:.3f}' for loss in losses)} |", flush=True)
    for depth in options.depths:
        contenders = {name: partial(seconds, depth, name, steps[name], options.precision) for name in steps}
        print_table(f"Depth {depth}", alternate(contenders, options.rounds), "muon")


if __name__ == "__main__":
    main()
