"""TRL's SFTTrainer."""

from pathlib import Path

import torch
from datasets import Dataset
from training_jobs import MODEL
from training_peers import load_model, load_rows, report, steps_of, trl_settings
from transformers import AutoTokenizer, TrainerCallback
from trl import SFTConfig, SFTTrainer


class Reporter(TrainerCallback):
    def on_log(self, args, state, control, logs, **_) -> None:
        if "loss" in logs:
            report(step=state.global_step, tokens=logs["num_tokens"], loss=logs["loss"])
        if "eval_loss" in logs:
            report(validation_loss=logs["eval_loss"])


def train(job, folder: Path, peer_settings) -> None:
    """Train the job. With validation rows, also evaluate and save at each quarter, and export the merged model."""
    validation = job["data"]["validation"]
    quarter = max(1, steps_of(job) // 4)
    config = SFTConfig(
        **trl_settings(job, folder, peer_settings),
        padding_free=peer_settings["batch"].endswith("flat"),
        activation_checkpointing=False,
        eval_strategy="steps" if validation else "no",
        save_strategy="steps" if validation else "no",
        eval_steps=quarter,
        save_steps=quarter,
        save_total_limit=2,
    )
    # Windows of bytes need no tokenizer, but the trainer asks for one.
    tokenizer = AutoTokenizer.from_pretrained(job["model"].get("pretrained", MODEL))
    trainer = SFTTrainer(
        load_model(job, peer_settings),
        config,
        train_dataset=Dataset.from_list(load_rows(job, job["data"]["train"])),
        eval_dataset=Dataset.from_list(load_rows(job, validation)) if validation else None,
        processing_class=tokenizer,
        callbacks=[Reporter()],
    )
    assert all(weight.dtype == torch.float32 for weight in trainer.model.parameters() if weight.requires_grad)
    assert not trainer.args.activation_checkpointing
    trainer.train()
    if validation:
        trainer.model.merge_and_unload().save_pretrained(folder / "model")
        tokenizer.save_pretrained(folder / "model")
