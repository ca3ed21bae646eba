"""How preparing text grows with its size, and how soon a second run starts.

The text is the paragraphs of tinyshakespeare.txt, shuffled again and again into one .txt file of each size. In every
round, each size is prepared by a new process into an empty cache. "prepare s" is the time of `load_data` alone, without
imports; "peak MB" is the whole process's PSS. Then `outlast run` trains a tiny model for one step from that cache, and
"second start s" is the time from starting the command to the end of its first step, imports included.

    .venv/bin/python benchmarks/data.py                    # 100 MB and 1 GB with the bytes tokenizer
    .venv/bin/python benchmarks/data.py --tokenizer HuggingFaceTB/SmolLM2-135M-Instruct --megabytes 10 100
"""

import argparse
import json
import random
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

from measure import OUTLAST, Figures, alternate, data_folder, measure, print_table


def write_text(path: Path, size: int) -> None:
    paragraphs = (data_folder() / "text/tinyshakespeare.txt").read_text().split("\n\n")
    shuffler = random.Random(0)
    with path.open("w") as file:
        while (left := size - file.tell()) > 0:
            shuffler.shuffle(paragraphs)
            file.write(("\n\n".join(paragraphs) + "\n\n")[:left])


def prepare(job_file: str) -> None:
    from outlast.data.sampling.training_data import load_data
    from outlast.job.loader import read_job
    from outlast.job.resolved import ModelJob
    from outlast.models.chat.tokenizer import load_tokenizer

    job = ModelJob.of(read_job(job_file))
    tokenizer = load_tokenizer(job.model_spec)
    start = time.perf_counter()
    load_data(job.data_spec(pairs=False), tokenizer)
    print(time.perf_counter() - start)


def one_round(text: Path, tokenizer: str) -> Figures:
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
    job = {
        "model": {"architecture": {"model_type": "llama", **sizes}, "tokenizer": tokenizer},
        "data": {"train": str(text), "seq_len": 128, "validation": 0},
        "train": {"duration": "1steps", "batch_size": 2},
        "exports": {},
    }
    with tempfile.TemporaryDirectory(dir=text.parent) as scratch:
        job_file, run, env = Path(scratch, "job.json"), Path(scratch, "run"), {"OUTLAST_CACHE": f"{scratch}/cache"}
        job_file.write_text(json.dumps(job))
        first = measure([sys.executable, __file__, "--prepare", job_file], env)
        started = time.time()
        measure([*OUTLAST, "run", job_file, "--dir", run], env)
        step = json.loads(measure([*OUTLAST, "metrics", run, "--json"], env).output)
    return {"prepare s": float(first.output), "peak MB": first.peak / 1e6, "second start s": step["time"] - started}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--megabytes", type=int, nargs=2, default=[100, 1000], metavar=("SMALL", "LARGE"))
    parser.add_argument("--tokenizer", default="bytes")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--prepare", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.prepare:
        return prepare(options.prepare)
    with tempfile.TemporaryDirectory() as folder:
        contenders = {}
        for megabytes in options.megabytes:
            write_text(text := Path(folder, f"{megabytes}.txt"), megabytes * 10**6)
            contenders[f"{megabytes} MB"] = partial(one_round, text, options.tokenizer)
        results = alternate(contenders, options.rounds)
    print_table(f"Preparing text with {options.tokenizer}", results, ours=f"{options.megabytes[1]} MB")


if __name__ == "__main__":
    main()
