"""A whole fine-tuning job on the CPU, from the command to the export: outlast against a TRL script that does the same.

Both tokenize GSM8K rows, train LoRA on SmolLM2-135M-Instruct for 100 steps, validate on 40 rows and save a checkpoint
at each quarter, and write the merged model. outlast also loads its export again and scores it. The model is already
downloaded, and outlast's kernels are already built. A step has 2 rows, so that a round takes minutes; `--batch-size 8`
is the workload of training.py. TRL's loss also counts the line break after the stop token. TRL runs with the settings
under which a search finds its steps fastest, and the time that it spends compiling is taken off.

With `--kernels`, outlast's default path runs against `train.kernels=plain` instead, for 200 steps of one row, and the
figure to read is the ratio of their last validation losses.
"""

import tempfile
from functools import partial
from pathlib import Path

import training
from measure import Figures, alternate, print_table
from training_jobs import arguments, fine_tuning, prepare, run
from tuning import PeerSettings, add_arguments, batches, search


def figures(contender: str, job: dict, tuning: PeerSettings | None = None) -> Figures:
    measured, lines, status = run(contender, job, tuning)
    if status:
        loss = next(e["metrics"]["loss"] for e in status["evals"] if e["step"] == status["step"])
    else:
        loss = [line["validation_loss"] for line in lines if "validation_loss" in line][-1]
        measured.seconds -= lines[-1]["compiling"]
    return {"seconds": measured.seconds, "all, GB": measured.peak / 1e9, "validation loss": loss}


def main() -> None:
    parser = arguments(__doc__)
    parser.add_argument("--kernels", action="store_true", help="compare the default path with the plain one")
    parser.add_argument("--steps", type=int)
    parser.add_argument("--batch-size", type=int)
    parser.add_argument("--held-out", type=int, default=40, help="validation rows")
    parser.add_argument("--rounds", type=int, default=1)
    add_arguments(parser, "trl")
    options = parser.parse_args()
    steps, batch_size = (200, 1) if options.kernels else (100, 2)
    steps, batch_size = options.steps or steps, options.batch_size or batch_size
    precision = prepare(options.precision)
    with tempfile.TemporaryDirectory() as scratch:
        job = fine_tuning(Path(scratch), precision, steps, batch_size, options.held_out)
        if options.kernels:
            job |= {"evals": {"val": {"every": "100%"}}, "exports": {}}
            peer = {"plain path": lambda: figures("outlast", job | {"train": job["train"] | {"kernels": "plain"}})}
        else:
            short_job = fine_tuning(Path(scratch), precision, 1 + options.trial_steps, batch_size)
            trial = partial(training.figures, "trl", short_job, 1)
            peer = {"TRL": partial(figures, "trl", job, search("trl", trial, batches(batch_size, True), options.trl))}
        results = alternate({"outlast": lambda: figures("outlast", job)} | peer, options.rounds)
    print_table(f"{steps} steps of {batch_size}, {precision}", results)


if __name__ == "__main__":
    main()
