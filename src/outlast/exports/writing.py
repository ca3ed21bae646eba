"""Writing an export's files."""

import json
import math
import shutil
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from outlast.errors import InputError
from outlast.exports.quantizing import FORMATS, choose_scheme, quantization_config, quantized
from outlast.exports.shards import write_weights
from outlast.exports.tensors import Layout, stream_tensors
from outlast.job.settings import Job
from outlast.training.configs import load_config
from outlast.training.hardware import DTYPES, choose_precision
from outlast.training.hub import model_folder
from outlast.training.tokenizer import load_tokenizer, stop_token_ids


def write_export(
    job: Job, name: str, weights: Mapping[str, Tensor] | None, folder: Path, facts: Mapping[str, Any]
) -> None:
    """Fill the empty `folder` from a checkpoint's weights, or with None from the starting model."""
    assert job.model
    tokenizer = load_tokenizer(job)
    layout, source, commit = Layout(job, tokenizer), None, None
    if job.model.pretrained:
        source, commit = model_folder(job.model.pretrained, job.model.revision, weights=False, key="model.pretrained")
    if job.exports[name].format == "adapter":
        if weights is None:
            raise InputError("The starting model has no adapters. Export a later step, or another format.")
        config = layout.adapted.peft_config["default"]
        config.base_model_name_or_path = job.model.pretrained if commit else str(source)
        config.revision, config.inference_mode = commit, True
        config.save_pretrained(folder)
        write_weights(({key: weights[key]} for key in weights), folder, "adapter_model", math.inf)
    else:
        _write_model(job, name, tokenizer, layout, weights, folder, facts)
        for code in source.glob("*.py") if source and job.model.trust_remote_code else ():
            shutil.copyfile(code, folder / code.name)
    tokenizer.save_pretrained(folder)
    (folder / "generation_config.json").write_text(json.dumps(_generation_config(tokenizer, source), indent=2) + "\n")


def _write_model(
    job: Job,
    name: str,
    tokenizer: Any,
    layout: Layout,
    weights: Mapping[str, Tensor] | None,
    folder: Path,
    facts: Mapping[str, Any],
) -> None:
    export, model = job.exports[name], layout.model
    scheme = choose_scheme(layout, export, f"exports.{name}") if export.format in FORMATS else None
    # A trained model is stored as it was computed, so that loading it repeats its scores. Others keep their type.
    computed = DTYPES[facts.get("precision") or choose_precision(job.train.precision, "cpu")]
    saved = load_config(job, tokenizer).dtype or torch.float32
    exact = computed if weights is not None else saved
    dtype = exact if not scheme or exact == torch.float16 else torch.bfloat16
    buffers = {name for name, tensor in layout.tensors.items() if not isinstance(tensor, nn.Parameter)}
    always_fp32 = getattr(model, "_keep_in_fp32_modules_strict", None) or ()

    def groups() -> Iterator[dict[str, Tensor]]:
        for key, tensor in stream_tensors(job, tokenizer, layout, weights, exact):
            if scheme and key in scheme.layers:
                yield quantized(key, tensor, scheme, dtype)
            else:
                as_it_is = key in buffers or not tensor.is_floating_point() or any(part in key for part in always_fp32)
                yield {key: tensor if as_it_is else tensor.to(dtype)}

    write_weights(groups(), folder)
    config = model.config
    config.architectures = [type(model).__name__]
    config.dtype = config.get_text_config().dtype = dtype
    if scheme:
        config.quantization_config = quantization_config(scheme)
    config.save_pretrained(folder)


def _generation_config(tokenizer: Any, source: Path | None) -> dict[str, Any]:
    """The base model's, which may hold its makers' sampling settings, with the template's stop tokens added."""
    file = source and source / "generation_config.json"
    settings = json.loads(file.read_bytes()) if file and file.exists() else {}
    own = settings.get("eos_token_id")
    own = own if isinstance(own, list) else [] if own is None else [own]
    # With another tokenizer than the model's, its old stop ids are ordinary text.
    special = [token for token in own if token in tokenizer.added_tokens_decoder]
    settings.pop("_from_model_config", None)
    stops = list(dict.fromkeys([*stop_token_ids(tokenizer), *special]))
    return settings | {
        "bos_token_id": tokenizer.bos_token_id,
        "eos_token_id": stops,
        "pad_token_id": tokenizer.pad_token_id,
    }
