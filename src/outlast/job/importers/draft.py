"""The job file being written."""

import io
import re
from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.comments import CommentedMap, CommentedSeq

from outlast.job.settings.job import Job

# Phi-3 and Phi-4 hold several projections in one matrix.
_FUSED = {"q_proj": "qkv_proj", "k_proj": "qkv_proj", "v_proj": "qkv_proj"}
_FUSED |= {"gate_proj": "gate_up_proj", "up_proj": "gate_up_proj"}


class Draft:
    def __init__(self) -> None:
        self.tree: dict[str, Any] = {}
        self.notes: list[str] = []
        """Where the job differs from what the files ask for."""

    def set(self, key: str, value: Any) -> None:
        if value is None:
            return
        *sections, last = key.split(".")
        node = self.tree
        for name in sections:
            node = node.setdefault(name, {})
        node[last] = value

    def set_lora_targets(self, targets: list[str], family: str) -> None:
        if re.search(r"phi[-_]?[34]", family, re.I):
            fused = list(dict.fromkeys(_FUSED.get(name, name) for name in targets))
            for whole in dict.fromkeys(_FUSED[name] for name in targets if name in _FUSED):
                parts = ", ".join(name for name, layer in _FUSED.items() if layer == whole)
                self.notes.append(f"{parts} are one layer in this model, {whole}. They share one adapter.")
            targets = fused
        self.set("model.lora.targets", targets)

    def as_yaml(self) -> str:
        yaml, text = YAML(), io.StringIO()
        yaml.width = 4096
        yaml.dump(_styled({key: self.tree[key] for key in Job.model_fields if key in self.tree}), text)
        return text.getvalue()


def _styled(value: Any) -> Any:
    if isinstance(value, dict):
        return CommentedMap({name: _styled(item) for name, item in value.items()})
    if not isinstance(value, list):
        return value
    items = CommentedSeq(map(_styled, value))
    if not any(isinstance(item, dict) for item in value):
        items.fa.set_flow_style()
    return items
