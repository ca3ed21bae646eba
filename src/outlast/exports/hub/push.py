"""Uploading an export to a repository on the Hugging Face hub, in one commit."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import httpx2
from huggingface_hub import CommitOperation, CommitOperationAdd, CommitOperationDelete, HfApi, errors
from huggingface_hub.utils import build_hf_headers, get_session, hf_raise_for_status

from outlast.errors import InputError, OutlastError
from outlast.exports.card_example import without_data_row
from outlast.exports.hub.repository import Changes, Repository, plan_changes, require_no_other_model
from outlast.job.settings.evals import Export


def open_repository(name: str, is_public: bool, export: Export) -> str:
    """Create the repository if need be, check that it can take this export, and return its `OWNER/NAME`.

    Call this before writing the export, so that none is written in vain. Raises InputError if the repository is public
    and the user has not asked for that, or if it holds a model in another format.
    """
    with _hub_errors_explained(name):
        name = HfApi().create_repo(name, private=not is_public, exist_ok=True).repo_id
        info = HfApi().model_info(name)
        if not is_public and not info.private:
            raise InputError(f"{name} exists and is public. Say --public to upload there, or name another repository.")
        require_no_other_model(_repository_at(name, info.sha), export)
    return name


def push(folder: Path, name: str, export: Export, message: str) -> tuple[str, Changes]:
    """Upload the export in `folder`, and return the repository's URL and the changes that were made.

    The commit names its parent, so it fails if the repository has changed since its files were listed.
    """
    with _hub_errors_explained(name):
        info = HfApi().model_info(name)
        changes = plan_changes(_repository_at(name, info.sha), export, folder)
        if not info.private:
            _remove_data_row_from_card(changes)
        operations: list[CommitOperation] = [CommitOperationDelete(path) for path in changes.deleted]
        operations += [CommitOperationAdd(path, content) for path, content in changes.added.items()]
        commit = HfApi().create_commit(name, operations, commit_message=message, parent_commit=info.sha)
    return str(commit.repo_url), changes


def _remove_data_row_from_card(changes: Changes) -> None:
    """Take the example out of the card to upload. It is a row of the user's data, not to be published by accident."""
    card = changes.added.get(changes.card)
    if card:
        content = card.read_bytes() if isinstance(card, Path) else card
        changes.added[changes.card] = without_data_row(content.decode()).encode()


def _repository_at(name: str, commit: str | None) -> Repository:
    """Return a view of a repository's files at one commit."""

    def read_text(path: str) -> str:
        url = f"{HfApi().endpoint}/{name}/resolve/{commit or 'main'}/{path}"
        response = get_session().get(url, headers=build_hf_headers(), follow_redirects=True, timeout=60)
        hf_raise_for_status(response)
        return response.content.decode(errors="replace")

    return Repository(name, frozenset(HfApi().list_repo_files(name, revision=commit)), read_text)


@contextmanager
def _hub_errors_explained(name: str) -> Iterator[None]:
    """Turn the errors of the hub's client into errors of ours that say what to do."""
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
