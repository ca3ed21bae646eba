"""A run under a seeded storm of faults, on disk and on S3, against an undisturbed one.

The job is the built-in loop on a tiny model with dropout, shuffling and packing, validated every 100 steps. Faults
come at random moments, set-up included: kills of ranks, workers and the supervisor, stop signals, pauses, storage
errors, and a flipped byte in the newest checkpoint. The seed fixes their kinds and gaps; where they land also depends
on the machine. Exits 1 unless weights, metrics and evals match bit for bit and no process is left.
"""

import argparse
import json
import os
import random
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from contextlib import ExitStack, suppress
from pathlib import Path

import psutil
from measure import OUTLAST, data_folder

import outlast
from outlast.runs.store import open_store

HERE = Path(__file__).parent
sys.path.insert(0, str(HERE.parent / "tests"))
from support import faults, s3  # noqa: E402

ODDS = {
    "kill a rank": 24,
    "signal a rank": 16,
    "kill a worker": 12,
    "kill the supervisor": 6,
    "signal the supervisor": 4,
    "pause a process": 14,
    "storage errors": 14,
    "flip a byte": 10,
}
NOTICES = (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1)


def job(steps: int, ranks: int) -> dict:
    width = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2, "num_key_value_heads": 2}
    return {
        "model": {"architecture": {"model_type": "llama", "num_hidden_layers": 2, "attention_dropout": 0.1, **width}},
        "data": {"train": str(data_folder() / "finetune/alpaca_instruction_data.json"), "seq_len": 192},
        "train": {"duration": f"{steps}steps", "batch_size": 4, "lr": 3e-3},
        "checkpoint": {"every": "10steps", "keep_last": 4},
        "evals": {"val": {"every": "100steps"}},
        "compute": {"ranks": ranks, "threads": 1, "max_failures": 1000},
    }


class Storm:
    def __init__(self, folder: Path, url: str, seed: int, proxy: s3.Proxy | None) -> None:
        self.folder, self.url, self.proxy, self.chance = folder, url, proxy, random.Random(seed)
        self.board = faults.Switchboard(folder / "faults.json")
        self.everyone: set[psutil.Process] = set()
        self.flipped: set[str] = set()
        self.begin()

    def begin(self) -> None:
        environment = {
            faults.VARIABLE: str(self.board.path),
            "PYTHONPATH": os.pathsep.join([str(HERE / "chaos_site"), *sys.path]),
        }
        environment |= {"AWS_ENDPOINT_URL": self.proxy.url} if self.proxy else {}
        with (self.folder / "output.txt").open("a") as output:
            command = [*OUTLAST, "run", self.folder / "job.json", "--dir", self.url]
            self.supervisor = subprocess.Popen(command, env=os.environ | environment, stdout=output, stderr=output)

    def is_over(self) -> bool:
        """Repeats the command where a user would."""
        with suppress(psutil.Error):
            self.everyone |= set(psutil.Process(self.supervisor.pid).children(recursive=True))
        if self.supervisor.poll() in (75, -signal.SIGKILL, *(-number for number in NOTICES)):
            self.begin()
        if self.supervisor.poll():
            sys.exit((self.folder / "output.txt").read_text()[-3000:])
        return self.supervisor.poll() == 0

    def strike(self, kind: str) -> bool:
        """False while there is nothing for this fault to hit."""
        status = outlast.open(self.url).status()
        if status["supervisor_pid"] != self.supervisor.pid or not status["attempts"]:
            return False
        attempt = status["attempts"][-1]
        ranks = attempt["pids"] if attempt["outcome"] == "running" else []
        template = psutil.Process(self.supervisor.pid).children()[0]
        workers = [child.pid for child in template.children() if child.pid not in attempt["pids"]]
        match kind.split(" ", 1):
            case ["kill" | "signal" as verb, whom]:
                pids = {"a rank": ranks, "a worker": workers if ranks else [], "the supervisor": [self.supervisor.pid]}
                if not pids[whom]:
                    return False
                os.kill(
                    self.chance.choice(pids[whom]), signal.SIGKILL if verb == "kill" else self.chance.choice(NOTICES)
                )
                if whom == "the supervisor":
                    self.supervisor.wait()
            case ["pause", _]:
                os.kill(pid := self.chance.choice([self.supervisor.pid, *ranks, *workers]), signal.SIGSTOP)
                time.sleep(self.chance.uniform(0.2, 2))
                with suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGCONT)
            case ["storage", _]:
                self.proxy.down.set() if self.proxy else self.board.set(
                    {"action": self.chance.choice(["error", "full"])}
                )
                time.sleep(self.chance.uniform(0.2, 2))
                self.proxy.down.clear() if self.proxy else self.board.set()
            case ["flip", _]:
                return bool(ranks) and self.flip(ranks)
        return True

    def flip(self, ranks: list[int]) -> bool:
        """Damages the checkpoint that a restart will want, and causes that restart."""
        for pid in ranks:
            os.kill(pid, signal.SIGSTOP)
        time.sleep(0.7)  # for a save that was already written to commit
        status, store = outlast.open(self.url).status(), open_store(self.url)
        intact = [checkpoint for checkpoint in status["checkpoints"] if checkpoint["path"] not in self.flipped]
        if possible := len(intact) >= 3 and intact[-1] == status["checkpoints"][-1]:
            self.flipped.add(intact[-1]["path"])
            folder = intact[-1]["path"].removeprefix(f"{store.url}/")
            path = f"{folder}/{self.chance.choice(store.names(folder))}"
            data = bytearray(store.read(path))
            data[self.chance.randrange(len(data))] ^= 1 << self.chance.randrange(8)
            store.write(path, bytes(data))
        for pid in ranks:
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL if possible else signal.SIGCONT)
        return possible


def outcome(url: str) -> dict:
    run = outlast.open(url)
    status = run.status()
    state = run.checkpoint().load(keys=["model"])["model"]
    return {
        "weights": {name: tensor.numpy().tobytes() for name, tensor in state.items()},
        "steps": [{name: value for name, value in row.items() if name != "time"} for row in run.metrics()],
        "evals": [(result["step"], result["state"], result["metrics"]) for result in status["evals"]],
        "exports": [(export["step"], export["metrics"]) for export in status["exports"]],
    }


def weather(storm: Storm, count: int, expected: dict) -> bool:
    began, struck = time.monotonic(), Counter[str]()
    plan = [
        (kind, storm.chance.uniform(0, 1.5)) for kind in storm.chance.choices(list(ODDS), list(ODDS.values()), k=count)
    ]
    for number, (kind, gap) in enumerate(plan):
        # Where steps are quick, gaps are cut short so that the faults fit in the run.
        with suppress(outlast.OutlastError):
            is_behind = outlast.open(storm.url).status()["step"] > 0.7 * len(expected["steps"]) * number / count
            time.sleep(0 if is_behind else gap)
        while not storm.is_over():
            with suppress(outlast.OutlastError, psutil.Error, ProcessLookupError, IndexError):
                if storm.strike(kind):
                    struck[kind] += 1
                    break
            time.sleep(0.1)
    while not storm.is_over():
        time.sleep(0.2)
    left = [process for process in psutil.wait_procs(storm.everyone, timeout=5)[1] if process.status() != "zombie"]
    found, status = outcome(storm.url), outlast.open(storm.url).status()
    same = {name: found[name] == expected[name] for name in expected}
    print(
        f"\n{'S3' if storm.proxy else 'disk'}: {struck.total()} of {count} faults in {time.monotonic() - began:.0f} s"
    )
    print(f"  {dict(struck)}")
    print(f"  {len(status['attempts'])} attempts, {len(status['damaged'])} set aside, {len(left)} processes left")
    print(
        f"  {len(found['steps'])} steps and {len(found['evals'])} evals; equal to the undisturbed run: {same}",
        flush=True,
    )
    return all(same.values()) and not left and struck.total() == count


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--faults", type=int, default=100)
    parser.add_argument("--steps", type=int, default=3000, help="enough that the run outlasts the faults")
    parser.add_argument("--ranks", type=int, default=1)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--stores", nargs="+", choices=["disk", "s3"], default=["disk", "s3"])
    parser.add_argument("--keep", type=Path, help="an empty folder to work in, which is left for inspection")
    options, passed = parser.parse_args(), True
    with ExitStack() as stack:
        folder = options.keep or Path(stack.enter_context(tempfile.TemporaryDirectory()))
        (folder / "job.json").write_text(json.dumps(job(options.steps, options.ranks)))
        expected = outcome(outlast.run(folder / "job.json", ["checkpoint.every=1h"], dir=folder / "calm").path)
        for store in options.stores:
            url, proxy = str(folder / "stormy"), None
            if store == "s3":
                (folder / "s3").mkdir()
                port = stack.enter_context(s3.seaweedfs(folder / "s3"))
                os.environ.update(
                    s3.KEYS, AWS_ENDPOINT_URL=f"http://127.0.0.1:{port}", AWS_EC2_METADATA_DISABLED="true"
                )
                url, proxy = "s3://runs/stormy", s3.Proxy(port)
            storm = Storm(folder, url, options.seed, proxy)
            stack.callback(lambda storm=storm: storm.supervisor.kill())
            passed &= weather(storm, options.faults, expected)
    sys.exit(not passed)


if __name__ == "__main__":
    main()
