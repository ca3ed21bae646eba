"""Writing a staged checkpoint in the background, and waiting for the supervisor to commit it."""

import shutil
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

from outlast.checkpoint.staging import StagedFile, Staging, boxes_of
from outlast.context.journal_view import JournalView
from outlast.context.reporter import Reporter, as_numbers
from outlast.runs import layout
from outlast.runs.journal.entries import CheckpointCommitted
from outlast.runs.journal.messages import Receipt
from outlast.runs.manifest import store_part
from outlast.storage.envelope import encode
from outlast.storage.hashed_files import put_bytes, put_folder
from outlast.storage.records import Json
from outlast.storage.store import Store

Upload = Callable[[Path, int], str]
_UPLOAD_TRIES = 4


@dataclass(frozen=True)
class Location:
    """A checkpoint that already lies somewhere. It is only recorded: never read, hashed or deleted."""

    uri: str


@dataclass
class Save:
    commit: CheckpointCommitted
    contents: Json
    """This rank's part of the manifest, so far without its files."""
    staged: list[StagedFile]
    ranks: int
    folder: Path | None = None
    upload: Upload | None = None


class Saver:
    """One save at a time, which bounds memory and disk. It uses no collective."""

    def __init__(
        self, store: Store, journal: JournalView, reporter: Reporter, staging: Staging, attempt: int, rank: int
    ) -> None:
        self._store, self._journal, self._reporter = store, journal, reporter
        self._staging, self._attempt, self._rank = staging, attempt, rank
        self._saves = 0
        self.error: BaseException | None = None
        self.seconds: float | None = None
        """How long the last save took, up to its commit."""
        self.written, self.idle = threading.Event(), threading.Event()
        self.written.set()
        self.idle.set()

    def begin(self, save: Save) -> None:
        assert self.idle.is_set()
        self.written.clear()
        self.idle.clear()
        self._saves += 1
        threading.Thread(target=self._run, args=(save,), name="outlast-saver", daemon=True).start()

    def _run(self, save: Save) -> None:
        began = time.monotonic()
        try:
            self._write(save)
            self.written.set()
            self._journal.wait_until(lambda state: state.attempts[self._attempt - 1].commits >= self._saves)
            self.seconds = time.monotonic() - began
        except BaseException as error:
            self.error = error
        finally:
            self.written.set()
            self.idle.set()

    def _write(self, save: Save) -> None:
        self._staging.wait()
        self._reporter.flush()
        step, commit = save.commit.step, replace(save.commit, metrics=as_numbers(save.commit.metrics))
        path, files, tensors = layout.checkpoint(self._attempt, step), {}, {}
        for file in save.staged:
            files[file.name] = put_bytes(self._store, f"{path}/{file.name}", file.data)
            tensors[file.name] = file.hashes()
        if save.folder:
            try:
                if save.upload:
                    commit = replace(commit, location=_upload(save.upload, save.folder, step))
                else:
                    stored = put_folder(self._store, f"{path}/folder-{self._rank}", save.folder)
                    files |= {f"folder-{self._rank}/{name}": file for name, file in stored.items()}
            finally:
                shutil.rmtree(save.folder.parent, ignore_errors=True)
        part = save.contents | {"files": files, "tensors": tensors}
        item = store_part(self._store, path, self._rank, save.ranks, part, boxes_of(save.staged))
        receipt = Receipt(commit, item, self._reporter.progress())
        self._store.write(layout.receipt(self._attempt, step, self._rank), encode(receipt))


def _upload(upload: Upload, folder: Path, step: int) -> str:
    for tried in range(1, _UPLOAD_TRIES):
        try:
            return str(upload(folder, step))
        except Exception as error:
            print(f"The upload of step {step} failed ({error!r}). Trying again.", flush=True)
            time.sleep(0.25 * 2**tried)
    return str(upload(folder, step))
