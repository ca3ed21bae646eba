"""Small labelled tables, and quick jobs that learn them."""

import csv
import random

from support.models import TINY

TOPICS = {"fruit": ["apple", "pear", "plum", "lime"], "tool": ["saw", "drill", "wrench"], "dog": ["pug", "husky"]}


def tickets(count, seed=0):
    """Rows of distinct texts, each with two words of its label's topic."""
    generator = random.Random(seed)
    labels = generator.choices(list(TOPICS), k=count)
    return [(f"{' '.join(generator.choices(TOPICS[label], k=2))} {seed}-{n}", label) for n, label in enumerate(labels)]


def write_tickets(path, rows, header=("text", "label")):
    with path.open("w", newline="") as file:
        csv.writer(file).writerows([header, *rows])
    return path


def labelling_job(file, steps, header=("text", "label"), **data):
    return {
        "name": file.stem,
        "model": {"architecture": {"model_type": "qwen3", **TINY}},
        "data": {"train": file, "columns": {"prompt": header[0], "completion": header[1]}, "seq_len": 128}
        | {"validation": 0.3, **data},
        "train": {"duration": f"{steps}steps", "batch_size": 8, "lr": 0.01, "precision": "fp32"},
        "evals": {"val": {}, "answers": {"type": "generate", "match": "label", "max_new_tokens": 7}},
        "exports": {},
    }
