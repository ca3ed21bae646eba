"""How long `outlast serve` takes to answer for a run's status, with 10,000 finished runs and 100 clients polling.

One small job is really run through the server. Its journal is then hard-linked into a folder for each of the other
runs, which are shared among 100 users. Each client has a key and a connection of its own, and asks once a second:

- `one run each`: for the same run, as `Client.wait` does;
- `any run`: for a random one of its user's runs, so that the server nearly always reads a journal from its start;
- `no pause`: for the same run, again as soon as it has an answer. This finds the most that the server can do.

A request's time counts from when it was due, so a server that falls behind cannot hide it. Every reply is checked. The
clients share the machine with the server. For PostgreSQL, set OUTLAST_DATABASE_URL to an empty database.
"""

import argparse
import asyncio
import json
import os
import random
import re
import statistics
import subprocess
import tempfile
import time
from functools import partial
from pathlib import Path

import psutil
from measure import OUTLAST, Figures, alternate, print_table

from outlast import Client
from outlast.server.queue import accounts
from outlast.server.queue.database import open_database, runs

ARCHITECTURE = {"model_type": "llama", "hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2}


def fill(folder: Path, url: str, clients: int, count: int) -> dict[str, list[str]]:
    """Each user's run ids, by key."""
    engine = open_database(folder / "lab", os.environ.get("OUTLAST_DATABASE_URL"))
    keys = {f"user{number}": accounts.add_user(engine, f"user{number}", "100h") for number in range(clients)}
    (folder / "rows.jsonl").write_text("".join(json.dumps({"text": f"row {n}. " * 20}) + "\n" for n in range(200)))
    job = {
        "model": {"architecture": ARCHITECTURE | {"num_attention_heads": 4}},
        "data": {"train": folder / "rows.jsonl", "seq_len": 32},
        "train": {"duration": "20steps", "batch_size": 4},
        "budget": {"time": "10min"},
    }
    status = Client(url, keys["user0"]).submit(job).wait()
    assert status["state"] == "completed", status["message"]
    entries = list(Path(status["path"], "journal").iterdir())
    owned: dict[str, list[str]] = {key: [] for key in keys.values()}
    with engine.begin() as connection:
        real, users, rows = connection.execute(runs.select()).one()._asdict(), accounts.all_users(engine), []
        for number in range(count):
            user, run = users[number % clients], f"r-{number:016x}"
            (journal := folder / "lab/runs" / run / "journal").mkdir(parents=True)
            for entry in entries:
                os.link(entry, journal / entry.name)
            rows.append(real | {"id": run, "user_id": user.id})
            owned[keys[user.name]].append(run)
        connection.execute(runs.insert(), rows)
    print(f"{count:,} runs of {len(entries)} journal entries each, on {engine.name}")
    return owned


async def poll(port: int, key: str, choices: list[str], pause: float, end: float) -> list[float]:
    await asyncio.sleep(random.uniform(0, pause))
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    due, seconds = time.perf_counter(), []
    while due < end:
        await asyncio.sleep(due - time.perf_counter())
        run = random.choice(choices)
        writer.write(f"GET /api/runs/{run} HTTP/1.1\r\nHost: localhost\r\nAuthorization: Bearer {key}\r\n\r\n".encode())
        head = await reader.readuntil(b"\r\n\r\n")
        body = await reader.readexactly(int(re.search(rb"content-length: (\d+)", head)[1]))
        seconds.append(time.perf_counter() - due)
        status = json.loads(body)
        assert (status.get("run"), status.get("step")) == (run, 20), body
        due = due + pause if pause else time.perf_counter()
    writer.close()
    return seconds


def load(server: psutil.Process, port: int, owned: dict[str, list[str]], pause: float, length: float) -> Figures:
    async def everybody() -> list[list[float]]:
        end = time.perf_counter() + length
        return await asyncio.gather(*(poll(port, key, own, pause, end) for key, own in owned.items()))

    before, began = sum(server.cpu_times()[:2]), time.perf_counter()
    times = [1000 * seconds for client in asyncio.run(everybody()) for seconds in client]
    return {
        "median ms": statistics.median(times),
        "99% ms": statistics.quantiles(times, n=100, method="inclusive")[98],
        "slowest ms": max(times),
        "requests/s": len(times) / (time.perf_counter() - began),
        "server CPU ms a request": 1000 * (sum(server.cpu_times()[:2]) - before) / len(times),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    for name, default in {"runs": 10_000, "clients": 100, "seconds": 12, "rounds": 3}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    options = parser.parse_args()
    random.seed(0)
    with tempfile.TemporaryDirectory() as folder:
        command = [*OUTLAST, "serve", "--dir", f"{folder}/lab", "--port", "0"]
        server = psutil.Popen(command, stdout=subprocess.PIPE, text=True)
        try:
            url, port = re.search(r"(http://\S+:(\d+))", server.stdout.readline()).groups()
            owned = fill(Path(folder), url, options.clients, options.runs)
            first = {key: own[:1] for key, own in owned.items()}
            cases = {"one run each": (first, 1), "any run": (owned, 1), "no pause": (first, 0)}
            loads = {name: partial(load, server, int(port), *case, options.seconds) for name, case in cases.items()}
            print_table(f"{options.clients} clients", alternate(loads, options.rounds))
        finally:
            server.kill()
            server.wait()


if __name__ == "__main__":
    main()
