"""The adapters alone, as peft saves them."""

import math
from pathlib import Path

from transformers import AutoModelForCausalLM

from outlast.errors import InputError
from outlast.exports.formats.base import Format, write_tokenizer
from outlast.exports.tensors import Source
from outlast.job.eval_settings import Export
from outlast.job.resolved import ModelSpec
from outlast.models.adapters import continued_adapter
from outlast.models.configs import auto_class
from outlast.models.weight_files import write_weights


class Adapter(Format):
    loaders = "peft", "AutoPeftModelForCausalLM", "AutoPeftModel"
    libraries = ("transformers", "peft")

    def check(self, source: Source, export: Export, name: str) -> list[str]:
        if not source.spec.lora:
            raise InputError("This run trained no adapters. Use another --format.")
        if source.origin and source.origin.adapter and not continued_adapter(source.spec):
            cause = f"exports.{name}: new adapters over the merged {source.spec.pretrained} would fit no stored model."
            fix = "Use format: hf; or leave model.lora's settings and model.add_tokens out, to go on with that adapter."
            raise InputError(f"{cause} {fix}", f"exports.{name}.format")
        return []

    def write(self, source: Source, export: Export, name: str, folder: Path) -> None:
        if (weights := source.weights) is None:
            raise InputError("The starting model has no adapters. Export a later step, or another format.")
        config, origin = source.layout.adapted.peft_config["default"], source.origin
        assert origin
        config.base_model_name_or_path = origin.name if origin.commit else str(origin.folder)
        config.revision, config.inference_mode = origin.commit, True
        if auto_class(source.config, source.spec) is not AutoModelForCausalLM:
            # peft's AutoPeftModel then builds the class that was trained.
            kind, config.task_type = type(source.layout.model), None
            config.auto_mapping = {"base_model_class": kind.__name__, "parent_library": kind.__module__}
        config.save_pretrained(folder, auto_mapping_dict=config.auto_mapping)
        write_weights(({key: weights[key]} for key in weights), folder, "adapter_model", math.inf)
        write_tokenizer(source, folder)

    def describe(self, spec: ModelSpec, folder: Path) -> list[tuple[str, str]]:
        over = " Load the base model in bitsandbytes' nf4, as it was in training." if spec.quantize else ""
        return [("Format", f"peft adapters.{over}")]
