"""Goodput under preemptions and kills, and the time from a killed rank to the next step.

Goodput is the time of the steps that were kept, over the wall time from the first step to the last, as
`outlast status` reports it. The job pretrains a small Qwen3 on a local disk. Each case runs for `--faults` periods,
with one fault at a seeded moment in each, and is then stopped. A notice is a SIGTERM to the rank, which saves; a kill
is a SIGKILL. The mean step time stands beside that of short runs before and after that save only at their end, so that
what background writing costs is not hidden.
"""

import argparse
import os
import random
import signal
import statistics
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from measure import data_folder, spread

import outlast
from outlast.storage.store import open_store
from outlast.system.threads import in_background

# The signal, and the checkpoints' cadence.
CASES = {"notice": (signal.SIGTERM, "60s"), "kill": (signal.SIGKILL, "5s")}
FEWEST_FAULTS = 10


def job(width: int, layers: int, batch_size: int, steps: int, every: str) -> dict:
    heads = {"num_attention_heads": width // 64, "num_key_value_heads": width // 64, "head_dim": 64}
    sizes = {"hidden_size": width, "intermediate_size": 3 * width, "num_hidden_layers": layers}
    return {
        "model": {"architecture": {"model_type": "qwen3", **sizes, **heads}},
        "data": {"train": str(data_folder() / "text/tinyshakespeare.txt"), "seq_len": 256, "validation": 0},
        "train": {"duration": f"{steps}steps", "batch_size": batch_size, "lr": 1e-3, "optimizer": "adamw"},
        "checkpoint": {"every": every},
        "exports": {},
    }


def until(run: Path, condition: Callable[[dict], object]) -> dict:
    while True:
        with suppress(outlast.InputError):
            if condition(status := outlast.open(run).status()):
                return status
        time.sleep(0.25)


def step_seconds(status: dict) -> float:
    return status["time"]["training"] / status["step"]


def stop(run: Path) -> None:
    open_store(run).write_json("claims/1/stop.json", {"time": time.time()})


def disturbed(settings: dict, run: Path, number: int, period: float, faults: int) -> dict:
    running, chance = in_background(lambda: outlast.run(settings, dir=run, display=outlast.Display())), random.Random(0)
    until(run, lambda status: status["step"])
    began = time.monotonic()
    for index in range(faults):
        time.sleep(max(0, began + period * (index + chance.uniform(0.1, 0.9)) - time.monotonic()))
        status = until(run, lambda s, n=index: len(s["attempts"]) > n and s["attempts"][-1]["pids"])
        os.kill(status["attempts"][-1]["pids"][0], number)
    # Only a step after the last fault brings its cost into the wall time.
    until(run, lambda s: len(s["attempts"]) > faults and s["step"] > s["attempts"][-1]["resumes"])
    time.sleep(max(0, began + period * faults - time.monotonic()))
    stop(run)
    return running.result().status()


def recovery(run: Path, kills: int) -> list[float]:
    running = in_background(lambda: outlast.run(job(64, 2, 2, 10**6, "20steps"), dir=run, display=outlast.Display()))
    seconds = []
    for number in range(1, kills + 1):
        status = until(
            run, lambda s, n=number: len(s["attempts"]) == n and s["step"] > s["attempts"][-1]["resumes"] + 40
        )
        killed = time.time()
        os.kill(status["attempts"][-1]["pids"][0], signal.SIGKILL)
        status = until(run, lambda s, n=number: len(s["attempts"]) > n and s["step"] > s["attempts"][-1]["resumes"])
        started = status["attempts"][-1]["started"]
        seconds.append(min(row["time"] for row in outlast.open(run).metrics() if row["time"] > started) - killed)
    stop(run)
    running.result()
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--batch-size", type=int, default=8, help="windows of 256 tokens; aim at a second a step")
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--period", type=float, default=60, help="seconds for each fault")
    parser.add_argument("--faults", type=int, default=FEWEST_FAULTS, help="in each case")
    options = parser.parse_args()
    if options.faults < FEWEST_FAULTS:
        parser.error(f"What a fault costs depends on its moment. Give --faults {FEWEST_FAULTS} or more.")
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        print(f"From a killed rank to the end of the next step, tiny model: {spread(recovery(folder / 'tiny', 5))} s")
        short_job = job(384, 6, options.batch_size, 15, "1h")
        unsaved = [outlast.run(short_job, dir=folder / "unsaved", display=outlast.Display()).status()]
        facts, size = unsaved[0]["facts"], unsaved[0]["checkpoints"][0]["size"]
        model = f"{facts['parameters'] / 1e6:.1f}M parameters, {facts['precision']}, checkpoints of {size / 1e6:.0f} MB"
        columns = "Faults | Cadence | Goodput | Step, s | Unsaved step, s | Blocked, lost, restarts, s"
        print(f"\n| {model} | {columns} |\n|" + "---|" * 7)
        for name in options.cases:
            number, every = CASES[name]
            endless = job(384, 6, options.batch_size, 10**6, every)
            status = disturbed(endless, folder / name, number, options.period, options.faults)
            unsaved.append(outlast.run(short_job, dir=folder / f"after-{name}", display=outlast.Display()).status())
            spent = status["time"]
            cells = [
                f"A {name} every {options.period:g} s",
                f"{len(status['attempts']) - 1} in {spent['training'] / spent['goodput']:.0f} s",
                every,
                f"{spent['goodput']:.1%}",
                f"{step_seconds(status):.3f}",
                f"{statistics.mean(map(step_seconds, unsaved[-2:])):.3f}",
                ", ".join(f"{spent[key]:.1f}" for key in ("blocked", "lost", "restarts")),
            ]
            print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
