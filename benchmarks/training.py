"""Tokens a second and peak memory: outlast, TRL's SFTTrainer and a plain transformers loop, in turn.

The workloads are LoRA fine-tuning of SmolLM2-135M-Instruct on 8 GSM8K rows a step, the same on a Qwen3-MoE of 300M with
its experts, and pretraining a 51M Qwen3 on 4 x 512 tokens a step.
Each contender is a fresh command with the same rows, precision and threads, and fp32 trained weights.
outlast runs with its defaults, and each peer with the fastest settings that a search finds.

Tokens include prompts, and are counted over the steps after the warm-up. "Trainer" is the peak PSS of the process that
trains, and "all" that of every process of the command together, from start to end. With `--validation` a last run of
outlast adds validation beside training and an export, and is compared with the peers' memory without them.

With `--gpu` the warm-up is 50 steps, a trial is ten times as long, and the trainer's memory is what torch allocated on
the GPU.
"""

import argparse
import statistics
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

from measure import Figures, alternate, print_table
from training_jobs import THREADS, add_workloads, arguments, prepare, run, workload
from tuning import EXPERTS, Choices, PeerSettings, add_arguments, batches, search

PEERS = {"trl": "TRL", "loop": "plain loop"}


def figures(
    contender: str, job: dict, warm_up: int, peer_settings: PeerSettings | None = None, gpu: bool = False
) -> Figures:
    """Run one contender once, and return its speed after the warm-up, and its memory."""
    measured, lines, status = run(contender, job, peer_settings, gpu)
    steps = [line for line in lines if "tokens" in line]
    first, last = steps[warm_up - 1], steps[-1]
    trainer = measured.peaks[status["attempts"][-1]["pids"][0]] if status else measured.peak
    if gpu:
        trainer = status["facts"]["peak_memory"] if status else last["gpu_bytes"]
    return {
        "tokens/s": (last["tokens"] - first["tokens"]) / (last["time"] - first["time"]),
        "trainer, GB": trainer / 1e9,
        "all, GB": measured.peak / 1e9,
        "tokens": last["tokens"],
        "first loss": steps[0]["loss"],
    } | ({"MFU": status["speed"]["matrix_share"]} if status else {})


def compare(job_of: Callable[[int], dict], options: argparse.Namespace, more: Choices) -> dict[str, list[Figures]]:
    """Search for each peer's fastest settings, and then measure all contenders in turn. `job_of` takes the steps."""
    warm_up, trial_steps = (50, 10 * options.trial_steps) if options.gpu else (options.warm_up, options.trial_steps)
    job, short_job = job_of(warm_up + options.steps), job_of(warm_up + trial_steps)
    contenders = {"outlast": partial(figures, "outlast", job, warm_up, gpu=options.gpu)}
    for peer in options.peers:
        batch = batches(job["train"]["batch_size"], flat=peer == "trl" and "pretrained" in job["model"])
        trial = partial(figures, peer, short_job, warm_up, gpu=options.gpu)
        best = search(peer, trial, batch, more | getattr(options, peer))
        contenders[PEERS[peer]] = partial(figures, peer, job, warm_up, best, options.gpu)
    return alternate(contenders, options.rounds)


def main() -> None:
    parser = arguments(__doc__)
    add_workloads(parser)
    parser.add_argument("--peers", nargs="+", choices=PEERS, default=list(PEERS))
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--steps", type=int, default=8, help="timed in each run")
    parser.add_argument("--warm-up", type=int, default=2, help="steps before those, at least 1")
    parser.add_argument("--batch-size", type=int, help="rows in a step")
    parser.add_argument("--validation", action="store_true")
    parser.add_argument("--gpu", action="store_true")
    add_arguments(parser, *PEERS)
    options = parser.parse_args()
    precision = prepare(options.precision, options.gpu)
    size = {"batch_size": options.batch_size} if options.batch_size else {}
    with tempfile.TemporaryDirectory() as scratch:
        for name in options.workload:
            job_of = partial(workload, name, Path(scratch), precision, **size)
            results = compare(job_of, options, EXPERTS if name == "experts" else {})
            threads = THREADS["OMP_NUM_THREADS"]
            print_table(f"{name}, {precision}, {threads} threads, {options.steps} steps timed", results)
            if name == "fine-tuning" and options.validation:
                job = job_of(options.warm_up + options.steps, held_out=16) | {"evals": {"val": {"every": "2steps"}}}
                ours = figures("outlast", job, options.warm_up)["all, GB"]
                print(f"\nWith validation and an export, all of outlast took {ours:.2f} GB.")
                for label in map(PEERS.get, options.peers):
                    print(f"Over {label}: {ours / statistics.median(each['all, GB'] for each in results[label]):.2f}")


if __name__ == "__main__":
    main()
