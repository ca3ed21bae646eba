"""Waiting out the hub's rate limits and outages. huggingface_hub retries a file's metadata, but not its other calls."""

import logging
import time
from collections.abc import Callable
from contextlib import suppress
from email.utils import parsedate_to_datetime
from time import sleep
from typing import TypeVar

import httpx2
import tenacity
from huggingface_hub.utils import parse_ratelimit_headers

T = TypeVar("T")
log = logging.getLogger("outlast")

_BACKOFF = tenacity.wait_exponential(max=30)  # 1, 2, 4, 8, 16 and 30 seconds
_MAX_ATTEMPTS = 7
_MAX_ATTEMPTS_TO_CONNECT = 3  # A machine with no network should hear so soon.
_MAX_TOTAL_WAIT_SECONDS = 660  # two of the hub's five-minute windows


def with_retries(call: Callable[[], T]) -> T:
    """Return the result of `call`, which is repeated after a 408, 429 or 5xx answer, or a broken connection.

    Each wait is at least as long as the hub asks. When trying ends, the last error is raised as it is.
    """
    retrying = tenacity.Retrying(
        retry=tenacity.retry_if_exception(lambda error: isinstance(error, Exception) and bool(transient_error(error))),
        wait=_seconds_to_wait,
        stop=_should_give_up,
        before_sleep=_log_wait,
        sleep=sleep,
        reraise=True,
    )
    return retrying(call)


def transient_error(error: BaseException | None) -> httpx2.HTTPError | None:
    """Return the HTTP error behind `error` if the same request may yet succeed, and else None.

    The chain of causes is searched, since huggingface_hub and datasets wrap HTTP errors in their own.
    """
    while error and not isinstance(error, httpx2.HTTPError):
        error = error.__cause__ or error.__context__
    if not isinstance(error, httpx2.HTTPError):
        return None
    if isinstance(error, httpx2.TimeoutException | httpx2.NetworkError | httpx2.RemoteProtocolError):
        return error
    response = _response_of(error)
    status = response.status_code if response else 0
    return error if status in (408, 429) or status >= 500 else None


def _last_error(state: tenacity.RetryCallState) -> httpx2.HTTPError | None:
    assert state.outcome
    return transient_error(state.outcome.exception())


def _response_of(error: httpx2.HTTPError | None) -> httpx2.Response | None:
    return getattr(error, "response", None)


def _seconds_to_wait(state: tenacity.RetryCallState) -> float:
    response = _response_of(_last_error(state))
    return max(_BACKOFF(state), _requested_wait(response) if response else 0)


def _should_give_up(state: tenacity.RetryCallState) -> bool:
    """Return whether the attempts are used up, or the next wait would take the total over its limit."""
    cannot_connect = isinstance(_last_error(state), httpx2.ConnectError)
    max_attempts = _MAX_ATTEMPTS_TO_CONNECT if cannot_connect else _MAX_ATTEMPTS
    return state.attempt_number >= max_attempts or state.idle_for + state.upcoming_sleep > _MAX_TOTAL_WAIT_SECONDS


def _log_wait(state: tenacity.RetryCallState) -> None:
    response = _response_of(_last_error(state))
    cause = f"answered {response.status_code}" if response else "did not answer"
    log.warning("The hub %s. Trying again in %.0f s.", cause, state.upcoming_sleep)


def _requested_wait(response: httpx2.Response) -> float:
    """Return how many seconds the hub's answer asks us to wait, by its `RateLimit` and `Retry-After` headers."""
    waits = [0.0]
    # Every answer has a RateLimit, which matters only when no request remains.
    limit = parse_ratelimit_headers(response.headers)
    if limit and not limit.remaining:
        waits.append(limit.reset_in_seconds + 1)
    retry_after = response.headers.get("Retry-After", "").strip()
    with suppress(ValueError):
        if retry_after.isdecimal():
            waits.append(int(retry_after))
        else:
            waits.append(parsedate_to_datetime(retry_after).timestamp() - time.time())
    return max(waits)
