"""Train, evaluate and export language models, and survive whatever happens on the way.

The names in `__all__` are the public interface. Everything in the subpackages is private and may change.
"""

from pkgutil import resolve_name
from typing import TYPE_CHECKING, Any

from outlast.errors import InputError, OutlastError

if TYPE_CHECKING:
    from outlast.api.display import Display, RunProgress
    from outlast.api.launch import dry_run, run, stop
    from outlast.api.run import Run
    from outlast.api.run import open_run as open
    from outlast.api.runtime_checks import verify_runtimes
    from outlast.context import Checkpoint, Context, Location, PerRank
    from outlast.integrations.trainer_callback import TrainerCallback
    from outlast.server.client import Client
    from outlast.storage.cache_usage import cache_usage, free_cache

__version__ = "0.3.0"
__all__ = ["Checkpoint", "Client", "Context", "InputError", "Location", "OutlastError", "PerRank", "Run"]
__all__ += ["TrainerCallback", "cache_usage", "free_cache", "open", "run", "verify_runtimes"]
__all__ += ["Display", "RunProgress", "dry_run", "stop"]

# Loaded on first use: torch takes seconds to import, and the supervisor must never import it.
_HOMES = {
    **{name: f"context:{name}" for name in ("Checkpoint", "Context", "Location", "PerRank")},
    "Client": "server.client:Client",
    "Run": "api.run:Run",
    "TrainerCallback": "integrations.trainer_callback:TrainerCallback",
    "cache_usage": "storage.cache_usage:cache_usage",
    "free_cache": "storage.cache_usage:free_cache",
    "open": "api.run:open_run",
    "Display": "api.display:Display",
    "RunProgress": "api.display:RunProgress",
    "dry_run": "api.launch:dry_run",
    "run": "api.launch:run",
    "stop": "api.launch:stop",
    "verify_runtimes": "api.runtime_checks:verify_runtimes",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'outlast' has no attribute {name!r}")
    return resolve_name(f"outlast.{_HOMES[name]}")
