"""The adapters alone, as peft saves them."""

import math
from pathlib import Path

from outlast.errors import InputError
from outlast.exports.formats.base import Format, write_tokenizer
from outlast.exports.shards import write_weights
from outlast.exports.tensors import Source
from outlast.job.eval_settings import Export
from outlast.job.resolved import ModelSpec


class Adapter(Format):
    loader = "peft", "AutoPeftModelForCausalLM"
    libraries = ("transformers", "peft")

    def check(self, source: Source, export: Export, name: str) -> list[str]:
        if not source.spec.lora:
            raise InputError("This run trained no adapters. Use another --format.")
        return []

    def write(self, source: Source, export: Export, name: str, folder: Path) -> None:
        if (weights := source.weights) is None:
            raise InputError("The starting model has no adapters. Export a later step, or another format.")
        config = source.layout.adapted.peft_config["default"]
        config.base_model_name_or_path = source.spec.pretrained if source.commit else str(source.folder)
        config.revision, config.inference_mode = source.commit, True
        config.save_pretrained(folder)
        write_weights(({key: weights[key]} for key in weights), folder, "adapter_model", math.inf)
        write_tokenizer(source, folder)

    def describe(self, spec: ModelSpec, folder: Path) -> list[tuple[str, str]]:
        over = " Load the base model in bitsandbytes' nf4, as it was in training." if spec.quantize else ""
        return [("Format", f"peft adapters.{over}")]
