"""How often the 95% intervals cover the truth, and how often two equal models are called different, in simulations.

    python benchmarks/intervals.py [--trials 4000]

Each figure is a share of seeded trials. In a trial, rows are drawn from a population whose score is known.
"""

import argparse
import sys
from pathlib import Path

import numpy as np

sys.path.insert(0, str(Path(__file__).parent.parent / "tests"))

from support import populations

ROWS = (20, 40, 100, 400)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=4000)
    trials = parser.parse_args().trials
    print("| Covers the truth | " + " | ".join(f"{rows} rows" for rows in ROWS) + " |")
    for least, most in ((0.5, 0.9), (0.9, 0.995)):
        found = [populations.share_coverage(rows, np.linspace(least, most, 200)) for rows in ROWS]
        cells = " | ".join(f"{coverage.mean():.1%} (worst {coverage.min():.1%})" for coverage in found)
        print(f"| Accuracy, {least:.0%} to {most:.1%} | {cells} |")
    for name, case in populations.CASES.items():
        print(f"| {name} | " + " | ".join(f"{case.coverage(rows, trials):.1%}" for rows in ROWS) + " |", flush=True)
    print("| Equal models called different |")
    for name, case in populations.EQUAL_MODELS.items():
        print(f"| {name} | " + " | ".join(f"{1 - case.coverage(rows, trials):.1%}" for rows in ROWS) + " |", flush=True)


if __name__ == "__main__":
    main()
