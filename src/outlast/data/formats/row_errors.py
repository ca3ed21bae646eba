"""The kinds of `BadRow` that come of what a row means."""

from outlast.data.readers.rows import BadRow


class Unrecognised(BadRow):
    """The row's fields fit no format."""


class Incomplete(BadRow):
    """The row is understood, but its prompt or its answer is empty."""


class UnreadColumn(BadRow):
    """A column has a meaning that cannot be honoured, or may have one."""

    def __init__(self, column: str, cause: str) -> None:
        super().__init__(column, cause)
        self.column = column
        self.cause = cause

    def __str__(self) -> str:
        return f"{self.column!r} {self.cause}. If it means something else, set data.ignore: [{self.column}]"
