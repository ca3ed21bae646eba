"""Finding a model's files: in a folder, in a run, or on the Hugging Face Hub."""

import json
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from fnmatch import fnmatch
from functools import cache, partial
from pathlib import Path

import httpx2
import huggingface_hub as hub
import xxhash
from huggingface_hub import errors
from huggingface_hub.utils import disable_progress_bars

from outlast.errors import InputError
from outlast.runs.reader import open_run
from outlast.training.cache import cache_folder, cached_folder, digest, remembered, replace_file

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
UNAVAILABLE = (
    errors.LocalEntryNotFoundError,
    errors.RevisionResolutionError,
    errors.OfflineModeIsEnabled,
    httpx2.HTTPError,
)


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
        hashed = xxhash.xxh3_128()
        for file in files:
            hashed.update(file.name.encode())
            with file.open("rb") as stream:
                while block := stream.read(2**23):
                    hashed.update(block)
        return hashed.hexdigest()

    stamps = [
        (str(file.resolve()), stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns)
        for file in files
        if (stat := file.stat())
    ]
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


def _snapshot(name: str, revision: str | None, weights: bool) -> Path:
    folder = _small_files(name, revision)
    for whole in WEIGHT_FILES:
        if weights and not _has_weights(folder):
            with suppress(errors.RemoteEntryNotFoundError):
                _download(name, folder.name, weight_files(folder, whole))
    return folder


@cache
def _small_files(name: str, revision: str | None) -> Path:
    api = hub.HfApi()
    try:
        commit = api.resolve_revision(name, revision=revision, local_files_only=hub.is_offline_mode()).resolved
        files = _listing(api, name, commit)
    except UNAVAILABLE:
        # Another tool may have filled the cache, with only the files that loading reads.
        with suppress(errors.LocalEntryNotFoundError):
            return Path(hub.snapshot_download(name, revision=revision, allow_patterns=[], local_files_only=True))
        raise
    small = [file for file in files if "/" not in file and any(fnmatch(file, pattern) for pattern in SMALL_FILES)]
    if not small:
        raise InputError(f"{name} has no config.json and no tokenizer. Give a model in transformers' format.")
    with disable_progress_bars():
        return _download(name, commit, small)


def _listing(api: hub.HfApi, name: str, commit: str) -> list[str]:
    """Asked for once, so that a restart asks the hub nothing."""
    # Not `remembered`: the hub's errors are OSErrors, which it would report as the cache's own.
    kept = cache_folder("hub_listings") / digest(hub.constants.HF_HUB_CACHE, name, commit)
    if not kept.exists():
        # Some mirrors serve a commit's files, but list only a branch's. `snapshot_download` fails on those.
        latest = api.model_info(name)
        model = latest if latest.sha == commit else api.model_info(name, revision=commit)
        replace_file(kept, json.dumps([file.rfilename for file in model.siblings or []]).encode())
    return list(json.loads(kept.read_bytes()))


def _download(name: str, commit: str, files: list[str]) -> Path:
    with ThreadPoolExecutor(8) as pool:
        first, *_ = pool.map(partial(hub.hf_hub_download, name, revision=commit), files)
    return Path(first).parent


@contextmanager
def _explained(name: str, revision: str | None, key: str) -> Iterator[None]:
    try:
        yield
    except errors.GatedRepoError as error:
        fix = f"Accept its terms at {hub.constants.ENDPOINT}/{name}, and set HF_TOKEN to your token."
        raise InputError(f"{key}: {name} is gated. {fix}", key) from error
    except errors.RevisionNotFoundError as error:
        raise InputError(f"{name} has no branch, tag or commit {revision}. Check model.revision.", key) from error
    except (errors.RepositoryNotFoundError, errors.HFValidationError) as error:
        fix = "Check the spelling; for a private model, set HF_TOKEN."
        raise InputError(f"{key}: {name} is neither a folder nor a model on the hub. {fix}", key) from error
    except UNAVAILABLE as error:
        if hub.is_offline_mode():
            cause = "HF_HUB_OFFLINE is set. Unset it for one run, or give a folder."
        elif response := getattr(error.__cause__ or error, "response", None):
            cause = f"the hub answered {response.status_code}. Check the name and HF_TOKEN, or try again later."
        else:
            cause = "the hub cannot be reached. Check the network, or give a folder."
        raise InputError(f"{key}: {name} is not on this machine, and {cause}", key) from error
