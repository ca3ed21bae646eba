"""Files on S3 and other object stores, copied into the cache."""

import re
from contextlib import suppress
from functools import partial
from pathlib import Path, PurePath
from typing import Any

from outlast.data.progress import Progress
from outlast.data.readers.files import DataFile, choose_files
from outlast.errors import InputError, StorageError
from outlast.storage.cache import CacheEntry
from outlast.storage.store import open_store

_RANGE_BYTES = 32 << 20


def stored_files(url: str, key: str | None) -> tuple[list[DataFile], list[str]]:
    """The object, prefix or glob's files, and the names passed over. Each is downloaded once for its ETag."""
    import obstore

    from outlast.storage.object_store import ObjectStore

    scheme, _, rest = url.partition("://")
    if scheme in ("http", "https"):
        raise InputError(f"{url}: web addresses are not read. Download the file, or use an s3:// URL.", key)
    bucket, _, path = rest.rstrip("/").partition("/")
    root, is_glob = f"{scheme}://{bucket}", bool(re.search(r"[*[]", path))
    prefix = re.split(r"[*[]", path)[0].rpartition("/")[0] if is_glob else path
    store, client = open_store(root, patience_seconds=30), ObjectStore(root).store

    def download(item: Any, folder: Path) -> None:
        progress = Progress(f"Downloading {root}/{item['path']}", item["size"])
        with suppress(FileNotFoundError), (folder / _local_name(item["path"])).open("wb") as file:
            for start in range(0, item["size"], _RANGE_BYTES):
                file.write(store.read(item["path"], start, min(_RANGE_BYTES, item["size"] - start)))
                progress.update(file.tell(), f"{file.tell() / 1e6:,.0f} MB")
        progress.finish(f"{item['size'] / 1e6:,.0f} MB")
        if not store.exists(item["path"]) or obstore.head(client, item["path"])["e_tag"] != item["e_tag"]:
            raise InputError(f"{root}/{item['path']}: it has changed or gone since it was listed. Try again.", key)

    passed: list[str] = []
    try:
        # The store's own calls come first: they wait out an outage, and explain wrong credentials.
        if not is_glob and path and store.exists(path):
            items = [obstore.head(client, path)]
        elif store.names(prefix):
            listed = sorted(obstore.list(client, prefix or None).collect(), key=lambda item: item["path"].split("/"))
            names = [item["path"].removeprefix(prefix).lstrip("/") for item in listed]
            if is_glob:
                chosen = list(filter(_glob(path.removeprefix(prefix).lstrip("/")).fullmatch, names))
            else:
                chosen, passed = choose_files(names)
            items = list(map(dict(zip(names, listed, strict=True)).__getitem__, chosen))
        else:
            raise InputError(f"{url}: no such object or prefix. Check the URL.", key)
        files = []
        for item in items:
            version = [root, item["path"], item["size"], item["e_tag"] or str(item["last_modified"])]
            copy = CacheEntry("downloads", version, partial(download, item))
            files.append(DataFile(f"{root}/{item['path']}", copy.folder / _local_name(item["path"]), copy))
    except StorageError as error:
        raise InputError(str(error), key) from None
    except obstore.exceptions.BaseError as error:
        raise StorageError(f"{url}: the listing failed ({type(error).__name__}). Try again.") from None
    return files, passed


def _local_name(path: str) -> str:
    return "data" + "".join(PurePath(path).suffixes[-2:])


def _glob(pattern: str) -> re.Pattern[str]:
    parts = {"**/": "(?:.*/)?", "**": ".*", "*": "[^/]*"}
    pieces = re.split(r"(\*\*/?|\*|\[\w(?:-?\w)*\])", pattern)
    return re.compile("".join(parts.get(p, p) if index % 2 else re.escape(p) for index, p in enumerate(pieces)))
