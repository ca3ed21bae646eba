"""The `adapter` format: the LoRA adapters alone, as peft saves them."""

import json
import math
import shutil
from pathlib import Path

from transformers import AutoModelForCausalLM

from outlast.errors import InputError
from outlast.exports.formats.base import Format, vllm_options
from outlast.exports.formats.tokenizer_files import write_tokenizer
from outlast.exports.quantize.calibration import Calibration
from outlast.exports.source import ExportSource
from outlast.job.resolved import ModelSpec
from outlast.job.settings.evals import Export
from outlast.models.configs import auto_class
from outlast.models.hub.files import ADAPTER_CONFIG, ADAPTER_FILES
from outlast.models.loading.adapters import continued_adapter
from outlast.models.loading.weight_files import write_weights

_PEFT_FEATURES_THAT_VLLM_LACKS = ("use_dora", "trainable_token_indices", "modules_to_save", "target_parameters")
# The values that vLLM's --max-lora-rank takes, below its largest.
_VLLM_RANKS = (8, 16, 32, 64, 128, 256)
_LARGEST_VLLM_RANK = 512


class AdapterFormat(Format):
    """Adapters with a tokenizer, which peft or vLLM load on top of the base model."""

    library = "peft"
    text_model_class = "AutoPeftModelForCausalLM"
    vision_model_class = "AutoPeftModel"
    read_back_with = ("transformers", "peft")

    def check(self, source: ExportSource, export: Export, name: str) -> list[str]:
        if not source.spec.lora:
            if _adapter_to_copy(source):
                return []
            raise InputError("This run trained no adapters. Use another --format.")
        if source.origin and source.origin.adapter and not continued_adapter(source.spec):
            cause = f"exports.{name}: new adapters over the merged {source.spec.pretrained} would fit no stored model."
            fix = "Use format: hf; or leave model.lora's settings and model.add_tokens out, to go on with that adapter."
            raise InputError(f"{cause} {fix}", f"exports.{name}.format")
        if source.spec.lora.dora:
            return [f"Export {name}: vLLM does not load DoRA adapters. For vLLM, use format: hf."]
        return []

    def write(self, source: ExportSource, export: Export, calibration: Calibration, folder: Path) -> None:
        adapter_folder = _adapter_to_copy(source)
        if adapter_folder:
            for file in (ADAPTER_CONFIG, ADAPTER_FILES[0]):
                shutil.copyfile(adapter_folder / file, folder / file)
        else:
            weights = source.weights
            if weights is None:
                raise InputError("The starting model has no adapters. Export a later step, or another format.")
            _write_adapter_config(source, folder)
            write_weights(({key: weights[key]} for key in weights), folder, "adapter_model", math.inf)
        write_tokenizer(source, folder)

    def describe(self, spec: ModelSpec, folder: Path) -> list[tuple[str, str]]:
        return [("Format", "peft adapters, over a base model in nf4" if spec.quantize else "peft adapters")]

    def usage(self, spec: ModelSpec, folder: Path) -> dict[str, list[str]]:
        """Return the lines for transformers, and for vLLM if it can load these adapters.

        Both are told to take the generation config from the export. They would otherwise take the base model's.
        """
        imports = ["from transformers import GenerationConfig"]
        options = ', dtype="float32"'  # in bf16, peft rounds a small update away
        if spec.quantize:  # the adapters have learned to make up for the base model's rounding to nf4
            imports.append("from transformers import BitsAndBytesConfig")
            options += ', quantization_config=BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")'
        set_decoding = "model.get_base_model().generation_config = GenerationConfig.from_pretrained(FOLDER)"
        usage = {"transformers": [*imports, *self.python_lines(spec, folder, options), set_decoding]}

        config = json.loads((folder / ADAPTER_CONFIG).read_bytes())
        if spec.quantize or any(config.get(feature) for feature in _PEFT_FEATURES_THAT_VLLM_LACKS):
            return usage
        max_rank = next((rank for rank in _VLLM_RANKS if config["r"] <= rank), _LARGEST_VLLM_RANK)
        serve = f"vllm serve BASE_MODEL --enable-lora --max-lora-rank {max_rank} --lora-modules tuned=FOLDER"
        usage["vllm"] = [f"{serve} --tokenizer FOLDER --generation-config FOLDER{vllm_options(spec, folder)}"]
        return usage


def _adapter_to_copy(source: ExportSource) -> Path | None:
    """Return the folder of a finished adapter that is exported by copying its files, or None.

    That is the case for an adapter from a `Trainer` that our own loop could not train further.
    """
    if source.origin and not source.spec.lora and not source.spec.trains:
        return source.origin.adapter
    return None


def _write_adapter_config(source: ExportSource, folder: Path) -> None:
    """Write peft's config for the job's adapters, naming the base model by its hub commit or else by its folder."""
    config = source.skeleton.peft_model.peft_config["default"]
    origin = source.origin
    assert origin
    config.base_model_name_or_path = origin.name if origin.commit else str(origin.folder)
    config.revision = origin.commit
    config.inference_mode = True
    if auto_class(source.config, source.spec) is not AutoModelForCausalLM:
        # With these settings, peft's AutoPeftModel builds the class that was trained.
        model_class = type(source.skeleton.model)
        config.task_type = None
        config.auto_mapping = {"base_model_class": model_class.__name__, "parent_library": model_class.__module__}
    config.save_pretrained(folder, auto_mapping_dict=config.auto_mapping)
