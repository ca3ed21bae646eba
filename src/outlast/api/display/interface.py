"""`Display`, which is told of progress, and `RunProgress`, which says where a run is."""

from dataclasses import dataclass, field

from outlast.storage.records import Json


@dataclass(frozen=True)
class RunProgress:
    """Where a live run is at one moment."""

    path: str
    """The run's folder or URL."""
    attempt: int | None
    """The number of the attempt that is training, or None while no rank runs."""
    step: int
    steps: int | None
    """The step at which training will end, if that is known."""
    metrics: dict[str, float | None] = field(default_factory=dict)
    """The metrics of the latest step, with None for NaN. There are none before the attempt's first step."""
    speed: Json = field(default_factory=dict)
    """The `speed` of `Run.status()`: `tokens_per_second`, `step_seconds` and `seconds_left`."""
    saved_step: int | None = None
    """The step of the latest checkpoint, or None if there is none."""
    saved_at: float | None = None
    """The Unix time of the latest commit."""
    last_result: str = ""
    """A sentence about the eval or export that completed last."""
    running: list[str] = field(default_factory=list)
    """The evals and exports that are running, as in `eval val`."""


class Display:
    """Receives the progress of outlast's functions. This class shows nothing, so `display=Display()` silences them.

    Subclass it and override the methods that you want. While a run is live, `run_event` and `run_progress` are called
    from another thread. Text may come from the user's data, so escape it for wherever you show it.
    """

    def note(self, text: str) -> None:
        """Show a sentence that is not part of the result, such as a warning."""

    def progress(self, text: str, done: bool = False) -> None:
        """Show a status line in place of the previous one. With `done`, the line is the last of its task."""

    def run_followed(self, path: str) -> None:
        """Prepare to show the run in the folder or URL `path`. This is called before the job's data is read."""

    def run_event(self, text: str) -> None:
        """Show something that has happened in a run, such as a restart, a score or a line that its own loop printed."""

    def run_progress(self, progress: RunProgress) -> None:
        """Show where a run is. This is called twice a second, or every five seconds for a run in a bucket."""

    def run_left(self) -> None:
        """Take down or settle the live view. This is called when a run is no longer followed, for whatever reason."""

    def run_ended(self, status: Json) -> None:
        """Show how a run ended, with its scores. `status` is that of `Run.status()`."""
