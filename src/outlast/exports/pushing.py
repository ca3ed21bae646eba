"""Uploading an export to the Hugging Face hub."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import httpx2
from huggingface_hub import HfApi, errors

from outlast.errors import InputError, OutlastError


def open_repository(name: str, is_public: bool) -> str:
    """Makes it if need be, and returns its full name. It is called first, so that no export is written in vain."""
    with _explained(name):
        name = HfApi().create_repo(name, private=not is_public, exist_ok=True).repo_id
        if not is_public and not HfApi().model_info(name).private:
            raise InputError(f"{name} exists and is public. Say --public to upload there, or name another repository.")
    return name


def push(folder: Path, name: str, message: str) -> str:
    """Returns the repository's address. Earlier weights go, or transformers might load those."""
    with _explained(name):
        old = ["*.safetensors", "*.safetensors.index.json", "*.gguf", "adapter_config.json"]
        done = HfApi().upload_folder(repo_id=name, folder_path=folder, commit_message=message, delete_patterns=old)
    return str(done.repo_url)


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
        raise OutlastError(f"{name} was not uploaded: {str(error).strip().splitlines()[0]}") from None
