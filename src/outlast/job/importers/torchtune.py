"""torchtune's fine-tuning, DPO, distillation, evaluation and quantization configs."""

from typing import Any

from outlast.job.importers.config import Config
from outlast.job.importers.draft import Draft

_OUTPUTS = "everything goes into the run's folder; see --dir"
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
# Columns that are recognised as they are.
_KNOWN = {("chosen", "chosen_conversations"), ("rejected", "rejected_conversations"), ("messages", "conversations")}


def _label(config: Config, key: str) -> str:
    return str(config.peek(f"{key}._component_", str, "")).rpartition(".")[2]


def _common(config: Config, draft: Draft) -> None:
    config.explain(_REASONS)
    config.take_if("compile", False)
    config.take_if("enable_activation_offloading", False)
    config.take_if("optimizer_in_bwd", False)
    config.take_if("save_adapter_weights_only", False)
    config.take_if("checkpointer.recipe_checkpoint")
    if "model" in draft.tree:
        same = "this job's own model is used"
        config.explain(dict.fromkeys(("model", "model._component_", "checkpointer", "tokenizer"), same))
        config.take_if("seed", draft.tree.get("seed"))
    else:
        draft.set("model.pretrained", config.take("checkpointer.checkpoint_dir", str) or config.values.get("model_dir"))
        draft.set("seed", config.take("seed", int))


def _precision(config: Config, draft: Draft, key: str) -> None:
    if config.peek("dtype") in ("bf16", "fp32"):
        draft.set(key, "auto" if config.take("dtype") == "bf16" else "fp32")
    note = "dtype bf16 is precision auto: bf16 where the hardware has it. Trained weights stay in fp32."
    if config.peek("dtype") == "bf16":
        draft.notes.append(note)


def import_training(config: Config, draft: Draft) -> None:
    _common(config, draft)
    _precision(config, draft, "train.precision")
    if "lora" in _label(config, "model") or config.peek("model.lora_attn_modules"):
        _lora(config, draft)
    _data(config, draft)
    _objective(config, draft)
    epochs, steps = config.take("epochs", int, 1), config.take("max_steps_per_epoch", int)
    draft.set("train.duration", f"{epochs * steps}steps" if steps else f"{epochs}epochs")
    if steps:
        draft.notes.append("The duration takes max_steps_per_epoch to be reached in every epoch.")
    batch_size = config.take("batch_size", int, 1) * config.take("gradient_accumulation_steps", int, 1)
    draft.set("train.batch_size", batch_size)
    draft.notes.append("train.batch_size is one device's step. If you ran on several, multiply it by their number.")
    _optimizer(config, draft)
    draft.set("train.activation_checkpointing", config.take("enable_activation_checkpointing", bool))
    draft.set("exports.model.format", "hf")
    if "lora" in draft.tree["model"]:
        draft.set("exports.adapter.format", "adapter")
        if config.take("save_adapter_weights_only", bool):
            del draft.tree["exports"]["model"]
    logger = _label(config, "metric_logger")
    if logger in ("WandBLogger", "TensorBoardLogger", "DiskLogger", "StdoutLogger"):
        config.take("metric_logger._component_")
    if logger == "WandBLogger":
        draft.set("trackers.wandb.project", config.take("metric_logger.project", str, "torchtune"))
    if logger == "TensorBoardLogger":
        draft.set("trackers.tensorboard", {})


def _lora(config: Config, draft: Draft) -> None:
    draft.set("model.lora.rank", config.take("model.lora_rank", int, 8))
    draft.set("model.lora.alpha", config.take("model.lora_alpha", float, 16))
    draft.set("model.lora.dropout", config.take("model.lora_dropout", float) or None)
    draft.set("model.lora.dora", config.take("model.use_dora", bool) or None)
    if config.take("model.quantize_base", bool) or _label(config, "model").startswith("qlora"):
        draft.set("model.quantize", "nf4")
    named = config.take("model.lora_attn_modules", list, [])
    targets = ["o_proj" if name == "output_proj" else str(name) for name in named]
    targets += ["gate_proj", "up_proj", "down_proj"] if config.take("model.apply_lora_to_mlp", bool) else []
    targets += ["lm_head"] if config.take("model.apply_lora_to_output", bool) else []
    draft.set_lora_targets(targets, config.peek("model._component_", str, ""))


def _data(config: Config, draft: Draft) -> None:
    listed = config.peek("dataset")
    keys = [f"dataset.{index}" for index in range(len(listed))] if isinstance(listed, list) else ["dataset"]
    sources = [source for key in keys for source in _sources(config, key)]
    if len(keys) == 1:
        paths = [source["path"] for source in sources]
        draft.set("data.train", paths[0] if len(paths) == 1 else paths)
        draft.set("data.columns", sources[0]["columns"] or None)
    else:
        draft.set("data.train", sources)
    if config.peek("dataset_val", dict):
        draft.set("data.validation", [source["path"] for source in _sources(config, "dataset_val")])
        if every := config.take("run_val_every_n_steps", int):
            draft.set("evals.val", {"type": "loss", "every": f"{every}steps"})
    else:
        draft.notes.append("2% of the rows, at most 500, are held out. data.validation: 0 trains on all, as before.")
    draft.set("data.seq_len", config.take("tokenizer.max_seq_len", int))
    draft.set("data.shuffle", config.take("shuffle", bool))


def _sources(config: Config, key: str) -> list[dict[str, Any]]:
    builder = _label(config, key)
    source = config.take(f"{key}.source", str, _HUB_DATASETS.get(builder))
    split = config.peek(f"{key}.split", str, "train")
    if files := config.peek(f"{key}.data_files") or config.peek(f"{key}.data_dir"):
        config.take(f"{key}.data_files" if config.peek(f"{key}.data_files") else f"{key}.data_dir")
        config.take_if(f"{key}.split", "train")
        files = files.get(split, files) if isinstance(files, dict) else files
        paths = files if isinstance(files, list) else [files]
    elif source and source not in ("json", "csv", "parquet", "text"):
        config.take(f"{key}.split")
        paths = [":".join(filter(None, [source, config.take(f"{key}.name", str), split]))]
    else:
        paths = [config.values.get("train_path")]
    columns = config.take(f"{key}.column_map", dict, {})
    if builder == "instruct_dataset":
        columns = {"prompt": columns.get("input", "input"), "completion": columns.get("output", "output")}
    elif builder == "chat_dataset":
        columns = {"messages": config.take(f"{key}.conversation_column", str, "messages")}
        config.take(f"{key}.conversation_style")
    elif builder == "text_completion_dataset":
        columns = {"text": config.take(f"{key}.column", str, "text")}
    if builder in ("instruct_dataset", "chat_dataset", "text_completion_dataset", "preference_dataset", *_HUB_DATASETS):
        config.take(f"{key}._component_")
    config.take_if(f"{key}.train_on_input", False)
    config.take_if(f"{key}.packed", False)
    config.explain({f"{key}._component_": "its own prompt format is not applied; check the rows with `outlast check`"})
    config.explain({f"{key}.train_on_input": "only replies are learned"})
    config.explain({f"{key}.packed": "rows are always packed, and train.batch_size counts rows"})
    columns = {ours: theirs for ours, theirs in columns.items() if ours != theirs and (ours, str(theirs)) not in _KNOWN}
    return [{"path": path, "columns": columns} for path in paths]


def _objective(config: Config, draft: Draft) -> None:
    loss = _label(config, "loss")
    if loss == "DPOLoss":
        draft.set("train.objective", "dpo")
        draft.set("train.beta", config.take("loss.beta", float))
        draft.set("train.label_smoothing", config.take("loss.label_smoothing", float))
    elif "rlhf" in config.peek("loss._component_", str, ""):
        raise config.error("loss._component_", f"is {loss}, and the only preference loss here is DPO's. Use DPOLoss")
    if loss in ("DPOLoss", "CEWithChunkedOutputLoss", "LinearCrossEntropyLoss", "CrossEntropyLoss"):
        config.take("loss._component_")
    if config.peek("teacher_checkpointer") or config.peek("teacher_model"):
        teacher = config.take("teacher_checkpointer.checkpoint_dir", str) or config.values.get("teacher_model_dir")
        draft.set("train.objective", "distill")
        draft.set("train.teacher", teacher)
        draft.set("train.kd_ratio", config.take("kd_ratio", float))
        config.explain({"kd_loss": "the forward KL is used"})
        if _label(config, "kd_loss").startswith("ForwardKL"):
            config.take("kd_loss._component_")


def _optimizer(config: Config, draft: Draft) -> None:
    """Settings that the file leaves out get PyTorch's defaults, which are not ours."""
    name = _label(config, "optimizer")
    config.explain({"optimizer._component_": "AdamW with fp32 state is used", "lr_scheduler": "a cosine is used"})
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
    clip = config.take("clip_grad_norm")
    draft.set("train.clip_norm", 0 if str(clip) in ("None", "inf") else config.peek("clip_grad_norm", float))
    if _label(config, "lr_scheduler") == "get_cosine_schedule_with_warmup" or not config.peek("lr_scheduler"):
        config.take("lr_scheduler._component_")
        config.take_if("lr_scheduler")
    draft.set("train.warmup", f"{config.take('lr_scheduler.num_warmup_steps', int, 0)}steps")
    draft.set("train.schedule", "cosine" if config.peek("lr_scheduler") else "constant")
    draft.set("train.final_lr_ratio", 0 if config.peek("lr_scheduler") else None)


def import_evaluation(config: Config, draft: Draft) -> None:
    _common(config, draft)
    taken = draft.tree.get("evals", {})
    name = next(name for name in ("harness", *(f"harness{n}" for n in range(2, len(taken) + 2))) if name not in taken)
    draft.set(f"evals.{name}", {"type": "harness", "tasks": config.take("tasks")})
    for key in ("limit", "batch_size"):
        draft.set(f"evals.{name}.{key}", config.take(key, int))
    _precision(config, draft, f"evals.{name}.precision")
    config.take_if("quantizer")
    config.take_if("enable_kv_cache", True)
    config.explain({"max_seq_length": "the model's own limit is used", "quantizer": "each export is scored as well"})


def import_quantization(config: Config, draft: Draft) -> None:
    _common(config, draft)
    formats = {"Int8DynActInt4Weight": "w4a8", "Int4WeightOnly": "int4", "Int8WeightOnly": "int8"}
    name = _label(config, "quantizer")
    found = next((ours for theirs, ours in formats.items() if name.startswith(theirs)), None)
    if not found:
        raise config.error("quantizer._component_", f"is {name!r}. The ones that carry over are {', '.join(formats)}")
    config.take("quantizer._component_")
    draft.set(f"exports.{found}.format", found)
    if found != "int8":
        draft.set(f"exports.{found}.group_size", config.take("quantizer.groupsize", int))
    draft.notes.append(f"The {found} export is in the compressed-tensors format, not torchao's.")
