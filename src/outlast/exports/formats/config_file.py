"""Writing an export's `config.json` so that transformers 4 and 5 both read it. Servers often pin version 4."""

import json
from copy import deepcopy
from dataclasses import fields
from pathlib import Path

from transformers import CONFIG_MAPPING, PretrainedConfig

from outlast.models.configs import BAD_CONFIG_ERRORS
from outlast.storage.records import Json

# Families that gave the rotary settings names of their own in transformers 4.
_FAMILY_KEY_NAMES = {"gpt_neox": {"rope_theta": "rotary_emb_base", "partial_rotary_factor": "rotary_pct"}}


def write_config(config: PretrainedConfig, folder: Path) -> None:
    """Save a model's config into `folder`, with the keys of transformers 4 beside those of transformers 5."""
    config.save_pretrained(folder)
    file = folder / "config.json"
    write_json(file, _with_version_4_keys(json.loads(file.read_bytes())))


def write_json(file: Path, settings: Json) -> None:
    """Write a settings file in transformers' own style: indented, with sorted keys."""
    file.write_text(json.dumps(settings, indent=2, sort_keys=True) + "\n")


def _with_version_4_keys(config: Json) -> Json:
    """Return a saved config, and each config nested in it, with the keys that transformers 4 expects added.

    A config is left as it is if the added keys would change how transformers 5 reads it.
    """
    config = dict(config)
    for key, value in config.items():
        if key.endswith("_config") and isinstance(value, dict):
            config[key] = _with_version_4_keys(value)
    old_keys = {"torch_dtype": config.get("dtype")} | _version_4_rope_keys(config) | _renamed_keys(config)
    family_names = _FAMILY_KEY_NAMES.get(config.get("model_type", ""), {})
    extended = {family_names.get(key, key): value for key, value in old_keys.items() if value is not None} | config
    return extended if _has_same_rope(extended, config) else config


def _version_4_rope_keys(config: Json) -> Json:
    """Return a config's `rope_parameters` as the separate top-level keys of transformers 4. Values may be None."""
    keys = {}
    rope = dict(config.get("rope_parameters") or {})
    if "sliding_attention" in rope or "full_attention" in rope:
        keys["rope_local_base_freq"] = (rope.get("sliding_attention") or {}).get("rope_theta")
        rope = dict(rope.get("full_attention") or {})
    keys["rope_theta"] = rope.pop("rope_theta", None)
    keys["partial_rotary_factor"] = rope.pop("partial_rotary_factor", None)
    has_scaling = bool(rope.keys() - {"rope_type", "type"})
    keys["rope_scaling"] = rope if has_scaling else None
    return keys


def _renamed_keys(config: Json) -> Json:
    """Return, under their declared names, the settings that transformers 5 saves under an alias."""
    if config.get("model_type") not in CONFIG_MAPPING:
        return {}
    config_class = CONFIG_MAPPING[config["model_type"]]
    aliases = config_class.attribute_map
    return {field.name: config.get(aliases[field.name]) for field in fields(config_class) if field.name in aliases}


def _has_same_rope(extended: Json, original: Json) -> bool:
    """Return whether transformers reads the same rotary settings from a config with and without the added keys.

    A family that transformers 4 never had may take the old keys for something else. A model with code of its own
    cannot be read here, and is taken to pass.
    """
    try:
        with_old_keys = CONFIG_MAPPING[extended["model_type"]].from_dict(deepcopy(extended))
        without_old_keys = CONFIG_MAPPING[original["model_type"]].from_dict(deepcopy(original))
    except BAD_CONFIG_ERRORS:
        return original.get("model_type") not in CONFIG_MAPPING
    return getattr(with_old_keys, "rope_parameters", None) == getattr(without_old_keys, "rope_parameters", None)
