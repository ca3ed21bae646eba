"""Goodput under preemptions and kills, and the time from a killed rank to the next step.

Goodput is the time of the steps that were kept, over the wall time from the first step to the last, as
`outlast status` reports it. The job pretrains a Qwen3 at about a second a step. Each case runs for a whole number of
periods with one fault at a seeded moment in each. The mean step time stands beside that of a run that saves only at
its end, so that what background writing costs is not hidden.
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
from outlast.supervisor.background import in_background

# The signal, the seconds between two, how many, and the cadence.
CASES = {
    "a notice every 5 minutes": (signal.SIGTERM, 300, 1, "60s"),
    "a notice every minute": (signal.SIGTERM, 60, 2, "60s"),
    "a kill every minute": (signal.SIGKILL, 60, 3, "5s"),
}


def job(width: int, layers: int, batch_size: int, steps: int, every: str) -> dict:
    heads = {"num_attention_heads": width // 64, "num_key_value_heads": width // 64, "head_dim": 64}
    sizes = {"hidden_size": width, "intermediate_size": 3 * width, "num_hidden_layers": layers}
    return {
        "model": {"architecture": {"model_type": "qwen3", **sizes, **heads}},
        "data": {"train": str(data_folder() / "text/tinyshakespeare.txt"), "seq_len": 256, "validation": 0},
        "train": {"duration": f"{steps}steps", "batch_size": batch_size, "lr": 1e-3},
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


def disturbed(settings: dict, run: Path, number: int, moments: list[float]) -> dict:
    running = in_background(lambda: outlast.run(settings, dir=run))
    until(run, lambda status: status["step"])
    began = time.monotonic()
    for moment in moments:
        time.sleep(max(0, began + moment - time.monotonic()))
        os.kill(until(run, lambda status: status["attempts"][-1]["pids"])["attempts"][-1]["pids"][0], number)
    return running.result().status()


def recovery(run: Path, kills: int) -> list[float]:
    running, seconds = in_background(lambda: outlast.run(job(64, 2, 2, 10**6, "20steps"), dir=run)), []
    for number in range(1, kills + 1):
        status = until(
            run, lambda s, n=number: len(s["attempts"]) == n and s["step"] > s["attempts"][-1]["resumes"] + 40
        )
        killed = time.time()
        os.kill(status["attempts"][-1]["pids"][0], signal.SIGKILL)
        status = until(run, lambda s, n=number: len(s["attempts"]) > n and s["step"] > s["attempts"][-1]["resumes"])
        started = status["attempts"][-1]["started"]
        seconds.append(min(row["time"] for row in outlast.open(run).metrics() if row["time"] > started) - killed)
    outlast.open(run)._store.write_json("claims/1/stop.json", {"time": time.time()})
    running.result()
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--batch-size", type=int, default=8, help="windows of 256 tokens; aim at a second a step")
    parser.add_argument("--cases", type=int, nargs="*", default=[0, 1, 2], help=f"indices into {list(CASES)}")
    options, chance = parser.parse_args(), random.Random(0)
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        print(f"From a killed rank to the end of the next step, tiny model: {spread(recovery(folder / 'tiny', 5))} s")
        unsaved = [outlast.run(job(384, 6, options.batch_size, 20, "1h"), dir=folder / "unsaved").status()]
        facts, size = unsaved[0]["facts"], unsaved[0]["checkpoints"][0]["size"]
        print(f"{facts['parameters']:,} parameters, {facts['precision']}, checkpoints of {size / 1e6:.0f} MB")
        print(
            "\n| Faults | Cadence | Goodput | Step, s | Unsaved step, s | Blocked, lost, restarts, s |\n|" + "---|" * 6
        )
        for index in options.cases:
            name, (number, period, count, every) = list(CASES.items())[index]
            steps = round(0.97 * period * count / step_seconds(unsaved[-1]))
            moments = [period * (n + chance.uniform(0.3, 0.6)) for n in range(count)]
            status = disturbed(job(384, 6, options.batch_size, steps, every), folder / str(index), number, moments)
            unsaved.append(
                outlast.run(job(384, 6, options.batch_size, 15, "1h"), dir=folder / f"after-{index}").status()
            )
            spent, around = status["time"], statistics.mean(map(step_seconds, unsaved[-2:]))
            wall = spent["training"] / spent["goodput"]
            costs = ", ".join(f"{spent[key]:.1f}" for key in ("blocked", "lost", "restarts"))
            faults = f"{name} ({len(status['attempts']) - 1} in {wall:.0f} s)"
            print(
                f"| {faults} | {every} | {spent['goodput']:.1%} | {step_seconds(status):.3f} | {around:.3f} | {costs}",
                "|",
                flush=True,
            )


if __name__ == "__main__":
    main()
