"""What the benchmarks share: running a command while watching its memory, alternating rounds, and the table.

Memory is the proportional set size (PSS), which shares each page among the processes that map it, so a sum over
processes counts it once. It is sampled, so a peak shorter than the interval can be missed.
"""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import psutil

OUTLAST = [sys.executable, "-m", "outlast"]
Figures = dict[str, float]


def data_folder() -> Path:
    if not os.environ.get("OUTLAST_TEST_DATA"):
        sys.exit("Set OUTLAST_TEST_DATA to the folder of sample data.")
    return Path(os.environ["OUTLAST_TEST_DATA"]).absolute()


@dataclass
class Measured:
    seconds: float = 0
    peak: int = 0
    """The largest sum of PSS over the command and its descendants at one moment, in bytes."""
    peaks: dict[int, int] = field(default_factory=dict)
    """Each process's own largest PSS, by process id."""
    output: str = ""


def measure(
    argv: Sequence[str | Path], env: Mapping[str, str] | None = None, cwd: Path | None = None, interval: float = 0.25
) -> Measured:
    """Runs a command to its end, with `env` added to ours. If it fails, so does the benchmark, with its output."""
    measured, seen = Measured(), set()
    with tempfile.TemporaryFile("w+") as output, tempfile.TemporaryFile("w+") as errors:
        start = time.perf_counter()
        command = subprocess.Popen(argv, env={**os.environ, **(env or {})}, cwd=cwd, stdout=output, stderr=errors)
        root = psutil.Process(command.pid)
        while command.poll() is None:
            with suppress(psutil.Error):
                seen |= {root, *root.children(recursive=True)}
            sizes = {process.pid: pss(process.pid) for process in seen}
            measured.peak = max(measured.peak, sum(sizes.values()))
            measured.peaks |= {pid: max(size, measured.peaks.get(pid, 0)) for pid, size in sizes.items()}
            with suppress(subprocess.TimeoutExpired):
                command.wait(interval)
        measured.seconds = time.perf_counter() - start
        output.seek(0)
        errors.seek(0)
        measured.output = output.read()
        if command.returncode:
            sys.exit(f"{measured.output[-3000:]}{errors.read()[-3000:]}\n{argv} exited with {command.returncode}")
    return measured


def pss(pid: int) -> int:
    """In bytes, and 0 for a process that has ended."""
    with suppress(OSError):
        for line in Path(f"/proc/{pid}/smaps_rollup").read_text().splitlines():
            if line.startswith("Pss:"):
                return int(line.split()[1]) * 1024
    return 0


def alternate(contenders: Mapping[str, Callable[[], Figures]], rounds: int) -> dict[str, list[Figures]]:
    """Each contender once a round, in an order that is reversed every round, so that drift falls on all alike."""
    results: dict[str, list[Figures]] = {name: [] for name in contenders}
    for number in range(rounds):
        for name in list(contenders)[:: -1 if number % 2 else 1]:
            results[name].append(contenders[name]())
            print(f"round {number + 1}, {name}: {in_a_line(results[name][-1])}", file=sys.stderr, flush=True)
    return results


def in_a_line(figures: Figures) -> str:
    return ", ".join(f"{key} {_short(value)}" for key, value in figures.items())


def spread(values: Iterable[float]) -> str:
    """The median and the range."""
    ordered = sorted(values)
    median = _short(statistics.median(ordered))
    return f"{median} ({_short(ordered[0])} to {_short(ordered[-1])})" if len(ordered) > 1 else median


def print_table(title: str, results: Mapping[str, list[Figures]], ours: str = "outlast") -> None:
    """Each contender's figures in Markdown, then the ratio of `ours` to each other one, taken round by round."""
    keys = list(dict.fromkeys(key for rounds in results.values() for key in rounds[0]))
    rows = dict(results)
    for name, rounds in results.items():
        if name != ours and ours in results:
            rows[f"{ours} / {name}"] = [
                {key: mine[key] / theirs[key] for key in mine if theirs.get(key)}
                for mine, theirs in zip(results[ours], rounds, strict=True)
            ]
    print(f"\n| {title} | {' | '.join(keys)} |\n|{'---|' * (len(keys) + 1)}")
    for name, rounds in rows.items():
        cells = [spread(figures[key] for figures in rounds) if key in rounds[0] else "" for key in keys]
        print(f"| {name} | {' | '.join(cells)} |", flush=True)


def _short(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.4g}"
