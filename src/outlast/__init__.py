"""Train, evaluate and export language models, and survive whatever happens on the way.

The names in `__all__` are the public interface. Everything in the subpackages is private and may change.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from outlast.errors import InputError, OutlastError

if TYPE_CHECKING:
    from outlast.context import Checkpoint, Context, Location, PerRank
    from outlast.runs.reader import Run
    from outlast.runs.reader import open_run as open
    from outlast.service.client import Client
    from outlast.supervisor.start import run
    from outlast.training.trainer_callback import TrainerCallback

__version__ = "0.1.0"
__all__ = [
    "Checkpoint",
    "Client",
    "Context",
    "InputError",
    "Location",
    "OutlastError",
    "PerRank",
    "Run",
    "TrainerCallback",
    "open",
    "run",
]

# Loaded on first use: torch takes seconds to import, and the supervisor must never import it.
_HOMES = {
    "Checkpoint": "context:Checkpoint",
    "Client": "service.client:Client",
    "Context": "context:Context",
    "Location": "context:Location",
    "PerRank": "context:PerRank",
    "Run": "runs.reader:Run",
    "TrainerCallback": "training.trainer_callback:TrainerCallback",
    "open": "runs.reader:open_run",
    "run": "supervisor.start:run",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'outlast' has no attribute {name!r}")
    module, attribute = _HOMES[name].split(":")
    return getattr(import_module(f"outlast.{module}"), attribute)
