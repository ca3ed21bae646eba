"""From the exception that ended a rank or worker, to the `ExitReport` that its supervisor reads."""

import sys
import traceback
from collections.abc import Callable
from contextlib import suppress

from outlast.devices.failures import is_lost_peer, is_out_of_memory
from outlast.errors import DamagedError, InputError, MissingRankError, OutlastError, StorageError
from outlast.runs.journal.entries import Cause
from outlast.runs.journal.fallbacks import FallbackError
from outlast.runs.journal.messages import ExitReport

_MAX_MESSAGE_CHARS = 4000


def exit_report_for(error: BaseException, run_url: str, mask: Callable[[str], str], quiet: bool) -> ExitReport:
    """Print `error` to standard error, and return a report of it. `mask` removes secrets from both.

    An `OutlastError` is printed without a traceback, and with `quiet` not at all.
    """
    requested_cause = getattr(error, "cause", None)
    if isinstance(error, SystemExit) and isinstance(requested_cause, Cause):  # The Context has ended the attempt.
        return ExitReport(requested_cause)
    if isinstance(error, OutlastError):
        printed = "" if quiet else f"{error}\n"
        message = str(error)
    else:
        printed = "".join(traceback.format_exception(error))
        message = f"{type(error).__name__}: {error}"
    with suppress(OSError):
        sys.stderr.write(mask(printed))
    message = mask(message)[:_MAX_MESSAGE_CHARS]
    if isinstance(error, DamagedError):
        return ExitReport(Cause.DAMAGED, message, damaged=error.location.removeprefix(f"{run_url}/"))
    if isinstance(error, FallbackError):
        return ExitReport(Cause.FALLBACK, message, fallback=error.fallback)
    if isinstance(error, InputError):
        return ExitReport(Cause.INPUT, message, key=error.key)
    return ExitReport(_cause_of(error), message)


def _cause_of(error: BaseException) -> Cause:
    """Return the cause for an error that is neither the user's input nor a damaged file."""
    if isinstance(error, OutlastError):
        return Cause.ERROR if isinstance(error, StorageError) else Cause.FATAL
    if is_out_of_memory(error):
        return Cause.OUT_OF_MEMORY
    if is_lost_peer(error):
        return Cause.PEER
    return Cause.HUNG if isinstance(error, MissingRankError) else Cause.ERROR
