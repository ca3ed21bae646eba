"""The peers of the training benchmarks, each run as a process of its own: `training_peers.py trl|loop JOB.json`.

They read the job file that outlast is given, so the model, rows, order, precision and optimizer are the same. Trained
weights and optimizer state are fp32. Each prints a JSON line for each step, with the tokens so far and the time.
"""

import json
import sys
import time
from pathlib import Path

import torch
from peft import LoraConfig, get_peft_model
from training_jobs import MODEL
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, TrainerCallback

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def report(**values) -> None:
    if DEVICE == "cuda":
        values["gpu_bytes"] = torch.cuda.max_memory_allocated()
    print(json.dumps({**values, "time": time.time()}), flush=True)


def load_model(job):
    torch.manual_seed(0)
    if "architecture" in job["model"]:
        config = AutoConfig.for_model(**job["model"]["architecture"])
        return AutoModelForCausalLM.from_config(config, dtype=torch.float32)
    dtype = torch.bfloat16 if job["train"]["precision"] == "bf16" else torch.float32
    model = AutoModelForCausalLM.from_pretrained(job["model"]["pretrained"], dtype=dtype)
    lora = job["model"]["lora"]
    config = LoraConfig(task_type="CAUSAL_LM", r=lora["rank"], lora_alpha=lora["alpha"], target_modules="all-linear")
    return get_peft_model(model, config)


def load_rows(job, path):
    """Windows of bytes, or conversations in TRL's prompt and completion form."""
    if "architecture" in job["model"]:
        text, size = Path(path).read_bytes(), job["data"]["seq_len"]
        return [{"input_ids": list(text[start : start + size])} for start in range(0, len(text) - size + 1, size)]
    rows = map(json.loads, Path(path).read_text().splitlines())
    return [{"prompt": row["messages"][:1], "completion": row["messages"][1:]} for row in rows]


def steps_of(job) -> int:
    return int(job["train"]["duration"].removesuffix("steps"))


def rows_at_once(job) -> int:
    """On a CPU, rows of different lengths are fastest one at a time, with no padding."""
    return job["train"]["batch_size"] if "architecture" in job["model"] or DEVICE == "cuda" else 1


def padded(rows: list[list[int]], filler: int) -> torch.Tensor:
    """At the end, where causal attention never looks."""
    return torch.tensor([row + [filler] * (max(map(len, rows)) - len(row)) for row in rows], device=DEVICE)


def plain_loop(job, folder: Path) -> None:
    model, rows = load_model(job).to(DEVICE).train(), load_rows(job, job["data"]["train"])
    if "pretrained" in job["model"]:
        tokenizer = AutoTokenizer.from_pretrained(job["model"]["pretrained"])
        for row in rows:
            asked = len(tokenizer.apply_chat_template(row["prompt"], add_generation_prompt=True)["input_ids"])
            row["input_ids"] = tokenizer.apply_chat_template(row["prompt"] + row["completion"])["input_ids"]
            row["labels"] = [-100] * asked + row["input_ids"][asked:]
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    optimizer = torch.optim.AdamW(weights, lr=job["train"]["lr"], betas=(0.9, 0.95), fused=True)
    size, at_once, tokens = job["train"]["batch_size"], rows_at_once(job), 0
    for step in range(steps_of(job)):
        batch = rows[step * size : (step + 1) * size]
        labels = [row.get("labels", row["input_ids"]) for row in batch]
        learned = sum(label != -100 for row in labels for label in row[1:])
        for start in range(0, size, at_once):
            inputs = padded([row["input_ids"] for row in batch[start : start + at_once]], 0)
            targets = padded(labels[start : start + at_once], -100)
            with torch.autocast(DEVICE, torch.bfloat16, enabled=job["train"]["precision"] == "bf16"):
                loss = model(input_ids=inputs, labels=targets, use_cache=False, num_items_in_batch=learned).loss
            loss.backward()
        tokens += sum(map(len, labels))
        torch.nn.utils.clip_grad_norm_(weights, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        report(step=step + 1, tokens=tokens)


class Reporter(TrainerCallback):
    def on_log(self, args, state, control, logs, **_) -> None:
        if "loss" in logs:
            report(step=state.global_step, tokens=logs["num_tokens"])
        if "eval_loss" in logs:
            report(validation_loss=logs["eval_loss"])


def trl_settings(job, folder: Path, at_once: int) -> dict:
    return {
        "output_dir": str(folder / "trl"),
        "use_cpu": DEVICE == "cpu",
        "bf16": job["train"]["precision"] == "bf16",
        "max_steps": steps_of(job),
        "per_device_train_batch_size": at_once,
        "per_device_eval_batch_size": at_once,
        "gradient_accumulation_steps": job["train"]["batch_size"] // at_once,
        "optim": "adamw_torch_fused",
        "learning_rate": job["train"]["lr"],
        "adam_beta2": 0.95,
        "weight_decay": 0.01,
        "warmup_steps": 0.05,
        "lr_scheduler_type": "cosine_with_min_lr",
        "lr_scheduler_kwargs": {"min_lr_rate": 0.1},
        "train_sampling_strategy": "sequential",
        "max_length": job["data"]["seq_len"],
        "logging_steps": 1,
        "report_to": "none",
        "disable_tqdm": True,
    }


def trl(job, folder: Path) -> None:
    """With validation rows it also evaluates and saves at each quarter, and exports the merged model."""
    from datasets import Dataset
    from trl import SFTConfig, SFTTrainer

    validation, quarter = job["data"]["validation"], max(1, steps_of(job) // 4)
    config = SFTConfig(
        **trl_settings(job, folder, rows_at_once(job)),
        activation_checkpointing=False,
        eval_strategy="steps" if validation else "no",
        save_strategy="steps" if validation else "no",
        eval_steps=quarter,
        save_steps=quarter,
        save_total_limit=2,
    )
    # Windows of bytes need no tokenizer, but the trainer asks for one.
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    trainer = SFTTrainer(
        load_model(job),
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


if __name__ == "__main__":
    job_file = Path(sys.argv[2])
    {"trl": trl, "loop": plain_loop}[sys.argv[1]](json.loads(job_file.read_text()), job_file.parent)
