"""Finding a model's files: in a folder, in a run, or on the Hugging Face Hub."""

import json
import logging
import re
from collections.abc import Iterator, Sequence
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
from outlast.runs.views.reader import open_run
from outlast.storage.cache import cache_folder, cached_folder, digest, remembered, replace_file, stamp_of

log = logging.getLogger("outlast")

# Everything that a config or a tokenizer is read from. Repositories often hold the weights in several formats too.
SMALL_FILES = [
    *("config.json", "generation_config.json", "*.py", "*.index.json", "chat_template.*"),
    *("tokenizer*", "special_tokens_map.json", "added_tokens.json", "vocab.*", "merges.txt", "*.model", "*.tiktoken"),
]
# What an export takes over as it is. These are no part of a run's identity.
PROCESSOR_FILES = ["*processor_config.json", "chat_template.json"]
MORE_TEMPLATES = "additional_chat_templates"
ADAPTER_CONFIG = "adapter_config.json"
WEIGHT_FILES = ["model.safetensors", "pytorch_model.bin"]
ADAPTER_FILES = ["adapter_model.safetensors", "adapter_model.bin"]
UNAVAILABLE = (errors.LocalEntryNotFoundError, errors.OfflineModeIsEnabled, httpx2.HTTPError)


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
    """The commit of a hub model, or a hash of the files that a folder's model is read from. An adapter has two."""
    folder, commit = model_folder(name, revision, weights=False, key="model.pretrained")
    if is_adapter(folder):
        return digest(commit or _folder_digest(folder, "adapter_*"), model_digest(*base_of_adapter(folder)))
    return commit or _folder_digest(folder, "pytorch_model*.bin")


def is_adapter(folder: Path) -> bool:
    return (folder / ADAPTER_CONFIG).is_file() and not _has_weights(folder, WEIGHT_FILES)


def base_of_adapter(folder: Path) -> tuple[str, str | None]:
    """The name and revision of the model that it adapts."""
    file, key = folder / ADAPTER_CONFIG, "model.pretrained"
    try:
        config = json.loads(file.read_bytes())
        name = config["base_model_name_or_path"] or ""
    except (ValueError, KeyError, TypeError):
        name = ""
    # peft records a relative path as it was typed, most often beside the adapter.
    beside = next((path for path in (folder.parent / name, Path(name)) if name and path.is_dir()), None)
    if not name or (beside and is_adapter(beside)) or (not beside and name.startswith(("/", "."))):
        fix = "Set base_model_name_or_path there to the hub name or folder of the whole model."
        raise InputError(f"{file} names {name or 'nothing'} as its base, and no model is there. {fix}", key)
    return (str(beside.absolute()), None) if beside else (name, config.get("revision"))


def _folder_digest(folder: Path, weights: str) -> str:
    patterns = [*SMALL_FILES, "*.safetensors", weights]
    files = sorted(file for file in folder.iterdir() if file.is_file() and any(fnmatch(file.name, p) for p in patterns))

    def compute() -> str:
        hashed = xxhash.xxh3_128()
        for file in files:
            hashed.update(file.name.encode())
            with file.open("rb") as stream:
                while block := stream.read(2**23):
                    hashed.update(block)
        return hashed.hexdigest()

    return remembered("model_digests", [(str(file.resolve()), *stamp_of(file)) for file in files], compute)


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


def _has_weights(folder: Path, kinds: Sequence[str] = (*WEIGHT_FILES, *ADAPTER_FILES)) -> bool:
    return any(all((folder / file).exists() for file in weight_files(folder, whole)) for whole in kinds)


def _is_whole(folder: Path) -> bool:
    return (folder / "config.json").exists() and _has_weights(folder)


def _snapshot(name: str, revision: str | None, weights: bool) -> Path:
    folder = _small_files(name, revision)
    for whole in [*WEIGHT_FILES, *ADAPTER_FILES * is_adapter(folder)]:
        if weights and not _has_weights(folder):
            # A repository may keep the index of shards that one file has since replaced. transformers takes the file.
            for files in dict.fromkeys([(whole,), tuple(weight_files(folder, whole))]):
                with suppress(errors.RemoteEntryNotFoundError):
                    with_retries(partial(_download, name, folder.name, files))
                    break
    return folder


@cache
def _small_files(name: str, revision: str | None) -> Path:
    cached = _cached_snapshot(name, revision)
    # Another tool may have filled the cache, with only the files that it read.
    is_enough = cached and _is_whole(cached) and any(cached.glob("tokenizer*"))
    fetch = partial(_fetch_small_files, name, revision)
    try:
        return fetch() if is_enough else with_retries(fetch)
    except UNAVAILABLE:
        if not cached:
            raise
    if cached.name != revision and not (hub.is_offline_mode() and cached.name == _cached_commit(name, revision)):
        log.warning("The hub cannot say what %s is now, so this machine's copy is used: commit %s.", name, cached.name)
    return cached


def _fetch_small_files(name: str, revision: str | None) -> Path:
    commit = revision if revision and is_commit(revision) else str(_model_info(name, revision).sha)
    patterns = [*SMALL_FILES, *PROCESSOR_FILES, ADAPTER_CONFIG]
    files = _listing(name, commit)
    small = [file for file in files if "/" not in file and any(fnmatch(file, p) for p in patterns)]
    small += [file for file in files if fnmatch(file, f"{MORE_TEMPLATES}/*.jinja")]
    if not small:
        raise InputError(f"{name} has no config.json and no tokenizer. Give a model in transformers' format.")
    with disable_progress_bars():
        folder = _download(name, commit, small)
    if commit != _cached_commit(name, revision):
        with suppress(OSError):  # A shared cache may be read-only.
            replace_file(_ref(name, revision), commit.encode())
    return folder


def is_commit(revision: str) -> bool:
    return bool(re.fullmatch("[0-9a-f]{40}", revision))


def _model_info(name: str, revision: str | None) -> hub.ModelInfo:
    return hub.HfApi().model_info(name, revision=revision, timeout=hub.constants.HF_HUB_ETAG_TIMEOUT)


def _listing(name: str, commit: str) -> list[str]:
    """Asked for once, so that a restart asks the hub nothing."""
    # Not `remembered`: the hub's errors are OSErrors, which it would report as the cache's own.
    kept = cache_folder("hub_listings") / digest(hub.constants.HF_HUB_CACHE, name, commit)
    with suppress(FileNotFoundError, ValueError):
        return list(json.loads(kept.read_bytes()))
    # Some mirrors serve a commit's files, but list only a branch's. `snapshot_download` fails on those.
    latest = _model_info(name, None)
    files = [file.rfilename for file in (latest if latest.sha == commit else _model_info(name, commit)).siblings or []]
    replace_file(kept, json.dumps(files).encode())
    return files


def _download(name: str, commit: str, files: Sequence[str]) -> Path:
    with ThreadPoolExecutor(8) as pool:
        first, *_ = pool.map(partial(hub.hf_hub_download, name, revision=commit), files)
    return Path(first).parent


def _repository(name: str) -> Path:
    validate_repo_id(name)
    return Path(hub.constants.HF_HUB_CACHE).expanduser() / f"models--{name.replace('/', '--')}"


def _ref(name: str, revision: str | None) -> Path:
    """The file in which every Hugging Face tool notes the commit that a branch or tag last had."""
    return _repository(name) / "refs" / (revision or "main")


def _cached_commit(name: str, revision: str | None) -> str:
    if revision and is_commit(revision):
        return revision
    return ref.read_text().strip() if (ref := _ref(name, revision)).is_file() else ""


def _cached_snapshot(name: str, revision: str | None) -> Path | None:
    """The revision's files on this machine. For `main`, where those are not a whole model, the newest that are.

    A mere look at a branch moves its ref, which then names a commit whose weights were never downloaded.
    """
    repository = _repository(name)
    snapshots = {folder.name: folder for folder in repository.glob("snapshots/*") if any(folder.glob("*"))}
    noted = snapshots.get(_cached_commit(name, revision))
    if revision not in (None, "main") or (noted and _is_whole(noted)):
        return noted
    of_other_refs = {ref.read_text().strip() for ref in repository.glob("refs/**/*") if ref.is_file()}
    whole = [folder for commit, folder in snapshots.items() if commit not in of_other_refs and _is_whole(folder)]
    return max(whole, key=lambda folder: folder.stat().st_mtime, default=noted)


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
