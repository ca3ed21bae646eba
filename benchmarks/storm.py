"""The faults that chaos.py draws, and the user who repeats the command after them."""

import os
import random
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil
from measure import OUTLAST
from support import faults, s3

import outlast
from outlast.storage.store import open_store

HERE = Path(__file__).parent
ODDS = {
    "kill a rank": 20,
    "signal a rank": 12,
    "kill a worker": 10,
    "kill the supervisor": 4,
    "signal the supervisor": 4,
    "pause a process": 10,
    "storage errors": 10,
    "flip a byte": 8,
    "exit with 0": 6,
    "damage the cache": 8,
    "edit an eval's file": 2,
    "cut the power": 2,
    "cut the journal": 2,
    "fill the disk": 1,
    "slow a save": 1,
}
NOTICES = (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1)
HANG_SECONDS = 5


class Storm:
    def __init__(self, folder: Path, url: str, seed: int, proxy: s3.Proxy | None) -> None:
        self.folder, self.url, self.proxy, self.chance = folder, url, proxy, random.Random(seed)
        self.board = faults.Switchboard(folder / "faults.json")
        self.everyone: set[psutil.Process] = set()
        self.flipped: set[str] = set()
        self.wrongs: list[str] = []
        self.refusals = 0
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
                self.disturb({"action": self.chance.choice(["error", "full"])}, self.chance.uniform(0.2, 2))
            case ["flip", _]:
                return bool(ranks) and self.flip(ranks)
            case _ if not ranks or status["step"] <= attempt["resumes"]:
                return False
            case ["exit", _]:
                os.kill(self.chance.choice(ranks), signal.SIGURG)
            case ["fill", _]:
                self.disturb({"action": "full", "op": "write|create"}, 3 * HANG_SECONDS)
            case ["slow", _]:
                self.disturb({"action": "hold", "who": "rank-0", "op": "write", "path": "model-0"}, 3 * HANG_SECONDS)
            case ["damage", _]:
                self.damage_cache()
            case ["edit", _]:
                self.edit_eval_file(len(status["evals"]))
            case ["cut", "the power"]:
                self.cut_power(attempt["number"])
            case ["cut", "the journal"]:
                self.cut_journal()
        return True

    def disturb(self, rule: dict, seconds: float) -> None:
        """On S3 each of these is an outage."""
        self.proxy.down.set() if self.proxy else self.board.set(rule)
        time.sleep(seconds)
        self.proxy.down.clear() if self.proxy else self.board.set()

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

    def damage_cache(self) -> None:
        path = self.chance.choice(sorted((self.folder / "cache/tokens").glob("*-sealed/*")))
        size = path.stat().st_size
        match self.chance.choice(["cut", "zero", "delete"]):
            case "cut":
                os.truncate(path, size // 2)
            case "zero":
                with path.open("r+b") as file:
                    file.write(bytes(size))
            case "delete":
                path.unlink()

    def edit_eval_file(self, scores: int) -> None:
        """For as long as it takes both evals to run."""
        path, deadline = self.folder / "eval.jsonl", time.monotonic() + 20
        original = path.read_text()
        path.write_text(original.replace("+ 1", "- 1"))
        try:
            while len(outlast.open(self.url).status()["evals"]) < scores + 4 and time.monotonic() < deadline:
                time.sleep(0.1)
        finally:
            path.write_text(original)

    def kill_everything(self) -> None:
        processes = [psutil.Process(self.supervisor.pid), *psutil.Process(self.supervisor.pid).children(recursive=True)]
        for number in (signal.SIGSTOP, signal.SIGKILL):
            for process in processes:
                with suppress(psutil.Error):
                    process.send_signal(number)
        self.supervisor.wait()
        time.sleep(0.3)  # for a request that the server had already taken

    def cut_power(self, attempt: int) -> None:
        """What was never synced is lost. The time of the steps whose metrics were stored must still count."""
        self.kill_everything()
        run, store = outlast.open(self.url), open_store(self.url)
        started = run.status()["attempts"][-1]["started"]
        times = [row["time"] for row in run.metrics() if row["time"] > started]
        store.write(f"attempts/{attempt}/progress.json", b"")
        store.delete(f"attempts/{attempt}/logs")
        before = run.status()["used_seconds"]
        self.begin()
        while self.supervisor.poll() is None and len((status := run.status())["attempts"]) <= attempt:
            time.sleep(0.1)
        if times and status["used_seconds"] < before + times[-1] - times[0] - 0.01:
            self.wrongs.append(f"the power cut in attempt {attempt} took time off the budget's count")

    def cut_journal(self) -> None:
        self.kill_everything()
        store = open_store(self.url)
        names = [name for name in store.names("journal") if name[0].isdigit()][-self.chance.randint(1, 3) :]
        entries = {f"journal/{name}": store.read(f"journal/{name}") for name in names}
        for path in entries:
            store.delete(path)
        self.begin()
        while (
            self.supervisor.poll() is None and outlast.open(self.url).status()["supervisor_pid"] != self.supervisor.pid
        ):
            time.sleep(0.1)
        if self.supervisor.poll() and f"{names[0]} is missing" in (self.folder / "output.txt").read_text()[-2000:]:
            self.refusals += 1
            for path, data in entries.items():
                store.write(path, data)
            self.begin()
