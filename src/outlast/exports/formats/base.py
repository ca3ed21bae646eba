"""What exporting asks of a format, with the answers of one that transformers loads."""

import json
import re
from pathlib import Path
from typing import Any

from transformers import AutoModelForCausalLM, AutoTokenizer

from outlast.devices.hardware import Device
from outlast.errors import OutlastError
from outlast.exports.quantize.calibration import Calibration
from outlast.exports.tensors import Source
from outlast.job.resolved import ModelSpec
from outlast.job.settings.evals import Export
from outlast.models.chat.prompt_form import split_form
from outlast.models.chat.template import QUESTION, ChatTemplate, calling
from outlast.models.configs import auto_class, read_config
from outlast.models.loading.loader import load_folder

_PROBE = " Héllo,  wörld 123.\n\t世界 🙂"

_HERMES_CALL = re.compile(r'<tool_call>\s*\{"name"')


def vllm_options(spec: ModelSpec, folder: Path) -> str:
    """vLLM refuses a request with tools unless it is told how the model writes calls."""
    template = ChatTemplate(AutoTokenizer.from_pretrained(folder, trust_remote_code=spec.trust_remote_code))
    options = " --trust-remote-code" if spec.trust_remote_code else ""
    if _HERMES_CALL.search(template.attempt([QUESTION, calling("b")])):
        options += " --enable-auto-tool-choice --tool-call-parser hermes"
    config = json.loads((folder / "config.json").read_bytes()) if (folder / "config.json").exists() else {}
    # By itself vLLM would round the weights to 16 bits, which loses a small update.
    if config.get("dtype") == "float32" and "quantization_config" not in config:
        options += " --dtype float32"
    return options


class Format:
    loaders = "transformers", "AutoModelForCausalLM", "AutoModelForImageTextToText"
    """The library, and its class for a text model and for one with a vision tower."""
    libraries: tuple[str, ...] = ("transformers",)
    compared_with = "Checkpoint"
    scoring_note = ""
    """What the card says beside its scores."""

    def check(self, source: Source, export: Export, name: str) -> list[str]:
        """Before any training: raises InputError if it could not be written, and returns warnings."""
        return []

    def write(self, source: Source, export: Export, calibration: Calibration, folder: Path) -> None:
        raise NotImplementedError

    def describe(self, spec: ModelSpec, folder: Path) -> list[tuple[str, str]]:
        """Rows for the card."""
        raise NotImplementedError

    def usage(self, spec: ModelSpec, folder: Path) -> dict[str, list[str]]:
        """For each runtime that was seen to load the format, the lines that start it. `verify --runtime` runs them."""
        serve = f"vllm serve FOLDER{vllm_options(spec, folder)}"
        return {"transformers": self.python_lines(spec, folder), "vllm": [serve]}

    def python_lines(self, spec: ModelSpec, folder: Path, options: str = "") -> list[str]:
        """They load `model` and `tokenizer`. `options` are further arguments for the model."""
        stored = read_config(subject := spec.about(str(folder)), "exports")
        loader = self.loaders[1 if auto_class(stored, subject) is AutoModelForCausalLM else 2]
        trust = ", trust_remote_code=True" if spec.trust_remote_code else ""
        lines = [f"from {self.loaders[0]} import {loader}", "from transformers import AutoTokenizer", ""]
        lines.append(f"model = {loader}.from_pretrained(FOLDER{options}{trust})")
        lines.append(f"tokenizer = AutoTokenizer.from_pretrained(FOLDER{trust})")
        return lines

    def load(self, spec: ModelSpec, folder: Path, tokenizer: Any, precision: str, device: Device) -> Any:
        """As a transformers model, from the export's own files."""
        return load_folder(spec, folder, tokenizer, precision, device)

    def check_tokenizer(self, spec: ModelSpec, name: str, folder: Path, tokenizer: Any) -> None:
        """Evals use the job's cached tokens, which is fair only if the export's own tokenizer gives the same."""
        stored = AutoTokenizer.from_pretrained(folder, trust_remote_code=spec.trust_remote_code)
        text = _PROBE + tokenizer.eos_token
        # The cached tokens have the form in them already.
        template, trained = (split_form(each.get_chat_template())[1] for each in (stored, tokenizer))
        if template != trained or stored.encode(text) != tokenizer.encode(text):
            raise OutlastError(
                f"Export {name}: transformers loads its tokenizer as a {type(stored).__name__}, which does not give "
                "the tokens of training. Use a tokenizer of the model's own family."
            )
