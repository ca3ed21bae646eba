"""llm-foundry's training YAML, with its in-context-learning tasks, gauntlet and `async_eval` callback."""

import re
from typing import Any

from outlast.job.durations import Duration
from outlast.job.importers.config import Config
from outlast.job.importers.draft import Draft
from outlast.job.settings.evals import IclTask

_UNITS = {"ep": "epochs", "ba": "steps", "sp": "examples", "tok": "tokens", "sec": "s"}
_SCHEDULES = {"cosine_with_warmup": "cosine", "linear_decay_with_warmup": "linear", "constant_with_warmup": "constant"}
_MICRO_BATCH = "the micro-batch is chosen to fit; see train.micro_batch_tokens"
_REASONS = {
    "save_folder": "everything goes into the run's folder; see --dir",
    "load_path": "Composer checkpoints are not read; convert it and use model.pretrained",
    "autoresume": "repeating `outlast run` continues a run",
    "device_train_microbatch_size": _MICRO_BATCH,
    "callbacks": "speed, rate and memory are always recorded; there are no callbacks",
    "callbacks.async_eval": "evals run under this job's launcher",
    "fsdp_config": "each decoder layer is sharded in full",
    "loggers": "see trackers",
    "algorithms": "only clipping by norm carries over",
    "scheduler.name": "a cosine is used",
    "optimizer.name": "AdamW is used",
}


def _time(config: Config, key: str) -> str | None:
    """A Composer time as ours. A bare number counts epochs."""
    text = config.take(key, str)
    if text is None:
        return None
    if parts := re.fullmatch(r"(\d[\d_]*(?:\.\d+)?(?:e[+-]?\d+)?|\.\d+) *(ep|ba|sp|tok|sec|dur)?", text.lower()):
        amount, unit = float(parts[1].replace("_", "")), parts[2] or "ep"
        return f"{amount * 100:.12g}%" if unit == "dur" else f"{amount:.15g}{_UNITS[unit]}"
    try:
        return str(Duration.parse(text))
    except ValueError:
        fix = "Write a number and ep, ba, sp, tok, dur or sec, or a time like 1h30m"
        raise config.error(key, f"is {text!r}. {fix}") from None


def import_training(config: Config, draft: Draft) -> None:
    config.explain(_REASONS)
    if (name := config.peek("run_name", str)) and "/" not in name and "{{" not in name:
        draft.set("name", config.take("run_name", str))
    draft.set("seed", config.take("seed", int))
    import_model(config, draft)
    _data(config, draft)
    draft.set("train.duration", _time(config, "max_duration"))
    draft.set("train.batch_size", config.take("global_train_batch_size", int))
    if config.peek("precision") in ("amp_bf16", "amp_fp16", "fp32"):
        draft.set("train.precision", {"amp_bf16": "auto", "amp_fp16": "fp16", "fp32": "fp32"}[config.take("precision")])
    _optimizer(config, draft)
    if config.peek("fsdp_config", dict):
        sharded = config.peek("fsdp_config.sharding_strategy") != "NO_SHARD"
        draft.set("compute.parallelism", "fsdp" if sharded and "quantize" not in draft.tree["model"] else None)
        config.take_if("fsdp_config.sharding_strategy", "FULL_SHARD", "NO_SHARD")
        draft.set("train.activation_checkpointing", config.take("fsdp_config.activation_checkpointing", bool))
    draft.set("checkpoint.every", _time(config, "save_interval"))
    if (keep := config.take("save_num_checkpoints_to_keep", int)) is not None:
        if keep < 0:
            draft.set("checkpoint.keep_every", _time(config, "save_interval") or "1000steps")
        else:
            draft.set("checkpoint.keep_last", max(keep, 1))
    if "wandb" in config.peek("loggers", dict, {}):
        config.take_if("loggers.wandb", {})
        draft.set("trackers.wandb", {})
        draft.set("trackers.wandb.project", config.take("loggers.wandb.project", str))
    if "tensorboard" in config.peek("loggers", dict, {}):
        config.take_if("loggers.tensorboard", {})
        draft.set("trackers.tensorboard", {})


def import_model(config: Config, draft: Draft) -> None:
    top = "models.0." if config.peek("models", list) else ""
    model = f"{top}model"
    kind, name = config.take(f"{model}.name", str), config.take(f"{model}.pretrained_model_name_or_path", str)
    if kind == "mpt_causal_lm":
        draft.set("model.architecture.model_type", "mpt")
        for key in ("d_model", "n_heads", "n_layers", "expansion_ratio", "max_seq_len", "vocab_size"):
            draft.set(f"model.architecture.{key}", config.take(f"{model}.{key}", int))
        draft.notes.append("The model is transformers' MPT, which has ALiBi and no biases whatever the file says.")
    elif kind == "hf_causal_lm" and config.take(f"{model}.pretrained", bool, True):
        draft.set("model.pretrained", name or config.values.get("model"))
        advice = "set model.trust_remote_code yourself, once you have read the code"
        config.explain({f"{model}.trust_remote_code": advice})
    elif kind == "hf_causal_lm":
        overrides = config.take(f"{model}.config_overrides", dict, {})
        draft.set("model.architecture", {"model_type": config.values.get("model_type"), **overrides})
        draft.notes.append(f"The model starts from scratch: copy the rest of {name}'s config.json into architecture.")
    else:
        raise config.error(f"{model}.name", f"is {kind!r}. Only hf_causal_lm and mpt_causal_lm carry over")
    tokenizer = config.take(f"{top}tokenizer.name", str)
    draft.set("model.tokenizer", tokenizer if tokenizer != draft.tree["model"].get("pretrained") else None)
    peft = f"{model}.peft_config"
    if config.peek(peft, dict):
        if config.take(f"{peft}.peft_type", str, "LORA").upper() != "LORA":
            raise config.error(f"{peft}.peft_type", "must be LORA: no other kind of adapter carries over")
        config.take_if(f"{peft}.task_type", "CAUSAL_LM")
        draft.set("model.lora.rank", config.take(f"{peft}.r", int, 8))
        draft.set("model.lora.alpha", config.take(f"{peft}.lora_alpha", float, 8))
        draft.set("model.lora.dropout", config.take(f"{peft}.lora_dropout", float))
        draft.set("model.lora.dora", config.take(f"{peft}.use_dora", bool))
        if isinstance(config.peek(f"{peft}.target_modules"), list):
            draft.set_lora_targets(list(map(str, config.take(f"{peft}.target_modules"))), name or "")
        else:
            config.take_if(f"{peft}.target_modules", "all-linear")
            draft.notes.append("LoRA adapts every linear layer, as the file lists none.")


def _data(config: Config, draft: Draft) -> None:
    draft.set("data.train", _path(config, "train_loader", "train_path"))
    if config.peek("eval_loader"):
        listed = config.peek("eval_loader")
        keys = [f"eval_loader.{n}" for n in range(len(listed))] if isinstance(listed, list) else ["eval_loader"]
        draft.set("data.validation", [_path(config, key, "validation_path") for key in keys])
        draft.set("evals.val", {"type": "loss", **_cadence(config, "eval_interval", "eval_subset_num_batches")})
    else:
        draft.notes.append("2% of the rows, at most 500, are held out. data.validation: 0 trains on all, as before.")
    seq_len = config.take("max_seq_len", int) or config.peek("train_loader.dataset.max_seq_len", int)
    draft.set("data.seq_len", seq_len)
    draft.set("data.shuffle", config.take("train_loader.dataset.shuffle", bool))
    for key in (
        "train_loader.dataset.max_seq_len",
        "eval_loader.dataset.max_seq_len",
        "tokenizer.kwargs.model_max_length",
    ):
        config.take_if(key, seq_len)


def _path(config: Config, loader: str, placeholder: str) -> Any:
    dataset = f"{loader}.dataset"
    config.take_if(f"{loader}.name", "finetuning", "text")
    config.take_if(f"{dataset}.decoder_only_format", True)
    config.explain({f"{dataset}.preprocessing_fn": "it is not run; name the fields with data.columns"})
    if not (name := config.take(f"{dataset}.hf_name", str)):
        config.explain({dataset: "MDS shards are not read; give the text or token shards that they were made from"})
        return config.values.get(placeholder)
    split = config.take(f"{dataset}.split", str, "train")
    if files := config.take(f"{dataset}.hf_kwargs.data_files"):
        return files.get(split, files) if isinstance(files, dict) else files
    if folder := config.take(f"{dataset}.hf_kwargs.data_dir", str):
        return f"{folder.rstrip('/')}/{split}*"
    if "://" in name:
        return f"{name.rstrip('/')}/{split}.*"
    if re.search(r"\.(jsonl?|csv|parquet|txt)$", name):
        return name
    return ":".join(filter(None, [name, config.take(f"{dataset}.hf_kwargs.name", str), split]))


def _optimizer(config: Config, draft: Draft) -> None:
    name, lr = config.peek("optimizer.name", str, ""), config.take("optimizer.lr", float)
    decay = config.take("optimizer.weight_decay", float, 1e-5 if name == "decoupled_adamw" else 0)
    config.take_if("optimizer.name", "decoupled_adamw")
    draft.set("train.lr", lr)
    draft.set("train.betas", config.take("optimizer.betas", list))
    draft.set("train.eps", config.take("optimizer.eps", float))
    if name.startswith("decoupled") and decay and lr:
        draft.notes.append(f"Composer does not multiply weight decay by the rate, so {decay:g} is divided by train.lr.")
        decay = float(f"{decay / lr:.6g}")
    draft.set("train.weight_decay", decay)
    clipping = "algorithms.gradient_clipping"
    by_norm = config.peek(f"{clipping}.clipping_type") == "norm" and config.take(f"{clipping}.clipping_type")
    draft.set("train.clip_norm", config.take(f"{clipping}.clipping_threshold", float) if by_norm else 0)
    schedule = _SCHEDULES.get(config.peek("scheduler.name", str, "constant_with_warmup"), "cosine")
    config.take_if("scheduler.name", *_SCHEDULES)
    draft.set("train.warmup", _time(config, "scheduler.t_warmup") or "0steps")
    draft.set("train.schedule", schedule)
    if schedule != "constant":
        draft.set("train.final_lr_ratio", config.take("scheduler.alpha_f", float, 0))


def _cadence(config: Config, interval: str, subset: str) -> dict[str, Any]:
    found: dict[str, Any] = {"every": _time(config, interval), "batch_size": config.take("device_eval_batch_size", int)}
    if "train_loader" in config.tree:
        found |= {"every": found["every"] or "1epochs", "baseline": config.take("eval_first", bool, False)}
    if (batches := config.peek(subset, int, -1)) < 0 or found["batch_size"]:
        config.take(subset)
        found["limit"] = batches * found["batch_size"] if batches > 0 else None
    return {name: value for name, value in found.items() if value is not None}


def import_tasks(configs: list[Config], draft: Draft) -> None:
    """Tasks and a gauntlet may be written in the main file, named by it, or given as files of their own."""
    main = next((config for config in configs if {"model", "models"} & config.tree.keys()), None)
    tasks, gauntlet = _section(configs, "icl_tasks", list), _section(configs, "eval_gauntlet", dict)
    if not tasks and not gauntlet:
        return
    shared: dict[str, Any] = {}
    if main:
        beside = "async_eval" in main.peek("callbacks", dict, {})
        interval = "callbacks.async_eval.interval" if beside else "eval_interval"
        shared = _cadence(main, interval, "icl_subset_num_batches")
        if beside and (gpus := main.take("callbacks.async_eval.compute.gpus", int)):
            shared["compute"] = {"gpus": gpus}
    if isinstance(tasks, Config) and tasks is main and not gauntlet:
        for index in range(len(main.peek("icl_tasks"))):
            _task(main, f"icl_tasks.{index}", shared, draft)
        return
    files = {"tasks": tasks or configs[0].values.get("tasks"), "gauntlet": gauntlet}
    for name, section in (("tasks", "icl_tasks"), ("gauntlet", "eval_gauntlet")):
        if isinstance(holder := files[name], Config):
            holder.take(section)
            files[name] = str(holder.path.absolute())
            draft.notes.append(f"{section} is read from {holder.path} as it is written there, so keep that file.")
    draft.set("evals.gauntlet", {"type": "gauntlet", **{name: path for name, path in files.items() if path}, **shared})
    draft.set("evals.gauntlet.data_root", configs[0].values.optional("data_root"))


def _section(configs: list[Config], key: str, kind: type) -> Config | str | None:
    """The file that holds the section, or else the path that a file gives for it."""
    holders = [config for config in configs if isinstance(config.peek(key), kind)]
    if len(holders) > 1:
        raise holders[1].error(key, f"is also in {holders[0].path}. Import one of the two")
    paths = [config.take(key, str) for config in configs if config not in holders and key in config.tree]
    return holders[0] if holders else next(filter(None, paths), None)


def _task(config: Config, key: str, shared: dict[str, Any], draft: Draft) -> None:
    name = re.sub(r"[^A-Za-z0-9_-]", "_", config.take(f"{key}.label", str, "task"))
    if name in draft.tree.get("evals", {}):
        raise config.error(f"{key}.label", f"is {name}, which another eval has. Give each task its own")
    settings = {name: config.take(f"{key}.{name}") for name in config.peek(key, dict) if name in IclTask.model_fields}
    settings = {field: value for field, value in settings.items() if field != "label" and value is not None}
    draft.set(f"evals.{name}", {"type": "icl", **shared, **settings})
