"""What a supervisor and the processes that it starts tell each other. The field names are a stored format."""

from dataclasses import dataclass, field

from outlast.runs.journal.entries import Cause, CheckpointCommitted, Files, Score
from outlast.runs.journal.fallbacks import Fallback
from outlast.storage.hashed_files import StoredFile
from outlast.storage.records import Json, Message
from outlast.system.signals import StoppedError

# Exit statuses, for what a process must be able to report even when it cannot reach storage.
STOPPED = StoppedError.exit_status
HUNG = 86
OVER_BUDGET = 87
NO_RUN_FOLDER = 88
LOST = -1000
"""The status that a launcher reports for a process whose machine has gone. No process exits with it."""
LOAD_MODEL = "load model"
"""A phase of set-up. Only once it is over can a smaller micro-batch cure a lack of memory."""
WAIT_FOR_DATA = "wait for data"
"""The phase of each step in which its batch is fetched."""
ABANDONED = "its supervisor went away"
"""The message of an attempt or try that was still open when its supervisor died."""


@dataclass(frozen=True)
class Scoring(Message):
    """Asks a worker to score an export, and to compare it with the checkpoint that it was made from."""

    export: str
    step: int
    keys: dict[str, str]
    """The work keys of the evals to run."""
    reference: dict[str, Score]
    """The checkpoint's own scores."""


@dataclass(frozen=True)
class Task(Message):
    """The instructions for the processes of an attempt or a try, stored as `task.json` in its folder."""

    run_id: str
    job: Json
    facts: Json = field(default_factory=dict)
    attempt: int = 0
    used_seconds: float = 0
    """The training time that earlier attempts have taken from the budget."""
    failures: int = 0
    """The number of earlier attempts that ended without a chance to save."""
    after_out_of_memory: bool = False
    """Whether the last attempt ran out of memory."""
    has_spare_device: bool = False
    """For an attempt: whether workers have a GPU that no rank uses."""
    beside_ranks: bool = False
    """For a try: whether training is under way, in which case the worker takes only one core."""
    ranks_memory: int | None = None
    """For a try: the bytes of its GPU that the worker must leave to a rank. None when no rank will run on any GPU."""
    fallbacks: list[Fallback] = field(default_factory=list)
    """For a try: what its eval or export has to do without."""
    scoring: Scoring | None = None
    run: str | None = None
    """For set-up: the run that the job continues. For an export outside a run: the run that it is made from."""
    parent: str | None = None
    """For set-up: the run that the new run branches from."""


@dataclass(frozen=True)
class Progress(Message):
    """Rank 0's latest report on its attempt. An instance is false while it has only the default values."""

    time: float = 0
    step: int = 0
    beat: int = 0
    """A counter that keeps rising for as long as the training thread has not hung."""
    facts: Json = field(default_factory=dict)
    metrics_file: StoredFile | None = None
    """The size and hash of the attempt's metrics that are stored so far."""
    phases: dict[str, float] = field(default_factory=dict)
    """The seconds spent in each named phase."""
    peak_memory: int = 0
    began: float | None = None
    """When the first step began."""
    seconds: float = 0
    """The time since the first step began, without `scoring_seconds`."""
    metrics: Json = field(default_factory=dict)
    """The latest value of each metric."""
    stepping_seconds: float = 0
    """The time up to the last reported step, without the waits for saves."""
    blocked_seconds: float = 0
    """The time for which the loop has waited for saves."""
    scoring_seconds: float = 0
    """The time for which the ranks have paused for evals since the first step began."""
    awaits_evals: bool = False
    """Whether the ranks are paused now, and rank 0 is ready to do tries."""
    last_step: float | None = None
    """The step at which the loop has said that it will end."""
    step_seconds: float | None = None
    tokens_per_second: float | None = None

    def __bool__(self) -> bool:
        return self != Progress()


@dataclass(frozen=True)
class Receipt(Message):
    """Says that a rank has written all its files of a checkpoint."""

    commit: CheckpointCommitted
    """The checkpoint's journal entry, without the attempt, hash and size that the supervisor fills in."""
    contents: Json
    """The rank's item in the manifest."""
    progress: Progress


@dataclass(frozen=True)
class Migrated(Message):
    """What a run of an earlier release began with, in today's form, and warnings about what differs from now on."""

    job: Json
    content: dict[str, str]
    facts: Json
    warnings: list[str]


@dataclass(frozen=True)
class Resolved(Message):
    """The result of set-up: the job with every value filled in, and the hashes and facts that a claim records."""

    job: Json
    content: dict[str, str]
    keys: dict[str, str]
    facts: Json
    warnings: list[str]
    trained_prompts: str = ""
    """The contents of the `layout.trained_prompts` file in base64, if the run does not have that file yet."""
    migrated: Migrated | None = None


@dataclass(frozen=True)
class ExitReport(Message):
    """How a process ended, as the process wrote it, or else as the supervisor inferred it from the exit status."""

    cause: Cause
    message: str = ""
    """For people only: no decision reads it."""
    time: float | None = None
    """When the process wrote this report. None if the report was inferred."""
    rank: int | None = None
    key: str | None = None
    """With `Cause.INPUT`, the setting at fault."""
    damaged: str = ""
    """With `Cause.DAMAGED`, the damaged file's path in the run folder."""
    fallback: Fallback | None = None
    """With `Cause.FALLBACK`, what the work has to do without from now on."""
    progress: Progress | None = None
    resolved: Resolved | None = None
    scores: dict[str, Score] = field(default_factory=dict)
    files: Files = field(default_factory=dict)


def kill_after_seconds(budget_seconds: float) -> float:
    """Return the training time after which ranks that have not stopped by themselves are killed, for a time budget."""
    return 1.05 * budget_seconds + 10
