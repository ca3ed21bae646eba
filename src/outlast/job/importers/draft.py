"""The job that the importers build up, and its YAML."""

import io
import re
from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.comments import CommentedMap, CommentedSeq

from outlast.job.settings.job import Job
from outlast.storage.records import Json

# Phi-3 and Phi-4 hold several projections in one matrix.
_FUSED_LAYERS = {
    "q_proj": "qkv_proj",
    "k_proj": "qkv_proj",
    "v_proj": "qkv_proj",
    "gate_proj": "gate_up_proj",
    "up_proj": "gate_up_proj",
}
_HAS_FUSED_LAYERS = re.compile(r"phi[-_]?[34]", re.IGNORECASE)
HELD_OUT_NOTE = "2% of the rows, at most 500, are held out. data.validation: 0 trains on all, as before."


class Draft:
    """The settings of the job so far, and notes for its reader."""

    def __init__(self) -> None:
        self.tree: Json = {}
        self.notes: list[str] = []
        """Sentences that say where the job differs from what the imported files ask for."""
        self.needs: dict[str, str] = {}
        """For a placeholder that the files do not name themselves, a sentence that says what to give for it."""

    def set(self, key: str, value: Any) -> None:
        """Set the value at a dotted key, making sections as needed. None sets nothing, so the job's default holds."""
        if value is None:
            return
        *sections, last = key.split(".")
        node = self.tree
        for name in sections:
            node = node.setdefault(name, {})
        node[last] = value

    def set_lora_targets(self, targets: list[str], model_name: str) -> None:
        """Set the layers that get adapters, naming the fused layers instead if the model is a Phi-3 or Phi-4."""
        if _HAS_FUSED_LAYERS.search(model_name):
            for fused in dict.fromkeys(_FUSED_LAYERS[name] for name in targets if name in _FUSED_LAYERS):
                parts = ", ".join(name for name, layer in _FUSED_LAYERS.items() if layer == fused)
                self.notes.append(f"{parts} are one layer in this model, {fused}. They share one adapter.")
            targets = list(dict.fromkeys(_FUSED_LAYERS.get(name, name) for name in targets))
        self.set("model.lora.targets", targets)

    def as_yaml(self) -> str:
        """Return the settings as YAML, with the sections in the order of the manual."""
        ordered = {key: self.tree[key] for key in Job.model_fields if key in self.tree}
        yaml = YAML()
        yaml.width = 4096
        text = io.StringIO()
        yaml.dump(_with_inline_lists(ordered), text)
        return text.getvalue()


def _with_inline_lists(value: Any) -> Any:
    """Return a copy for ruamel to write, in which each list that holds no mapping is on one line."""
    if isinstance(value, dict):
        return CommentedMap({name: _with_inline_lists(item) for name, item in value.items()})
    if not isinstance(value, list):
        return value
    items = CommentedSeq(map(_with_inline_lists, value))
    if not any(isinstance(item, dict) for item in value):
        items.fa.set_flow_style()
    return items
