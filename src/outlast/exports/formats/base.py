"""What exporting asks of a format, with the answers of one that transformers loads."""

import json
from pathlib import Path
from typing import Any

from transformers import AutoTokenizer

from outlast.errors import OutlastError
from outlast.exports.tensors import Source
from outlast.job.eval_settings import Export
from outlast.job.resolved import ModelSpec
from outlast.models.hardware import Device
from outlast.models.loading import load_folder
from outlast.models.tokenizer import stop_token_ids

_PROBE = " Héllo,  wörld 123.\n\t世界 🙂"


class Format:
    loader = "transformers", "AutoModelForCausalLM"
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
    tokenizer, file = source.tokenizer, source.folder and source.folder / "generation_config.json"
    tokenizer.save_pretrained(folder)
    settings = json.loads(file.read_bytes()) if file and file.exists() else {}
    own = settings.get("eos_token_id")
    own = own if isinstance(own, list) else [] if own is None else [own]
    # With another tokenizer than the model's, its old stop ids are ordinary text.
    special = [token for token in own if token in tokenizer.added_tokens_decoder]
    settings.pop("_from_model_config", None)
    stops = list(dict.fromkeys([*stop_token_ids(tokenizer), *special]))
    settings |= {"bos_token_id": tokenizer.bos_token_id, "eos_token_id": stops, "pad_token_id": tokenizer.pad_token_id}
    (folder / "generation_config.json").write_text(json.dumps(settings, indent=2) + "\n")
