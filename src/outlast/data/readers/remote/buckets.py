"""Data files on S3 and other object stores, which are copied into the cache to be read."""

import re
from contextlib import suppress
from pathlib import Path, PurePath
from typing import TYPE_CHECKING

from outlast.data.readers.files import DataFile, choose_files
from outlast.errors import InputError, StorageError
from outlast.storage.cache import CacheEntry
from outlast.storage.store import open_store
from outlast.system.progress import Progress

if TYPE_CHECKING:
    from obstore import ObjectMeta

_RANGE_BYTES = 32 << 20
_GLOB_START = re.compile(r"[*[]")
_WILDCARD = re.compile(r"(\*\*/?|\*|\[\w(?:-?\w)*\])")
_WILDCARD_PATTERNS = {"**/": "(?:.*/)?", "**": ".*", "*": "[^/]*"}


def download_objects(url: str, key: str | None) -> tuple[list[DataFile], list[str]]:
    """Copy the object, prefix or glob at `url` into the cache. Return the copies, and the names passed over.

    An object is downloaded again only when its ETag changes. `key` is the job setting that gave the URL, for errors.
    """
    from obstore.exceptions import BaseError

    scheme, _, rest = url.partition("://")
    if scheme in ("http", "https"):
        raise InputError(f"{url}: web addresses are not read. Download the file, or use an s3:// URL.", key)
    bucket_name, _, path = rest.rstrip("/").partition("/")
    bucket = _Bucket(f"{scheme}://{bucket_name}", key)
    try:
        found = bucket.find(path)
        if found is None:
            raise InputError(f"{url}: no such object or prefix. Check the URL.", key)
        objects, passed_over = found
        return [bucket.cached_copy(item) for item in objects], passed_over
    except StorageError as error:
        raise InputError(str(error), key) from None
    except BaseError as error:
        raise StorageError(f"{url}: the listing failed ({type(error).__name__}). Try again.") from None


class _Bucket:
    """Lists and downloads the objects of one bucket.

    Our own store is always asked first, since it waits out an outage and explains wrong credentials. obstore's client
    is needed only for ETags and for listing to any depth.
    """

    def __init__(self, url: str, key: str | None) -> None:
        from outlast.storage.object_store import ObjectStore

        self._url = url
        self._key = key
        self._store = open_store(url, patience_seconds=30)
        self._client = ObjectStore(url).store

    def find(self, path: str) -> "tuple[list[ObjectMeta], list[str]] | None":
        """Return the data objects at a path, prefix or glob, and the names passed over. None if nothing is there."""
        import obstore

        glob_start = _GLOB_START.search(path)
        if not glob_start and path and self._store.exists(path):
            return [obstore.head(self._client, path)], []
        prefix = path[: glob_start.start()].rpartition("/")[0] if glob_start else path
        if not self._store.names(prefix):
            return None

        listing = sorted(obstore.list(self._client, prefix or None).collect(), key=lambda item: item["path"].split("/"))
        by_name = {item["path"].removeprefix(prefix).lstrip("/"): item for item in listing}
        if glob_start:
            pattern = _glob_pattern(path.removeprefix(prefix).lstrip("/"))
            return [item for name, item in by_name.items() if pattern.fullmatch(name)], []
        chosen, passed_over = choose_files(list(by_name))
        return [by_name[name] for name in chosen], passed_over

    def cached_copy(self, item: "ObjectMeta") -> DataFile:
        """Return the cache's copy of this version of an object, after downloading it if there is none."""
        version = [self._url, item["path"], item["size"], item["e_tag"] or str(item["last_modified"])]
        local_name = "data" + "".join(PurePath(item["path"]).suffixes[-2:])
        entry = CacheEntry("downloads", version, lambda folder: self._download(item, folder / local_name))
        return DataFile(f"{self._url}/{item['path']}", entry.folder / local_name, entry)

    def _download(self, item: "ObjectMeta", target: Path) -> None:
        """Write an object to `target`. Raises `InputError` if the object is no longer the version that was listed."""
        import obstore

        path = item["path"]
        size = item["size"]
        progress = Progress(f"Downloading {self._url}/{path}", size)
        with suppress(FileNotFoundError), target.open("wb") as file:
            for start in range(0, size, _RANGE_BYTES):
                file.write(self._store.read(path, start, min(_RANGE_BYTES, size - start)))
                progress.update(file.tell(), f"{file.tell() / 1e6:,.0f} MB")
        progress.finish(f"{size / 1e6:,.0f} MB")
        if not self._store.exists(path) or obstore.head(self._client, path)["e_tag"] != item["e_tag"]:
            raise InputError(f"{self._url}/{path}: it has changed or gone since it was listed. Try again.", self._key)


def _glob_pattern(glob: str) -> re.Pattern[str]:
    """Translate a glob with `*`, `**` and `[a-z]` into a regular expression."""
    parts = []
    for index, part in enumerate(_WILDCARD.split(glob)):
        is_wildcard = index % 2 == 1
        parts.append(_WILDCARD_PATTERNS.get(part, part) if is_wildcard else re.escape(part))
    return re.compile("".join(parts))
