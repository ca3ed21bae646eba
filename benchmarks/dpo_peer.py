"""TRL's DPOTrainer."""

from pathlib import Path

from datasets import Dataset
from training_peers import load_model, load_rows, report, trl_settings
from transformers import AutoTokenizer, TrainerCallback
from trl import DPOConfig, DPOTrainer


class Reporter(TrainerCallback):
    def on_log(self, args, state, control, logs, **_) -> None:
        if "loss" in logs:
            report(loss=logs["loss"])


def train(job, folder: Path, peer_settings) -> None:
    config = DPOConfig(**trl_settings(job, folder, peer_settings), activation_checkpointing=False, save_strategy="no")
    pairs = Dataset.from_list(load_rows(job, job["data"]["train"]))
    tokenizer = AutoTokenizer.from_pretrained(job["model"]["pretrained"])
    trainer = DPOTrainer(load_model(job, peer_settings), None, config, train_dataset=pairs, processing_class=tokenizer)
    assert not trainer.args.activation_checkpointing
    trainer.add_callback(Reporter())
    trainer.train()
