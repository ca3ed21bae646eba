"""How often the 95% intervals cover the truth, and how often two equal models are called different, in simulations.

    python benchmarks/intervals.py [--trials 2000]

Each figure is a share of seeded trials. In a trial, rows are drawn from a population whose score is known.
"""

import argparse
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent.parent / "tests"))

from support import populations

ROWS = (20, 40, 100, 400)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=2000)
    trials = parser.parse_args().trials
    print("| Covers the truth | " + " | ".join(f"{rows} rows" for rows in ROWS) + " |")
    for name, case in populations.CASES.items():
        print(f"| {name} | " + " | ".join(f"{case.coverage(rows, trials):.1%}" for rows in ROWS) + " |", flush=True)
    print("| Equal models called different |")
    for name, case in populations.EQUAL_MODELS.items():
        print(f"| {name} | " + " | ".join(f"{1 - case.coverage(rows, trials):.1%}" for rows in ROWS) + " |", flush=True)


if __name__ == "__main__":
    main()
