"""Feeding W&B, TensorBoard and webhooks from a run folder. Private: see `outlast` for the public names."""

from typing import NamedTuple, Protocol

from outlast.runs.journal.state import RunState


class Tracker(Protocol):
    """Made from the store, the state and its settings. After an error a new one finds its place from what was sent."""

    def send(self, state: RunState) -> None:
        """Everything up to `state` that it lacks."""

    def close(self, state: RunState) -> None:
        """Send whatever was held back."""


class Kind(NamedTuple):
    tracker: str
    """Its class, which only the process that feeds it imports."""
    extra: str | None = None
    end_seconds: float = 5
    """How long a run's end waits for it, unless it reports trouble."""


TRACKERS = {
    "tensorboard": Kind("outlast.trackers.tensorboard:TensorBoardFiles", extra="tensorboard"),
    "wandb": Kind("outlast.trackers.wandb:WandbRun", extra="wandb", end_seconds=15),
    "webhook": Kind("outlast.trackers.webhook:WebhookSender"),
}
