"""Writing an export's tokenizer, chat templates and generation config, for transformers 4 as well as 5."""

import json
import shutil
from pathlib import Path

from transformers import PreTrainedTokenizerBase

from outlast.exports.decoding import Decoding
from outlast.exports.formats.config_file import write_json
from outlast.exports.source import ExportSource
from outlast.models.chat.prompt_form import split_form, with_form
from outlast.models.chat.response_parser import stop_token_ids
from outlast.models.chat.template import ChatTemplate, map_templates, with_templates
from outlast.models.chat.tokenizer import GENERATION_CONFIG, generation_settings, opening_tokens, tokenizer_folder
from outlast.models.hub.files import NAMED_TEMPLATES_FOLDER, PROCESSOR_FILES
from outlast.storage.records import Json

_GENERIC_CLASS = "PreTrainedTokenizerFast"
# In transformers 4 the first does not exist, and the second builds a tokenizer of its own in place of the file's.
_CLASSES_UNFIT_FOR_VERSION_4 = ("TokenizersBackend", "LlamaTokenizer")
# The generation settings that cannot change which token is chosen.
_NEUTRAL_SETTINGS = ("max_length", "max_new_tokens", "use_cache", "cache_implementation", "transformers_version")


def write_tokenizer(source: ExportSource, folder: Path) -> None:
    """Write the tokenizer of training, the starting model's related files and a generation config into `folder`."""
    tokenizer = _served_tokenizer(source)
    tokenizer.save_pretrained(folder)
    _adapt_for_version_4(folder / "tokenizer_config.json", tokenizer)
    _copy_companion_files(source, tokenizer, folder)
    _write_other_templates(tokenizer, folder)
    write_json(folder / GENERATION_CONFIG, _generation_config(source, tokenizer))


def _served_tokenizer(source: ExportSource) -> PreTrainedTokenizerBase:
    """Return the tokenizer of training, with chat templates that put the job's `data.format` around each prompt."""
    takes_parts = ChatTemplate(source.tokenizer).takes_parts

    def with_job_form(template: str) -> str:
        _, bare_template = split_form(template)  # the starting model may be an export with a form of its own
        return with_form(bare_template, source.prompt_form, takes_parts)

    return with_templates(source.tokenizer, map_templates(source.tokenizer.chat_template, with_job_form))


def _adapt_for_version_4(file: Path, tokenizer: PreTrainedTokenizerBase) -> None:
    """Rewrite a saved `tokenizer_config.json` so that transformers 4 builds the same tokenizer from it."""
    settings = json.loads(file.read_bytes())
    if settings.get("tokenizer_class") in _CLASSES_UNFIT_FOR_VERSION_4:
        settings["tokenizer_class"] = _GENERIC_CLASS
    if isinstance(settings.get("extra_special_tokens"), list):
        settings["additional_special_tokens"] = settings.pop("extra_special_tokens")
    settings["model_input_names"] = tokenizer.model_input_names
    if settings.get("tokenizer_class") != _GENERIC_CLASS:
        settings["add_bos_token"] = bool(opening_tokens(tokenizer))
    write_json(file, settings)


def _copy_companion_files(source: ExportSource, tokenizer: PreTrainedTokenizerBase, folder: Path) -> None:
    """Copy the starting model's processor files, and the tokenizer's SentencePiece model if it has one."""
    files: list[Path] = []
    if source.origin:
        for pattern in PROCESSOR_FILES:
            files += source.origin.folder.glob(pattern)
    tokenizer_origin = tokenizer_folder(source.spec)
    if tokenizer_origin:
        files += tokenizer_origin.glob("*.model")
    template_has_changed = tokenizer.chat_template != tokenizer.own_chat_template
    for file in files:
        if file.name == "chat_template.json" and template_has_changed:
            continue  # a processor would prefer the template in this file to the template of training
        shutil.copyfile(file, folder / file.name)


def _write_other_templates(tokenizer: PreTrainedTokenizerBase, folder: Path) -> None:
    """Where the job has replaced a tokenizer's several named chat templates with one, write the rest beside it.

    The `tool_use` template is dropped, since it would take the place of the job's template for any request with tools.
    """
    originals = tokenizer.own_chat_template
    if not (isinstance(originals, dict) and isinstance(tokenizer.chat_template, str)):
        return
    for name in originals.keys() - {"default", "tool_use"}:
        (folder / NAMED_TEMPLATES_FOLDER).mkdir(exist_ok=True)
        (folder / NAMED_TEMPLATES_FOLDER / f"{Path(name).name}.jinja").write_text(originals[name])


def _generation_config(source: ExportSource, tokenizer: PreTrainedTokenizerBase) -> Json:
    """Return the starting model's generation config with our stop tokens, and with the job's decoding if it has one."""
    settings = dict(generation_settings(source.spec))
    if source.decoding:
        settings = {key: value for key, value in settings.items() if key in _NEUTRAL_SETTINGS}
        settings |= _decoding_settings(source.decoding)
    settings.pop("_from_model_config", None)
    settings["bos_token_id"] = tokenizer.bos_token_id
    settings["eos_token_id"] = stop_token_ids(tokenizer)
    settings["pad_token_id"] = tokenizer.pad_token_id
    return settings


def _decoding_settings(decoding: Decoding) -> Json:
    if decoding.is_greedy:
        # vLLM reads the temperature and not do_sample.
        return {"do_sample": False, "temperature": 0.0}
    return {"do_sample": True, "temperature": decoding.temperature, "top_k": decoding.top_k, "top_p": decoding.top_p}
