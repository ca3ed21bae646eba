"""Trackers copy a run's metrics and events to W&B, TensorBoard or a webhook. This package is private.

Each tracker has a process of its own, which reads the run folder, so training never waits for it. Begin with `Tracker`
below. `__main__.py` is the process that calls a tracker, and `processes.py` is how the supervisor starts that process.
"""

from typing import NamedTuple, Protocol

from outlast.runs.journal.state import RunState


class Tracker(Protocol):
    """Sends a run's history to one destination. Its constructor takes the run's store, its state and the settings.

    After any error the tracker is thrown away and a new one is made, which must work out what has been sent already.
    """

    def send(self, state: RunState) -> None:
        """Send whatever the destination still lacks of the run, up to `state`."""

    def close(self, state: RunState) -> None:
        """Send anything that was held back. This is called once, after the last `send`."""


class TrackerSpec(NamedTuple):
    """What is known of a tracker without importing its library."""

    class_path: str
    """The `Tracker` class, as `module:class`. Only the tracker's own process imports it."""
    extra: str | None = None
    """The pip extra that installs the tracker's library, which is also the name of that library's module."""
    finish_seconds: float = 5
    """How long the end of a run waits for the tracker to catch up, unless the tracker reports an error."""


TRACKERS = {
    "tensorboard": TrackerSpec("outlast.trackers.tensorboard:TensorBoardFiles", extra="tensorboard"),
    "wandb": TrackerSpec("outlast.trackers.wandb:WandbRun", extra="wandb", finish_seconds=15),
    "webhook": TrackerSpec("outlast.trackers.webhook:WebhookSender"),
}
