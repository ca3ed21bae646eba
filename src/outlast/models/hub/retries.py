"""Waiting out the hub's rate limits and outages. huggingface_hub retries a file's metadata, but not its other calls."""

import logging
import time
from collections.abc import Callable
from contextlib import suppress
from email.utils import parsedate_to_datetime
from time import sleep
from typing import TypeVar

import httpx2
from huggingface_hub.utils import parse_ratelimit_headers

T = TypeVar("T")
log = logging.getLogger("outlast")

_PAUSES = (1, 2, 4, 8, 16, 30)
_TRIES_TO_CONNECT = 3  # A machine with no network should hear so soon.
_PATIENCE_SECONDS = 660  # two of the hub's five-minute windows


def with_retries(call: Callable[[], T]) -> T:
    """`call`, repeated after a 408, 429 or 5xx, or a broken connection. The last error is raised as it is."""
    waited = 0.0
    for tries, pause in enumerate(_PAUSES, 1):
        try:
            return call()
        except Exception as error:
            if not (fault := passing_fault(error)):
                raise
            response = getattr(fault, "response", None)
            wait = max(pause, _asked_wait(response) if response else 0)
            waited += wait
            if waited > _PATIENCE_SECONDS or (isinstance(fault, httpx2.ConnectError) and tries >= _TRIES_TO_CONNECT):
                raise
            cause = f"answered {response.status_code}" if response else "did not answer"
            log.warning("The hub %s. Trying again in %.0f s.", cause, wait)
        sleep(wait)
    return call()


def passing_fault(error: BaseException | None) -> httpx2.HTTPError | None:
    """The HTTP error behind `error`, which the libraries wrap in their own, if the same request may yet succeed."""
    while error and not isinstance(error, httpx2.HTTPError):
        error = error.__cause__ or error.__context__
    if isinstance(error, httpx2.TimeoutException | httpx2.NetworkError | httpx2.RemoteProtocolError):
        return error
    status = getattr(getattr(error, "response", None), "status_code", 0)
    return error if isinstance(error, httpx2.HTTPError) and (status in (408, 429) or status >= 500) else None


def _asked_wait(response: httpx2.Response) -> float:
    """Every answer has a `RateLimit`, which matters only when nothing remains. `Retry-After` is seconds or a date."""
    limit, after = parse_ratelimit_headers(response.headers), response.headers.get("Retry-After", "").strip()
    waits = [0.0, limit.reset_in_seconds + 1 if limit and not limit.remaining else 0]
    with suppress(ValueError):
        waits.append(int(after) if after.isdecimal() else parsedate_to_datetime(after).timestamp() - time.time())
    return max(waits)
