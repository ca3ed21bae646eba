"""What `model.pretrained` names: a whole model, or a peft adapter over one."""

from dataclasses import dataclass
from pathlib import Path

from outlast.job.settings.training import Model
from outlast.models.hub.files import ADAPTER_FILES, base_of_adapter, is_adapter, model_folder

KEY = "model.pretrained"


@dataclass(frozen=True)
class Origin:
    name: str
    """Of the whole model."""
    folder: Path
    commit: str | None
    adapter: Path | None = None

    def holding(self, file: str) -> Path:
        """The adapter's folder if it has that file, and else the model's."""
        return self.adapter if self.adapter and (self.adapter / file).exists() else self.folder


def origin_of(model: Model, weights: bool = False, key: str = KEY) -> Origin:
    assert model.pretrained
    folder, commit = model_folder(model.pretrained, model.revision, weights=weights, key=key)
    if not is_adapter(folder):
        return Origin(model.pretrained, folder, commit)
    if not (folder / ADAPTER_FILES[0]).exists() and commit:  # a hub's adapter is small, and its weights are read early
        model_folder(model.pretrained, model.revision, weights=True, key=key)
    name, revision = base_of_adapter(folder)
    return Origin(name, *model_folder(name, revision, weights=weights, key=key), adapter=folder)
