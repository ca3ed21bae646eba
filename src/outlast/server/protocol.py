"""What the server and its clients agree on. This file needs none of the server's libraries."""

import re
from collections.abc import Iterable

from outlast.errors import InputError

RUN_ID = r"^r-[0-9a-f]{16}$"
UNFINISHED_STATES = ("queued", "running")


class RefusedError(InputError):
    """The server will not carry out a request. `status` is the HTTP status of its answer."""

    def __init__(self, status: int, message: str, key: str | None = None, missing: Iterable[str] = ()) -> None:
        super().__init__(message, key)
        self.status = status
        self.missing = list(missing)
        """The SHA-256 of each file that must be uploaded before the request is repeated."""


def is_run_id(name: str) -> bool:
    """Return whether `name` has the form of the ids that a server gives to its runs."""
    return bool(re.fullmatch(RUN_ID, name))
