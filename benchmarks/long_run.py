"""A run with a million metric rows and 10,000 commits: is the supervisor's memory level, and `status` still quick?

A real loop reports as fast as it can and saves every 100 steps. It then waits, and the CPU time of the `outlast run`
process, live view included, is measured while there is nothing to do.
"""

import argparse
import json
import subprocess
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil
from measure import OUTLAST, measure, spread

import outlast
from outlast.runs.views.reader import open_reader


def loop(ctx: "outlast.Context") -> None:
    steps = ctx.params["steps"]
    ctx.start(steps)
    for step in range(1, steps + 1):
        metrics = {"loss": 1 / step, "grad_norm": 0.5, "lr": 1e-4, "tokens": 512 * step}
        ctx.report(step, metrics, checkpoint={"step": step} if ctx.checkpoint_due(step, last=step == steps) else None)
    with ctx.waiting():
        while not Path(ctx.params["until"]).exists():
            time.sleep(0.2)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--commits", type=int, default=10_000)
    steps = 100 * parser.parse_args().commits
    with tempfile.TemporaryDirectory() as temporary:
        job, run, done = (Path(temporary) / name for name in ("job.json", "run", "done"))
        params = {"steps": steps, "until": str(done)}
        job.write_text(
            json.dumps(
                {
                    "entrypoint": f"{Path(__file__).absolute()}:loop",
                    "params": params,
                    "checkpoint": {"every": "100steps"},
                }
            )
        )
        command = subprocess.Popen([*OUTLAST, "run", job, "--dir", run], stdout=subprocess.DEVNULL)
        supervisor = psutil.Process(command.pid)
        for share in (0.1, 0.5, 1):
            status = {"checkpoints": []}
            while not status["checkpoints"] or status["checkpoints"][-1]["step"] < share * steps:
                assert command.poll() is None, "the run ended early"
                time.sleep(2)
                with suppress(outlast.InputError):
                    status = outlast.open(run).status()
            seconds = [measure([*OUTLAST, "status", run], interval=0.01).seconds for _ in range(5)]
            memory = supervisor.memory_info().rss / 1e6
            print(f"step {status['step']:,}: supervisor {memory:.1f} MB, status {spread(seconds)} s", flush=True)
        time.sleep(3)
        before = sum(supervisor.cpu_times()[:2])
        time.sleep(20)
        print(f"idle supervisor: {(sum(supervisor.cpu_times()[:2]) - before) / 20:.2%} of a core")
        done.touch()
        command.wait()
        ended = outlast.open(run)
        print(
            f"{sum(1 for _ in ended.metrics()):,} metric rows, {open_reader(ended.path).read_state().commits:,} commits"
        )


if __name__ == "__main__":
    main()
