"""TRL's GRPOTrainer."""

from pathlib import Path

from datasets import Dataset
from grpo import digits
from training_peers import load_model, load_rows, report, rows_at_once, trl_settings
from transformers import AutoTokenizer, TrainerCallback
from trl import GRPOConfig, GRPOTrainer


class Reporter(TrainerCallback):
    def on_log(self, args, state, control, logs, **_) -> None:
        if "loss" in logs:
            report(answer_tokens=logs["completions/mean_length"])


def reward(completions, **_) -> list[float]:
    return [digits(turns[-1]["content"]) for turns in completions]


def train(job, folder: Path, tuning) -> None:
    settings, own = trl_settings(job, folder, tuning), job["train"]
    del settings["max_length"]
    settings["gradient_accumulation_steps"] = own["batch_size"] * own["generations"] // rows_at_once(tuning)
    settings |= {"num_generations": own["generations"], "max_completion_length": own["max_new_tokens"]}
    config = GRPOConfig(**settings, shuffle_dataset=False, activation_checkpointing=False, save_strategy="no")
    prompts = Dataset.from_list([{"prompt": row["prompt"]} for row in load_rows(job, job["data"]["train"])])
    tokenizer = AutoTokenizer.from_pretrained(job["model"]["pretrained"])
    trainer = GRPOTrainer(load_model(job, tuning), reward, config, prompts, processing_class=tokenizer)
    assert not trainer.model.is_gradient_checkpointing
    trainer.add_callback(Reporter())
    trainer.train()
