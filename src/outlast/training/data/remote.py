"""Data that is first copied into the cache: files on S3, and Hugging Face datasets."""

import json
import re
from functools import partial
from pathlib import Path, PurePath
from tempfile import TemporaryDirectory
from typing import Any

from outlast.errors import InputError, StorageError
from outlast.runs.store import Store, open_store
from outlast.training.cache import cache_folder, cached_folder, content_hash, digest, replace_file
from outlast.training.data.containers import without_nulls
from outlast.training.data.files import DataFile, holds_data
from outlast.training.data.progress import Progress

_RANGE_BYTES = 32 << 20
_SAVED_SPLIT = ("dataset_info.json", "state.json")
_DATASET = re.compile(r"(?P<name>.*?)(?::(?P<config>[\w.-]+))??(?::(?P<split>\w+(?:\[[\d:%-]*\])?))?", re.S)


def stored_files(url: str, key: str | None) -> list[DataFile]:
    """The object, prefix or glob's files. Each is downloaded once for its ETag."""
    import obstore

    from outlast.runs.object_store import ObjectStore

    scheme, _, rest = url.partition("://")
    if scheme in ("http", "https"):
        raise InputError(f"{url}: web addresses are not read. Download the file, or use an s3:// URL.", key)
    bucket, _, path = rest.rstrip("/").partition("/")
    root, is_glob = f"{scheme}://{bucket}", bool(re.search(r"[*[]", path))
    prefix = re.split(r"[*[]", path)[0].rpartition("/")[0] if is_glob else path
    store, client = open_store(root, patience_seconds=30), ObjectStore(root).store

    def download(item: Any, folder: Path) -> None:
        progress = Progress(f"Downloading {root}/{item['path']}", item["size"])
        with (folder / _local_name(item["path"])).open("wb") as file:
            for start in range(0, item["size"], _RANGE_BYTES):
                file.write(store.read(item["path"], start, min(_RANGE_BYTES, item["size"] - start)))
                progress.update(file.tell(), f"{file.tell() / 1e6:,.0f} MB")
        progress.finish(f"{item['size'] / 1e6:,.0f} MB")
        if obstore.head(client, item["path"])["e_tag"] != item["e_tag"]:
            raise InputError(f"{root}/{item['path']}: it changed while it was read. Try again.", key)

    try:
        # The store's own calls come first: they wait out an outage, and explain wrong credentials.
        if not is_glob and path and _exists(store, path):
            items = [obstore.head(client, path)]
        elif store.names(prefix):
            listed = sorted(obstore.list(client, prefix or None).collect(), key=lambda item: item["path"].split("/"))
            names = [item["path"].removeprefix(prefix).lstrip("/") for item in listed]
            wanted = _glob(path.removeprefix(prefix).lstrip("/")).fullmatch if is_glob else holds_data
            items = [item for item, name in zip(listed, names, strict=True) if wanted(name)]
        else:
            raise InputError(f"{url}: no such object or prefix. Check the URL.", key)
        files = []
        for item in items:
            version = [root, item["path"], item["size"], item["e_tag"] or str(item["last_modified"])]
            folder = cached_folder("downloads", version, partial(download, item))
            files.append(DataFile(f"{root}/{item['path']}", folder / _local_name(item["path"])))
    except StorageError as error:
        raise InputError(str(error), key) from None
    except obstore.exceptions.BaseError as error:
        raise StorageError(f"{url}: the listing failed ({type(error).__name__}). Try again.") from None
    return files


def _exists(store: Store, path: str) -> bool:
    try:
        return store.size(path) >= 0
    except FileNotFoundError:
        return False


def _local_name(path: str) -> str:
    return "data" + "".join(PurePath(path).suffixes[-2:])


def _glob(pattern: str) -> re.Pattern[str]:
    parts = {"**/": "(?:.*/)?", "**": ".*", "*": "[^/]*"}
    pieces = re.split(r"(\*\*/?|\*|\[\w(?:-?\w)*\])", pattern)
    return re.compile("".join(parts.get(p, p) if index % 2 else re.escape(p) for index, p in enumerate(pieces)))


def _parts(path: str) -> tuple[str, str | None, str]:
    parts = _DATASET.fullmatch(path)
    assert parts
    return (path, None, "train") if Path(path).exists() else (parts["name"], parts["config"], parts["split"] or "train")


def _saved_to_disk(folder: Path) -> bool:
    return (folder / "dataset_dict.json").exists() or all((folder / name).exists() for name in _SAVED_SPLIT)


def is_dataset(path: str) -> bool:
    """A hub name; or a folder that has a split named after it, a dataset card, or the files of `save_to_disk`."""
    name = _parts(path)[0]
    folder, card = Path(name), Path(name) / "README.md"
    if not folder.is_dir():
        # A job's local paths are absolute.
        return not folder.exists() and bool(re.fullmatch(r"\w[\w.-]*/[\w.-]+(@[\w.-]+)?", name))
    if name != path or _saved_to_disk(folder):
        return True
    return card.is_file() and bool(re.match(rb"---\s.*^(configs|dataset_info):", card.read_bytes(), re.S | re.M))


def dataset_file(path: str, key: str | None) -> DataFile:
    """One split, written out once as JSON Lines, so that later starts need neither the library nor its download."""
    name, config, split = _parts(path)
    if Path(name).is_dir():
        files = [file.relative_to(name) for file in sorted(Path(name).rglob("*")) if file.is_file()]
        shown = [file for file in files if not any(part.startswith((".", "cache-")) for part in file.parts)]
        version = digest([(str(file), content_hash(name / file)) for file in shown])
    else:
        name, _, revision = name.partition("@")
        version = _hub_commit(name, revision or None, key)

    def fill(folder: Path) -> None:
        # The library's own cache would be a second copy, and it misses changes to a local folder's files.
        with TemporaryDirectory(dir=folder) as scratch, (folder / "rows.jsonl").open("w", encoding="utf-8") as file:
            rows = _load(name, config, split, version, scratch, key)
            file.writelines(json.dumps(without_nulls(row), default=str) + "\n" for row in rows)

    return DataFile(path, cached_folder("datasets", [version, config, split], fill) / "rows.jsonl")


def _hub_commit(name: str, revision: str | None, key: str | None) -> str:
    """The dataset's commit now; without the hub, the one that it last had."""
    from huggingface_hub import HfApi

    last = cache_folder("dataset_commits") / digest(name, revision)
    try:
        commit = str(HfApi().dataset_info(name, revision=revision, timeout=10).sha)
    except Exception as error:  # offline, refused or unknown: each is its own class, in two libraries
        if last.exists():
            return last.read_text()
        raise InputError(
            f"{name}: no such folder, and no dataset of that name can be read from the hub "
            f"({type(error).__name__}). Check the name, and set HF_TOKEN for a private or gated one.",
            key,
        ) from None
    if not last.exists() or last.read_text() != commit:
        replace_file(last, commit.encode())
    return commit


def _load(name: str, config: str | None, split: str, version: str, scratch: str, key: str | None) -> Any:
    try:
        import datasets
    except ImportError:
        raise InputError(
            f"{name}: a Hugging Face dataset needs the extra: pip install 'outlast[datasets]'.", key
        ) from None
    try:
        if not _saved_to_disk(Path(name)):
            revision = None if Path(name).is_dir() else version
            return datasets.load_dataset(name, config, split=split, revision=revision, cache_dir=scratch)
        saved = datasets.load_from_disk(name)
        splits = saved if isinstance(saved, dict) else {"train": saved}
        if split not in splits:
            raise ValueError(f"it has no split {split}, only {', '.join(splits)}")
        return splits[split]
    except Exception as error:  # the library's errors share no base class
        cause = " ".join(str(error.__cause__ or error).split())[:300].rstrip(".")
        raise InputError(f"{name}: {cause}. Name a dataset as NAME, NAME:SPLIT or NAME:CONFIG:SPLIT.", key) from None
