"""What a supervisor and the processes that it starts tell each other. The fields' names are part of the format."""

from dataclasses import dataclass, field

from outlast.runs.journal.entries import Cause, CheckpointCommitted, Files, Score
from outlast.storage.hashed_files import Stored
from outlast.storage.records import Json, Message
from outlast.system.signals import StoppedError

# Exit statuses for what a process must be able to say without storage.
STOPPED = StoppedError.exit_status
HUNG = 86
OVER_BUDGET = 87
NO_RUN_FOLDER = 88
LOST = -1000
"""No process's own status: a launcher reports it when the machine has gone."""
LOAD_MODEL = "load model"
"""The phase of set-up after which a smaller micro-batch can answer a lack of memory."""
WAIT_FOR_DATA = "wait for data"
"""The phase of each step in which its batch is fetched."""
ABANDONED = "its supervisor went away"


@dataclass(frozen=True)
class Scoring(Message):
    """Which export to score, and against what."""

    export: str
    step: int
    keys: dict[str, str]
    """The work keys of the evals to run."""
    reference: dict[str, Score]
    """The checkpoint's own scores."""


@dataclass(frozen=True)
class Task(Message):
    """`task.json`, in the folder of an attempt or a try."""

    run_id: str
    job: Json
    facts: Json = field(default_factory=dict)
    attempt: int = 0
    used_seconds: float = 0
    failures: int = 0
    """The earlier attempts that ended without a chance to save."""
    after_out_of_memory: bool = False
    beside_ranks: bool = False
    """For a try: training is under way, so take one core."""
    ranks_memory: int | None = None
    """For a try: the bytes of its GPU that it must leave to a rank. None when no rank will run, on any GPU."""
    scoring: Scoring | None = None
    run: str | None = None
    """For set-up: the run that the job continues."""
    parent: str | None = None
    """For set-up: the run that a new one branches from."""


@dataclass(frozen=True)
class Progress(Message):
    """What rank 0 says of its attempt. False while it has said nothing."""

    time: float = 0
    step: int = 0
    beat: int = 0
    facts: Json = field(default_factory=dict)
    metrics_file: Stored | None = None
    phases: dict[str, float] = field(default_factory=dict)
    peak_memory: int = 0
    began: float | None = None
    """When the first step began."""
    seconds: float = 0
    metrics: Json = field(default_factory=dict)
    stepping_seconds: float = 0
    blocked_seconds: float = 0
    last_step: float | None = None
    """Where the loop has said that it ends."""
    step_seconds: float | None = None
    tokens_per_second: float | None = None

    def __bool__(self) -> bool:
        return self != Progress()


@dataclass(frozen=True)
class Receipt(Message):
    """A rank has written all its files of a checkpoint."""

    commit: CheckpointCommitted
    """As far as a rank knows it."""
    contents: Json
    """Its part of the manifest."""
    progress: Progress


@dataclass(frozen=True)
class Migrated(Message):
    """What a run began with, in today's terms, and what differs for it from now on."""

    job: Json
    content: dict[str, str]
    facts: Json
    warnings: list[str]


@dataclass(frozen=True)
class Resolved(Message):
    """What set-up found."""

    job: Json
    content: dict[str, str]
    keys: dict[str, str]
    facts: Json
    warnings: list[str]
    trained_prompts: str = ""
    """In base64, the file of `layout.trained_prompts`, if the run does not have it yet."""
    migrated: Migrated | None = None


@dataclass(frozen=True)
class ExitReport(Message):
    """How a process ended: by its own word, or else as its exit status shows."""

    cause: Cause
    message: str = ""
    """For people only."""
    time: float | None = None
    """None unless it is the process's own word."""
    rank: int | None = None
    key: str | None = None
    """With `Cause.INPUT`, the setting at fault."""
    damaged: str = ""
    """With `Cause.DAMAGED`, the path in the run folder."""
    progress: Progress | None = None
    resolved: Resolved | None = None
    scores: dict[str, Score] = field(default_factory=dict)
    files: Files = field(default_factory=dict)


def kill_after_seconds(budget_seconds: float) -> float:
    return 1.05 * budget_seconds + 10
