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
            report(step=state.global_step, answer_tokens=logs["completions/mean_length"])


def reward(completions, **_) -> list[float]:
    return [digits(turns[-1]["content"]) for turns in completions]


def train(job, folder: Path, peer_settings) -> None:
    settings = trl_settings(job, folder, peer_settings)
    recipe = job["train"]
    del settings["max_length"]
    settings["gradient_accumulation_steps"] = (
        recipe["batch_size"] * recipe["generations"] // rows_at_once(peer_settings)
    )
    settings |= {"num_generations": recipe["generations"], "max_completion_length": recipe["max_new_tokens"]}
    config = GRPOConfig(**settings, shuffle_dataset=False, activation_checkpointing=False, save_strategy="no")
    prompts = Dataset.from_list([{"prompt": row["prompt"]} for row in load_rows(job, job["data"]["train"])])
    tokenizer = AutoTokenizer.from_pretrained(job["model"]["pretrained"])
    trainer = GRPOTrainer(load_model(job, peer_settings), reward, config, prompts, processing_class=tokenizer)
    assert not trainer.model.is_gradient_checkpointing
    trainer.add_callback(Reporter())
    trainer.train()
