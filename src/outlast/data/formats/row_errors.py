"""The errors for a row that was read from its file, and cannot be used for what it holds."""

from outlast.data.readers.rows import BadRow
from outlast.errors import InputError


class UnrecognisedRow(BadRow):
    """The row's columns fit no dataset format, or are not those that the job names."""


class IncompleteRow(BadRow):
    """The row's dataset format is known, but its prompt or its answer is empty."""


class UnreadColumn(BadRow):
    """A column has, or may have, a meaning that cannot be honoured. Passing over it could train on the wrong thing."""

    def __init__(self, column: str, cause: str) -> None:
        super().__init__(column, cause)
        self.column = column
        self.cause = cause

    def __str__(self) -> str:
        return f"{self.column!r} {self.cause}. If it means something else, set data.ignore: [{self.column}]"


class MarkedAsBad(BadRow):
    """A valid row that must not be learned, because `column` marks its answer as bad. It is left out, and counted."""

    def __init__(self, column: str) -> None:
        super().__init__(column)
        self.column = column

    def __str__(self) -> str:
        return f"{self.column!r} does not mark its answer as good"


class DroppedByTemplate(InputError):
    """The chat template leaves out a part of a row, such as its tool calls.

    This is no `BadRow`, since skipping such rows would only hide that the template does not suit the data.
    """
