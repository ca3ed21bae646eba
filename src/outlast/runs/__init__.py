"""What a run stores: the journal, and the files that it publishes. Private: see `outlast` for the public names."""

from outlast.runs.entries import Cause
from outlast.runs.facts import Facts
from outlast.runs.journal import Journal
from outlast.runs.messages import Ending, Progress, Task
from outlast.runs.records import Json, Message
from outlast.runs.state import RunState
from outlast.runs.store import Store, open_store, open_to_read, to_json

__all__ = ["Cause", "Ending", "Facts", "Journal", "Json", "Message", "Progress", "RunState", "Store", "Task"]
__all__ += ["open_store", "open_to_read", "to_json"]
