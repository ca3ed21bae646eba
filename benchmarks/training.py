"""Tokens a second and peak memory: outlast, TRL's SFTTrainer and a plain transformers loop, in turn.

Two workloads: LoRA fine-tuning of SmolLM2-135M-Instruct on 8 GSM8K rows a step, and pretraining a 51M Qwen3 on 4 x 512
tokens a step. Each contender is a fresh command with the same rows, precision and threads, and fp32 trained weights.
The peers run at their fastest settings: no activation checkpointing, fused AdamW, and no padding.

Tokens include prompts, and are counted over the steps after the first. "Trainer" is the peak PSS of the process that
trains, and "all" that of every process of the command together, from start to end. A last run of outlast adds
validation beside training and an export, and is compared with TRL's memory without them.

With `--gpu` the peers pad a step's rows into one batch, the first half of the steps is left to compiling, and the
trainer's memory is what torch allocated on the GPU.
"""

import statistics
import tempfile
from functools import partial
from pathlib import Path

from measure import Figures, alternate, print_table
from training_jobs import THREADS, arguments, fine_tuning, prepare, pretraining, run

CONTENDERS = {"outlast": "outlast", "TRL": "trl", "plain loop": "loop"}


def figures(contender: str, job: dict, gpu: bool = False) -> Figures:
    measured, lines, status = run(contender, job, gpu)
    steps = [line for line in lines if "tokens" in line]
    first, last = steps[len(steps) // 2 if gpu else 0], steps[-1]
    trainer = measured.peaks[status["attempts"][-1]["pids"][0]] if status else max(measured.peaks.values())
    if gpu:
        trainer = status["facts"]["peak_memory"] if status else last["gpu_bytes"]
    return {
        "tokens/s": (last["tokens"] - first["tokens"]) / (last["time"] - first["time"]),
        "trainer, GB": trainer / 1e9,
        "all, GB": measured.peak / 1e9,
        "tokens": last["tokens"],
    }


def main() -> None:
    parser = arguments(__doc__)
    parser.add_argument("--workload", choices=["fine-tuning", "pretraining"], help="default: both")
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--steps", type=int, default=4, help="in each run, at least 2")
    parser.add_argument("--gpu", action="store_true")
    options = parser.parse_args()
    precision = prepare(options.precision, options.gpu)
    with tempfile.TemporaryDirectory() as scratch:
        jobs = {
            "fine-tuning": fine_tuning(Path(scratch), precision, options.steps),
            "pretraining": pretraining(precision, options.steps),
        }
        for name in [options.workload] if options.workload else jobs:
            contenders = {label: partial(figures, each, jobs[name], options.gpu) for label, each in CONTENDERS.items()}
            results = alternate(contenders, options.rounds)
            print_table(f"{name}, {precision}, {THREADS['OMP_NUM_THREADS']} threads", results)
            if name == "fine-tuning" and not options.gpu:
                job = fine_tuning(Path(scratch), precision, options.steps, held_out=16)
                ours = figures("outlast", job | {"evals": {"val": {"every": "2steps"}}})["all, GB"]
                theirs = statistics.median(result["all, GB"] for result in results["TRL"])
                print(
                    f"\nWith validation and an export, all of outlast took {ours:.2f} GB: {ours / theirs:.2f} of TRL's."
                )


if __name__ == "__main__":
    main()
