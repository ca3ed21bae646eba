"""TRL's side of dpo.py: `dpo_peer.py JOB.json PAIRS_AT_ONCE`. It prints a JSON line for each step."""

import json
import sys
from pathlib import Path

from datasets import Dataset
from training_peers import load_model, report, steps_of
from transformers import AutoTokenizer, TrainerCallback
from trl import DPOConfig, DPOTrainer


class Reporter(TrainerCallback):
    def on_log(self, args, state, control, logs, **_) -> None:
        if "loss" in logs:
            report(loss=logs["loss"])


def main(job_file: Path, pairs_at_once: int) -> None:
    job = json.loads(job_file.read_text())
    config = DPOConfig(
        output_dir=str(job_file.with_name("trl")),
        use_cpu=True,
        bf16=job["train"]["precision"] == "bf16",
        max_steps=steps_of(job),
        per_device_train_batch_size=pairs_at_once,
        gradient_accumulation_steps=job["train"]["batch_size"] // pairs_at_once,
        gradient_checkpointing=False,
        optim="adamw_torch_fused",
        learning_rate=job["train"]["lr"],
        adam_beta2=0.95,
        weight_decay=0.01,
        lr_scheduler_type="cosine_with_min_lr",
        lr_scheduler_kwargs={"min_lr_rate": 0.1},
        train_sampling_strategy="sequential",
        max_length=job["data"]["seq_len"],
        logging_steps=1,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )
    pairs = Dataset.from_list([json.loads(line) for line in Path(job["data"]["train"]).read_text().splitlines()])
    tokenizer = AutoTokenizer.from_pretrained(job["model"]["pretrained"])
    trainer = DPOTrainer(load_model(job), None, config, train_dataset=pairs, processing_class=tokenizer)
    trainer.add_callback(Reporter())
    trainer.train()


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]))
