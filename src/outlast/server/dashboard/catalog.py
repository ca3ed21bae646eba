"""The runs that one caller may see, and what is known of them besides their folders."""

from collections.abc import Mapping
from itertools import islice

from outlast.runs.views.listing import Listing
from outlast.storage.records import Json


class Catalog:
    """For folders alone. The team's server adds its queue."""

    def __init__(self, locations: Mapping[str, str]) -> None:
        self._locations = locations

    def location(self, run: str) -> str | None:
        return self._locations.get(run)

    def rows(self, listing: Listing, limit: int) -> tuple[list[Json], int]:
        """The newest, and how many there are in all."""
        return listing.rows(list(islice(self._locations.items(), limit))), len(self._locations)

    def status(self, run: str) -> Json | None:
        """None if its folder has the whole of it."""
        return None

    def reworded(self, text: str, run: str) -> str:
        return text

    def logs_without_folder(self, run: str) -> list[Json]:
        return []
