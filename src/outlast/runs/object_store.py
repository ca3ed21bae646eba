"""A run folder on S3, Azure or Google Cloud Storage. Its errors are raised as a file system's would be."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from pathlib import Path
from typing import Any

import obstore
from obstore import exceptions
from obstore.store import from_url

from outlast.errors import InputError

_PART_BYTES = 16 << 20


class ObjectStore:
    def __init__(self, url: str) -> None:
        endpoints = ("AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL", "AWS_ENDPOINT", "AZURE_STORAGE_ENDPOINT")
        endpoint = next(filter(None, map(os.environ.get, endpoints)), "")
        # The default timeout covers a whole body; ours is for silence. `Store` retries for longer than this does.
        options: Any = {"timeout": "1h", "read_timeout": "30s", "allow_http": endpoint.startswith("http://")}
        retries: Any = {"max_retries": 2, "retry_timeout": timedelta(seconds=10)}
        try:
            self.store = from_url(url, client_options=options, retry_config=retries)
        except (exceptions.BaseError, ValueError) as error:
            raise InputError(f"{url}: {_summary(error)}. Use a folder, or an s3://, az:// or gs:// URL.") from None

    def read(self, path: str, start: int = 0, size: int = -1) -> bytes:
        with _as_os_errors():
            if size >= 0:
                return bytes(obstore.get_range(self.store, path, start=start, length=size)) if size else b""
            return bytes(obstore.get(self.store, path).bytes())[start:]

    def size(self, path: str) -> int:
        with _as_os_errors():
            return obstore.head(self.store, path)["size"]

    def names(self, folder: str) -> list[str]:
        with _as_os_errors():
            found = obstore.list_with_delimiter(self.store, folder or None)
        paths = [*found["common_prefixes"], *(item["path"] for item in found["objects"])]
        return [path.rpartition("/")[2] for path in paths if path != folder]

    def write(self, path: str, data: bytes | memoryview | Path, durable: bool) -> None:
        size = data.stat().st_size if isinstance(data, Path) else len(data)
        part = max(_PART_BYTES, size // 9000)  # S3 takes 10,000 parts
        with _as_os_errors():
            obstore.put(self.store, path, data, use_multipart=size > part, chunk_size=part, max_concurrency=4)

    def create(self, path: str, data: bytes) -> None:
        with _as_os_errors():
            obstore.put(self.store, path, data, mode="create", use_multipart=False)

    def delete(self, path: str) -> None:
        with _as_os_errors():
            inside = [item["path"] for item in obstore.list(self.store, path).collect()]
            try:
                obstore.delete(self.store, inside or path)
            except FileNotFoundError:
                return


@contextmanager
def _as_os_errors() -> Iterator[None]:
    try:
        yield
    except (exceptions.AlreadyExistsError, exceptions.PreconditionError) as error:
        raise FileExistsError(_summary(error)) from None
    except (exceptions.PermissionDeniedError, exceptions.UnauthenticatedError) as error:
        raise PermissionError(f"{_summary(error)}. Check the credentials in the environment") from None
    except exceptions.NotSupportedError as error:
        raise NotImplementedError(_summary(error)) from None
    except exceptions.BaseError as error:
        text = _summary(error)
        if re.search(r"\b(401|403) \w+|NoSuchBucket|ContainerNotFound", text):
            raise PermissionError(f"{text}. Check the bucket's name and the credentials in the environment") from None
        raise (NotImplementedError if "501 Not Implemented" in text else OSError)(text) from None


def _summary(error: Exception) -> str:
    """The first paragraph, without the queries of URLs, which may be signed."""
    return re.sub(r"\?\S+", "", " ".join(str(error).split("\n\nDebug source")[0].split()))[:400]
