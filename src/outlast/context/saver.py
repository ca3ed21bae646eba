"""Writing a staged checkpoint in the background, and waiting for the supervisor to commit it."""

import shutil
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

from tenacity import RetryCallState, Retrying, stop_after_attempt, wait_exponential

from outlast.checkpoint.staging import StagedFile, Staging, boxes_of
from outlast.context.journal_view import JournalView
from outlast.context.reporter import Reporter, as_numbers
from outlast.runs import layout
from outlast.runs.journal.entries import CheckpointCommitted
from outlast.runs.journal.messages import Receipt
from outlast.runs.manifest import store_part
from outlast.storage import envelope
from outlast.storage.hashed_files import put_bytes, put_folder
from outlast.storage.records import Json
from outlast.storage.store import Store

Upload = Callable[[Path, int], str]
"""A user's function that sends a checkpoint's folder somewhere, given the folder and the step, and returns where."""
_UPLOAD_TRIES = 4
_FIRST_UPLOAD_PAUSE_SECONDS = 0.5


@dataclass
class Save:
    """One rank's share of a checkpoint, copied out of the loop's reach and ready to be written."""

    commit: CheckpointCommitted
    contents: Json
    """This rank's part of the manifest, still without its list of files."""
    staged: list[StagedFile]
    ranks: int
    folder: Path | None = None
    """The snapshot of a reported folder. It is deleted once it has been stored."""
    upload: Upload | None = None


class Saver:
    """Writes one rank's saves in a background thread.

    Only one save is in flight at a time, which bounds memory and disk. The thread uses no collective operation.
    """

    def __init__(
        self, store: Store, journal: JournalView, reporter: Reporter, staging: Staging, attempt: int, rank: int
    ) -> None:
        self._store = store
        self._journal = journal
        self._reporter = reporter
        self._staging = staging
        self._attempt = attempt
        self._rank = rank
        self._saves_begun = 0
        self.error: BaseException | None = None
        """What made a save fail, for the training thread to raise."""
        self.seconds: float | None = None
        """How long the last save took, up to its commit."""
        self.written = threading.Event()
        """Set unless this rank is still writing a save's files."""
        self.idle = threading.Event()
        """Set unless a save is being written or awaits its commit."""
        self.written.set()
        self.idle.set()

    def begin(self, save: Save) -> None:
        """Start writing a save, and return at once. The previous save must be over."""
        assert self.idle.is_set()
        self.written.clear()
        self.idle.clear()
        self._saves_begun += 1
        threading.Thread(target=self._write_and_await_commit, args=(save,), name="outlast-saver", daemon=True).start()

    def _write_and_await_commit(self, save: Save) -> None:
        began = time.monotonic()
        try:
            self._write(save)
            self.written.set()
            self._journal.wait_until(lambda state: state.attempts[self._attempt - 1].commits >= self._saves_begun)
            self.seconds = time.monotonic() - began
        except BaseException as error:
            self.error = error
        finally:
            self.written.set()
            self.idle.set()

    def _write(self, save: Save) -> None:
        """Store this rank's files of a checkpoint, and last the receipt that tells the supervisor they are complete."""
        self._staging.wait()
        self._reporter.flush()  # The metrics up to a checkpoint must be stored before it can be committed.
        step = save.commit.step
        commit = replace(save.commit, metrics=as_numbers(save.commit.metrics))
        path = layout.checkpoint(self._attempt, step)
        files = {}
        tensors = {}
        for file in save.staged:
            files[file.name] = put_bytes(self._store, f"{path}/{file.name}", file.data)
            tensors[file.name] = file.hashes()
        if save.folder:
            try:
                if save.upload:
                    commit = replace(commit, location=_upload_with_retries(save.upload, save.folder, step))
                else:
                    prefix = f"folder-{self._rank}"
                    for name, stored in put_folder(self._store, f"{path}/{prefix}", save.folder).items():
                        files[f"{prefix}/{name}"] = stored
            finally:
                shutil.rmtree(save.folder.parent, ignore_errors=True)
        part = save.contents | {"files": files, "tensors": tensors}
        item = store_part(self._store, path, self._rank, save.ranks, part, boxes_of(save.staged))
        receipt = Receipt(commit, item, self._reporter.progress())
        self._store.write(layout.receipt(self._attempt, step, self._rank), envelope.encode(receipt))


def _upload_with_retries(upload: Upload, folder: Path, step: int) -> str:
    """Call the user's upload function, up to four times if it raises, and return the location that it gives."""

    def report_failure(tries: RetryCallState) -> None:
        error = tries.outcome.exception() if tries.outcome else None
        print(f"The upload of step {step} failed ({error!r}). Trying again.", flush=True)

    retrying = Retrying(
        stop=stop_after_attempt(_UPLOAD_TRIES),
        wait=wait_exponential(multiplier=_FIRST_UPLOAD_PAUSE_SECONDS),
        before_sleep=report_failure,
        reraise=True,
    )
    return str(retrying(upload, folder, step))
