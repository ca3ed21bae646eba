"""GRPO on the CPU: whole steps, generating included, of outlast and of TRL's GRPOTrainer, in turn.

LoRA of rank 8 on SmolLM2-135M-Instruct: 2 GSM8K questions a step, 8 samples each, at most 64 new tokens. The reward
comes from the answer's digits and length, so that no group has equal rewards and outlast skips no backward pass. Each
draws its own samples, so the answers' mean length is shown too. TRL generates a step's samples in one batch with
transformers, and runs with the fastest settings that a search finds. Memory is the peak PSS of all processes together.
"""

import json
import tempfile
from functools import partial
from pathlib import Path
from statistics import fmean

from measure import Figures, alternate, data_folder, print_table
from training_jobs import MODEL, THREADS, arguments, prepare, run
from tuning import PeerSettings, add_arguments, search

PROMPTS = 2
GENERATIONS = 8


def digits(prediction: str, _row: object = None) -> float:
    """The reward: the share of digits in the answer, and a little for its length."""
    return fmean(map(str.isdigit, prediction or " ")) + len(prediction) / 1000


def write_job(folder: Path, precision: str, steps: int) -> dict:
    """Write enough questions for so many steps into `folder`, and return a GRPO job on them."""
    lines = (data_folder() / "finetune/gsm8k_train_2000.jsonl").read_text().splitlines()[: steps * PROMPTS]
    rows = [{"messages": [{"role": "user", "content": json.loads(line)["question"]}]} for line in lines]
    file = folder / f"{steps}.jsonl"
    file.write_text("".join(json.dumps(row) + "\n" for row in rows))
    train = {"duration": f"{steps}steps", "batch_size": PROMPTS, "lr": 1e-5, "precision": precision}
    train |= {"generations": GENERATIONS, "max_new_tokens": 64}
    return {
        "model": {"pretrained": MODEL, "lora": {"rank": 8, "alpha": 16}},
        "data": {"train": str(file), "validation": 0, "seq_len": 512, "shuffle": False},
        "train": train | {"rewards": [{"function": f"{Path(__file__).absolute()}:digits"}]},
        "drift": False,
        "exports": {},
    }


def figures(contender: str, job: dict, peer_settings: PeerSettings | None = None) -> Figures:
    """Run one contender once, and return its speed after the first step, its memory and its answers' length."""
    measured, (first, *timed), _ = run(contender, job, peer_settings)
    return {
        "steps a minute": 60 * len(timed) / (timed[-1]["time"] - first["time"]),
        "memory, GB": measured.peak / 1e9,
        "answer tokens": fmean(line["answer_tokens"] for line in timed),
    }


def main() -> None:
    parser = arguments(__doc__)
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--steps", type=int, default=3, help="timed in each run, after one that is not")
    add_arguments(parser, "trl")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        precision = prepare(options.precision)
        job, short_job = (write_job(Path(scratch), precision, 1 + n) for n in (options.steps, options.trial_steps))
        best = search("trl", partial(figures, "grpo", short_job), ["2", "4", "8", "16"], options.trl)
        contenders = {"outlast": partial(figures, "outlast", job), "TRL": partial(figures, "grpo", job, best)}
        title = f"GRPO, {precision}, {THREADS['OMP_NUM_THREADS']} threads, {options.steps} steps timed"
        print_table(title, alternate(contenders, options.rounds))


if __name__ == "__main__":
    main()
