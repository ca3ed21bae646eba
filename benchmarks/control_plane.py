"""What a checkpoint of 1,024 ranks costs the supervisor to commit, and a rank to find its shards in.

The ranks are simulated: one process writes each one's files and receipt with the ranks' own code. The state has every
tensor of Llama-3.1-8B with AdamW's two moments, each with all its rows and a thousandth of its columns. The commit
runs in a new process that imports what a supervisor does, and its memory is that process's peak resident size.
"Metadata" is all that a rank reads besides tensors' values: the manifest, ranks' parts, and files' headers.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from outlast.runs.journal.entries import CheckpointCommitted
from outlast.storage.store import open_store

TESTS = Path(__file__).parents[1] / "tests"
sys.path.insert(0, str(TESTS))
from support import many_ranks  # noqa: E402
from support.configs import CONFIGS  # noqa: E402

COMMIT = """
import dataclasses, json, sys, time
import outlast.supervisor.loop
sys.path.insert(0, sys.argv[1])
from outlast.storage.store import open_store
from support.committing import commit
began = time.perf_counter()
found = commit(open_store(sys.argv[2]), int(sys.argv[3]))
peak = next(int(line.split()[1]) for line in open("/proc/self/status") if line.startswith("VmHWM"))
print(json.dumps([time.perf_counter() - began, peak * 1024, dataclasses.asdict(found)]))
"""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, default=1024)
    parser.add_argument("--dir", help="a new folder or s3:// URL to write to; by default a temporary folder")
    options = parser.parse_args()
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**CONFIGS["Llama-3.1-8B"]))
    weights = {name: (len(each), *(size // 1024 for size in each.shape[1:])) for name, each in model.named_parameters()}
    shapes = {
        "model": {f"model.{name}": shape for name, shape in weights.items()},
        "optimizer": {f"optimizer.{kind}.{n}": s for kind in ("exp_avg", "exp_avg_sq") for n, s in weights.items()},
    }
    with tempfile.TemporaryDirectory() as scratch:
        store, ranks = open_store(options.dir or scratch), options.ranks
        many_ranks.save(store, ranks, shapes)
        said = subprocess.check_output([sys.executable, "-c", COMMIT, TESTS, store.url, str(ranks)])
        seconds, peak, found = json.loads(said)
        print(f"A commit of {ranks:,} ranks takes {seconds:.2f} s, and the supervisor {peak / 1e6:.0f} MB.")
        for count in (ranks, ranks // 2, ranks * 3 // 4, ranks * 2):
            sample = (0, count // 3, count - 1)
            most = max(many_ranks.load(store, CheckpointCommitted(**found), shapes, rank, count) for rank in sample)
            print(f"Loading it on {count:,} ranks, a rank reads up to {most / 1e6:.2f} MB of metadata.")


if __name__ == "__main__":
    main()
