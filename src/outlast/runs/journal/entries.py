"""The decisions that a journal holds. Their names and fields are part of the stored format."""

from dataclasses import dataclass, field
from enum import StrEnum, auto
from typing import Literal, TypedDict

from outlast.runs import layout
from outlast.storage.hashed_files import Stored
from outlast.storage.records import Json

Outcome = Literal["running", "completed", "preempted", "stopped", "failed", "hung", "lost"]
Files = dict[str, Stored]


class Cause(StrEnum):
    """Why a process, an attempt or a try ended."""

    COMPLETED = auto()
    SIGNAL = auto()
    BUDGET = auto()
    OVER_BUDGET = auto()
    REWIND = auto()  # the loop asked to go back to its last checkpoint
    KILLED = auto()
    LOST = auto()
    HUNG = auto()
    PEER = auto()  # another rank left
    UNSEEN = auto()  # its machine does not see the run folder
    INPUT = auto()
    FATAL = auto()  # trying again would only repeat it
    DAMAGED = auto()
    OUT_OF_MEMORY = auto()
    ERROR = auto()

    @property
    def is_orderly(self) -> bool:
        return self in (Cause.COMPLETED, Cause.SIGNAL, Cause.BUDGET, Cause.REWIND)

    @property
    def is_final(self) -> bool:
        return self in (Cause.INPUT, Cause.FATAL, Cause.UNSEEN)


class Holder(TypedDict):
    host: str
    machine: str
    pid: int
    born: int | None


class Score(TypedDict, total=False):
    metrics: Json
    spread: dict[str, Json]
    notes: list[str]
    rows: Stored


@dataclass(frozen=True)
class Queued:
    """The job waits for a scheduler to start its supervisor."""

    run_id: str
    job: Json
    handle: Json


@dataclass(frozen=True)
class Claimed:
    """A supervisor took the run, and every earlier one lost it."""

    run_id: str
    holder: Holder
    job: Json
    content: dict[str, str]
    """Hashes of the data, tokenizer and model."""
    keys: dict[str, str]
    """For each `eval/<name>` and `export/<name>`, a hash of its settings and files."""
    facts: Json
    parent: Json | None = None


@dataclass(frozen=True)
class AttemptStarted:
    number: int
    ranks: int
    resumes: int
    """The step to continue from. Whatever earlier attempts made after it is void."""


@dataclass(frozen=True)
class RanksStarted:
    pids: list[int]


@dataclass(frozen=True)
class FactsRecorded:
    facts: Json


@dataclass(frozen=True)
class CheckpointCommitted:
    attempt: int = 0
    """0 for a checkpoint copied from the parent run."""
    step: int = 0
    manifest_hash: str = ""
    size: int = 0
    metrics: Json = field(default_factory=dict)
    due: dict[str, Json] = field(default_factory=dict)
    """The evals to run on it, with the parameters that the report gave each."""
    milestone: bool = False
    name: str | None = None
    location: str | None = None
    """Set for a checkpoint that lies elsewhere, and is only recorded."""
    seconds: float = 0
    """The attempt's training time when the save began."""
    blocked_seconds: float = 0

    @property
    def path(self) -> str:
        return layout.checkpoint(self.attempt, self.step)


@dataclass(frozen=True)
class CheckpointRetired:
    step: int


@dataclass(frozen=True)
class CheckpointsFreed:
    """They still rank and name the run's step, but their files go, so the run cannot go on."""

    steps: list[int]


@dataclass(frozen=True)
class CheckpointDamaged:
    step: int
    problem: str


@dataclass(frozen=True)
class AttemptEnded:
    outcome: Outcome
    cause: Cause
    message: str = ""
    progress: Json = field(default_factory=dict)


@dataclass(frozen=True)
class Work:
    """One eval or export of one model: a checkpoint, the starting model (step 0), or a published export."""

    kind: Literal["eval", "export"]
    name: str
    key: str
    step: int
    of_export: int | None = None
    """The number of the try that made the export which this eval scores."""

    @property
    def id(self) -> str:
        return f"{self.kind}/{self.name}/{self.key}/{self.step}/{self.of_export or ''}"


@dataclass(frozen=True)
class TryStarted:
    number: int
    work: Work

    @property
    def path(self) -> str:
        return layout.try_folder(self.work.kind, self.work.name, self.number)


@dataclass(frozen=True)
class TryEnded:
    number: int
    outcome: Literal["completed", "failed", "interrupted"]
    final: bool = False
    """Whether this is the work's result. If not, it is tried again."""
    message: str = ""
    scores: dict[str, Score] = field(default_factory=dict)
    files: Files = field(default_factory=dict)
    unscored: bool = False
    """The export was written whole and not published. Its files stay until another try has written them again."""


@dataclass(frozen=True)
class Warned:
    topic: str
    message: str


@dataclass(frozen=True)
class RunEnded:
    state: Literal["completed", "stopped", "out_of_budget", "failed"]
    message: str = ""
    exit_status: int = 0


AttemptEntry = AttemptStarted | RanksStarted | FactsRecorded | AttemptEnded
CheckpointEntry = CheckpointCommitted | CheckpointRetired | CheckpointsFreed | CheckpointDamaged
Entry = Queued | Claimed | AttemptEntry | CheckpointEntry | TryStarted | TryEnded | Warned | RunEnded
KINDS = {kind.__name__: kind for kind in Entry.__args__}
