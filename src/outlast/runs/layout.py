"""The names in a run folder. docs/run-folder.md describes them."""

FORMAT = 1
JOURNAL = "journal"
SNAPSHOTS = "snapshots"
NODES = "nodes"
SLURM = "slurm"
REQUESTS = "requests"
INPUTS = "inputs"
PROMPTS = "prompts"
TASK = "task.json"
MANIFEST = "manifest.json"
CARD = "README.md"
# `exports/<name>` holds hard links to the published try's files, and no name starts with an underscore.
EXPORT_TRIES = "exports/_tries"
# All that a run makes, in an order in which it can be deleted.
FOLDERS = (
    "exports",
    "evals",
    "attempts",
    "trackers",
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
    return f"{JOURNAL}/{number:08d}.json"


def snapshot(number: int) -> str:
    return f"{SNAPSHOTS}/{number:08d}.json"


def trained_prompts(content_hash: str) -> str:
    return f"{PROMPTS}/{content_hash}.npy"


def lease(claim: int) -> str:
    return f"claims/{claim}/lease.json"


def stop_request(claim: int) -> str:
    return f"claims/{claim}/stop.json"


def waiting(claim: int) -> str:
    return f"claims/{claim}/waiting.json"


def attempt(number: int) -> str:
    return f"attempts/{number}"


def progress(attempt_number: int) -> str:
    return f"{attempt(attempt_number)}/progress.json"


def checkpoints(attempt_number: int) -> str:
    return f"{attempt(attempt_number)}/checkpoints"


def checkpoint(attempt_number: int, step: int) -> str:
    return f"{checkpoints(attempt_number)}/{step:08d}"


def receipts(attempt_number: int) -> str:
    return f"{attempt(attempt_number)}/receipts"


def receipt(attempt_number: int, step: int, rank: int) -> str:
    return f"{receipts(attempt_number)}/{step:08d}-{rank}.json"


def metrics(attempt_number: int) -> str:
    return f"{attempt(attempt_number)}/metrics"


def rollouts(attempt_number: int) -> str:
    return f"{attempt(attempt_number)}/rollouts"


def log(task_path: str, process: str) -> str:
    return f"{task_path}/logs/{process}"


def ending(task_path: str, process: str) -> str:
    return f"{task_path}/endings/{process}.json"


def try_folder(kind: str, name: str, number: int) -> str:
    return f"evals/{name}/{number}" if kind == "eval" else f"{EXPORT_TRIES}/{number}"


def exported(try_path: str) -> str:
    return f"{try_path}/model"


def rows(try_path: str, eval_name: str) -> str:
    return f"{try_path}/rows/{eval_name}.jsonl"
