"""How long a save keeps a loop from going on: outlast, and `torch.distributed.checkpoint.async_save` in three ways.

Each contender is a fresh command of one rank with the same threads, which saves 512 MiB in 32 tensors to the local disk
six times, each once the one before is complete. The first save, which allocates, is shown apart from the median of the
rest. "Returns" is the time of the call, "blocked" lasts until the state may change again, and "complete" until the
checkpoint is synced to the disk, which for outlast includes hashing and its commit. "Copy" is one copy of the state
into memory that has been used before.

- as it comes: `async_save` with no options, which allocates for every save.
- reused stager: one `DefaultStager` for all saves, which keeps its buffers.
- background staging: the same with `use_async_staging`. The call returns at once, and a loop must wait for the copy
  before its optimizer's next step, so a spare core can hide it behind the forward and backward passes.

`cache_staged_state_dict` pins its buffers, which needs CUDA. A writer in another process does not change the staging.
"""

import argparse
import json
import sys
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

from measure import OUTLAST, Figures, alternate, measure, print_table
from training_jobs import THREADS

LOOPS = Path(__file__).with_name("saves_loops.py").absolute()
WAYS = ("as it comes", "reused stager", "background staging")


def figures(way: str | None, mebibytes: int) -> Figures:
    with TemporaryDirectory() as folder:
        params = {"folder": folder, "mebibytes": mebibytes, "way": way}
        job = {"entrypoint": f"{LOOPS}:under_outlast", "params": params, "compute": {"ranks": 1}}
        (file := Path(folder, "job.json")).write_text(json.dumps(job))
        ours, theirs = [*OUTLAST, "run", file, "--dir", f"{folder}/run"], [sys.executable, LOOPS, json.dumps(params)]
        measure(theirs if way else ours, THREADS, interval=600)
        return json.loads(Path(folder, "figures.json").read_text())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--mebibytes", type=int, default=512)
    options = parser.parse_args()
    ways = {"outlast": None} | {f"async_save, {way}": way for way in WAYS}
    results = alternate({name: partial(figures, way, options.mebibytes) for name, way in ways.items()}, options.rounds)
    print_table(f"{options.mebibytes} MiB, {THREADS['OMP_NUM_THREADS']} threads", results)


if __name__ == "__main__":
    main()
