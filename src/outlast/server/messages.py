"""The bodies of the API's requests and replies. Their docstrings appear on the API page."""

from typing import Annotated, Literal

from pydantic import BaseModel, ConfigDict, Field, StringConstraints

from outlast.job.uploads import MAX_UPLOADED_FILES
from outlast.storage.records import Json

SHA256 = r"^[0-9a-f]{64}$"


class Body(BaseModel):
    """The base of every body. It refuses unknown fields."""

    model_config = ConfigDict(extra="forbid", use_attribute_docstrings=True)


class Submission(Body):
    """A job to queue, and the files that it needs."""

    job: Json = Field(
        examples=[{"model": {"pretrained": "org/model"}, "exports": {"model": {}}, "budget": {"time": "30min"}}]
    )
    """A job file's content. The path `upload://NAME` is the file, or the folder of files, of that name in `files`."""
    files: dict[str, Annotated[str, StringConstraints(pattern=SHA256)]] = Field({}, max_length=MAX_UPLOADED_FILES)
    """The SHA-256 of each file, by a relative name."""


class Requeue(Body):
    """A request to continue a run."""

    time: str | None = Field(None, max_length=40, examples=["3h"])
    """A new total for the run's `budget.time`."""


class Balance(Body):
    """A user's roles and budget. Every amount is in seconds of one rank."""

    name: str = Field(examples=["ada"])
    trusted: bool
    """Whether this user's jobs may run code and give any setting."""
    admin: bool
    """Whether this user sees and may cancel every run."""
    revoked: bool
    budget_seconds: float
    reserved_seconds: float
    charged_seconds: float
    balance_seconds: float


class Account(Balance):
    """Your own budget, and the server's limits."""

    slots: int
    """How many ranks the server runs at once."""
    allowed: list[str]
    """Folders, URL prefixes and patterns of hub names that a job may read."""
    upload_bytes: int
    """How many bytes one job may upload."""


class Holder(Body):
    """A run that holds slots."""

    run: str
    name: str
    user: str
    slots: list[int]
    """The numbers of the slots, counted from 0."""


class Team(Body):
    """Who holds the server's slots, and every user's budget."""

    slots: int
    holders: list[Holder]
    accounts: list[Balance]


class Entry(Body):
    """A run as the queue lists it."""

    run: str = Field(examples=["r-3f9c0a1b2c4d5e6f"])
    """The run's id."""
    name: str = Field(examples=["first"])
    user: str = Field(examples=["ada"])
    state: Literal["queued", "running", "completed", "stopped", "out_of_budget", "failed", "removed"]
    message: str
    """Why the run ended, if it did not complete."""
    position: int | None
    """The run's place among everybody's waiting runs; 1 is next."""
    waiting: str
    """What an unfinished run waits for, if anything."""
    ranks: int = Field(examples=[1])
    submitted: float
    """When the run was queued, in Unix time."""
    cancelled: bool
    reserved_seconds: float
    charged_seconds: float


class Submitted(Entry):
    """The queue's entry for a job that has just been submitted."""

    new: bool
    """False if an identical job had made this run already."""


class Status(Entry):
    """A run's entry in the queue, with all the fields of `outlast status --json`."""

    model_config = ConfigDict(extra="allow")
    step: int
    """The step that the run has reached. For a run that ended early, the step from which it would go on."""
    steps: int | None
    """The run's last step, once that is known."""
    used_seconds: float
    latest: Json = Field(examples=[{"loss": 1.9}])
    """The last step's metrics."""
    evals: list[Json] = Field(
        examples=[[{"name": "val", "step": 200, "state": "completed", "metrics": {"loss": 1.93}}]]
    )
    exports: list[Json] = Field(
        examples=[[{"name": "model", "format": "hf", "step": 200, "metrics": {"val/loss": 1.93}}]]
    )


class Freed(Body):
    """What deleting a run, or its checkpoints, frees."""

    bytes: int
    """How many bytes were freed, or with `dry_run` would be."""
    what: str = Field(examples=["2 checkpoints"])
    kept: list[str]
    """What stays that might be expected to go, and why."""


class Link(Body):
    """An address from which an export can be downloaded once."""

    path: str = Field(examples=["downloads/TICKET"])
    """The address, relative to the server's own."""


class Logs(Body):
    """Lines that a run's processes printed."""

    lines: list[Json]
    """Each line has `time`, `source` and `text`."""
    cursor: str
    """Send this back as `cursor` to get only later lines."""


class ExportedFile(Body):
    """One file of an export."""

    size: int
    hash: str
    """The file's 128-bit XXH3 hash, in hexadecimal."""


class Problem(Body):
    """The body of every error."""

    detail: str
    """The cause, and the way out."""
    key: str | None = None
    """The job's setting at fault."""
    missing: list[str] = []
    """With status 409: the SHA-256 of each file to upload before submitting again."""
