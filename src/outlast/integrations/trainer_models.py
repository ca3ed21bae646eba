"""A `Trainer`'s model as the built-in evals and exports take one.

Each checkpoint carries the model's small files. From those and its weights a temporary folder is made, which then is
the `model.pretrained` of a job that does not train.
"""

import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from peft import PeftModel, load_peft_weights
from torch import Tensor
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from outlast.context import Checkpoint
from outlast.context.checkpoint import lazy_tensors
from outlast.errors import InputError
from outlast.exports.exporter import check_exports
from outlast.exports.quantize.calibration import ROWS_FILE, sample
from outlast.exports.tensors import Source
from outlast.inference.generation import context_limit
from outlast.job.resolved import ModelJob
from outlast.job.settings.job import Job
from outlast.job.settings.training import Lora, Model
from outlast.models.configs import read_config
from outlast.models.hub.files import ADAPTER_CONFIG, is_adapter, is_commit, model_folder
from outlast.models.hub.origins import KEY
from outlast.models.loading import adapters
from outlast.models.loading.loader import Weights
from outlast.models.loading.starting_model import empty_model
from outlast.models.loading.stored_weights import Files, Naming
from outlast.models.loading.weight_files import write_weights
from outlast.system import scratch
from outlast.training.validation import evaluator_of

FILES = "model_files"
_START = "start.json"


def start_of(trainer: Any) -> str | None:
    """The name of the model that it starts from, empty from scratch, or None for a model that we cannot load."""
    model = _base(trainer.model)
    if not isinstance(model, PreTrainedModel) or not tokenizer_of(trainer):
        return None
    if not (name := str(model.name_or_path)) and model is not trainer.model:
        return None
    return str(Path(name).resolve()) if name and Path(name).is_dir() else name


def small_files(trainer: Any) -> dict[str, Tensor]:
    """Config, tokenizer, any adapter's settings, and rows to calibrate on: the bytes of each."""
    model, name, rows = _base(trainer.model), start_of(trainer), trainer.train_dataset
    commit = getattr(model.config, "_commit_hash", None)
    start = {"pretrained": name, "revision": commit if commit and is_commit(commit) else None}
    start["quantize"] = "nf4" if getattr(model, "is_loaded_in_4bit", False) else None
    is_bf16 = trainer.args.bf16 or model.dtype == torch.bfloat16
    start["precision"] = "bf16" if is_bf16 else "fp16" if trainer.args.fp16 or model.dtype == torch.float16 else "fp32"
    with scratch.temporary_folder() as folder:
        tokenizer_of(trainer).save_pretrained(folder)
        if model.can_generate():
            (folder / "generation_config.json").write_text(model.generation_config.to_json_string())
        if adapter := getattr(trainer.model, "active_peft_config", None):
            adapter.save_pretrained(folder)
            saved = json.loads((folder / ADAPTER_CONFIG).read_bytes())
            saved |= {"base_model_name_or_path": name, "revision": start["revision"]}
            saved["task_type"] = saved["task_type"] or "CAUSAL_LM"
            (folder / ADAPTER_CONFIG).write_text(json.dumps(saved, sort_keys=True))
        else:
            model.config.save_pretrained(folder)
        (folder / _START).write_text(json.dumps(start))
        if hasattr(rows, "__len__") and hasattr(rows, "__getitem__"):
            # Reading a row may draw random numbers, but the callback seeds each step.
            drawn = sample(len(rows), lambda index: _token_rows(rows[index]), model.config)
            (folder / ROWS_FILE).write_text(json.dumps(drawn))
        files = {file.relative_to(folder).as_posix(): file for file in sorted(folder.rglob("*")) if file.is_file()}
        return {key: torch.tensor(bytearray(file.read_bytes()), dtype=torch.uint8) for key, file in files.items()}


def _token_rows(row: Any) -> list[Any]:
    """Under the names of transformers, or of TRL's pairs."""
    row = row if isinstance(row, Mapping) else {}
    keys = ("input_ids",) if "input_ids" in row else ("prompt_ids", "chosen_ids")
    return [[token for key in keys for token in row[key]]] if all(key in row for key in keys) else []


def _base(model: Any) -> Any:
    return model.get_base_model() if isinstance(model, PeftModel) else model


def tokenizer_of(trainer: Any) -> Any:
    tokenizer = getattr(trainer.processing_class, "tokenizer", trainer.processing_class)
    return tokenizer if isinstance(tokenizer, PreTrainedTokenizerBase) else None


@contextmanager
def job_of_files(job: Job, files: Mapping[str, Tensor]) -> Iterator[tuple[ModelJob, Model | None]]:
    """A job on a folder that has no weights yet, and the model that training started from."""
    start = json.loads(files[_START].numpy().tobytes())
    with scratch.temporary_folder() as parent:
        # The card names the folder.
        folder = parent / (Path(start["pretrained"]).name or "from-scratch")
        for name in files:
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_bytes(files[name].numpy().tobytes())
        base = Model(pretrained=start["pretrained"], revision=start["revision"]) if start["pretrained"] else None
        model = whole = Model(pretrained=str(folder))
        if base and is_adapter(folder):
            model, whole = model.model_copy(update={"lora": Lora(), "quantize": start["quantize"]}), base
        length = job.data.seq_len or min(context_limit(read_config(whole, KEY)), 2048)
        own = job.changed(data={"seq_len": length}, train={"precision": start["precision"]})
        yield ModelJob.of(own.model_copy(update={"model": model, "entrypoint": None})), base


def _on_start(job: ModelJob, start: Model) -> ModelJob:
    return job.model_copy(update={"model": start.model_copy(update={"tokenizer": job.model.pretrained})})


def check(job: Job, files: Mapping[str, Tensor]) -> list[str]:
    """Raises InputError for an eval or export that would fail, and returns warnings."""
    with job_of_files(job, files) as (own, start):
        folder = Path(str(own.model.pretrained))
        for name, export in job.exports.items():
            if export.format == "adapter" and not is_adapter(folder):
                raise InputError(f"exports.{name}: this Trainer's model has no adapters.", f"exports.{name}")
        own = _on_start(own, start) if start and is_adapter(folder) else own  # the adapters have no weights yet
        evaluator, whole = evaluator_of(own), {key: it for key, it in job.exports.items() if it.format != "adapter"}
        warnings = evaluator.check(job.best, job.exports)[2]
        return warnings + check_exports(
            Source(own.model_spec, evaluator.inputs.tokenizer, data=evaluator.inputs.data), whole
        )


@contextmanager
def trainers_model(job: Job, checkpoint: Checkpoint, at_start: bool) -> Iterator[tuple[ModelJob, Weights]]:
    """The checkpoint's model, or the one that its training started from."""
    try:
        files, weights = lazy_tensors(checkpoint, FILES), lazy_tensors(checkpoint, "model")
    except KeyError:
        cause = f"Checkpoint {checkpoint.step} does not say what its model is."
        raise InputError(f"{cause} Train on under TrainerCallback, with the tokenizer as processing_class.") from None
    with job_of_files(job, files) as (own, start):
        folder = Path(str(own.model.pretrained))
        if at_start and not start:
            raise InputError("This Trainer started from scratch, so the run has no step 0.")
        if at_start and start:
            yield _on_start(own, start), None
        elif is_adapter(folder):
            saved = ({_in_adapter_file(key): weights[key]} for key in weights if _is_adapters(key))
            write_weights(saved, folder, "adapter_model", float("inf"))
            if adapters.continued_adapter(own.model_spec):
                yield own, load_peft_weights(str(folder), "cpu")
            else:
                yield own.changed(model={"lora": None, "quantize": None}), None
        else:
            write_weights(_whole(own, weights, start), folder)
            yield own, None


def _is_adapters(key: str) -> bool:
    return ".default" in key


def _in_adapter_file(key: str) -> str:
    return adapters.name_in_adapter_file(key).replace(".modules_to_save", "")


def _whole(job: ModelJob, weights: Mapping[str, Tensor], start: Model | None) -> Iterator[dict[str, Tensor]]:
    """As `save_pretrained` names them. What was frozen comes from the starting model."""
    with torch.random.fork_rng(devices=[]):
        model = empty_model(job.model_spec, read_config(job.model, KEY), torch.float32)
    state = model.state_dict()
    tensors = {name: state[name] for name, _ in (*model.named_parameters(), *model.named_buffers()) if name in state}
    naming, frozen = Naming.usual(model, tensors), tensors.keys() - weights.keys()
    if frozen and start:
        files = Files(model_folder(str(start.pretrained), start.revision, weights=True, key=KEY)[0])
        stored = Naming(model, files.shapes)
    if lacking := [name for name in frozen if not start or name not in stored]:
        raise InputError(f"{min(lacking)} was frozen, so no checkpoint has it, and no starting model does.")
    for group in naming.groups.values():
        yield naming.as_stored(
            group, {it: stored.read(it, files) if it in frozen else weights[it] for it in group.shapes}
        )
