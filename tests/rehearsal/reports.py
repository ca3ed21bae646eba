"""What the processes of a rehearsed run have printed."""

import json
import re


def all_told(run, source=""):
    """What each process whose name begins so said of its GPU as it ended."""
    lines = (line["text"] for line in run.logs() if line["source"].startswith(source))
    return [json.loads(found[1]) for line in lines if (found := re.search(r"REHEARSAL (\{.*\})", line))]


def told(run, source):
    return all_told(run, source)[0]


def all_said(run):
    return "\n".join(line["text"] for line in run.logs()) + run.status()["message"]
