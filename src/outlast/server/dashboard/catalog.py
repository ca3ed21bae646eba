"""The runs that one caller of the dashboard may see, and what is known of them besides their folders."""

from collections.abc import Mapping
from itertools import islice
from typing import Protocol

from outlast.runs.views.listing import Listing
from outlast.storage.records import Json


class Catalog(Protocol):
    """The dashboard's source of runs. `run` is always the id by which the page knows a run."""

    def location(self, run: str) -> str | None:
        """Return the path or URL of a run's folder, or None if the caller may see no such run."""

    def newest_rows(self, listing: Listing, limit: int) -> tuple[list[Json], int]:
        """Return a summary row for each of the newest `limit` runs, and the number of runs that there are in all."""

    def status(self, run: str) -> Json | None:
        """Return a run's status, or None to have it read from the run's folder alone."""
        return None

    def adapt_advice(self, text: str, run: str) -> str:
        """Return a message from a run's journal with its advice changed to suit the way that the run was started."""
        return text

    def fallback_log(self, run: str) -> list[Json]:
        """Return the log lines to show for a run whose folder has none."""
        return []


class FolderCatalog(Catalog):
    """Runs that are only folders, given as their locations by id, newest first."""

    def __init__(self, location_by_id: Mapping[str, str]) -> None:
        self._location_by_id = location_by_id

    def location(self, run: str) -> str | None:
        return self._location_by_id.get(run)

    def newest_rows(self, listing: Listing, limit: int) -> tuple[list[Json], int]:
        newest = list(islice(self._location_by_id.items(), limit))
        return listing.rows(newest), len(self._location_by_id)
