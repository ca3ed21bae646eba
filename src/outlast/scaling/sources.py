"""The runs to fit. What is left out is told in `notes`."""

from collections import defaultdict
from collections.abc import Iterable, Mapping

import numpy as np

from outlast.errors import InputError
from outlast.runs.views.comparison import Entrant, eval_bases
from outlast.runs.views.reader import Run, journal_of
from outlast.scaling.law import Runs
from outlast.storage.records import Json
from outlast.storage.store import open_to_read

MOST_RUNS = 5000
Row = tuple[float, float, float, float]


def best_of(rows: Iterable[Row]) -> Runs:
    """Of several with one size and length, as in a sweep over rates, the best."""
    best: dict[tuple[float, float], Row] = {}
    for count, row in enumerate(rows, 1):
        if count > MOST_RUNS:
            raise InputError(f"The limit is {MOST_RUNS:,} runs. Give each run's last loss, and not its curve.")
        best[row[:2]] = min(best.get(row[:2], row), row, key=lambda each: each[3])
    return Runs(*np.array(sorted(best.values()), float).reshape(-1, 4).T)


def in_folders(locations: Mapping[str, str], notes: list[str]) -> list[Row]:
    """Losses compare only on the same tokens and under the same objective, so those of the commonest such kind."""
    kinds: dict[str, dict[str, Row]] = defaultdict(dict)
    for name, location in locations.items():
        run = Run(open_to_read(location))
        status = run.status()
        last = (each for each in status["evals"] if each["name"] == "val" and each["step"] == status["step"])
        result: Json = next((each for each in last if each["state"] == "completed"), {})
        loss = result.get("metrics", {}).get("loss")
        facts, tokens = status["facts"], status["latest"].get("tokens")
        if status["state"] == "completed" and loss and tokens and "flops_per_token" in facts:
            # The work key holds the eval's settings too, and no path, which may differ between equal files.
            entrant = Entrant(status, journal_of(run).state.keys, {"val": {"type": "loss"}})
            kind = repr(eval_bases(entrant, result, "loss"))
            kinds[kind][name] = facts["parameters"], tokens, tokens * facts["flops_per_token"], loss
        else:
            notes.append(f"{name} is left out: it has not completed with a val/loss.")
    chosen, *others = sorted(kinds.values(), key=len, reverse=True) or [{}]
    cause = "its val/loss is of other rows, or has another tokenizer or objective"
    notes += [f"{name} is left out: {cause}." for each in others for name in each]
    return list(chosen.values())
