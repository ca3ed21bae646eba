"""The errors that outlast raises. A command shows an `OutlastError` as its message, without a traceback."""

from outlast.text import strip_control_characters


class OutlastError(Exception):
    """A failure that its message explains in full, and that trying again would only repeat."""

    exit_status = 1

    def _render_traceback_(self) -> list[str]:
        """Return the lines that IPython shows in place of a traceback."""
        return [f"{type(self).__name__}: {strip_control_characters(str(self))}"]


class InputError(OutlastError, ValueError):
    """A mistake in the user's job, data or command.

    `key` names the job setting at fault, so that the setting's file and line can be shown.
    """

    exit_status = 2

    def __init__(self, message: str, key: str | None = None) -> None:
        super().__init__(message)
        self.key = key


class StorageError(OutlastError):
    """The run folder could not be read or written, even after retries."""


class RefusedError(StorageError):
    """Storage answered with a refusal, as for wrong credentials, a missing bucket or a path that is not a folder."""


class DamagedError(OutlastError):
    """A stored file was missing or had the wrong hash on two reads. `location` is the file's path or URL."""

    def __init__(self, message: str, location: str = "") -> None:
        super().__init__(message)
        self.location = location


class MissingRankError(TimeoutError):
    """A rank did not arrive in time at the step, save or barrier where the other ranks were waiting."""
