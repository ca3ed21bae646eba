"""DPO on the CPU: pairs a second and peak memory of outlast and of TRL's DPOTrainer, in turn.

LoRA of rank 8 on SmolLM2-135M-Instruct, 8 pairs a step, one pass over the start of
preference_flat_chosen_rejected.json. Each contender is a fresh command with the same pairs, precision and threads.
TRL runs with the fastest settings that a search finds, and takes its reference from the same model with the adapters
off. Its DPOTrainer has no padding-free batches.

Speed is counted over the steps after the warm-up, and includes the reference for both: TRL computes it in each step,
and outlast, whose cache is emptied before each run, is charged those steps' share of its pass before step 1. Memory is
the peak PSS of all the command's processes together.
"""

import json
import os
import shutil
import tempfile
from functools import partial
from pathlib import Path

from measure import Figures, alternate, data_folder, print_table
from training_jobs import MODEL, THREADS, arguments, prepare, run
from tuning import PeerSettings, add_arguments, batches, search


def write_job(folder: Path, precision: str, steps: int, batch_size: int) -> dict:
    """Write enough pairs for so many steps under `folder`, and return a DPO job on them."""
    rows = json.loads((data_folder() / "finetune/preference_flat_chosen_rejected.json").read_text())
    assert steps * batch_size <= len(rows), "not enough pairs for one pass"
    folder = Path(tempfile.mkdtemp(dir=folder))
    with (folder / "pairs.jsonl").open("w") as file:
        for row in rows[: steps * batch_size]:
            prompt = [{"role": "user", "content": f"{row['instruction']}\n\n{row['input']}".strip()}]
            answers = {side: [{"role": "assistant", "content": row[side]}] for side in ("chosen", "rejected")}
            print(json.dumps({"prompt": prompt, **answers}), file=file)
    return {
        "model": {"pretrained": MODEL, "lora": {"rank": 8, "alpha": 16}},
        "data": {"train": str(folder / "pairs.jsonl"), "validation": 0, "seq_len": 512, "shuffle": False},
        "train": {"duration": f"{steps}steps", "batch_size": batch_size, "lr": 5e-5, "precision": precision},
        "drift": False,
        "exports": {},
    }


def figures(contender: str, job: dict, warm_up: int, peer_settings: PeerSettings | None = None) -> Figures:
    """Run one contender once, and return its speed after the warm-up, its memory and its last loss."""
    shutil.rmtree(Path(os.environ["OUTLAST_CACHE"], "reference"), ignore_errors=True)
    measured, lines, status = run(contender, job, peer_settings)
    timed = len(lines) - warm_up
    reference_seconds = status["facts"]["phases"]["reference"] if status else 0
    seconds = lines[-1]["time"] - lines[warm_up - 1]["time"] + reference_seconds * timed / len(lines)
    pairs = timed * job["train"]["batch_size"]
    return {"pairs/s": pairs / seconds, "memory, GB": measured.peak / 1e9, "last loss": lines[-1]["loss"]}


def main() -> None:
    parser = arguments(__doc__)
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--steps", type=int, default=8, help="timed in each run")
    parser.add_argument("--warm-up", type=int, default=2, help="steps before those, at least 1")
    parser.add_argument("--batch-size", type=int, default=8, help="pairs in a step")
    add_arguments(parser, "trl")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["OUTLAST_CACHE"] = str(Path(scratch, "cache"))
        precision = prepare(options.precision)
        warm_up = options.warm_up
        job, short_job = (
            write_job(Path(scratch), precision, warm_up + steps, options.batch_size)
            for steps in (options.steps, options.trial_steps)
        )
        trial = partial(figures, "dpo", short_job, warm_up)
        best = search("trl", trial, batches(options.batch_size, flat=False), options.trl)
        contenders = {
            "outlast": partial(figures, "outlast", job, warm_up),
            "TRL": partial(figures, "dpo", job, warm_up, best),
        }
        title = f"DPO, {precision}, {THREADS['OMP_NUM_THREADS']} threads, {options.steps} steps timed"
        print_table(title, alternate(contenders, options.rounds))


if __name__ == "__main__":
    main()
