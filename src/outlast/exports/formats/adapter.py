"""The adapters alone, as peft saves them."""

import json
import math
import shutil
from pathlib import Path

from transformers import AutoModelForCausalLM

from outlast.errors import InputError
from outlast.exports.formats.base import Format, vllm_options
from outlast.exports.quantize.calibration import Calibration
from outlast.exports.small_files import write_tokenizer
from outlast.exports.tensors import Source
from outlast.job.resolved import ModelSpec
from outlast.job.settings.evals import Export
from outlast.models.configs import auto_class
from outlast.models.hub.files import ADAPTER_CONFIG, ADAPTER_FILES
from outlast.models.loading.adapters import continued_adapter
from outlast.models.loading.weight_files import write_weights


class Adapter(Format):
    loaders = "peft", "AutoPeftModelForCausalLM", "AutoPeftModel"
    libraries = ("transformers", "peft")

    def check(self, source: Source, export: Export, name: str) -> list[str]:
        if not source.spec.lora and _finished(source):
            return []
        if not source.spec.lora:
            raise InputError("This run trained no adapters. Use another --format.")
        if source.origin and source.origin.adapter and not continued_adapter(source.spec):
            cause = f"exports.{name}: new adapters over the merged {source.spec.pretrained} would fit no stored model."
            fix = "Use format: hf; or leave model.lora's settings and model.add_tokens out, to go on with that adapter."
            raise InputError(f"{cause} {fix}", f"exports.{name}.format")
        return [f"Export {name}: vLLM does not load DoRA adapters. For vLLM, use format: hf."] * source.spec.lora.dora

    def write(self, source: Source, export: Export, calibration: Calibration, folder: Path) -> None:
        if not source.spec.lora and (own := _finished(source)):
            for file in (ADAPTER_CONFIG, ADAPTER_FILES[0]):
                shutil.copyfile(own / file, folder / file)
            return write_tokenizer(source, folder)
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
        return [("Format", "peft adapters, over a base model in nf4" if spec.quantize else "peft adapters")]

    def usage(self, spec: ModelSpec, folder: Path) -> dict[str, list[str]]:
        # In bf16, peft rounds a small update away.
        options = ', dtype="float32"'
        imports = ["from transformers import GenerationConfig"]
        if spec.quantize:  # The adapters have learned to make up for that rounding.
            options += ', quantization_config=BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")'
            imports.append("from transformers import BitsAndBytesConfig")
        # Both runtimes would take the stop tokens and the decoding from the base model.
        decoding = "model.get_base_model().generation_config = GenerationConfig.from_pretrained(FOLDER)"
        usage = {"transformers": [*imports, *self.python_lines(spec, folder, options), decoding]}

        config = json.loads((folder / ADAPTER_CONFIG).read_bytes())
        beyond_lora = ("use_dora", "trainable_token_indices", "modules_to_save", "target_parameters")
        if spec.quantize or any(map(config.get, beyond_lora)):
            return usage
        rank = next((most for most in (8, 16, 32, 64, 128, 256) if config["r"] <= most), 512)
        serve = f"vllm serve BASE_MODEL --enable-lora --max-lora-rank {rank} --lora-modules tuned=FOLDER"
        return usage | {"vllm": [f"{serve} --tokenizer FOLDER --generation-config FOLDER{vllm_options(spec, folder)}"]}


def _finished(source: Source) -> Path | None:
    """A Trainer's adapter that our own loop could not train further. It is exported as it is."""
    return source.origin.adapter if source.origin and not source.spec.trains else None
