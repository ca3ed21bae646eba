"""Tokens a second and peak memory on the CPU: outlast, TRL's SFTTrainer and a plain transformers loop, in turn.

Two workloads: LoRA fine-tuning of SmolLM2-135M-Instruct on 8 GSM8K rows a step, and pretraining a 51M Qwen3 on 4 x 512
tokens a step. Each contender is a fresh command with the same rows, precision and threads, and fp32 trained weights.
The peers run at their fastest settings: no activation checkpointing, fused AdamW, and no padding.

Tokens include prompts, and are counted over the steps after the first. "Trainer" is the peak PSS of the process that
trains, and "all" that of every process of the command together, from start to end. A last run of outlast adds
validation beside training and an export, and is compared with TRL's memory without them.
"""

import statistics
import tempfile
from functools import partial
from pathlib import Path

from measure import Figures, alternate, print_table
from training_jobs import THREADS, arguments, fine_tuning, prepare, pretraining, run

CONTENDERS = {"outlast": "outlast", "TRL": "trl", "plain loop": "loop"}


def figures(contender: str, job: dict) -> Figures:
    measured, lines, status = run(contender, job)
    first, *_, last = (line for line in lines if "tokens" in line)
    trainer = measured.peaks[status["attempts"][-1]["pids"][0]] if status else max(measured.peaks.values())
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
    options = parser.parse_args()
    precision = prepare(options.precision)
    with tempfile.TemporaryDirectory() as scratch:
        jobs = {
            "fine-tuning": fine_tuning(Path(scratch), precision, options.steps),
            "pretraining": pretraining(precision, options.steps),
        }
        for name in [options.workload] if options.workload else jobs:
            contenders = {label: partial(figures, contender, jobs[name]) for label, contender in CONTENDERS.items()}
            results = alternate(contenders, options.rounds)
            print_table(f"{name}, {precision}, {THREADS['OMP_NUM_THREADS']} threads", results)
            if name == "fine-tuning":
                job = fine_tuning(Path(scratch), precision, options.steps, held_out=16)
                ours = figures("outlast", job | {"evals": {"val": {"every": "2steps"}}})["all, GB"]
                theirs = statistics.median(result["all, GB"] for result in results["TRL"])
                print(
                    f"\nWith validation and an export, all of outlast took {ours:.2f} GB: {ours / theirs:.2f} of TRL's."
                )


if __name__ == "__main__":
    main()
