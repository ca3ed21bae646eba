"""Train, evaluate and export language models, and survive whatever happens on the way.

    job = outlast.init("tickets.csv")    # or a DataFrame
    outlast.check(job)
    run = outlast.run(job)
    run.chat("Hello")

The names in `__all__` are the public interface. Everything in the subpackages is private and may change.
"""

from importlib import import_module
from typing import TYPE_CHECKING

from outlast.errors import InputError, OutlastError

if TYPE_CHECKING:
    from outlast.api.audit.report import Audit, audit
    from outlast.api.check.report import CheckReport, check
    from outlast.api.diff.compare import diff
    from outlast.api.diff.result import Diff
    from outlast.api.display import Display, RunProgress
    from outlast.api.hosting.start import host
    from outlast.api.importing import ImportedJob, import_job
    from outlast.api.init.starter_job import init
    from outlast.api.launch import dry_run, run, stop
    from outlast.api.maintenance import Deletion, gc, ls, rm
    from outlast.api.models.chat import Conversation, Reply
    from outlast.api.models.evaluate import Evaluation, evaluate
    from outlast.api.models.export import ExportResult
    from outlast.api.models.kept_model import unload_model
    from outlast.api.predictions.predict import PredictionFile
    from outlast.api.reading import download, events, logs, metrics, status
    from outlast.api.run import Run
    from outlast.api.run import open_run as open
    from outlast.api.scaling import fit_scaling_law
    from outlast.api.scores import Score
    from outlast.api.servers import add_user, dashboard, list_users, revoke_user, serve, set_budget
    from outlast.api.sweep.runner import sweep
    from outlast.api.sweep.table import SweepTable
    from outlast.api.update.updating import Update, update
    from outlast.api.verify import Verification, verify, verify_runtimes
    from outlast.context import Checkpoint, Context, Location, PerRank
    from outlast.integrations.trainer_callback import TrainerCallback
    from outlast.server.client import Client, RemoteRun
    from outlast.storage.cache_usage import cache_usage, free_cache

__version__ = "0.3.0"
__all__ = [
    "Audit",
    "CheckReport",
    "Checkpoint",
    "Client",
    "Context",
    "Conversation",
    "Deletion",
    "Diff",
    "Display",
    "Evaluation",
    "ExportResult",
    "ImportedJob",
    "InputError",
    "Location",
    "OutlastError",
    "PerRank",
    "PredictionFile",
    "RemoteRun",
    "Reply",
    "Run",
    "RunProgress",
    "Score",
    "SweepTable",
    "TrainerCallback",
    "Update",
    "Verification",
    "add_user",
    "audit",
    "cache_usage",
    "check",
    "dashboard",
    "diff",
    "download",
    "dry_run",
    "evaluate",
    "events",
    "fit_scaling_law",
    "free_cache",
    "gc",
    "host",
    "import_job",
    "init",
    "list_users",
    "logs",
    "ls",
    "metrics",
    "open",
    "revoke_user",
    "rm",
    "run",
    "serve",
    "set_budget",
    "status",
    "stop",
    "sweep",
    "unload_model",
    "update",
    "verify",
    "verify_runtimes",
]

# Each name is imported on first use: torch takes seconds to import, and the supervisor must never import it.
# No name may be that of a subpackage, such as `scaling`, since importing the subpackage would replace it.
_NAMES_BY_MODULE = {
    "api.audit.report": ("Audit", "audit"),
    "api.check.report": ("CheckReport", "check"),
    "api.diff.compare": ("diff",),
    "api.diff.result": ("Diff",),
    "api.display": ("Display", "RunProgress"),
    "api.hosting.start": ("host",),
    "api.importing": ("ImportedJob", "import_job"),
    "api.init.starter_job": ("init",),
    "api.launch": ("dry_run", "run", "stop"),
    "api.maintenance": ("Deletion", "gc", "ls", "rm"),
    "api.models.chat": ("Conversation", "Reply"),
    "api.models.evaluate": ("Evaluation", "evaluate"),
    "api.models.export": ("ExportResult",),
    "api.models.kept_model": ("unload_model",),
    "api.predictions.predict": ("PredictionFile",),
    "api.reading": ("download", "events", "logs", "metrics", "status"),
    "api.run": ("Run",),
    "api.scaling": ("fit_scaling_law",),
    "api.scores": ("Score",),
    "api.servers": ("add_user", "dashboard", "list_users", "revoke_user", "serve", "set_budget"),
    "api.sweep.runner": ("sweep",),
    "api.sweep.table": ("SweepTable",),
    "api.update.updating": ("Update", "update"),
    "api.verify": ("Verification", "verify", "verify_runtimes"),
    "context": ("Checkpoint", "Context", "Location", "PerRank"),
    "integrations.trainer_callback": ("TrainerCallback",),
    "server.client": ("Client", "RemoteRun"),
    "storage.cache_usage": ("cache_usage", "free_cache"),
}

if not TYPE_CHECKING:  # A type checker that saw `__getattr__` would accept any misspelt name.

    def __getattr__(name: str) -> object:
        if name == "open":
            return import_module("outlast.api.run").open_run
        for module, names in _NAMES_BY_MODULE.items():
            if name in names:
                return getattr(import_module(f"outlast.{module}"), name)
        raise AttributeError(f"module 'outlast' has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
