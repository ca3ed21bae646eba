"""`Format`: what exporting needs from a format. Its defaults suit a format that transformers loads."""

import json
import re
from abc import ABC, abstractmethod
from pathlib import Path

from transformers import AutoModelForCausalLM, AutoTokenizer, PreTrainedModel, PreTrainedTokenizerBase

from outlast.devices.base import Device
from outlast.errors import OutlastError
from outlast.exports.quantize.calibration import Calibration
from outlast.exports.source import ExportSource
from outlast.job.resolved import ModelSpec
from outlast.job.settings.evals import Export
from outlast.models.chat.prompt_form import split_form
from outlast.models.chat.template import SAMPLE_QUESTION, ChatTemplate, tool_call_turn
from outlast.models.configs import auto_class, read_stored_config
from outlast.models.loading.loader import load_folder

_TOKENIZER_PROBE = " Héllo,  wörld 123.\n\t世界 🙂"
_HERMES_TOOL_CALL = re.compile(r'<tool_call>\s*\{"name"')


class Format(ABC):
    """One format of export: how it is checked, written, loaded for scoring, and described on the model card."""

    library = "transformers"
    """The library that loads the format, which the card gives as its `library_name`."""
    text_model_class = "AutoModelForCausalLM"
    vision_model_class = "AutoModelForImageTextToText"
    read_back_with: tuple[str, ...] = ("transformers",)
    """The packages that `load` uses, whose versions the card records."""
    reference_heading = "Checkpoint"
    """The heading of the card's column for the scores that the export is compared with."""
    scoring_note = ""
    """A caveat that the card prints beside its scores."""

    def check(self, source: ExportSource, export: Export, name: str) -> list[str]:
        """Return warnings about the export, before any training. Raises InputError if it could not be written."""
        return []

    @abstractmethod
    def write(self, source: ExportSource, export: Export, calibration: Calibration, folder: Path) -> None:
        """Write all of the export's files but its card into `folder`."""

    @abstractmethod
    def describe(self, spec: ModelSpec, folder: Path) -> list[tuple[str, str]]:
        """Return the label and value of each row that the card's first table has about the export in `folder`."""

    def usage(self, spec: ModelSpec, folder: Path) -> dict[str, list[str]]:
        """Return, for each runtime that is known to load the format, the lines that start it on the export.

        The card shows these lines, and `verify --runtime` runs them. `FOLDER` in them stands for the export's folder.
        """
        serve = f"vllm serve FOLDER{vllm_options(spec, folder)}"
        return {"transformers": self.python_lines(spec, folder), "vllm": [serve]}

    def python_lines(self, spec: ModelSpec, folder: Path, model_options: str = "") -> list[str]:
        """Return Python that loads the export as `model` and `tokenizer`. `model_options` begins with a comma."""
        export_spec = spec.for_other_model(str(folder))
        is_text_model = auto_class(read_stored_config(export_spec, "exports"), export_spec) is AutoModelForCausalLM
        model_class = self.text_model_class if is_text_model else self.vision_model_class
        trust = ", trust_remote_code=True" if spec.trust_remote_code else ""
        return [
            f"from {self.library} import {model_class}",
            "from transformers import AutoTokenizer",
            "",
            f"model = {model_class}.from_pretrained(FOLDER{model_options}{trust})",
            f"tokenizer = AutoTokenizer.from_pretrained(FOLDER{trust})",
        ]

    def load(
        self, spec: ModelSpec, folder: Path, tokenizer: PreTrainedTokenizerBase, precision: str, device: Device
    ) -> PreTrainedModel:
        """Load the export from its own files, as a transformers model."""
        return load_folder(spec, folder, tokenizer, precision, device)

    def check_tokenizer(self, spec: ModelSpec, name: str, folder: Path, tokenizer: PreTrainedTokenizerBase) -> None:
        """Raise OutlastError if the export's tokenizer or chat template differs from `tokenizer`, that of training.

        Evals score an export on the job's cached tokens, which is fair only if its own tokenizer gives the same.
        """
        exported = AutoTokenizer.from_pretrained(folder, trust_remote_code=spec.trust_remote_code)
        # Only the export's template adds `data.format`. The cached tokens have that text in them already.
        _, exported_template = split_form(exported.get_chat_template())
        _, trained_template = split_form(tokenizer.get_chat_template())
        probe = _TOKENIZER_PROBE + tokenizer.eos_token
        if exported_template != trained_template or exported.encode(probe) != tokenizer.encode(probe):
            raise OutlastError(
                f"Export {name}: transformers loads its tokenizer as a {type(exported).__name__}, which does not give "
                "the tokens of training. Use a tokenizer of the model's own family."
            )


def vllm_options(spec: ModelSpec, folder: Path) -> str:
    """Return the flags that `vllm serve` needs for the export in `folder`, each with a space before it."""
    options = " --trust-remote-code" if spec.trust_remote_code else ""
    template = ChatTemplate(AutoTokenizer.from_pretrained(folder, trust_remote_code=spec.trust_remote_code))
    # vLLM refuses a request with tools unless it is told how the model writes its calls.
    if _HERMES_TOOL_CALL.search(template.try_render([SAMPLE_QUESTION, tool_call_turn("b")])):
        options += " --enable-auto-tool-choice --tool-call-parser hermes"
    config_file = folder / "config.json"
    config = json.loads(config_file.read_bytes()) if config_file.exists() else {}
    # By default vLLM would round the weights to 16 bits, which loses a small update.
    if config.get("dtype") == "float32" and "quantization_config" not in config:
        options += " --dtype float32"
    return options
