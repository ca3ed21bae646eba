"""What exporting asks of a format, with the answers of one that transformers loads."""

import json
import shutil
from pathlib import Path
from typing import Any

from transformers import AutoTokenizer

from outlast.errors import OutlastError
from outlast.exports.tensors import Source
from outlast.job.eval_settings import Export
from outlast.job.resolved import ModelSpec
from outlast.models.hardware import Device
from outlast.models.hub import PROCESSOR_FILES
from outlast.models.loading import load_folder
from outlast.models.replies import stop_token_ids
from outlast.models.tokenizer import GENERATION_CONFIG, generation_settings

_PROBE = " Héllo,  wörld 123.\n\t世界 🙂"


class Format:
    loaders = "transformers", "AutoModelForCausalLM", "AutoModelForImageTextToText"
    """The library, and its class for a text model and for one with a vision tower."""
    libraries: tuple[str, ...] = ("transformers",)
    compared_with = "Checkpoint"

    def check(self, source: Source, export: Export, name: str) -> list[str]:
        """Before any training: raises InputError if it could not be written, and returns warnings."""
        return []

    def write(self, source: Source, export: Export, name: str, folder: Path) -> None:
        raise NotImplementedError

    def describe(self, spec: ModelSpec, folder: Path) -> list[tuple[str, str]]:
        """Rows for the card."""
        raise NotImplementedError

    def load(self, spec: ModelSpec, folder: Path, tokenizer: Any, precision: str, device: Device) -> Any:
        """As a transformers model, from the export's own files."""
        return load_folder(spec, folder, tokenizer, precision, device)

    def check_tokenizer(self, spec: ModelSpec, name: str, folder: Path, tokenizer: Any) -> None:
        """Evals use the job's cached tokens, which is fair only if the export's own tokenizer gives the same."""
        stored = AutoTokenizer.from_pretrained(folder, trust_remote_code=spec.trust_remote_code)
        text = _PROBE + tokenizer.eos_token
        if (stored.chat_template, stored.encode(text)) != (tokenizer.chat_template, tokenizer.encode(text)):
            raise OutlastError(
                f"Export {name}: transformers loads its tokenizer as a {type(stored).__name__}, which does not give "
                "the tokens of training. Use a tokenizer of the model's own family."
            )


def write_tokenizer(source: Source, folder: Path) -> None:
    """With the base model's generation config, which may hold its makers' sampling settings, and our stop tokens."""
    tokenizer, settings = source.tokenizer, generation_settings(source.spec)
    tokenizer.save_pretrained(folder)
    for file in [it for name in PROCESSOR_FILES for it in source.origin.folder.glob(name)] if source.origin else ():
        # A processor would prefer that template to the one of training.
        if file.name != "chat_template.json" or tokenizer.chat_template == tokenizer.own_chat_template:
            shutil.copyfile(file, folder / file.name)
    settings.pop("_from_model_config", None)
    stops = stop_token_ids(tokenizer)
    settings |= {"bos_token_id": tokenizer.bos_token_id, "eos_token_id": stops, "pad_token_id": tokenizer.pad_token_id}
    (folder / GENERATION_CONFIG).write_text(json.dumps(settings, indent=2) + "\n")
