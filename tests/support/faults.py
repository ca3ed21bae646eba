"""Faults in a run's local storage, switched on and off through a file while its processes run.

A rule has an `action`, and may narrow itself by `who` (supervisor, worker, rank-N), `op` and `path` (regular
expressions) and `nth` (only the nth operation that matches, in each process).
"""

import errno
import json
import os
import re
import signal
import time
from collections import Counter
from pathlib import Path

from outlast.storage.local_store import LocalStore

VARIABLE = "OUTLAST_TEST_FAULTS"
CHANGES = "write|create|delete"
_matched = Counter()


class Switchboard:
    def __init__(self, path):
        self.path = Path(path)
        self.set()

    def set(self, *rules):
        self.path.with_suffix(".hit").unlink(missing_ok=True)
        self.path.with_suffix(".new").write_text(json.dumps(rules))
        self.path.with_suffix(".new").replace(self.path)

    def was_hit(self):
        return self.path.with_suffix(".hit").exists()


def install():
    if VARIABLE in os.environ and not hasattr(LocalStore, "faulty"):
        LocalStore.faulty = True
        for op in ("read", "size", "names", "write", "create", "delete"):
            setattr(LocalStore, op, _faulty(op, getattr(LocalStore, op)))


def _rules():
    return json.loads(Path(os.environ[VARIABLE]).read_text())


def _rule_for(store, op, path):
    if store.root.name.startswith("outlast-"):  # set-up's own temporary folder
        return {}
    who = f"rank-{os.environ['RANK']}" if "RANK" in os.environ else "worker"
    facts = {"who": who if "OUTLAST_RUN_ID" in os.environ else "supervisor", "op": op, "path": path}
    for rule in _rules():
        if all(re.search(rule.get(name, ""), fact) for name, fact in facts.items()):
            _matched[str(rule)] += 1
            if rule.get("nth", _matched[str(rule)]) == _matched[str(rule)]:
                Path(os.environ[VARIABLE]).with_suffix(".hit").touch()
                return rule
    return {}


def _faulty(op, real):
    def operation(store, path, *arguments, **options):
        rule = _rule_for(store, op, path)
        match rule.get("action"):
            case "error" | "full" as action:
                number = errno.ENOSPC if action == "full" else errno.EIO
                raise OSError(number, os.strerror(number))
            case "hold":
                while rule in _rules():
                    time.sleep(0.02)
            case "slow":
                time.sleep(rule["seconds"])
            case "pause":
                signal.raise_signal(signal.SIGSTOP)
        try:
            return real(store, path, *arguments, **options)
        finally:
            if rule.get("action") == "kill_after":
                signal.raise_signal(signal.SIGKILL)

    return operation
