"""The paths in a run folder, relative to that folder. The manual's page on the run folder describes each file.

A task is an attempt, or one try of an eval or export. Each task has a folder of its own.
"""

JOURNAL = "journal"
SNAPSHOTS = "snapshots"
NODES = "nodes"
SLURM = "slurm"
REQUESTS = "requests"
INPUTS = "inputs"
INPUT_LISTING = f"{INPUTS}/files.json"
PROMPTS = "prompts"
SET_UP = "claims/set-up.json"
AUDIT = "audit"
LATEST_AUDIT = f"{AUDIT}/latest.json"
SET_ASIDE = "set-aside"
TASK = "task.json"
MANIFEST = "manifest.json"
CARD = "README.md"
# This cannot clash with an export's own folder, `exports/<name>`, because no export's name starts with an underscore.
EXPORT_TRIES = "exports/_tries"
# All the folders that a run makes, in an order in which it is safe to delete them.
FOLDERS = (
    SET_ASIDE,
    "exports",
    "evals",
    "attempts",
    "trackers",
    AUDIT,
    NODES,
    SLURM,
    REQUESTS,
    INPUTS,
    PROMPTS,
    "claims",
    SNAPSHOTS,
    JOURNAL,
)


def entry(number: int) -> str:
    """Return the path of a journal entry. The first entry is number 1."""
    return f"{JOURNAL}/{number:08d}.json"


def snapshot(number: int) -> str:
    """Return the path of the saved state as of journal entry `number`."""
    return f"{SNAPSHOTS}/{number:08d}.json"


def trained_prompts(content_hash: str) -> str:
    """Return the path of the file that lists the prompts which the run and its ancestors train on."""
    return f"{PROMPTS}/{content_hash}.npy"


def lease(claim: int) -> str:
    """Return the path of the file that the supervisor with this claim keeps rewriting, to show that it is alive."""
    return f"claims/{claim}/lease.json"


def stop_request(claim: int) -> str:
    """Return the path of the file that asks the supervisor with this claim to stop the run."""
    return f"claims/{claim}/stop.json"


def waiting(claim: int) -> str:
    """Return the path of the file that says why a scheduler has not yet started the supervisor for this claim."""
    return f"claims/{claim}/waiting.json"


def attempt(number: int) -> str:
    """Return the folder of an attempt. Attempt 0 holds only the checkpoint that a branch copied from its parent."""
    return f"attempts/{number}"


def progress(attempt_number: int) -> str:
    """Return the path at which rank 0 keeps an attempt's latest `Progress`."""
    return f"{attempt(attempt_number)}/progress.json"


def checkpoints(attempt_number: int) -> str:
    """Return the folder that holds an attempt's checkpoints."""
    return f"{attempt(attempt_number)}/checkpoints"


def checkpoint(attempt_number: int, step: int) -> str:
    """Return the folder of the checkpoint that an attempt saved at `step`."""
    return f"{checkpoints(attempt_number)}/{step:08d}"


def receipts(attempt_number: int) -> str:
    """Return the folder of an attempt's receipts that are waiting for their commit."""
    return f"{attempt(attempt_number)}/receipts"


def receipt(attempt_number: int, step: int, rank: int) -> str:
    """Return the path of the file by which a rank says that it has written its part of a checkpoint."""
    return f"{receipts(attempt_number)}/{step:08d}-{rank}.json"


def metrics(attempt_number: int) -> str:
    """Return the folder of an attempt's stream of metrics."""
    return f"{attempt(attempt_number)}/metrics"


def rollouts(attempt_number: int) -> str:
    """Return the folder of an attempt's stream of sampled answers."""
    return f"{attempt(attempt_number)}/rollouts"


def log(task_path: str, process: str) -> str:
    """Return the folder of the stream of lines that one of a task's processes printed."""
    return f"{task_path}/logs/{process}"


def exit_reports(task_path: str) -> str:
    """Return the folder in which a task's processes leave their reports."""
    return f"{task_path}/endings"


def exit_report(task_path: str, process: str) -> str:
    """Return the path at which one of a task's processes leaves its `ExitReport`."""
    return f"{exit_reports(task_path)}/{process}.json"


def try_folder(kind: str, name: str, number: int) -> str:
    """Return the folder of one try of an eval or an export. `kind` is `eval` or `export`."""
    return f"evals/{name}/{number}" if kind == "eval" else f"{EXPORT_TRIES}/{number}"


def exported(try_path: str) -> str:
    """Return the folder of the model's files that a try of an export wrote."""
    return f"{try_path}/model"


def rows(try_path: str, eval_name: str) -> str:
    """Return the path of the scored rows that a try wrote for an eval."""
    return f"{try_path}/rows/{eval_name}.jsonl"


def details(try_path: str, eval_name: str) -> str:
    """Return the path of an eval's findings that are no metric, such as the confusions of labels."""
    return f"{try_path}/rows/{eval_name}.details.json"
