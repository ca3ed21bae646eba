"""The bodies of requests and replies, as the OpenAPI page shows them."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, StringConstraints

from outlast.job.uploads import MOST_FILES

SHA256 = r"^[0-9a-f]{64}$"


class Body(BaseModel):
    model_config = ConfigDict(extra="forbid", use_attribute_docstrings=True)


class Submission(Body):
    job: dict[str, Any] = Field(
        examples=[{"model": {"pretrained": "org/model"}, "exports": {"model": {}}, "budget": {"time": "30min"}}]
    )
    """A job file's content. The path `upload://NAME` is the file, or the folder of files, of that name in `files`."""
    files: dict[str, Annotated[str, StringConstraints(pattern=SHA256)]] = Field({}, max_length=MOST_FILES)
    """The SHA-256 of each file, by a relative name."""


class Requeue(Body):
    time: str | None = Field(None, max_length=40, examples=["3h"])
    """A new total for the run's `budget.time`."""


class Balance(Body):
    name: str = Field(examples=["ada"])
    trusted: bool
    """Whether this user's jobs may run code and give any setting."""
    admin: bool
    """Whether this user sees and may cancel every run."""
    revoked: bool
    budget_seconds: float
    """Seconds of one rank, as every amount is."""
    reserved_seconds: float
    charged_seconds: float
    balance_seconds: float


class Account(Balance):
    slots: int
    """The ranks that the server runs at once."""
    allowed: list[str]
    """Folders, URL prefixes and patterns of hub names that a job may read."""
    upload_bytes: int
    """The most that one job may upload."""


class Holder(Body):
    run: str
    name: str
    user: str
    slots: list[int]
    """Counted from 0."""


class Team(Body):
    slots: int
    holders: list[Holder]
    accounts: list[Balance]


class Entry(Body):
    run: str = Field(examples=["r-3f9c0a1b2c4d5e6f"])
    """The run's id."""
    name: str = Field(examples=["first"])
    user: str = Field(examples=["ada"])
    state: Literal["queued", "running", "completed", "stopped", "out_of_budget", "failed", "removed"]
    message: str
    """Why it ended, if it did not complete."""
    position: int | None
    """Among everybody's waiting runs; 1 is next."""
    waiting: str
    """What an unfinished run waits for, if anything."""
    ranks: int = Field(examples=[1])
    submitted: float
    """Unix time."""
    cancelled: bool
    reserved_seconds: float
    charged_seconds: float


class Submitted(Entry):
    new: bool
    """False if an identical job had made this run already."""


class Status(Entry):
    """With the other fields of `outlast status --json`."""

    model_config = ConfigDict(extra="allow")
    step: int
    """How far it is. Of a run that ended early, the step from which it would go on."""
    steps: int | None
    """Where it ends, once that is known."""
    used_seconds: float
    latest: dict[str, Any] = Field(examples=[{"loss": 1.9}])
    """The last step's metrics."""
    evals: list[dict[str, Any]] = Field(
        examples=[[{"name": "val", "step": 200, "state": "completed", "metrics": {"loss": 1.93}}]]
    )
    exports: list[dict[str, Any]] = Field(
        examples=[[{"name": "model", "format": "hf", "step": 200, "metrics": {"val/loss": 1.93}}]]
    )


class Freed(Body):
    bytes: int
    """What went, or with `dry_run` what would."""
    what: str = Field(examples=["2 checkpoints"])
    kept: list[str]
    """What stays that might be expected to go, and why."""


class Link(Body):
    path: str = Field(examples=["downloads/TICKET"])
    """Relative to the server's address."""


class Logs(Body):
    lines: list[dict[str, Any]]
    """Each has `time`, `source` and `text`."""
    cursor: str
    """Send it back to get only later lines."""


class ExportedFile(Body):
    size: int
    hash: str
    """XXH3, 128 bits, in hexadecimal."""


class Problem(Body):
    detail: str
    """The cause, and the way out."""
    key: str | None = None
    """The job's setting at fault."""
    missing: list[str] = []
    """With status 409: the SHA-256 of each file to upload before submitting again."""
