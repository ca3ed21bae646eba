"""What `model.pretrained` names: a whole model, or a peft adapter over one."""

from dataclasses import dataclass
from pathlib import Path

from outlast.job.settings.training import Model
from outlast.models.hub.files import ADAPTER_FILES, base_of_adapter, is_adapter, model_folder

PRETRAINED_KEY = "model.pretrained"


@dataclass(frozen=True)
class ModelOrigin:
    """Where a pretrained model's files are on this machine. For an adapter, the first three fields are its base's."""

    name: str
    folder: Path
    commit: str | None
    """None unless the model is on the hub."""
    adapter: Path | None = None
    """The adapter's folder, if the job names an adapter."""

    def folder_with(self, file: str) -> Path:
        """Return the folder from which to read a file: the adapter's if it has the file, and else the model's."""
        return self.adapter if self.adapter and (self.adapter / file).exists() else self.folder


def origin_of(model: Model, weights: bool = False, key: str = PRETRAINED_KEY) -> ModelOrigin:
    """Find `model.pretrained` and, if it is an adapter, its base. A model's weights are downloaded only with `weights`.

    `key` is the job setting that gave the name, for errors.
    """
    assert model.pretrained
    folder, commit = model_folder(model.pretrained, model.revision, weights=weights, key=key)
    if not is_adapter(folder):
        return ModelOrigin(model.pretrained, folder, commit)
    if commit and not (folder / ADAPTER_FILES[0]).exists():
        # An adapter's weights are small, and are read before those of the model.
        model_folder(model.pretrained, model.revision, weights=True, key=key)
    base_name, base_revision = base_of_adapter(folder)
    base_folder, base_commit = model_folder(base_name, base_revision, weights=weights, key=key)
    return ModelOrigin(base_name, base_folder, base_commit, adapter=folder)
