"""Importing the `TrainingConfig` of Stanford's CS336 scaling assignment."""

from outlast.job.importers.config import Config
from outlast.job.importers.draft import Draft

# The assignment fixes these, so its configs do not give them.
SEQ_LEN = 512
VALIDATION_TOKENS = 2**18


def import_training(config: Config, draft: Draft) -> None:
    """Set a job that trains the config's Qwen3-like model from scratch, with its validation and its time budget."""
    draft.set("seed", config.take("model_seed", int))
    draft.set("model.architecture.model_type", "qwen3")
    for name in config.peek("architecture_config", dict):
        if name != "dtype":
            draft.set(f"model.architecture.{name}", config.take(f"architecture_config.{name}"))
    draft.set("model.architecture.max_position_embeddings", SEQ_LEN)
    draft.set("model.tokenizer", config.placeholders.optional("tokenizer"))
    draft.set("data.train", config.placeholders.get("train_path"))
    draft.set("data.seq_len", SEQ_LEN)
    draft.set("train.precision", "fp32" if config.take("architecture_config.dtype") == "float32" else "auto")
    if tokens := config.take("total_train_tokens", int):
        draft.set("train.duration", f"{tokens}tokens")
    draft.set("train.batch_size", config.take("train_batch_size", int))
    _import_optimizer(config, draft)
    if eval_count := config.take("n_evals", int):
        cadence = f"{100 / eval_count:.12g}%"
        draft.set("evals.val", {"type": "loss", "every": cadence, "limit": VALIDATION_TOKENS // SEQ_LEN})
        draft.set("evals.val.batch_size", config.take("val_batch_size", int))
    if seconds := config.take("max_runtime_seconds", float):
        draft.set("budget.time", f"{seconds:g}s")
        draft.notes.append("budget.time was chosen for the course's GPUs. Past it, the run saves and exits 75.")
    draft.notes += [
        "The file names no data or tokenizer. Token shards need neither; text is read as bytes unless you add "
        "--set tokenizer=NAME.",
        f"2% of the windows, at most 500, are held out. For all {VALIDATION_TOKENS:,} validation tokens, give "
        "data.validation a file of its own.",
        "The initial weights are transformers', and trained weights stay in fp32 whatever the dtype.",
    ]


def _import_optimizer(config: Config, draft: Draft) -> None:
    """Set the optimizer and its schedule. A config without `beta1` asks for SGD."""

    def take(name: str) -> float | None:
        return config.take(f"optimizer_config.{name}", float)

    draft.set("train.lr", take("lr_scheduler.peak_value"))
    if config.peek("optimizer_config.beta1") is None:
        draft.set("train.optimizer", "sgd")
        draft.set("train.momentum", take("momentum"))
    else:
        draft.set("train.betas", [take("beta1"), take("beta2")])
        draft.set("train.eps", take("eps"))
    draft.set("train.weight_decay", take("weight_decay") or 0)
    draft.set("train.clip_norm", take("grad_clip_norm") or 0)
    warmup_share = take("lr_scheduler.warmup_frac") or 0
    draft.set("train.warmup", f"{warmup_share * 100:.12g}%")
    draft.set("train.schedule", "cosine")
    draft.set("train.final_lr_ratio", take("lr_scheduler.final_lr_frac"))
    config.take_if("optimizer_config.lr_scheduler.init_value", 0)
    config.take_if("optimizer_config.eps_root", 0)
    config.explain({"optimizer_config.eps_root": "PyTorch's AdamW has no such term"})
    config.explain({"optimizer_config.lr_scheduler.init_value": "warm-up starts from zero"})
