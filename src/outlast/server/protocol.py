"""What the server and its clients agree on. This file needs none of the server's libraries."""

import re
from collections.abc import Iterable

from outlast.errors import InputError

RUN_ID = r"^r-[0-9a-f]{16}$"
LIVE = ("queued", "running")


class RefusedError(InputError):
    """A request that the server will not carry out, with its HTTP status."""

    def __init__(self, status: int, message: str, key: str | None = None, missing: Iterable[str] = ()) -> None:
        super().__init__(message, key)
        self.status = status
        self.missing = list(missing)
        """The hashes of files to upload before asking again."""


def is_run_id(name: str) -> bool:
    return bool(re.fullmatch(RUN_ID, name))
