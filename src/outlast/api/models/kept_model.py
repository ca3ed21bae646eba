"""The one model that this process keeps in memory between calls of `chat` and `predict`."""

import gc
from dataclasses import dataclass, field
from threading import RLock


@dataclass
class KeptModel:
    """A slot for one loaded model. `key` is a hash of all that decides which model it is."""

    key: str = ""
    model: object = None
    """A `LoadedModel`, or None. That class is not named here, so that `unload_model` needs no import of torch."""
    lock: RLock = field(default_factory=RLock)
    """Held while the model is in use, since one model cannot generate for two threads at once."""


KEPT = KeptModel()


def unload_model() -> None:
    """Free the model that `chat` and `predict` keep in memory, if there is one. Their next call loads it again."""
    with KEPT.lock:
        if KEPT.model is None:
            return
        from outlast.devices.gpus import release_cached_gpu_memory

        KEPT.key = ""
        KEPT.model = None
        gc.collect()  # A model's hooks refer to their own modules, so only the collector frees it.
        release_cached_gpu_memory()
