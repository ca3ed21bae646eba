"""Uploading an export to the Hugging Face hub."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import httpx2
from huggingface_hub import CommitOperation, CommitOperationAdd, CommitOperationDelete, HfApi, errors
from huggingface_hub.utils import build_hf_headers, get_session, hf_raise_for_status

from outlast.errors import InputError, OutlastError
from outlast.exports.card_example import without_own_row
from outlast.exports.hub.repository import Changes, Repository, changes_for, check_room
from outlast.job.settings.evals import Export


def open_repository(name: str, is_public: bool, export: Export) -> str:
    """Makes it if need be, and returns its full name. It is called first, so that no export is written in vain."""
    with _explained(name):
        name = HfApi().create_repo(name, private=not is_public, exist_ok=True).repo_id
        about = HfApi().model_info(name)
        if not is_public and not about.private:
            raise InputError(f"{name} exists and is public. Say --public to upload there, or name another repository.")
        check_room(_repository(name, about.sha), export)
    return name


def push(folder: Path, name: str, export: Export, message: str) -> tuple[str, Changes]:
    """Returns the repository's address, and what was done there. It is one commit, on the files that were seen."""
    with _explained(name):
        about = HfApi().model_info(name)
        commit = about.sha
        changes = changes_for(_repository(name, commit), export, folder)
        if not about.private:
            _leave_out_own_row(changes)
        operations: list[CommitOperation] = [CommitOperationDelete(path) for path in changes.deleted]
        operations += [CommitOperationAdd(path, content) for path, content in changes.added.items()]
        done = HfApi().create_commit(name, operations, commit_message=message, parent_commit=commit)
    return str(done.repo_url), changes


def _leave_out_own_row(changes: Changes) -> None:
    """The card's example is a row of the user's data, which is not theirs to publish by accident."""
    card = changes.added.get(changes.card)
    if card:
        text = card.read_bytes() if isinstance(card, Path) else card
        changes.added[changes.card] = without_own_row(text.decode()).encode()


def _repository(name: str, commit: str | None) -> Repository:
    def read(path: str) -> str:
        address = f"{HfApi().endpoint}/{name}/resolve/{commit or 'main'}/{path}"
        response = get_session().get(address, headers=build_hf_headers(), follow_redirects=True, timeout=60)
        hf_raise_for_status(response)
        return response.content.decode(errors="replace")

    return Repository(name, frozenset(HfApi().list_repo_files(name, revision=commit)), read)


@contextmanager
def _explained(name: str) -> Iterator[None]:
    try:
        yield
    except errors.HFValidationError:
        raise InputError(f"--push {name}: a repository is written as NAME or OWNER/NAME.") from None
    except (OSError, httpx2.HTTPError) as error:
        status = getattr(getattr(error, "response", None), "status_code", None)
        if status in (401, 403) or isinstance(error, errors.LocalTokenNotFoundError):
            raise InputError(f"The hub refuses to write to {name}. Set HF_TOKEN to a token that may.") from None
        if status == 412:
            raise OutlastError(f"{name} was changed during the upload, and is left as it is. Push again.") from None
        raise OutlastError(f"{name} was not uploaded: {str(error).strip().splitlines()[0]}") from None
