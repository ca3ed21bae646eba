"""Where a scored row comes from, and the key by which the same row is found among another run's predictions."""

from typing import NamedTuple, Self

from xxhash import xxh3_64_hexdigest

from outlast.data.formats.prompt_keys import row_key
from outlast.data.formats.source import Entry, Source
from outlast.data.readers.rows import TextPiece


class RowOrigin(NamedTuple):
    """The fields that every prediction of a `loss` or `generate` eval has, under these names."""

    file: str | None = None
    """What messages call the row's file. None for a prompt that the job itself lists."""
    line: int | None = None
    """None for a window of running text too."""
    key: str | None = None
    """A hash of the row's cells, whatever its file and its place, the model, and the settings by which it is read."""

    @classmethod
    def of_row(cls, source: Source, file: int, line: int, key: int) -> Self:
        """Return the origin of a row in the source's file with the index `file`, given its `row_key`."""
        return cls(source.files[file].name, line, f"{key:016x}")

    @classmethod
    def of_entry(cls, source: Source, entry: Entry) -> Self:
        """Return the origin of a row, or a piece of a text file, that has just been read."""
        if entry.row is None:
            assert isinstance(entry.parsed, TextPiece)
            return cls.of_text(source.files[entry.place.file].name, entry.parsed.text)
        return cls.of_row(source, entry.place.file, entry.place.line, row_key(entry.row))

    @classmethod
    def of_text(cls, file: str | None, text: str) -> Self:
        """Return the origin of a text that is no row of a file, such as a window of running text."""
        return cls(file, None, xxh3_64_hexdigest(text.encode(errors="replace")))
