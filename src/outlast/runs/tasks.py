"""What a supervisor and the processes that it starts tell each other."""

from dataclasses import dataclass, field

from outlast.runs.entries import Json

# Exit statuses for what a process must be able to say without storage.
STOPPED = 75
HUNG = 86
OVER_BUDGET = 87
NO_RUN_FOLDER = 88
LOST = -1000
"""No process's own status: a launcher reports it when the machine has gone."""


@dataclass(frozen=True)
class Task:
    """`task.json`, in the folder of an attempt or a try."""

    run_id: str
    job: Json
    facts: Json = field(default_factory=dict)
    attempt: int = 0
    used_seconds: float = 0
    after_out_of_memory: bool = False
    beside_ranks: bool = False
    """For a try: training is under way, so take one core."""


def kill_after_seconds(budget_seconds: float) -> float:
    return 1.05 * budget_seconds + 10
