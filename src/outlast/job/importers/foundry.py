"""Importing llm-foundry's training YAML, with its in-context-learning tasks, gauntlet and `async_eval` callback."""

import re
from typing import Any

from outlast.job.durations import Duration
from outlast.job.importers.config import Config
from outlast.job.importers.draft import HELD_OUT_NOTE, Draft
from outlast.job.settings.evals import IclTask

_UNITS = {"ep": "epochs", "ba": "steps", "sp": "examples", "tok": "tokens", "sec": "s"}
_SCHEDULES = {"cosine_with_warmup": "cosine", "linear_decay_with_warmup": "linear", "constant_with_warmup": "constant"}
_PRECISIONS = {"amp_bf16": "auto", "amp_fp16": "fp16", "fp32": "fp32"}
_COMPOSER_TIME = re.compile(r"(\d[\d_]*(?:\.\d+)?(?:e[+-]?\d+)?|\.\d+) *(ep|ba|sp|tok|sec|dur)?")
# Why each of these settings, if it is left over, has no equal in a job.
_REASONS = {
    "save_folder": "everything goes into the run's folder; see --dir",
    "load_path": "Composer checkpoints are not read; convert it and use model.pretrained",
    "autoresume": "repeating `outlast run` continues a run",
    "device_train_microbatch_size": "the micro-batch is chosen to fit; see train.micro_batch_tokens",
    "callbacks": "speed, rate and memory are always recorded; there are no callbacks",
    "callbacks.async_eval": "evals run under this job's launcher",
    "fsdp_config": "each decoder layer is sharded in full",
    "loggers": "see trackers",
    "algorithms": "only clipping by norm carries over",
    "scheduler.name": "a cosine is used",
    "optimizer.name": "AdamW is used",
}


def import_training(config: Config, draft: Draft) -> None:
    """Set the model, data, training, checkpoints and trackers of a training config."""
    config.explain(_REASONS)
    run_name = config.peek("run_name", str)
    if run_name and "/" not in run_name and "{{" not in run_name:
        draft.set("name", config.take("run_name", str))
    draft.set("seed", config.take("seed", int))
    import_model(config, draft)
    _import_data(config, draft)
    draft.set("train.duration", _take_duration(config, "max_duration"))
    draft.set("train.batch_size", config.take("global_train_batch_size", int))
    if config.peek("precision") in tuple(_PRECISIONS):  # The value may be a list, which no dict can look up.
        draft.set("train.precision", _PRECISIONS[config.take("precision")])
    _import_optimizer(config, draft)
    _import_clipping_and_schedule(config, draft)
    _import_fsdp(config, draft)
    _import_checkpointing(config, draft)
    _import_loggers(config, draft)


def import_model(config: Config, draft: Draft) -> None:
    """Set the model, tokenizer and adapters of a training config, or of the first model of an evaluation config."""
    prefix = "models.0." if config.peek("models", list) else ""
    model = f"{prefix}model"
    kind = config.take(f"{model}.name", str)
    name = config.take(f"{model}.pretrained_model_name_or_path", str)
    if kind == "mpt_causal_lm":
        draft.set("model.architecture.model_type", "mpt")
        for key in ("d_model", "n_heads", "n_layers", "expansion_ratio", "max_seq_len", "vocab_size"):
            draft.set(f"model.architecture.{key}", config.take(f"{model}.{key}", int))
        draft.notes.append("The model is transformers' MPT, which has ALiBi and no biases whatever the file says.")
    elif kind == "hf_causal_lm" and config.take(f"{model}.pretrained", bool, True):
        draft.set("model.pretrained", name or config.placeholders.get("model"))
        advice = "set model.trust_remote_code yourself, once you have read the code"
        config.explain({f"{model}.trust_remote_code": advice})
    elif kind == "hf_causal_lm":
        overrides = config.take(f"{model}.config_overrides", dict, {})
        draft.set("model.architecture", {"model_type": config.placeholders.get("model_type"), **overrides})
        draft.notes.append(f"The model starts from scratch: copy the rest of {name}'s config.json into architecture.")
    else:
        raise config.error(f"{model}.name", f"is {kind!r}. Only hf_causal_lm and mpt_causal_lm carry over")
    tokenizer = config.take(f"{prefix}tokenizer.name", str)
    if tokenizer != draft.tree["model"].get("pretrained"):
        draft.set("model.tokenizer", tokenizer)
    if config.peek(f"{model}.peft_config", dict):
        _import_lora(config, f"{model}.peft_config", name or "", draft)


def import_tasks(configs: list[Config], draft: Draft) -> None:
    """Set the evals for the in-context-learning tasks of llm-foundry's configs.

    The tasks and the gauntlet may be written in the main file, be named by it, or be given as files of their own.
    Tasks in the main file with no gauntlet become one eval each. Otherwise one `gauntlet` eval names the files.
    """
    main = next((config for config in configs if {"model", "models"} & config.tree.keys()), None)
    tasks = _find_section(configs, "icl_tasks", list)
    gauntlet = _find_section(configs, "eval_gauntlet", dict)
    if not tasks and not gauntlet:
        return
    shared = _take_shared_task_settings(main) if main else {}
    if main and tasks is main and not gauntlet:
        for index in range(len(main.peek("icl_tasks"))):
            _import_task(main, f"icl_tasks.{index}", shared, draft)
        return
    placeholders = configs[0].placeholders
    draft.set("evals.gauntlet.type", "gauntlet")
    draft.set("evals.gauntlet.tasks", _file_of_section(tasks or placeholders.get("tasks"), "icl_tasks", draft))
    draft.set("evals.gauntlet.gauntlet", _file_of_section(gauntlet, "eval_gauntlet", draft))
    draft.tree["evals"]["gauntlet"] |= shared
    draft.set("evals.gauntlet.data_root", placeholders.optional("data_root"))


def _take_duration(config: Config, key: str) -> str | None:
    """Take a Composer time, such as `500ba`, and return it as a job's duration. A bare number counts epochs."""
    text = config.take(key, str)
    if text is None:
        return None
    if match := _COMPOSER_TIME.fullmatch(text.lower()):
        amount = float(match[1].replace("_", ""))
        unit = match[2] or "ep"
        return f"{amount * 100:.12g}%" if unit == "dur" else f"{amount:.15g}{_UNITS[unit]}"
    try:
        return str(Duration.parse(text))
    except ValueError:
        fix = "Write a number and ep, ba, sp, tok, dur or sec, or a time like 1h30m"
        raise config.error(key, f"is {text!r}. {fix}") from None


def _import_lora(config: Config, peft: str, model_name: str, draft: Draft) -> None:
    """Set `model.lora` from the peft config at the key `peft`, with peft's defaults."""
    if config.take(f"{peft}.peft_type", str, "LORA").upper() != "LORA":
        raise config.error(f"{peft}.peft_type", "must be LORA: no other kind of adapter carries over")
    config.take_if(f"{peft}.task_type", "CAUSAL_LM")
    draft.set("model.lora.rank", config.take(f"{peft}.r", int, 8))
    draft.set("model.lora.alpha", config.take(f"{peft}.lora_alpha", float, 8))
    draft.set("model.lora.dropout", config.take(f"{peft}.lora_dropout", float))
    draft.set("model.lora.dora", config.take(f"{peft}.use_dora", bool))
    if isinstance(config.peek(f"{peft}.target_modules"), list):
        draft.set_lora_targets([str(name) for name in config.take(f"{peft}.target_modules")], model_name)
    else:
        config.take_if(f"{peft}.target_modules", "all-linear")
        draft.notes.append("LoRA adapts every linear layer, as the file lists none.")


def _import_data(config: Config, draft: Draft) -> None:
    draft.set("data.train", _take_data_path(config, "train_loader", "train_path"))
    if eval_loaders := config.peek("eval_loader"):
        keys = ["eval_loader"]
        if isinstance(eval_loaders, list):
            keys = [f"eval_loader.{index}" for index in range(len(eval_loaders))]
        draft.set("data.validation", [_take_data_path(config, key, "validation_path") for key in keys])
        settings = _take_eval_settings(config, "eval_interval", "eval_subset_num_batches")
        draft.set("evals.val", {"type": "loss", **settings})
    else:
        draft.notes.append(HELD_OUT_NOTE)
    seq_len = config.take("max_seq_len", int) or config.peek("train_loader.dataset.max_seq_len", int)
    draft.set("data.seq_len", seq_len)
    draft.set("data.shuffle", config.take("train_loader.dataset.shuffle", bool))
    config.take_if("train_loader.dataset.max_seq_len", seq_len)
    config.take_if("eval_loader.dataset.max_seq_len", seq_len)
    config.take_if("tokenizer.kwargs.model_max_length", seq_len)


def _take_data_path(config: Config, loader: str, placeholder: str) -> Any:
    """Take the data loader at the key `loader`, and return its files, glob or hub dataset as a job names them.

    For MDS shards, which a job cannot read, the placeholder of that name is returned.
    """
    dataset = f"{loader}.dataset"
    config.take_if(f"{loader}.name", "finetuning", "text")
    config.take_if(f"{dataset}.decoder_only_format", True)
    config.explain({f"{dataset}.preprocessing_fn": "it is not run; name the fields with data.columns"})
    name = config.take(f"{dataset}.hf_name", str)
    if not name:
        config.explain({dataset: "MDS shards are not read; give the text or token shards that they were made from"})
        return config.placeholders.get(placeholder)
    split = config.take(f"{dataset}.split", str, "train")
    if files := config.take(f"{dataset}.hf_kwargs.data_files"):
        return files.get(split, files) if isinstance(files, dict) else files
    if folder := config.take(f"{dataset}.hf_kwargs.data_dir", str):
        return f"{folder.rstrip('/')}/{split}*"
    if "://" in name:
        return f"{name.rstrip('/')}/{split}.*"
    if re.search(r"\.(jsonl?|csv|parquet|txt)$", name):
        return name
    subset = config.take(f"{dataset}.hf_kwargs.name", str)
    return ":".join(part for part in (name, subset, split) if part)


def _import_optimizer(config: Config, draft: Draft) -> None:
    name = config.peek("optimizer.name", str, "")
    lr = config.take("optimizer.lr", float)
    decay = config.take("optimizer.weight_decay", float, 1e-5 if name == "decoupled_adamw" else 0)
    config.take_if("optimizer.name", "decoupled_adamw")
    draft.set("train.lr", lr)
    draft.set("train.betas", config.take("optimizer.betas", list))
    draft.set("train.eps", config.take("optimizer.eps", float))
    if name.startswith("decoupled") and decay and lr:
        draft.notes.append(f"Composer does not multiply weight decay by the rate, so {decay:g} is divided by train.lr.")
        decay = float(f"{decay / lr:.6g}")
    draft.set("train.weight_decay", decay)


def _import_clipping_and_schedule(config: Config, draft: Draft) -> None:
    clipping = "algorithms.gradient_clipping"
    if config.peek(f"{clipping}.clipping_type") == "norm":
        config.take(f"{clipping}.clipping_type")
        draft.set("train.clip_norm", config.take(f"{clipping}.clipping_threshold", float))
    else:
        draft.set("train.clip_norm", 0)
    schedule = _SCHEDULES.get(config.peek("scheduler.name", str, "constant_with_warmup"), "cosine")
    config.take_if("scheduler.name", *_SCHEDULES)
    draft.set("train.warmup", _take_duration(config, "scheduler.t_warmup") or "0steps")
    draft.set("train.schedule", schedule)
    if schedule != "constant":
        draft.set("train.final_lr_ratio", config.take("scheduler.alpha_f", float, 0))


def _import_fsdp(config: Config, draft: Draft) -> None:
    if not config.peek("fsdp_config", dict):
        return
    is_sharded = config.peek("fsdp_config.sharding_strategy") != "NO_SHARD"
    if is_sharded and "quantize" not in draft.tree["model"]:
        draft.set("compute.parallelism", "fsdp")
    config.take_if("fsdp_config.sharding_strategy", "FULL_SHARD", "NO_SHARD")
    draft.set("train.activation_checkpointing", config.take("fsdp_config.activation_checkpointing", bool))


def _import_checkpointing(config: Config, draft: Draft) -> None:
    interval = _take_duration(config, "save_interval")
    draft.set("checkpoint.every", interval)
    keep = config.take("save_num_checkpoints_to_keep", int)
    if keep is None:
        return
    if keep < 0:  # Composer then keeps them all.
        draft.set("checkpoint.keep_every", interval or "1000steps")
    else:
        draft.set("checkpoint.keep_last", max(keep, 1))


def _import_loggers(config: Config, draft: Draft) -> None:
    loggers = config.peek("loggers", dict, {})
    if "wandb" in loggers:
        config.take_if("loggers.wandb", {})
        draft.set("trackers.wandb", {})
        draft.set("trackers.wandb.project", config.take("loggers.wandb.project", str))
    if "tensorboard" in loggers:
        config.take_if("loggers.tensorboard", {})
        draft.set("trackers.tensorboard", {})


def _take_eval_settings(config: Config, interval_key: str, batch_limit_key: str) -> dict[str, Any]:
    """Return those of an eval's `every`, `batch_size`, `baseline` and `limit` that the config gives."""
    every = _take_duration(config, interval_key)
    batch_size = config.take("device_eval_batch_size", int)
    settings: dict[str, Any] = {"every": every, "batch_size": batch_size}
    if "train_loader" in config.tree:
        settings["every"] = every or "1epochs"
        settings["baseline"] = config.take("eval_first", bool, False)
    # A negative number of batches means all rows. Any other becomes a number of rows only if the batch size is known.
    batches = config.peek(batch_limit_key, int, -1)
    if batches < 0 or batch_size:
        config.take(batch_limit_key)
        settings["limit"] = batches * batch_size if batches > 0 else None
    return {name: value for name, value in settings.items() if value is not None}


def _take_shared_task_settings(main: Config) -> dict[str, Any]:
    """Return the settings that the main file gives to every task: the cadence, the limit and any GPUs of their own."""
    is_async = "async_eval" in main.peek("callbacks", dict, {})
    interval_key = "callbacks.async_eval.interval" if is_async else "eval_interval"
    settings = _take_eval_settings(main, interval_key, "icl_subset_num_batches")
    gpus = main.take("callbacks.async_eval.compute.gpus", int) if is_async else None
    if gpus:
        settings["compute"] = {"gpus": gpus}
    return settings


def _find_section(configs: list[Config], key: str, kind: type) -> Config | str | None:
    """Return the config that holds the section `key`, or else the path that a config gives for it, or else None."""
    holders = [config for config in configs if isinstance(config.peek(key), kind)]
    if len(holders) > 1:
        raise holders[1].error(key, f"is also in {holders[0].path}. Import one of the two")
    paths = [config.take(key, str) for config in configs if config not in holders and key in config.tree]
    if holders:
        return holders[0]
    return next((path for path in paths if path), None)


def _file_of_section(found: Config | str | None, key: str, draft: Draft) -> str | None:
    """Return the path of what `_find_section` found. If that is a config, the job will read the section from it."""
    if not isinstance(found, Config):
        return found or None
    found.take(key)
    draft.notes.append(f"{key} is read from {found.path} as it is written there, so keep that file.")
    return str(found.path.absolute())


def _import_task(config: Config, key: str, shared: dict[str, Any], draft: Draft) -> None:
    """Set an `icl` eval for the task at `key`, named after the task's label."""
    name = re.sub(r"[^A-Za-z0-9_-]", "_", config.take(f"{key}.label", str, "task"))
    if name in draft.tree.get("evals", {}):
        raise config.error(f"{key}.label", f"is {name}, which another eval has. Give each task its own")
    settings = {"type": "icl", **shared}
    for field in config.peek(key, dict):
        value = config.take(f"{key}.{field}") if field in IclTask.model_fields else None
        if field != "label" and value is not None:
            settings[field] = value
    draft.set(f"evals.{name}", settings)
