"""The notice by which a command shows that it is setting a run up.

Set-up can take minutes, and the journal hears of the command only afterwards. The notice is for people alone: no
decision reads it, and a command that cannot write it goes on.
"""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

from outlast.errors import OutlastError
from outlast.job.recorded import without_bulky_settings
from outlast.runs import layout, lease
from outlast.runs.journal.entries import Holder
from outlast.storage.records import Json, Message
from outlast.storage.store import Store, open_store
from outlast.system.processes import start_ticks
from outlast.system.threads import in_background

if TYPE_CHECKING:
    from outlast.job.settings.job import Job

SETTING_UP = "Its data and model are being set up."
_WITHDRAWAL_SECONDS = 2


@dataclass(frozen=True)
class SetUpNotice(Message):
    """Says which process is setting the run up, and for which job."""

    holder: Holder
    job: Json
    began: float
    renewed: float


def live_set_up(store: Store) -> SetUpNotice | None:
    """Return the notice of the command that is setting this run up, or None if no live command is."""
    notice = store.read_message(layout.SET_UP, SetUpNotice)
    if not notice:
        return None
    if lease.is_here(notice.holder):
        is_alive = start_ticks(notice.holder["pid"]) == notice.holder["born"]
    else:
        is_alive = time.time() - notice.renewed < lease.LEASE_SECONDS
    return notice if is_alive else None


@contextmanager
def announcing_set_up(run_url: str, job: "Job") -> Iterator[None]:
    """Keep a notice in the run's folder during the block. If the block fails, leave no folder that was made for it."""
    store = open_store(run_url, patience_seconds=0)
    new_folders = _missing_folders(store)
    settings = without_bulky_settings(job.model_dump(mode="json"))
    notice = SetUpNotice(lease.this_process(), settings, began=time.time(), renewed=0)
    is_over = threading.Event()

    def renew_until_over() -> None:
        while not is_over.is_set():
            with suppress(OutlastError):
                store.write_json(layout.SET_UP, replace(notice, renewed=time.time()), durable=False)
            is_over.wait(lease.RENEW_SECONDS)
        store.delete(layout.SET_UP)

    def withdraw() -> None:
        is_over.set()
        with suppress(OutlastError, TimeoutError):
            renewing.result(_WITHDRAWAL_SECONDS)

    renewing = in_background(renew_until_over)
    try:
        yield
    except BaseException:
        withdraw()
        for folder in new_folders:
            with suppress(OSError):  # Something else has been put there.
                folder.rmdir()
        raise
    withdraw()


def _missing_folders(store: Store) -> list[Path]:
    """Return the folders on a disk that writing the notice would make, the innermost first."""
    if not store.is_local:
        return []
    return [folder for folder in Path(store.location(layout.SET_UP)).parents if not folder.exists()]
