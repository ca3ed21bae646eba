"""A run folder on S3, Azure or Google Cloud Storage. Its errors are raised as a file system's would be."""

import math
import re
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from pathlib import Path
from typing import Any

import obstore
from obstore import exceptions
from obstore.store import from_url

from outlast.errors import InputError
from outlast.storage.cloud_accounts import account_for, forget_credentials
from outlast.storage.local_store import FileInfo
from outlast.storage.pacing import Pacer

_SMALL_BYTES = 512 << 10
_PART_BYTES = 16 << 20
_PARTS_AT_ONCE = 4
_ONE_WRITE_A_SECOND = re.compile(r"^gs://|\.r2\.cloudflarestorage\.com\b|\bstorage\.googleapis\.com\b", re.I)
_EXPIRED = re.compile(r"ExpiredToken|TokenRefreshRequired|RequestTimeTooSkewed|(token|session)[^.<]* expired", re.I)
_REFUSED = re.compile(r"status code: 40[13] |<Code>(NoSuchBucket|ContainerNotFound|InvalidToken)<")
_WRONG_REGION = re.compile(r"redirect without LOCATION|<Code>AuthorizationHeaderMalformed<")


class ObjectStore:
    def __init__(self, url: str, silence_seconds: float = 30) -> None:
        self._url, self._silence_seconds = url, silence_seconds
        endpoint, self._account = account_for(url)
        self._allow_http = endpoint.startswith("http://")
        self.pacer = Pacer(any(map(_ONE_WRITE_A_SECOND.search, (url, endpoint))))
        self._clients: dict[float, Any] = {}
        self._slowness = 1
        try:
            self._client(silence_seconds)
        except (exceptions.BaseError, ValueError) as error:
            raise InputError(f"{url}: {_summary(error)}. Use a folder, or an s3://, az:// or gs:// URL.") from None

    @property
    def store(self) -> Any:
        return self._client(self._silence_seconds)

    def read(self, path: str, start: int = 0, size: int = -1) -> bytes:
        with self._os_errors(answer=FileNotFoundError):
            if size >= 0:
                return bytes(obstore.get_range(self.store, path, start=start, length=size)) if size else b""
            return bytes(obstore.get(self.store, path).bytes())[start:]

    def size(self, path: str) -> int:
        with self._os_errors(answer=FileNotFoundError):
            return obstore.head(self.store, path)["size"]

    def files(self, folder: str) -> dict[str, FileInfo]:
        with self._os_errors():
            items = obstore.list(self.store, folder or None).collect()
        return {item["path"]: FileInfo(item["size"], item["path"]) for item in items}

    def names(self, folder: str) -> list[str]:
        with self._os_errors():
            found = obstore.list_with_delimiter(self.store, folder or None)
        paths = [*found["common_prefixes"], *(item["path"] for item in found["objects"])]
        return [path.rpartition("/")[2] for path in paths if path != folder]

    def write(self, path: str, data: bytes | memoryview | Path, durable: bool) -> None:
        size = data.stat().st_size if isinstance(data, Path) else len(data)
        part = max(_PART_BYTES, size // 9000)  # S3 takes 10,000 parts
        with self._changing(path), self._sending(size, part) as client, self._os_errors():
            obstore.put(client, path, data, use_multipart=size > part, chunk_size=part, max_concurrency=_PARTS_AT_ONCE)

    def create(self, path: str, data: bytes) -> None:
        with (
            self._changing(path),
            self._sending(len(data), len(data)) as client,
            self._os_errors(answer=FileExistsError),
        ):
            obstore.put(client, path, data, mode="create", use_multipart=False)

    def delete(self, path: str) -> None:
        with self._os_errors():
            inside = [item["path"] for item in obstore.list(self.store, path).collect()]
        try:
            with self._changing(path), suppress(FileNotFoundError), self._os_errors(answer=FileNotFoundError):
                obstore.delete(self.store, inside or path)
        except OSError as error:
            # Azure Data Lake has real folders. This one holds only empty ones, or the listing would have shown more.
            if "DirectoryIsNotEmpty" not in str(error):
                raise

    def remove_partial_files(self, folder: str) -> None:
        """No object is ever partial. The parts of a killed upload are left to the bucket's own rule."""

    def stale_seconds(self) -> float:
        return 0

    def _client(self, seconds: float) -> Any:
        """One that gives a request up when it has heard nothing for that long."""
        if (client := self._clients.get(seconds)) is None:
            # The default timeout covers a whole body. `Store` retries for longer than this does.
            options: Any = {"timeout": "1d", "read_timeout": timedelta(seconds=seconds), "allow_http": self._allow_http}
            retries: Any = {"max_retries": 2, "retry_timeout": timedelta(seconds=self._silence_seconds / 3)}
            client = from_url(self._url, client_options=options, retry_config=retries, **self._account)
            self._clients[seconds] = client
        return client

    @contextmanager
    def _os_errors(self, answer: type[OSError] | None = None) -> Iterator[None]:
        """Only `answer` is about the file. A write's 404 or 409 is about that one try, as `NoSuchUpload` is."""
        try:
            yield
        except (exceptions.BaseError, FileNotFoundError) as error:
            # The answer to a HEAD has no body, so expired keys cannot be told from other faults.
            if re.search(r"status code: 40[013] |credential provider", str(error)):
                forget_credentials()
                self._clients.clear()
            raise _translated(error, answer) from None

    @contextmanager
    def _changing(self, path: str) -> Iterator[None]:
        with self.pacer.turn(path):
            try:
                yield
            except OSError as error:
                # The same limit under a name that we do not know, as behind a gateway.
                self.pacer.is_on |= "429 Too Many Requests" in str(error)
                raise

    @contextmanager
    def _sending(self, size: int, part: int) -> Iterator[Any]:
        """A client with time to send: a server says nothing until it has a whole part, so a slow link looks silent."""
        if size <= _SMALL_BYTES:
            yield self.store
            return
        at_once, began = min(size, _PARTS_AT_ONCE * part), time.monotonic()
        seconds = self._silence_seconds * (1 + math.ceil(at_once / _PART_BYTES))
        try:
            yield self._client(seconds * self._slowness)
        except TimeoutError:
            self._slowness = min(4 * self._slowness, 16)
            raise
        if (time.monotonic() - began) * max(at_once, _PART_BYTES) / size < seconds / 2:
            self._slowness = 1


def _translated(error: Exception, answer: type[OSError] | None) -> Exception:
    text, whole = _summary(error), str(error)
    if answer is FileNotFoundError and isinstance(error, FileNotFoundError) and not _REFUSED.search(whole):
        return FileNotFoundError(text)
    if _EXPIRED.search(whole) or ("credential provider" in whole and "NoCredentialsError" not in whole):
        return OSError(f"{text}. Renew the credentials, as with `aws sso login` or `az login`")
    if _WRONG_REGION.search(whole):
        return PermissionError(f"{text}. Set AWS_REGION to the bucket's region")
    if isinstance(error, exceptions.PermissionDeniedError | exceptions.UnauthenticatedError) or _REFUSED.search(whole):
        return PermissionError(f"{text}. Check the bucket's name and the credentials in the environment or profile")
    if answer is FileExistsError and isinstance(error, exceptions.AlreadyExistsError | exceptions.PreconditionError):
        return FileExistsError(text)
    if isinstance(error, exceptions.NotSupportedError) or "501 Not Implemented" in text:
        return NotImplementedError(text)
    return TimeoutError(f"{text}: timed out") if "TimedOut" in whole else OSError(text)


def _summary(error: Exception) -> str:
    """The first paragraph. A URL's query may be signed, and after its message S3 repeats the session token."""
    text = " ".join(str(error).split("\n\nDebug source")[0].partition("</Message>")[0].split())
    return re.sub(r"\?\S+", "", re.sub(r"(<[^>]*>\s*)+", " ", text))[:600].rstrip(". ")
