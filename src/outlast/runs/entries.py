"""The decisions that a journal holds. Their names and fields are part of the stored format."""

from dataclasses import dataclass, field
from typing import Any, Literal

from outlast.runs import layout

Json = dict[str, Any]
Outcome = Literal["running", "completed", "preempted", "stopped", "failed", "hung", "lost"]
Ending = Literal["completed", "stopped", "out_of_budget", "failed"]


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
    holder: Json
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
    attempt: int
    """0 for a checkpoint copied from the parent run."""
    step: int
    manifest_hash: str
    size: int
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
class CheckpointDamaged:
    step: int
    problem: str


@dataclass(frozen=True)
class AttemptEnded:
    outcome: Outcome
    cause: str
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
    scores: dict[str, Json] = field(default_factory=dict)
    """By eval: metrics, spread, notes, and the size and hash of its rows."""
    files: dict[str, Any] = field(default_factory=dict)
    """An export's files, with sizes and hashes."""
    unscored: bool = False
    """The export was written whole and not published. Its files stay until another try has written them again."""


@dataclass(frozen=True)
class Warned:
    topic: str
    message: str


@dataclass(frozen=True)
class RunEnded:
    state: Ending
    message: str = ""
    exit_status: int = 0


Entry = (
    Queued
    | Claimed
    | AttemptStarted
    | RanksStarted
    | FactsRecorded
    | CheckpointCommitted
    | CheckpointRetired
    | CheckpointDamaged
    | AttemptEnded
    | TryStarted
    | TryEnded
    | Warned
    | RunEnded
)
_KINDS = {kind.__name__: kind for kind in Entry.__args__}


def entry_from(kind: str, fields: Json) -> Entry:
    if kind == "TryStarted":
        fields = fields | {"work": Work(**fields["work"])}
    return _KINDS[kind](**fields)
