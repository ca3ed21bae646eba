"""Importing torchtune's fine-tuning, DPO, distillation, evaluation and quantization configs."""

from typing import Any

from outlast.job.importers.config import Config
from outlast.job.importers.draft import HELD_OUT_NOTE, Draft

_OUTPUTS = "everything goes into the run's folder; see --dir"
# Why each of these settings, if it is left over, has no equal in a job.
_REASONS = {
    "checkpointer": "the model folder's own files are read",
    "teacher_checkpointer": "the model folder's own files are read",
    "checkpointer.output_dir": _OUTPUTS,
    "teacher_checkpointer.output_dir": _OUTPUTS,
    "output_dir": _OUTPUTS,
    "model._component_": "the architecture comes from the model's config.json",
    "teacher_model": "the architecture comes from the model's config.json",
    "tokenizer": "the model folder's tokenizer and chat template are used",
    "metric_logger": "metrics are kept in the run; see trackers for more",
    "resume_from_checkpoint": "repeating `outlast run` continues a run",
    "device": "a GPU is used if there is one",
    "profiler": "there is no built-in profiler",
    "optimizer.fused": "the optimizer is always fused",
    "log_every_n_steps": "every step is recorded",
    "log_peak_memory_stats": "peak memory is always recorded",
}
_HUB_DATASETS = {
    "alpaca_dataset": "tatsu-lab/alpaca",
    "alpaca_cleaned_dataset": "yahma/alpaca-cleaned",
    "slimorca_dataset": "Open-Orca/SlimOrca-Dedup",
    "hh_rlhf_helpful_dataset": "RLHFlow/HH-RLHF-Helpful-standard",
}
# Pairs of a field and a column that a job recognises without being told.
_RECOGNISED_COLUMNS = {
    ("chosen", "chosen_conversations"),
    ("rejected", "rejected_conversations"),
    ("messages", "conversations"),
}
_DATASET_BUILDERS = ("instruct_dataset", "chat_dataset", "text_completion_dataset", "preference_dataset")
_FILE_LOADERS = ("json", "csv", "parquet", "text")
_EXPORT_FORMATS = {"Int8DynActInt4Weight": "w4a8", "Int4WeightOnly": "int4", "Int8WeightOnly": "int8"}


def import_training(config: Config, draft: Draft) -> None:
    """Set the model, data, training, exports and trackers of a fine-tuning, DPO or distillation config."""
    _import_model(config, draft)
    _import_precision(config, draft, "train.precision")
    if "lora" in _component_name(config, "model") or config.peek("model.lora_attn_modules"):
        _import_lora(config, draft)
    _import_data(config, draft)
    _import_objective(config, draft)
    _import_duration_and_batch_size(config, draft)
    _import_optimizer(config, draft)
    _import_schedule(config, draft)
    draft.set("train.activation_checkpointing", config.take("enable_activation_checkpointing", bool))
    draft.set("exports.model.format", "hf")
    if "lora" in draft.tree["model"]:
        draft.set("exports.adapter.format", "adapter")
        if config.take("save_adapter_weights_only", bool):
            del draft.tree["exports"]["model"]
    _import_logger(config, draft)


def import_evaluation(config: Config, draft: Draft) -> None:
    """Add a `harness` eval for an evaluation config. Further ones are named `harness2`, `harness3` and so on."""
    _import_model(config, draft)
    name = "harness"
    number = 1
    while name in draft.tree.get("evals", {}):
        number += 1
        name = f"harness{number}"
    draft.set(f"evals.{name}", {"type": "harness", "tasks": config.take("tasks")})
    for key in ("limit", "batch_size"):
        draft.set(f"evals.{name}.{key}", config.take(key, int))
    _import_precision(config, draft, f"evals.{name}.precision")
    config.take_if("quantizer")
    config.take_if("enable_kv_cache", True)
    config.explain({"max_seq_length": "the model's own limit is used", "quantizer": "each export is scored as well"})


def import_quantization(config: Config, draft: Draft) -> None:
    """Add the export that matches a quantization config's quantizer, or refuse a quantizer that has none."""
    _import_model(config, draft)
    quantizer = _component_name(config, "quantizer")
    formats = [format for prefix, format in _EXPORT_FORMATS.items() if quantizer.startswith(prefix)]
    if not formats:
        known = ", ".join(_EXPORT_FORMATS)
        raise config.error("quantizer._component_", f"is {quantizer!r}. The ones that carry over are {known}")
    format = formats[0]
    config.take("quantizer._component_")
    draft.set(f"exports.{format}.format", format)
    if format != "int8":
        draft.set(f"exports.{format}.group_size", config.take("quantizer.groupsize", int))
    draft.notes.append(f"The {format} export is in the compressed-tensors format, not torchao's.")


def _component_name(config: Config, key: str) -> str:
    """Return the last part of a section's `_component_`, such as `AdamW`, or "" if it has none."""
    return str(config.peek(f"{key}._component_", str, "")).rpartition(".")[2]


def _import_model(config: Config, draft: Draft) -> None:
    """Set the model and the seed unless an earlier file has, and handle the settings that every kind of config has."""
    config.explain(_REASONS)
    config.take_if("compile", False)
    config.take_if("enable_activation_offloading", False)
    config.take_if("optimizer_in_bwd", False)
    config.take_if("save_adapter_weights_only", False)
    config.take_if("checkpointer.recipe_checkpoint")
    if "model" in draft.tree:
        reason = "this job's own model is used"
        config.explain(dict.fromkeys(("model", "model._component_", "checkpointer", "tokenizer"), reason))
        config.take_if("seed", draft.tree.get("seed"))
    else:
        folder = config.take("checkpointer.checkpoint_dir", str) or config.placeholders.get("model_dir")
        draft.set("model.pretrained", folder)
        draft.set("seed", config.take("seed", int))


def _import_precision(config: Config, draft: Draft, key: str) -> None:
    """Set the job's precision at `key` from the config's `dtype`, if that is bf16 or fp32."""
    dtype = config.peek("dtype")
    if dtype not in ("bf16", "fp32"):
        return
    config.take("dtype")
    draft.set(key, "auto" if dtype == "bf16" else "fp32")
    if dtype == "bf16":
        draft.notes.append(
            "dtype bf16 is precision auto: bf16 where the hardware has it. Trained weights stay in fp32."
        )


def _import_lora(config: Config, draft: Draft) -> None:
    draft.set("model.lora.rank", config.take("model.lora_rank", int, 8))
    draft.set("model.lora.alpha", config.take("model.lora_alpha", float, 16))
    draft.set("model.lora.dropout", config.take("model.lora_dropout", float) or None)
    draft.set("model.lora.dora", config.take("model.use_dora", bool) or None)
    if config.take("model.quantize_base", bool) or _component_name(config, "model").startswith("qlora"):
        draft.set("model.quantize", "nf4")
    attention_layers = config.take("model.lora_attn_modules", list, [])
    targets = ["o_proj" if name == "output_proj" else str(name) for name in attention_layers]
    if config.take("model.apply_lora_to_mlp", bool):
        targets += ["gate_proj", "up_proj", "down_proj"]
    if config.take("model.apply_lora_to_output", bool):
        targets.append("lm_head")
    draft.set_lora_targets(targets, config.peek("model._component_", str, ""))


def _import_data(config: Config, draft: Draft) -> None:
    datasets = config.peek("dataset")
    keys = [f"dataset.{index}" for index in range(len(datasets))] if isinstance(datasets, list) else ["dataset"]
    sources = [source for key in keys for source in _take_sources(config, key)]
    if len(keys) == 1:
        paths = [source["path"] for source in sources]
        draft.set("data.train", paths[0] if len(paths) == 1 else paths)
        draft.set("data.columns", sources[0]["columns"] or None)
    else:
        draft.set("data.train", sources)
    if config.peek("dataset_val", dict):
        draft.set("data.validation", [source["path"] for source in _take_sources(config, "dataset_val")])
        if every := config.take("run_val_every_n_steps", int):
            draft.set("evals.val", {"type": "loss", "every": f"{every}steps"})
    else:
        draft.notes.append(HELD_OUT_NOTE)
    draft.set("data.seq_len", config.take("tokenizer.max_seq_len", int))
    draft.set("data.shuffle", config.take("shuffle", bool))


def _take_sources(config: Config, key: str) -> list[dict[str, Any]]:
    """Take the dataset at `key`, and return a source of `data.train`, with `path` and `columns`, for each file."""
    builder = _component_name(config, key)
    paths = _take_paths(config, key, builder)
    columns = _take_columns(config, key, builder)
    if builder in _DATASET_BUILDERS or builder in _HUB_DATASETS:
        config.take(f"{key}._component_")
    config.take_if(f"{key}.train_on_input", False)
    config.take_if(f"{key}.packed", False)
    config.explain({f"{key}._component_": "its own prompt format is not applied; check the rows with `outlast check`"})
    config.explain({f"{key}.train_on_input": "only replies are learned"})
    config.explain({f"{key}.packed": "rows are always packed, and train.batch_size counts rows"})
    return [{"path": path, "columns": columns} for path in paths]


def _take_paths(config: Config, key: str, builder: str) -> list[Any]:
    """Return the files or the hub dataset of the dataset at `key`, or a placeholder if it names neither."""
    source = config.take(f"{key}.source", str, _HUB_DATASETS.get(builder))
    split = config.peek(f"{key}.split", str, "train")
    files_key = f"{key}.data_files" if config.peek(f"{key}.data_files") else f"{key}.data_dir"
    if config.peek(files_key):
        files = config.take(files_key)
        config.take_if(f"{key}.split", "train")
        if isinstance(files, dict):
            files = files.get(split, files)
        return files if isinstance(files, list) else [files]
    if source and source not in _FILE_LOADERS:
        config.take(f"{key}.split")
        subset = config.take(f"{key}.name", str)
        return [":".join(part for part in (source, subset, split) if part)]
    return [config.placeholders.get("train_path")]


def _take_columns(config: Config, key: str, builder: str) -> dict[str, Any]:
    """Return the `columns` of the dataset at `key`, without those that a job would find by itself."""
    columns = config.take(f"{key}.column_map", dict, {})
    if builder == "instruct_dataset":
        columns = {"prompt": columns.get("input", "input"), "completion": columns.get("output", "output")}
    elif builder == "chat_dataset":
        columns = {"messages": config.take(f"{key}.conversation_column", str, "messages")}
        config.take(f"{key}.conversation_style")
    elif builder == "text_completion_dataset":
        columns = {"text": config.take(f"{key}.column", str, "text")}
    return {
        field: column
        for field, column in columns.items()
        if field != column and (field, str(column)) not in _RECOGNISED_COLUMNS
    }


def _import_objective(config: Config, draft: Draft) -> None:
    """Set DPO or distillation if the config asks for either, and refuse any other preference loss."""
    loss = _component_name(config, "loss")
    if loss == "DPOLoss":
        draft.set("train.objective", "dpo")
        draft.set("train.beta", config.take("loss.beta", float))
        draft.set("train.label_smoothing", config.take("loss.label_smoothing", float))
    elif "rlhf" in config.peek("loss._component_", str, ""):
        raise config.error("loss._component_", f"is {loss}, and the only preference loss here is DPO's. Use DPOLoss")
    if loss in ("DPOLoss", "CEWithChunkedOutputLoss", "LinearCrossEntropyLoss", "CrossEntropyLoss"):
        config.take("loss._component_")
    if config.peek("teacher_checkpointer") or config.peek("teacher_model"):
        teacher = config.take("teacher_checkpointer.checkpoint_dir", str)
        draft.set("train.objective", "distill")
        draft.set("train.teacher", teacher or config.placeholders.get("teacher_model_dir"))
        draft.set("train.kd_ratio", config.take("kd_ratio", float))
        config.explain({"kd_loss": "the forward KL is used"})
        if _component_name(config, "kd_loss").startswith("ForwardKL"):
            config.take("kd_loss._component_")


def _import_duration_and_batch_size(config: Config, draft: Draft) -> None:
    epochs = config.take("epochs", int, 1)
    steps_per_epoch = config.take("max_steps_per_epoch", int)
    if steps_per_epoch:
        draft.set("train.duration", f"{epochs * steps_per_epoch}steps")
        draft.notes.append("The duration takes max_steps_per_epoch to be reached in every epoch.")
    else:
        draft.set("train.duration", f"{epochs}epochs")
    batch_size = config.take("batch_size", int, 1) * config.take("gradient_accumulation_steps", int, 1)
    draft.set("train.batch_size", batch_size)
    draft.notes.append("train.batch_size is one device's step. If you ran on several, multiply it by their number.")


def _import_optimizer(config: Config, draft: Draft) -> None:
    """Set the optimizer and clipping. Settings that the file leaves out get PyTorch's defaults, and not a job's."""
    name = _component_name(config, "optimizer")
    config.explain({"optimizer._component_": "AdamW with fp32 state is used"})
    if name in ("AdamW", "SGD"):
        config.take("optimizer._component_")
    draft.set("train.lr", config.take("optimizer.lr", float, 1e-3))
    if name == "SGD":
        draft.set("train.optimizer", "sgd")
        draft.set("train.momentum", config.take("optimizer.momentum", float))
    else:
        draft.set("train.betas", config.take("optimizer.betas", list, [0.9, 0.999]))
        draft.set("train.eps", config.take("optimizer.eps", float))
    draft.set("train.weight_decay", config.take("optimizer.weight_decay", float, 0.01 if "AdamW" in name else 0))
    is_unclipped = str(config.take("clip_grad_norm")) in ("None", "inf")
    draft.set("train.clip_norm", 0 if is_unclipped else config.peek("clip_grad_norm", float))


def _import_schedule(config: Config, draft: Draft) -> None:
    """Set a cosine down to zero if the config has any scheduler, and a constant rate if it has none."""
    config.explain({"lr_scheduler": "a cosine is used"})
    has_scheduler = bool(config.peek("lr_scheduler"))
    if _component_name(config, "lr_scheduler") == "get_cosine_schedule_with_warmup" or not has_scheduler:
        config.take("lr_scheduler._component_")
        config.take_if("lr_scheduler")
    draft.set("train.warmup", f"{config.take('lr_scheduler.num_warmup_steps', int, 0)}steps")
    draft.set("train.schedule", "cosine" if has_scheduler else "constant")
    if has_scheduler:
        draft.set("train.final_lr_ratio", 0)


def _import_logger(config: Config, draft: Draft) -> None:
    logger = _component_name(config, "metric_logger")
    if logger in ("WandBLogger", "TensorBoardLogger", "DiskLogger", "StdoutLogger"):
        config.take("metric_logger._component_")
    if logger == "WandBLogger":
        draft.set("trackers.wandb.project", config.take("metric_logger.project", str, "torchtune"))
    if logger == "TensorBoardLogger":
        draft.set("trackers.tensorboard", {})
