"""Our errors. An `OutlastError` is shown without a traceback."""


class OutlastError(Exception):
    """A failure whose message says it all, and which trying again would only repeat."""

    exit_status = 1


class InputError(OutlastError, ValueError):
    """The user's mistake. `key` names the job setting at fault, so that its file and line can be shown."""

    exit_status = 2

    def __init__(self, message: str, key: str | None = None) -> None:
        super().__init__(message)
        self.key = key


class StorageError(OutlastError):
    """The run folder could not be read or written, even after retries."""


class RefusedError(StorageError):
    """Storage answered, and the answer was no: wrong credentials, no such bucket, or not a folder."""


class DamagedError(OutlastError):
    """A stored file is missing or has the wrong hash, on two reads. `location` is its path or URL."""

    def __init__(self, message: str, location: str = "") -> None:
        super().__init__(message)
        self.location = location


class MissingRankError(TimeoutError):
    """A rank did not come to where the others wait."""
