"""The latest result of `outlast audit`, as the run's folder holds it.

An audit is advice about the user's files, and no decision of the run's, so the journal does not mention it.
"""

from typing import TypedDict

from outlast.runs import layout
from outlast.storage.records import Json
from outlast.storage.store import Store

_FIELDS = {"step", "rows", "likely", "suspects", "conflicts"}


class Suspect(TypedDict):
    """A row whose answer may be wrong."""

    file: str
    line: int
    input: str
    answer: str
    """The answer that the row gives."""
    prediction: str
    """The model's answer. On a row that it was trained on, the model may have learned the wrong answer by heart."""
    suggested: str | None
    """Where the answers are labels, the likeliest one, going by the other rows."""
    suspicion: float
    likely: bool
    """Whether the answer is more likely wrong than right."""
    held_out: bool | None
    """Whether the model was not trained on the row's prompt. None if its run has no record of that."""


def read_audit(store: Store) -> Json | None:
    """Return what `outlast audit --json` last printed for a run, or None if it has no such file that can be read."""
    stored = store.read_json(layout.LATEST_AUDIT)
    return stored if isinstance(stored, dict) and stored.keys() >= _FIELDS else None
