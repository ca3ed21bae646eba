"""The trackers' names in a run folder. Nothing here is needed to continue the run."""

FOLDER = "trackers"
TENSORBOARD = f"{FOLDER}/tensorboard"
WEBHOOK_CURSOR = f"{FOLDER}/webhook-cursor.json"


def owner(name: str) -> str:
    """Which process feeds this tracker. Any other one exits."""
    return f"{FOLDER}/{name}-follower.json"


def caught_up(name: str) -> str:
    """The length of the journal when this tracker last had everything."""
    return f"{FOLDER}/{name}-caught-up.json"
