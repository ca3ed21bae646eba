"""Finding a model's files: in a folder, in a run, or on the Hugging Face Hub."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from fnmatch import fnmatch
from functools import cache, partial
from pathlib import Path

import httpx2
import huggingface_hub
import xxhash
from huggingface_hub import errors
from huggingface_hub.utils import disable_progress_bars

from outlast.errors import InputError
from outlast.runs.reader import open_run
from outlast.training.cache import cached_folder, remembered

# Everything that a config or a tokenizer is read from. Repositories often hold the weights in several formats too.
SMALL_FILES = [
    "config.json",
    "generation_config.json",
    "tokenizer*",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.*",
    "merges.txt",
    "chat_template.*",
    "*.model",
    "*.tiktoken",
    "*.py",
    "*.index.json",
]
WEIGHT_FILES = ["model.safetensors", "pytorch_model.bin"]


def model_folder(name: str, revision: str | None = None, *, weights: bool, key: str) -> tuple[Path, str | None]:
    """The local folder of `name`, and its commit if it is on the hub. `key` is the setting that gave the name."""
    if "://" in name or (Path(name) / "journal").is_dir():
        folder, commit = _export_of_run(name, key), None
    elif Path(name).is_dir():
        folder, commit = Path(name), None
    elif Path(name).is_absolute() or Path(name).exists():
        cause = "is a file. Give the folder that holds it" if Path(name).exists() else "does not exist. Check the path"
        raise InputError(f"{key}: {name} {cause}.", key)
    else:
        with _explained(name, revision, key):
            folder = _snapshot(name, revision, weights)
        commit = folder.name
    if weights and not _has_weights(folder):
        raise InputError(f"{key}: {name} lacks model.safetensors or some of its shards. Give a whole model.", key)
    return folder, commit


def model_digest(name: str, revision: str | None = None) -> str:
    """The commit of a hub model, or a hash of the files that a folder's model is read from."""
    folder, commit = model_folder(name, revision, weights=False, key="model.pretrained")
    if commit:
        return commit
    patterns = [*SMALL_FILES, "*.safetensors", "pytorch_model*.bin"]
    files = sorted(file for file in folder.iterdir() if file.is_file() and any(fnmatch(file.name, p) for p in patterns))

    def compute() -> str:
        digest = xxhash.xxh3_128()
        for file in files:
            digest.update(file.name.encode())
            with file.open("rb") as stream:
                while block := stream.read(2**23):
                    digest.update(block)
        return digest.hexdigest()

    stamps = [(str(file.resolve()), file.stat().st_size, file.stat().st_mtime_ns) for file in files]
    return remembered("model_digests", stamps, compute)


def _export_of_run(name: str, key: str) -> Path:
    try:
        run = open_run(name)
    except InputError as error:
        raise InputError(f"{key}: {error}", key) from error
    status = run.status()
    export = next((export for export in status["exports"] if export["format"] == "hf"), None)
    if not export:
        fix = "Let it finish, or give it an export with format: hf and run it again."
        raise InputError(f"{key}: the run {name} ({status['state']}) has no hf export. {fix}", key)
    if "://" not in export["path"]:
        return Path(export["path"])
    # A run never uses a path twice, so its id and the path name the content.
    return cached_folder("exports", [status["run_id"], export["path"]], partial(run.download, export["name"]))


def weight_files(folder: Path, whole: str) -> list[str]:
    """The file `whole`, or else the shards that stand for it."""
    index = folder / f"{whole}.index.json"
    if (folder / whole).exists() or not index.exists():
        return [whole]
    return sorted(set(json.loads(index.read_bytes())["weight_map"].values()))


def _has_weights(folder: Path) -> bool:
    return any(all((folder / file).exists() for file in weight_files(folder, whole)) for whole in WEIGHT_FILES)


@cache
def _snapshot(name: str, revision: str | None, weights: bool) -> Path:
    if not weights:
        try:
            with disable_progress_bars():
                return _download(name, revision, SMALL_FILES)
        except errors.IncompleteSnapshotError as error:
            # Offline, with a cache that another tool filled: it took only the files that loading reads.
            if not (Path(error.snapshot_path) / "config.json").exists():
                raise
            return Path(error.snapshot_path)
    folder = _snapshot(name, revision, weights=False)
    for whole in WEIGHT_FILES:
        if not _has_weights(folder):
            _download(name, folder.name, weight_files(folder, whole))
    return folder


def _download(name: str, revision: str | None, files: list[str]) -> Path:
    folder = huggingface_hub.snapshot_download(name, revision=revision, allow_patterns=files, ignore_patterns="*/*")
    return Path(folder)


@contextmanager
def _explained(name: str, revision: str | None, key: str) -> Iterator[None]:
    try:
        yield
    except errors.GatedRepoError as error:
        fix = f"Accept its terms at {huggingface_hub.constants.ENDPOINT}/{name}, and set HF_TOKEN to your token."
        raise InputError(f"{key}: {name} is gated. {fix}", key) from error
    except errors.RevisionNotFoundError as error:
        raise InputError(f"{name} has no branch, tag or commit {revision}. Check model.revision.", key) from error
    except (errors.RepositoryNotFoundError, errors.HFValidationError) as error:
        fix = "Check the spelling; for a private model, set HF_TOKEN."
        raise InputError(f"{key}: {name} is neither a folder nor a model on the hub. {fix}", key) from error
    except (errors.LocalEntryNotFoundError, errors.OfflineModeIsEnabled, httpx2.HTTPError) as error:
        if huggingface_hub.is_offline_mode():
            cause = "HF_HUB_OFFLINE is set. Unset it for one run, or give a folder."
        elif response := getattr(error.__cause__ or error, "response", None):
            cause = f"the hub answered {response.status_code}. Check the name and HF_TOKEN, or try again later."
        else:
            cause = "the hub cannot be reached. Check the network, or give a folder."
        raise InputError(f"{key}: {name} is not on this machine, and {cause}", key) from error
