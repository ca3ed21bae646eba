"""DPO on the CPU: pairs a second and peak memory of outlast and of TRL's DPOTrainer, in turn.

LoRA of rank 8 on SmolLM2-135M-Instruct, 8 pairs a step, one pass over the start of
preference_flat_chosen_rejected.json. Each contender is a fresh command with the same pairs, precision and threads.
TRL runs without activation checkpointing, and takes its reference from the same model with the adapters off. It runs
twice, with one pair and with four in a forward pass, because the first is smaller and the second can be faster.

Speed is counted over the steps after the first, and includes the reference for both: TRL computes it in each step, and
outlast, whose cache is emptied before each run, is charged those steps' share of its pass before step 1. Memory is the
peak PSS of all the command's processes together.
"""

import json
import os
import shutil
import sys
import tempfile
from functools import partial
from pathlib import Path

from measure import Figures, alternate, data_folder, measure, print_table
from training_jobs import MODEL, THREADS, arguments, prepare, run

PAIRS_A_STEP = 8


def write_job(folder: Path, precision: str, steps: int) -> dict:
    rows = json.loads((data_folder() / "finetune/preference_flat_chosen_rejected.json").read_text())
    assert steps * PAIRS_A_STEP <= len(rows), "not enough pairs for one pass"
    with (folder / "pairs.jsonl").open("w") as file:
        for row in rows[: steps * PAIRS_A_STEP]:
            prompt = [{"role": "user", "content": f"{row['instruction']}\n\n{row['input']}".strip()}]
            answers = {side: [{"role": "assistant", "content": row[side]}] for side in ("chosen", "rejected")}
            print(json.dumps({"prompt": prompt, **answers}), file=file)
    job = {
        "model": {"pretrained": MODEL, "lora": {"rank": 8, "alpha": 16}},
        "data": {"train": str(folder / "pairs.jsonl"), "validation": 0, "seq_len": 512, "shuffle": False},
        "train": {"duration": f"{steps}steps", "batch_size": PAIRS_A_STEP, "lr": 5e-5, "precision": precision},
        "exports": {},
    }
    (folder / "job.json").write_text(json.dumps(job))
    return job


def figures(lines: list[dict], peak: int, reference_seconds: float = 0) -> Figures:
    timed = len(lines) - 1
    seconds = lines[-1]["time"] - lines[0]["time"] + reference_seconds * timed / len(lines)
    return {"pairs/s": timed * PAIRS_A_STEP / seconds, "memory, GB": peak / 1e9, "last loss": lines[-1]["loss"]}


def ours(job: dict) -> Figures:
    shutil.rmtree(Path(os.environ["OUTLAST_CACHE"], "reference"), ignore_errors=True)
    measured, lines, status = run("outlast", job)
    return figures(lines, measured.peak, status["facts"]["phases"]["reference"])


def trl(job_file: Path, pairs_at_once: int) -> Figures:
    command = [sys.executable, Path(__file__).with_name("dpo_peer.py"), job_file, str(pairs_at_once)]
    measured = measure(command, THREADS | {"CUDA_VISIBLE_DEVICES": "", "HF_HUB_DISABLE_TELEMETRY": "1"})
    return figures([json.loads(line) for line in measured.output.splitlines() if line.startswith('{"')], measured.peak)


def main() -> None:
    parser = arguments(__doc__)
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--steps", type=int, default=4, help="in each run, at least 2")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["OUTLAST_CACHE"] = str(Path(scratch, "cache"))
        precision = prepare(options.precision)
        job = write_job(Path(scratch), precision, options.steps)
        contenders = {
            "outlast": partial(ours, job),
            "TRL, 1 pair at once": partial(trl, Path(scratch, "job.json"), 1),
            "TRL, 4 pairs at once": partial(trl, Path(scratch, "job.json"), 4),
        }
        print_table(f"DPO, {precision}, {THREADS['OMP_NUM_THREADS']} threads", alternate(contenders, options.rounds))


if __name__ == "__main__":
    main()
