"""The decisions that a journal records. The names of these classes and of their fields are part of the stored format.

An attempt is one start of the ranks. A try is one go at an eval or an export, as a rule by a worker of its own.
"""

from dataclasses import dataclass, field
from enum import StrEnum, auto
from typing import Literal, TypedDict

from outlast.runs import layout
from outlast.storage.hashed_files import StoredFile
from outlast.storage.records import Json

Outcome = Literal["running", "completed", "preempted", "stopped", "failed", "hung", "lost"]
"""How an attempt ended, or `running` while it has not."""
Files = dict[str, StoredFile]
"""The size and hash of each file of a folder, by relative name."""


class Cause(StrEnum):
    """Why a process, an attempt or a try ended."""

    COMPLETED = auto()
    SIGNAL = auto()
    BUDGET = auto()
    OVER_BUDGET = auto()
    REWIND = auto()  # the loop asked to go back to its last checkpoint
    FALLBACK = auto()  # the work is to start again without something that has failed
    KILLED = auto()
    LOST = auto()
    HUNG = auto()
    PEER = auto()  # another rank exited first
    UNSEEN = auto()  # the process's machine does not see the run folder
    INPUT = auto()
    FATAL = auto()  # trying again would only repeat it
    DAMAGED = auto()
    OUT_OF_MEMORY = auto()
    ERROR = auto()

    @property
    def is_orderly(self) -> bool:
        """Whether the process ended on purpose, so that this counts as no failure."""
        return self in (Cause.COMPLETED, Cause.SIGNAL, Cause.BUDGET, Cause.REWIND)

    @property
    def is_final(self) -> bool:
        """Whether a restart would fail in the same way."""
        return self in (Cause.INPUT, Cause.FATAL, Cause.UNSEEN)


class Holder(TypedDict):
    """Identifies the process that holds a run."""

    host: str
    machine: str
    """The boot and the container in which `pid` is valid."""
    pid: int
    born: int | None
    """When the process started, which tells it from a later process with the same id."""


class Score(TypedDict, total=False):
    """What one eval found for one model."""

    metrics: Json
    spread: dict[str, Json]
    """For each metric, its number of rows, its standard error, and the `low` and `high` of its 95% interval."""
    notes: list[str]
    rows: StoredFile
    """The size and hash of the file of scored rows."""
    details: StoredFile
    """The size and hash of the file of findings that are no metric, if the eval gave any."""


@dataclass(frozen=True)
class Queued:
    """The job waits for a scheduler to start its supervisor."""

    run_id: str
    job: Json
    handle: Json
    """What identifies the job to its scheduler."""


@dataclass(frozen=True)
class Claimed:
    """A supervisor has taken the run, and every earlier supervisor has lost it."""

    run_id: str
    holder: Holder
    job: Json
    content: dict[str, str]
    """Hashes of the data, tokenizer and model."""
    keys: dict[str, str]
    """For each `eval/<name>` and `export/<name>`, a hash of its settings and files."""
    facts: Json
    """What set-up found out, as the fields of `RunMetadata`."""
    parent: Json | None = None
    """For a branch, the run and checkpoint that it begins from."""


@dataclass(frozen=True)
class AttemptStarted:
    """The supervisor is about to start the ranks."""

    number: int
    ranks: int
    resumes: int
    """The step to continue from. Whatever earlier attempts made after this step no longer counts."""


@dataclass(frozen=True)
class RanksStarted:
    """The open attempt's ranks are running, so a later supervisor can find any that outlive this one."""

    pids: list[int]


@dataclass(frozen=True)
class FactsRecorded:
    """Values were chosen or measured that later attempts must repeat, or that `status` shows."""

    facts: Json


@dataclass(frozen=True)
class CheckpointCommitted:
    """Every rank's files of a checkpoint are stored. From this entry on, the checkpoint may be used."""

    attempt: int = 0
    """0 for a checkpoint copied from the parent run."""
    step: int = 0
    manifest_hash: str = ""
    size: int = 0
    metrics: Json = field(default_factory=dict)
    due: dict[str, Json] = field(default_factory=dict)
    """The evals to run on the checkpoint, each with the parameters that the loop's report gave it."""
    milestone: bool = False
    """Whether the checkpoint is kept for good."""
    name: str | None = None
    location: str | None = None
    """The path or URL of a checkpoint that lies outside the run folder, and is only recorded."""
    seconds: float = 0
    """The attempt's training time when the save began."""
    blocked_seconds: float = 0
    """How much of that time the loop had spent waiting for saves."""

    @property
    def path(self) -> str:
        """The checkpoint's folder, relative to the run folder."""
        return layout.checkpoint(self.attempt, self.step)


@dataclass(frozen=True)
class CheckpointRetired:
    """A checkpoint is no longer kept, so its files may be deleted."""

    step: int


@dataclass(frozen=True)
class CheckpointsFreed:
    """The files of these kept checkpoints are to be deleted, so the run cannot continue.

    The checkpoints still count in the ranking, and the last of them still gives the run's step.
    """

    steps: list[int]


@dataclass(frozen=True)
class CheckpointDamaged:
    """A checkpoint failed a check of its files. It is set aside: neither used nor deleted."""

    step: int
    problem: str


@dataclass(frozen=True)
class UploadsLost:
    """Files that earlier entries published never reached the cloud drive, so their work is to be done again."""

    steps: list[int]
    """The steps of the kept checkpoints that lack files."""
    results: list[str]
    """The ids of the evals and exports that lack files."""


@dataclass(frozen=True)
class AttemptEnded:
    """The open attempt is over. `progress` holds the fields of its last `Progress`."""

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
    """A hash of the eval's or export's settings and files. When they change, the work has to be done again."""
    step: int
    of_export: int | None = None
    """The number of the try that made the export which this eval scores."""

    @property
    def id(self) -> str:
        """The text under which the run's state keeps this work's result."""
        return f"{self.kind}/{self.name}/{self.key}/{self.step}/{self.of_export or ''}"

    @property
    def part(self) -> str:
        """The name of the eval or export among all parts of the run, as in `eval/val`."""
        return f"{self.kind}/{self.name}"


@dataclass(frozen=True)
class TryStarted:
    """The supervisor starts a try of an eval or an export. All tries of a run share one numbering."""

    number: int
    work: Work
    attempt: int | None = None
    """The attempt whose rank 0 is to do the try between two steps, or None if a worker is about to start for it."""

    @property
    def path(self) -> str:
        """The try's folder, relative to the run folder."""
        return layout.try_folder(self.work.kind, self.work.name, self.number)


@dataclass(frozen=True)
class TryEnded:
    """A try is over. If it is final and has `files`, this entry publishes an export."""

    number: int
    outcome: Literal["completed", "failed", "interrupted"]
    final: bool = False
    """Whether this is the work's result. If not, the work is tried again."""
    message: str = ""
    scores: dict[str, Score] = field(default_factory=dict)
    files: Files = field(default_factory=dict)
    unscored: bool = False
    """Whether an export was written whole but not published. Its files stay until another try has written them."""


@dataclass(frozen=True)
class Warned:
    """The user should know something. A later warning on the same topic replaces this one."""

    topic: str
    message: str


@dataclass(frozen=True)
class RunEnded:
    """The supervisor has finished with the run. Repeating the run's command opens it again."""

    state: Literal["completed", "stopped", "out_of_budget", "failed"]
    message: str = ""
    exit_status: int = 0


AttemptEntry = AttemptStarted | RanksStarted | FactsRecorded | AttemptEnded
CheckpointEntry = CheckpointCommitted | CheckpointRetired | CheckpointsFreed | CheckpointDamaged
Entry = Queued | Claimed | AttemptEntry | CheckpointEntry | TryStarted | TryEnded | UploadsLost | Warned | RunEnded
ENTRY_CLASSES = {cls.__name__: cls for cls in Entry.__args__}
"""Each class of entry, by the name under which the journal stores it."""
