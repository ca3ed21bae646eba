"""An export's config and tokenizer, in a form that transformers 4 and 5 both read. Servers often pin the first."""

import json
import shutil
from copy import deepcopy
from dataclasses import fields
from pathlib import Path
from typing import Any

from transformers import CONFIG_MAPPING, PretrainedConfig

from outlast.exports.decoding import Decoding
from outlast.exports.served_prompt import served_tokenizer
from outlast.exports.tensors import Source
from outlast.models.chat.response_parser import stop_token_ids
from outlast.models.chat.tokenizer import GENERATION_CONFIG, generation_settings, opening_tokens, tokenizer_folder
from outlast.models.configs import BAD_VALUES
from outlast.models.hub.files import MORE_TEMPLATES, PROCESSOR_FILES

# Under transformers 4 the first does not exist, and the second builds its own tokenizer in place of the file's.
_NOT_FOR_BOTH = ("TokenizersBackend", "LlamaTokenizer")
_NOT_DECODING = ("max_length", "max_new_tokens", "use_cache", "cache_implementation", "transformers_version")
_OWN_NAMES = {"gpt_neox": {"rope_theta": "rotary_emb_base", "partial_rotary_factor": "rotary_pct"}}


def write_config(config: PretrainedConfig, folder: Path) -> None:
    config.save_pretrained(folder)
    _save(folder / "config.json", _for_both(json.loads((folder / "config.json").read_bytes())))


def _for_both(config: dict[str, Any]) -> dict[str, Any]:
    config = {
        key: _for_both(it) if key.endswith("_config") and isinstance(it, dict) else it for key, it in config.items()
    }
    older, rope = {"torch_dtype": config.get("dtype")}, dict(config.get("rope_parameters") or {})
    if "sliding_attention" in rope or "full_attention" in rope:
        older["rope_local_base_freq"] = (rope.get("sliding_attention") or {}).get("rope_theta")
        rope = dict(rope.get("full_attention") or {})
    older |= {key: rope.pop(key, None) for key in ("rope_theta", "partial_rotary_factor")}
    older["rope_scaling"] = rope if rope.keys() - {"rope_type", "type"} else None
    if config.get("model_type") in CONFIG_MAPPING:  # a declared setting may now be saved under another name
        kind = CONFIG_MAPPING[config["model_type"]]
        older |= {
            it.name: config.get(kind.attribute_map[it.name]) for it in fields(kind) if it.name in kind.attribute_map
        }
    names = _OWN_NAMES.get(config.get("model_type", ""), {})
    both = {names.get(key, key): value for key, value in older.items() if value is not None} | config
    return both if _reads_alike(both, config) else config


def _reads_alike(one: dict[str, Any], other: dict[str, Any]) -> bool:
    """A family that transformers 4 never had may take the older keys for something else."""
    try:
        first, second = (CONFIG_MAPPING[it["model_type"]].from_dict(deepcopy(it)) for it in (one, other))
    except BAD_VALUES:
        return other.get("model_type") not in CONFIG_MAPPING
    return getattr(first, "rope_parameters", None) == getattr(second, "rope_parameters", None)


def write_tokenizer(source: Source, folder: Path) -> None:
    """With the base model's generation config, which may hold its makers' sampling settings, and our stop tokens.

    The decoding under which the job scores its answers takes the place of the makers'.
    """
    tokenizer = served_tokenizer(source)
    settings = generation_settings(source.spec)
    if source.decoding:
        settings = _with_decoding(settings, source.decoding)
    tokenizer.save_pretrained(folder)
    saved = json.loads((folder / "tokenizer_config.json").read_bytes())
    if saved.get("tokenizer_class") in _NOT_FOR_BOTH:
        saved["tokenizer_class"] = "PreTrainedTokenizerFast"
    if isinstance(saved.get("extra_special_tokens"), list):
        saved["additional_special_tokens"] = saved.pop("extra_special_tokens")
    saved["model_input_names"] = tokenizer.model_input_names
    if saved.get("tokenizer_class") != "PreTrainedTokenizerFast":
        saved["add_bos_token"] = bool(opening_tokens(tokenizer))
    _save(folder / "tokenizer_config.json", saved)

    own = tokenizer_folder(source.spec)
    files = [file for name in PROCESSOR_FILES for file in source.origin.folder.glob(name)] if source.origin else []
    for file in [*files, *(own.glob("*.model") if own else ())]:
        # A processor would prefer that template to the one of training.
        if file.name != "chat_template.json" or tokenizer.chat_template == tokenizer.own_chat_template:
            shutil.copyfile(file, folder / file.name)
    # Beside a template of the job's own, the one for tools would take its place.
    is_replaced = isinstance(tokenizer.own_chat_template, dict) and isinstance(tokenizer.chat_template, str)
    for name in tokenizer.own_chat_template.keys() - {"default", "tool_use"} if is_replaced else ():
        (folder / MORE_TEMPLATES).mkdir(exist_ok=True)
        (folder / MORE_TEMPLATES / f"{Path(name).name}.jinja").write_text(tokenizer.own_chat_template[name])

    settings.pop("_from_model_config", None)
    stops = stop_token_ids(tokenizer)
    settings |= {"bos_token_id": tokenizer.bos_token_id, "eos_token_id": stops, "pad_token_id": tokenizer.pad_token_id}
    _save(folder / GENERATION_CONFIG, settings)


def _with_decoding(settings: dict[str, Any], decoding: Decoding) -> dict[str, Any]:
    """Of the model's own settings, only those stay that cannot change which token is chosen."""
    kept = {key: value for key, value in settings.items() if key in _NOT_DECODING}
    if decoding.is_greedy:
        # vLLM reads the temperature and not do_sample.
        return kept | {"do_sample": False, "temperature": 0.0}
    sampling = {"temperature": decoding.temperature, "top_k": decoding.top_k, "top_p": decoding.top_p}
    return kept | {"do_sample": True} | sampling


def _save(file: Path, settings: dict[str, Any]) -> None:
    file.write_text(json.dumps(settings, indent=2, sort_keys=True) + "\n")
