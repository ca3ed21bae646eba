"""Finding a model's files: in a folder, in a run, or on the Hugging Face Hub.

Hub models are kept in Hugging Face's own cache, which other tools share. Where a function takes `key`, that is the job
setting that gave the model's name, for errors.
"""

import json
import logging
import re
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from fnmatch import fnmatch
from functools import cache, partial
from pathlib import Path

import httpx2
import huggingface_hub as hub
import xxhash
from huggingface_hub import errors
from huggingface_hub.utils import disable_progress_bars, validate_repo_id

from outlast.errors import InputError
from outlast.models.hub.retries import with_retries
from outlast.runs.views.reader import open_reader
from outlast.storage.cache import cache_folder, cached_folder, cached_text, hash_values, replace_file, stamp_of

log = logging.getLogger("outlast")

# Everything that a config or a tokenizer is read from. Repositories often hold the weights in several formats too.
SMALL_FILES = [
    *("config.json", "generation_config.json", "*.py", "*.index.json", "chat_template.*"),
    *("tokenizer*", "special_tokens_map.json", "added_tokens.json", "vocab.*", "merges.txt", "*.model", "*.tiktoken"),
]
# Files that an export copies as they are. They are no part of a run's identity.
PROCESSOR_FILES = ["*processor_config.json", "chat_template.json"]
NAMED_TEMPLATES_FOLDER = "additional_chat_templates"
"""The folder in which transformers keeps a tokenizer's named chat templates."""
ADAPTER_CONFIG = "adapter_config.json"
# In order of preference. Each may also be stored as shards, with an index.
WEIGHT_FILES = ["model.safetensors", "pytorch_model.bin"]
ADAPTER_FILES = ["adapter_model.safetensors", "adapter_model.bin"]
_HUB_UNAVAILABLE = (errors.LocalEntryNotFoundError, errors.OfflineModeIsEnabled, httpx2.HTTPError)


def model_folder(name: str, revision: str | None = None, *, weights: bool, key: str) -> tuple[Path, str | None]:
    """Return the local folder of the model `name`, and its commit if it is on the hub.

    `name` is a folder, a name on the hub, or a run, which stands for its `hf` export. With `weights`, the folder must
    hold the weights, which are downloaded if need be. Otherwise only the config and the tokenizer are downloaded.
    """
    path = Path(name)
    commit = None
    if "://" in name or (path / "journal").is_dir():
        folder = _export_of_run(name, key)
    elif path.is_dir():
        folder = path
    elif path.exists():
        raise InputError(f"{key}: {name} is a file. Give the folder that holds it.", key)
    elif path.is_absolute():
        raise InputError(f"{key}: {name} does not exist. Check the path.", key)
    else:
        with _hub_errors_explained(name, revision, key):
            folder = _snapshot_with_small_files(name, revision)
            if weights:
                _download_weights(name, folder)
        commit = folder.name
    if weights and not _has_weights(folder):
        raise InputError(f"{key}: {name} lacks model.safetensors or some of its shards. Give a whole model.", key)
    return folder, commit


def require_access(name: str, revision: str | None, key: str) -> None:
    """Raise InputError if the hub would refuse a model to a machine with our token, but without our copy of it."""
    if "://" in name or Path(name).is_absolute() or Path(name).exists():
        return
    with _hub_errors_explained(name, revision, key):
        try:
            hub.get_hf_file_metadata(hub.hf_hub_url(name, "config.json", revision=revision))
        except errors.RepositoryNotFoundError:  # A gated model's error is one of these.
            raise
        except (*_HUB_UNAVAILABLE, errors.HfHubHTTPError):
            pass  # The other machine may well reach the hub.


def model_digest(name: str, revision: str | None = None) -> str:
    """Identify a model's content: by its commit on the hub, or by a hash of the files that it is read from.

    The digest of an adapter covers its base model too.
    """
    folder, commit = model_folder(name, revision, weights=False, key="model.pretrained")
    if is_adapter(folder):
        return hash_values(commit or _folder_digest(folder, "adapter_*"), model_digest(*base_of_adapter(folder)))
    return commit or _folder_digest(folder, "pytorch_model*.bin")


def is_adapter(folder: Path) -> bool:
    """Return whether a folder holds a peft adapter, and no whole model beside it."""
    return (folder / ADAPTER_CONFIG).is_file() and not _has_weights(folder, WEIGHT_FILES)


def base_of_adapter(folder: Path) -> tuple[str, str | None]:
    """Return the name and the revision of the whole model that the adapter in `folder` adapts."""
    file = folder / ADAPTER_CONFIG
    try:
        config = json.loads(file.read_bytes())
        name = config["base_model_name_or_path"] or ""
    except (ValueError, KeyError, TypeError):
        name = ""
    if name:
        # peft records a relative path as it was typed, which is most often from beside the adapter.
        local = next((path for path in (folder.parent / name, Path(name)) if path.is_dir()), None)
        if local and not is_adapter(local):
            return str(local.absolute()), None
        if not local and not name.startswith(("/", ".")):
            return name, config.get("revision")
    fix = "Set base_model_name_or_path there to the hub name or folder of the whole model."
    raise InputError(f"{file} names {name or 'nothing'} as its base, and no model is there. {fix}", "model.pretrained")


def weight_files(folder: Path, file_name: str) -> list[str]:
    """Return the names of the files with a model's weights: `file_name` itself, or the shards that its index lists."""
    index = folder / f"{file_name}.index.json"
    if (folder / file_name).exists() or not index.exists():
        return [file_name]
    return sorted(set(json.loads(index.read_bytes())["weight_map"].values()))


def is_commit(revision: str) -> bool:
    """Return whether a revision is the full hash of a commit, as opposed to a branch or a tag."""
    return bool(re.fullmatch("[0-9a-f]{40}", revision))


def _matches_any(name: str, patterns: Iterable[str]) -> bool:
    return any(fnmatch(name, pattern) for pattern in patterns)


def _folder_digest(folder: Path, other_weights: str) -> str:
    """Hash the names and contents of a folder's small files, safetensors files, and files that match `other_weights`.

    The cache remembers the hash for as long as the files' sizes and times stay the same.
    """
    patterns = [*SMALL_FILES, "*.safetensors", other_weights]
    files = sorted(file for file in folder.iterdir() if file.is_file() and _matches_any(file.name, patterns))

    def hash_files() -> str:
        hasher = xxhash.xxh3_128()
        for file in files:
            hasher.update(file.name.encode())
            with file.open("rb") as stream:
                while block := stream.read(2**23):
                    hasher.update(block)
        return hasher.hexdigest()

    return cached_text("model_digests", [(str(file.resolve()), *stamp_of(file)) for file in files], hash_files)


def _export_of_run(name: str, key: str) -> Path:
    """Return the local folder of a run's `hf` export. The export of a run in a bucket is downloaded into the cache."""
    try:
        run = open_reader(name)
    except InputError as error:
        raise InputError(f"{key}: {error}", key) from error
    status = run.status()
    export = next((export for export in status["exports"] if export["format"] == "hf"), None)
    if not export:
        fix = "Let it finish, or give it an export with format: hf and run it again."
        raise InputError(f"{key}: the run {name} ({status['state']}) has no hf export. {fix}", key)
    if "://" not in export["path"]:
        return Path(export["path"])
    # A run never writes twice to the same path, so the run's id and that path together make a safe cache key.
    return cached_folder("exports", [status["run_id"], export["path"]], partial(run.download, export["name"]))


def _has_weights(folder: Path, file_names: Sequence[str] = (*WEIGHT_FILES, *ADAPTER_FILES)) -> bool:
    """Return whether a folder has one of these weight files, or all of the shards that stand for one."""
    return any(all((folder / file).exists() for file in weight_files(folder, name)) for name in file_names)


def _is_complete_model(folder: Path) -> bool:
    return (folder / "config.json").exists() and _has_weights(folder)


def _download_weights(name: str, snapshot: Path) -> None:
    """Download a hub model's weights into its `snapshot` folder, in the first file format that the repository has."""
    file_names = WEIGHT_FILES + ADAPTER_FILES if is_adapter(snapshot) else WEIGHT_FILES
    for file_name in file_names:
        if _has_weights(snapshot):
            return
        # A repository may keep the index of shards that one file has since replaced. transformers takes the file.
        alternatives = dict.fromkeys([(file_name,), tuple(weight_files(snapshot, file_name))])
        for files in alternatives:
            with suppress(errors.RemoteEntryNotFoundError):
                with_retries(partial(_download, name, snapshot.name, files))
                break


@cache
def _snapshot_with_small_files(name: str, revision: str | None) -> Path:
    """Return the cache's folder for a hub model's revision, with its config and tokenizer. Its name is the commit.

    The hub is asked once in each process. If it cannot answer, this machine's copy is used; and if that copy is
    complete, the hub is not waited for.
    """
    cached = _cached_snapshot(name, revision)
    # Another tool may have filled the cache, with only the files that it read.
    has_complete_copy = cached and _is_complete_model(cached) and any(cached.glob("tokenizer*"))
    download = partial(_download_small_files, name, revision)
    try:
        return download() if has_complete_copy else with_retries(download)
    except _HUB_UNAVAILABLE:
        if not cached:
            raise
    is_expected = cached.name == revision or (hub.is_offline_mode() and cached.name == _noted_commit(name, revision))
    if not is_expected:
        log.warning("The hub cannot say what %s is now, so this machine's copy is used: commit %s.", name, cached.name)
    return cached


def _download_small_files(name: str, revision: str | None) -> Path:
    """Download a revision's config and tokenizer, note its commit for use without the hub, and return their folder."""
    commit = revision if revision and is_commit(revision) else str(_model_info(name, revision).sha)
    patterns = [*SMALL_FILES, *PROCESSOR_FILES, ADAPTER_CONFIG]
    files = _list_files(name, commit)
    small_files = [file for file in files if "/" not in file and _matches_any(file, patterns)]
    small_files += [file for file in files if fnmatch(file, f"{NAMED_TEMPLATES_FOLDER}/*.jinja")]
    if not small_files:
        raise InputError(f"{name} has no config.json and no tokenizer. Give a model in transformers' format.")
    with disable_progress_bars():
        folder = _download(name, commit, small_files)
    if commit != _noted_commit(name, revision):
        with suppress(OSError):  # A shared cache may be read-only.
            replace_file(_ref_file(name, revision), commit.encode())
    return folder


def _model_info(name: str, revision: str | None) -> hub.ModelInfo:
    return hub.HfApi().model_info(name, revision=revision, timeout=hub.constants.HF_HUB_ETAG_TIMEOUT)


def _list_files(name: str, commit: str) -> list[str]:
    """Return the names of the files in a commit. The list is cached, so that a restart asks the hub nothing."""
    # This does not use `cached_text`: the hub's errors are OSErrors, which it would report as the cache's own.
    listing_file = cache_folder("hub_listings") / hash_values(hub.constants.HF_HUB_CACHE, name, commit)
    with suppress(FileNotFoundError, ValueError):
        return list(json.loads(listing_file.read_bytes()))
    # Some mirrors serve a commit's files, but list only a branch's. `snapshot_download` fails on those.
    info = _model_info(name, None)
    if info.sha != commit:
        info = _model_info(name, commit)
    files = [file.rfilename for file in info.siblings or []]
    replace_file(listing_file, json.dumps(files).encode())
    return files


def _download(name: str, commit: str, files: Sequence[str]) -> Path:
    """Download some files of a commit, several at once, and return the folder of the first."""
    with ThreadPoolExecutor(8) as pool:
        paths = list(pool.map(partial(hub.hf_hub_download, name, revision=commit), files))
    return Path(paths[0]).parent


def _repository_folder(name: str) -> Path:
    """Return the folder that Hugging Face's cache has for a model."""
    validate_repo_id(name)
    return Path(hub.constants.HF_HUB_CACHE).expanduser() / f"models--{name.replace('/', '--')}"


def _ref_file(name: str, revision: str | None) -> Path:
    """Return the file in which every Hugging Face tool notes the commit that a branch or tag last had."""
    return _repository_folder(name) / "refs" / (revision or "main")


def _noted_commit(name: str, revision: str | None) -> str:
    """Return the commit that a revision last stood for on this machine, or an empty string if none is noted."""
    if revision and is_commit(revision):
        return revision
    ref_file = _ref_file(name, revision)
    return ref_file.read_text().strip() if ref_file.is_file() else ""


def _cached_snapshot(name: str, revision: str | None) -> Path | None:
    """Return this machine's folder for a revision of a hub model, or None if it has none.

    If the folder noted for `main` is no complete model, the newest complete one of no other branch is returned. That is
    because a mere look at a branch moves its ref, which then names a commit whose weights were never downloaded.
    """
    repository = _repository_folder(name)
    snapshots = {folder.name: folder for folder in repository.glob("snapshots/*") if any(folder.glob("*"))}
    noted = snapshots.get(_noted_commit(name, revision))
    if revision not in (None, "main") or (noted and _is_complete_model(noted)):
        return noted
    commits_of_refs = {ref.read_text().strip() for ref in repository.glob("refs/**/*") if ref.is_file()}
    complete = [
        folder for commit, folder in snapshots.items() if commit not in commits_of_refs and _is_complete_model(folder)
    ]
    return max(complete, key=lambda folder: folder.stat().st_mtime, default=noted)


@contextmanager
def _hub_errors_explained(name: str, revision: str | None, key: str) -> Iterator[None]:
    """Turn the hub's errors within the block into an `InputError` that says what to do."""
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
    except _HUB_UNAVAILABLE as error:
        response = getattr(error.__cause__ or error, "response", None)
        if hub.is_offline_mode():
            cause = "HF_HUB_OFFLINE is set. Unset it for one run, or give a folder."
        elif response:
            cause = f"the hub answered {response.status_code}. Check the name and HF_TOKEN, or try again later."
        else:
            cause = "the hub cannot be reached. Check the network, or give a folder."
        raise InputError(f"{key}: {name} is not on this machine, and {cause}", key) from error
