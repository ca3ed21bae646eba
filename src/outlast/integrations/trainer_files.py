"""The small files that describe a `Trainer`'s model, which each of its checkpoints carries."""

from __future__ import annotations

import json
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Literal, TypedDict

import torch
from peft import PeftConfig, PeftModel
from torch import Tensor
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from outlast.exports.quantize.calibration import ROWS_FILE, draw_calibration_rows
from outlast.models.hub.files import ADAPTER_CONFIG, is_commit
from outlast.system import scratch

if TYPE_CHECKING:  # Evals and exports read these files too, and should not pay for importing Trainer.
    from transformers import Trainer

FILES_KEY = "model_files"
"""The key under which a checkpoint holds the files."""
START_FILE = "start.json"


class TrainingStart(TypedDict):
    """The content of `START_FILE`: the model that training started from, and how it was held."""

    pretrained: str | None
    """A hub name or a folder. Empty for a model from scratch."""
    revision: str | None
    quantize: Literal["nf4"] | None
    precision: str


def base_model_of(trainer: Trainer) -> PreTrainedModel:
    """Return the trainer's model, without peft's wrapper if it has one."""
    return trainer.model.get_base_model() if isinstance(trainer.model, PeftModel) else trainer.model


def tokenizer_of(trainer: Trainer) -> PreTrainedTokenizerBase | None:
    """Return the tokenizer that is the trainer's `processing_class` or lies within it, or None if there is none."""
    tokenizer = getattr(trainer.processing_class, "tokenizer", trainer.processing_class)
    return tokenizer if isinstance(tokenizer, PreTrainedTokenizerBase) else None


def hub_commit_of(model: PreTrainedModel) -> str | None:
    """Return the commit on the hub that the model was loaded from, or None if it came from elsewhere."""
    commit = getattr(model.config, "_commit_hash", None)
    return commit if commit and is_commit(commit) else None


def starting_model_of(trainer: Trainer) -> str | None:
    """Return the hub name or absolute folder of the model that the trainer starts from.

    The result is empty for a model from scratch, and None for a model that outlast could not load again.
    """
    model = base_model_of(trainer)
    if not isinstance(model, PreTrainedModel) or not tokenizer_of(trainer):
        return None
    name = str(model.name_or_path)
    if not name:
        has_adapters = model is not trainer.model
        return None if has_adapters else ""
    return str(Path(name).resolve()) if Path(name).is_dir() else name


def small_files(trainer: Trainer) -> dict[str, Tensor]:
    """Return the model's config, its tokenizer, any adapter's settings, and rows to calibrate on, as files.

    Each file is a tensor of bytes under the file's name, so that a checkpoint can hold it.
    """
    model = base_model_of(trainer)
    tokenizer = tokenizer_of(trainer)
    assert tokenizer
    start = TrainingStart(
        pretrained=starting_model_of(trainer),
        revision=hub_commit_of(model),
        quantize="nf4" if getattr(model, "is_loaded_in_4bit", False) else None,
        precision=_precision_of(trainer),
    )
    with scratch.temporary_folder() as folder:
        tokenizer.save_pretrained(folder)
        if model.can_generate():
            (folder / "generation_config.json").write_text(model.generation_config.to_json_string())
        if adapter_config := getattr(trainer.model, "active_peft_config", None):
            _save_adapter_config(adapter_config, start, folder)
        else:
            model.config.save_pretrained(folder)
        (folder / START_FILE).write_text(json.dumps(start))
        rows = trainer.train_dataset
        if hasattr(rows, "__len__") and hasattr(rows, "__getitem__"):
            # Reading a row may draw random numbers, but the callback seeds each step.
            calibration_rows = draw_calibration_rows(
                len(rows), lambda index: _token_sequences(rows[index]), model.config
            )
            (folder / ROWS_FILE).write_text(json.dumps(calibration_rows))
        return _read_as_tensors(folder)


def _precision_of(trainer: Trainer) -> str:
    dtype = base_model_of(trainer).dtype
    if trainer.args.bf16 or dtype == torch.bfloat16:
        return "bf16"
    if trainer.args.fp16 or dtype == torch.float16:
        return "fp16"
    return "fp32"


def _save_adapter_config(config: PeftConfig, start: TrainingStart, folder: Path) -> None:
    """Save an adapter's settings so that they name the exact starting model, and a task."""
    config.save_pretrained(folder)
    saved = json.loads((folder / ADAPTER_CONFIG).read_bytes())
    saved |= {"base_model_name_or_path": start["pretrained"], "revision": start["revision"]}
    saved["task_type"] = saved["task_type"] or "CAUSAL_LM"
    (folder / ADAPTER_CONFIG).write_text(json.dumps(saved, sort_keys=True))


def _token_sequences(row: object) -> list[list[int]]:
    """Return a list with the token ids of a dataset's row, or an empty list if the row has none.

    They are its `input_ids`, as transformers names them, or the prompt and the chosen answer of one of TRL's pairs.
    """
    if not isinstance(row, Mapping):
        return []
    if "input_ids" in row:
        return [list(row["input_ids"])]
    if "prompt_ids" in row and "chosen_ids" in row:
        return [[*row["prompt_ids"], *row["chosen_ids"]]]
    return []


def _read_as_tensors(folder: Path) -> dict[str, Tensor]:
    """Return the bytes of each file under `folder`, by its relative path."""
    tensors = {}
    for file in sorted(folder.rglob("*")):
        if file.is_file():
            tensors[file.relative_to(folder).as_posix()] = torch.tensor(bytearray(file.read_bytes()), dtype=torch.uint8)
    return tensors
