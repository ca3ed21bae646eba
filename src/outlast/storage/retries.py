"""Repeating a storage operation until an outage is over, and deciding when to give up."""

import errno
import logging
import time
from collections.abc import Callable
from typing import NoReturn, TypeVar

from tenacity import RetryCallState, Retrying, retry_if_exception, wait_exponential

from outlast.errors import RefusedError, StorageError
from outlast.storage.backend import explained, is_fault

T = TypeVar("T")
log = logging.getLogger("outlast")
_PERMANENT_ERRORS = (errno.EROFS, errno.EFBIG, errno.ENAMETOOLONG, errno.ENOTDIR, errno.EISDIR)
# Credentials and mounts can come back too, but more often they are simply wrong.
_PERMISSION_PATIENCE_SECONDS = 3
_PAUSES = wait_exponential(multiplier=0.05, max=2)


class Outage:
    """The retries of one operation on `location`, from the moment of its first failure."""

    def __init__(self, location: str, patience_seconds: float) -> None:
        self._location = location
        self._patience_seconds = patience_seconds
        self._has_warned = False

    def retry(self, operation: Callable[[], T], first_error: OSError) -> T:
        """Repeat an operation that has just failed with `first_error`, and return its result once it succeeds.

        The pauses double from 0.05 s up to 2 s. Raises StorageError when the patience is used up, or RefusedError if
        storage's answer was a refusal.
        """
        errors_to_replay = [first_error]

        def attempt() -> T:
            # The first try was made without tenacity, and its error goes through the same policy as the later ones.
            if errors_to_replay:
                raise errors_to_replay.pop()
            return operation()

        retrying = Retrying(
            retry=retry_if_exception(is_fault),
            wait=_PAUSES,
            stop=self._should_give_up,
            before_sleep=self._warn_once,
            retry_error_callback=self._give_up,
            sleep=time.sleep,
        )
        return retrying(attempt)

    def _should_give_up(self, tries: RetryCallState) -> bool:
        error = _last_error(tries)
        return error.errno in _PERMANENT_ERRORS or (tries.seconds_since_start or 0) >= self._patience_for(error)

    def _warn_once(self, tries: RetryCallState) -> None:
        """Log the outage once the pauses have grown to a second. A shorter hiccup is not worth a message."""
        if tries.upcoming_sleep >= 1 and not self._has_warned:
            error = _last_error(tries)
            patience = self._patience_for(error)
            log.warning("%s: %s. Trying again for up to %.0f s.", self._location, explained(error), patience)
            self._has_warned = True

    def _give_up(self, tries: RetryCallState) -> NoReturn:
        error = _last_error(tries)
        message = f"{self._location}: {explained(error)}."
        if error.errno in _PERMANENT_ERRORS or isinstance(error, PermissionError):
            raise RefusedError(message) from None
        raise StorageError(message) from None

    def _patience_for(self, error: OSError) -> float:
        if isinstance(error, PermissionError):
            return min(self._patience_seconds, _PERMISSION_PATIENCE_SECONDS)
        return self._patience_seconds


def _last_error(tries: RetryCallState) -> OSError:
    error = tries.outcome.exception() if tries.outcome else None
    assert isinstance(error, OSError)
    return error
