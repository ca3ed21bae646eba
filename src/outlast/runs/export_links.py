"""`exports/<name>`: a link to the published export. A copy that followed links has a folder there, which goes stale."""

import uuid
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from outlast.errors import DamagedError
from outlast.runs import layout
from outlast.runs.hashed_files import Stored, check_file
from outlast.runs.state import Result, RunState
from outlast.runs.status import published_exports
from outlast.runs.store import Store


def link_exports(store: Store, state: RunState) -> None:
    for result in published_exports(state).values():
        path = f"exports/{result.work.name}"
        if _is_stale_copy(store, result):
            _remove_duplicates(store, state, path)
        if store.is_local:
            with suppress(OSError):  # only a convenience, which some file systems cannot give
                _link(Path(store.location(path)), layout.exported(result.path).removeprefix("exports/"), result, store)


def stale_links(store: Store, state: RunState) -> Iterator[str]:
    for result in published_exports(state).values():
        link, target = store.location(f"exports/{result.work.name}"), store.location(layout.exported(result.path))
        misleads = store.is_local and Path(link).is_symlink() and Path(link).resolve() != Path(target).resolve()
        if misleads or _is_stale_copy(store, result):
            yield f"{link} is not the export of step {result.work.step}, which is {target}"


def _link(link: Path, target: str, result: Result, store: Store) -> None:
    if link.is_symlink() and link.readlink() == Path(target):
        return
    if link.exists() and not link.is_symlink():
        if link.is_dir() and not any(link.iterdir()):
            link.rmdir()
        elif _is_stale_copy(store, result):
            # What is left has no twin in the run, so it may be somebody's only copy.
            link.rename(link.with_name(f"_{link.name}-before-step-{result.work.step}-{uuid.uuid4().hex[:6]}"))
        else:
            return
    new = link.with_name(f"_link-{uuid.uuid4().hex}")
    new.symlink_to(target)
    new.replace(link)


def _is_stale_copy(store: Store, result: Result) -> bool:
    """The card names the step, the format and the scores, so it tells one export from another."""
    path = f"exports/{result.work.name}"
    if store.is_local:
        link = Path(store.location(path))
        if link.is_symlink() or not link.is_dir():
            return link.is_file() and not link.is_symlink()
    elif not store.names(path):
        return False
    return not _holds(store, f"{path}/{layout.CARD}", result.files[layout.CARD])


def _remove_duplicates(store: Store, state: RunState, path: str) -> None:
    """Delete the files that an export of this run also holds, intact."""
    if store.is_local and not Path(store.location(path)).is_dir():
        return
    for name in store.names(path):
        twins = [(layout.exported(r.path), r.files[name]) for r in state.results.values() if name in r.files]
        if any(all(_holds(store, f"{folder}/{name}", stored) for folder in (path, twin)) for twin, stored in twins):
            store.delete(f"{path}/{name}")


def _holds(store: Store, path: str, stored: Stored) -> bool:
    try:
        check_file(store, path, stored)
    except DamagedError:
        return False
    return True
