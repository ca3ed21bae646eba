"""The paths of the trackers' files in a run folder. None of these files is needed to continue the run."""

FOLDER = "trackers"
TENSORBOARD = f"{FOLDER}/tensorboard"
WEBHOOK_CURSOR = f"{FOLDER}/webhook-cursor.json"
"""Holds the number of the last journal entry whose event the webhook has delivered."""


def owner_path(tracker_name: str) -> str:
    """Return the path of the file that names the process which feeds a tracker. Any other such process exits."""
    return f"{FOLDER}/{tracker_name}-follower.json"


def caught_up_path(tracker_name: str) -> str:
    """Return the path of the file that holds how long the journal was when a tracker last had everything."""
    return f"{FOLDER}/{tracker_name}-caught-up.json"
