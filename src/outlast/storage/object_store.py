"""A run folder on S3, Azure or Google Cloud Storage. Its errors are raised as a file system's would be."""

import math
import re
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from pathlib import Path
from typing import Any

import obstore
from obstore import exceptions
from obstore.store import ObjectStore as Client
from obstore.store import from_url

from outlast.errors import InputError
from outlast.storage.backend import FileInfo
from outlast.storage.cloud_accounts import account_for, forget_credentials

_SMALL_UPLOAD_BYTES = 512 << 10
_PART_BYTES = 16 << 20
_PARTS_AT_ONCE = 4
_MAX_PARTS = 9000  # S3 takes 10,000.
_PACE_SECONDS = 1.0
_ONE_WRITE_A_SECOND = re.compile(r"^gs://|\.r2\.cloudflarestorage\.com\b|\bstorage\.googleapis\.com\b", re.I)
_EXPIRED = re.compile(r"ExpiredToken|TokenRefreshRequired|RequestTimeTooSkewed|(token|session)[^.<]* expired", re.I)
_REFUSED = re.compile(r"status code: 40[13] |<Code>(NoSuchBucket|ContainerNotFound|InvalidToken)<")
_WRONG_REGION = re.compile(r"redirect without LOCATION|<Code>AuthorizationHeaderMalformed<")


class ObjectStore:
    """The `Backend` for a bucket. A request fails when the server has said nothing for `silence_seconds`."""

    def __init__(self, url: str, silence_seconds: float = 30) -> None:
        self._url = url
        self._silence_seconds = silence_seconds
        endpoint, self._account_options = account_for(url)
        self._allow_http = endpoint.startswith("http://")
        self.pacer = Pacer(is_on=bool(_ONE_WRITE_A_SECOND.search(url) or _ONE_WRITE_A_SECOND.search(endpoint)))
        self._clients: dict[float, Client] = {}
        self._upload_timeout_factor = 1
        try:
            self._client(silence_seconds)
        except (exceptions.BaseError, ValueError) as error:
            raise InputError(f"{url}: {_summary(error)}. Use a folder, or an s3://, az:// or gs:// URL.") from None

    @property
    def store(self) -> Client:
        """The obstore client for ordinary requests, which is all of them but large uploads."""
        return self._client(self._silence_seconds)

    def read(self, path: str, start: int = 0, size: int = -1) -> bytes:
        if size == 0:
            return b""
        with self._as_os_errors(expected=FileNotFoundError):
            if size > 0:
                return bytes(obstore.get_range(self.store, path, start=start, length=size))
            return bytes(obstore.get(self.store, path).bytes())[start:]

    def size(self, path: str) -> int:
        with self._as_os_errors(expected=FileNotFoundError):
            return obstore.head(self.store, path)["size"]

    def files(self, folder: str) -> dict[str, FileInfo]:
        with self._as_os_errors():
            items = obstore.list(self.store, folder or None).collect()
        return {item["path"]: FileInfo(item["size"], item["path"]) for item in items}

    def names(self, folder: str) -> list[str]:
        with self._as_os_errors():
            listing = obstore.list_with_delimiter(self.store, folder or None)
        paths = [*listing["common_prefixes"], *(item["path"] for item in listing["objects"])]
        return [path.rpartition("/")[2] for path in paths if path != folder]

    def write(self, path: str, data: bytes | memoryview | Path, durable: bool) -> None:
        size = data.stat().st_size if isinstance(data, Path) else len(data)
        part_size = max(_PART_BYTES, size // _MAX_PARTS)
        with self._paced(path), self._upload_client(size, part_size) as client, self._as_os_errors():
            obstore.put(
                client, path, data, use_multipart=size > part_size, chunk_size=part_size, max_concurrency=_PARTS_AT_ONCE
            )

    def create(self, path: str, data: bytes) -> None:
        with (
            self._paced(path),
            self._upload_client(len(data), part_size=len(data)) as client,
            self._as_os_errors(expected=FileExistsError),
        ):
            obstore.put(client, path, data, mode="create", use_multipart=False)

    def delete(self, path: str) -> None:
        with self._as_os_errors():
            paths_inside = [item["path"] for item in obstore.list(self.store, path).collect()]
        try:
            with self._paced(path), suppress(FileNotFoundError), self._as_os_errors(expected=FileNotFoundError):
                obstore.delete(self.store, paths_inside or path)
        except OSError as error:
            # Azure Data Lake has real folders. The listing found no file, so this folder holds only empty folders.
            if "DirectoryIsNotEmpty" not in str(error):
                raise

    def remove_partial_files(self, folder: str) -> None:
        """Do nothing: no object is ever partial. The parts of a killed upload are left to the bucket's own rules."""

    def stale_seconds(self) -> float:
        return 0

    def _client(self, silence_seconds: float) -> Client:
        """Return an obstore client that gives up on a request when it has heard nothing for `silence_seconds`."""
        client = self._clients.get(silence_seconds)
        if client is None:
            options: Any = {
                "timeout": "1d",  # This covers a whole body, of any size.
                "read_timeout": timedelta(seconds=silence_seconds),
                "allow_http": self._allow_http,
            }
            # `Store` does the long retries.
            retries: Any = {"max_retries": 2, "retry_timeout": timedelta(seconds=self._silence_seconds / 3)}
            client = from_url(self._url, client_options=options, retry_config=retries, **self._account_options)
            self._clients[silence_seconds] = client
        return client

    @contextmanager
    def _as_os_errors(self, expected: type[OSError] | None = None) -> Iterator[None]:
        """Raise the block's obstore errors as OSErrors, and drop the cached credentials if they may be the cause.

        `expected` is FileNotFoundError or FileExistsError, where that is a real answer about the file. Any other 404 or
        409, such as an upload's `NoSuchUpload`, concerns only that one try, and becomes an error that is retried.
        """
        try:
            yield
        except (exceptions.BaseError, FileNotFoundError) as error:
            # The answer to a HEAD request has no body, so expired keys cannot be told from other faults.
            if re.search(r"status code: 40[013] |credential provider", str(error)):
                forget_credentials()
                self._clients.clear()
            raise _translate(error, expected) from None

    @contextmanager
    def _paced(self, path: str) -> Iterator[None]:
        """Wait for this write's turn at `path`. If the server answers 429, pace all writes from then on."""
        with self.pacer.turn(path):
            try:
                yield
            except OSError as error:
                # The service may have the limit under a host name that we do not know, as behind a gateway.
                if "429 Too Many Requests" in str(error):
                    self.pacer.is_on = True
                raise

    @contextmanager
    def _upload_client(self, size: int, part_size: int) -> Iterator[Client]:
        """Yield a client whose timeout leaves time to upload `size` bytes.

        A server says nothing until it has received a whole part, so a slow link looks like a silent server. The timeout
        therefore grows with the bytes in flight, rises after an upload that timed out, and falls after a quick upload.
        """
        if size <= _SMALL_UPLOAD_BYTES:
            yield self.store
            return
        bytes_in_flight = min(size, _PARTS_AT_ONCE * part_size)
        usual_timeout = self._silence_seconds * (1 + math.ceil(bytes_in_flight / _PART_BYTES))
        began = time.monotonic()
        try:
            yield self._client(usual_timeout * self._upload_timeout_factor)
        except TimeoutError:
            self._upload_timeout_factor = min(4 * self._upload_timeout_factor, 16)
            raise
        seconds_for_full_parts = (time.monotonic() - began) * max(bytes_in_flight, _PART_BYTES) / size
        if seconds_for_full_parts < usual_timeout / 2:
            self._upload_timeout_factor = 1


class Pacer:
    """While it `is_on`, makes a write wait until a second after the last write to the same path has ended.

    Google Cloud Storage and Cloudflare R2 take one write a second to an object, and answer 429 to more.
    """

    def __init__(
        self, is_on: bool, clock: Callable[[], float] = time.monotonic, sleep: Callable[[float], None] = time.sleep
    ) -> None:
        self.is_on = is_on
        self._clock = clock
        self._sleep = sleep
        self._lock = threading.Lock()
        self._free_at: dict[str, float] = {}
        """When each recently written path may be written again; infinity while a write to it is under way."""

    @contextmanager
    def turn(self, path: str) -> Iterator[None]:
        """Wait until `path` may be written, and keep other threads from writing it during the block."""
        while seconds := self._try_to_take_turn(path):
            self._sleep(min(seconds, _PACE_SECONDS))
        try:
            yield
        finally:
            with self._lock:
                if self.is_on:
                    self._free_at[path] = self._clock() + _PACE_SECONDS

    def _try_to_take_turn(self, path: str) -> float:
        """Take the turn to write `path` and return 0, or return the seconds to wait before asking again."""
        with self._lock:
            now = self._clock()
            self._free_at = {other: free_at for other, free_at in self._free_at.items() if free_at > now}
            if path in self._free_at:
                return self._free_at[path] - now
            if self.is_on:
                self._free_at[path] = math.inf
            return 0


def _translate(error: Exception, expected: type[OSError] | None) -> Exception:
    """Return the built-in exception that stands for an obstore error, with advice in its message where there is some.

    The result is FileNotFoundError or FileExistsError only if the operation `expected` that class as an answer.
    """
    summary = _summary(error)
    details = str(error)
    is_refused = bool(_REFUSED.search(details))
    if expected is FileNotFoundError and isinstance(error, FileNotFoundError) and not is_refused:
        return FileNotFoundError(summary)
    if _EXPIRED.search(details) or ("credential provider" in details and "NoCredentialsError" not in details):
        return OSError(f"{summary}. Renew the credentials, as with `aws sso login` or `az login`")
    if _WRONG_REGION.search(details):
        return PermissionError(f"{summary}. Set AWS_REGION to the bucket's region")
    if is_refused or isinstance(error, exceptions.PermissionDeniedError | exceptions.UnauthenticatedError):
        return PermissionError(f"{summary}. Check the bucket's name and the credentials in the environment or profile")
    if expected is FileExistsError and isinstance(error, exceptions.AlreadyExistsError | exceptions.PreconditionError):
        return FileExistsError(summary)
    if isinstance(error, exceptions.NotSupportedError) or "501 Not Implemented" in summary:
        return NotImplementedError(summary)
    if "TimedOut" in details:
        return TimeoutError(f"{summary}: timed out")
    return OSError(summary)


def _summary(error: Exception) -> str:
    """Return the first paragraph of an obstore error as one short line, without the parts that can hold a secret."""
    text = str(error).split("\n\nDebug source")[0]
    text = text.partition("</Message>")[0]  # After its message, S3 repeats the session token.
    text = " ".join(text.split())
    text = re.sub(r"(<[^>]*>\s*)+", " ", text)  # XML tags
    text = re.sub(r"\?\S+", "", text)  # A URL's query may hold a signature.
    return text[:600].rstrip(". ")
