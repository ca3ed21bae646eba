"""TRL's side of dpo.py: `dpo_peer.py JOB.json PAIRS_AT_ONCE`. It prints a JSON line for each step."""

import json
import sys
from pathlib import Path

from datasets import Dataset
from training_peers import load_model, report, trl_settings
from transformers import AutoTokenizer, TrainerCallback
from trl import DPOConfig, DPOTrainer


class Reporter(TrainerCallback):
    def on_log(self, args, state, control, logs, **_) -> None:
        if "loss" in logs:
            report(loss=logs["loss"])


def main(job_file: Path, pairs_at_once: int) -> None:
    job = json.loads(job_file.read_text())
    settings = trl_settings(job, job_file.parent, pairs_at_once)
    config = DPOConfig(**settings, gradient_checkpointing=False, save_strategy="no")
    pairs = Dataset.from_list([json.loads(line) for line in Path(job["data"]["train"]).read_text().splitlines()])
    tokenizer = AutoTokenizer.from_pretrained(job["model"]["pretrained"])
    trainer = DPOTrainer(load_model(job), None, config, train_dataset=pairs, processing_class=tokenizer)
    trainer.add_callback(Reporter())
    trainer.train()


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]))
