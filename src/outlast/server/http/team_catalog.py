"""The dashboard's view of a team's server. It shows each user the same runs, in the same states, as the API does."""

import json

import sqlalchemy as sa

from outlast.runs.views.listing import Listing
from outlast.server.config import ServerConfig
from outlast.server.dashboard.catalog import Catalog
from outlast.server.protocol import is_run_id
from outlast.server.queue import ledger
from outlast.server.queue.database import RunRow, UserRow
from outlast.server.queue.run_views import RunViews, advise_requeue, failure_as_log_lines
from outlast.storage.records import Json


class TeamCatalog(Catalog):
    """The runs in the server's database that one user may see."""

    def __init__(self, config: ServerConfig, engine: sa.Engine, views: RunViews, viewer: UserRow) -> None:
        self._config = config
        self._engine = engine
        self._views = views
        self._viewer = viewer

    def location(self, run: str) -> str | None:
        return self._config.run_url(run) if self._find(run) else None

    def newest_rows(self, listing: Listing, limit: int) -> tuple[list[Json], int]:
        entries = self._views.queue(self._viewer, include_ended=True, limit=limit, offset=0)
        folder_rows = listing.rows([(entry["run"], self._config.run_url(entry["run"])) for entry in entries])
        rows = [
            {"created": entry["submitted"]} | folder_row | entry
            for folder_row, entry in zip(folder_rows, entries, strict=True)
        ]
        return rows, ledger.count_visible(self._engine, self._viewer)

    def status(self, run: str) -> Json | None:
        row = self._find(run)
        return json.loads(self._views.status_json(row)) if row else None

    def adapt_advice(self, text: str, run: str) -> str:
        return advise_requeue(text, run)

    def fallback_log(self, run: str) -> list[Json]:
        row = self._find(run)
        return failure_as_log_lines(row) if row else []

    def _find(self, run: str) -> RunRow | None:
        """Return the row of the run with this id, if there is one and the viewer may see it."""
        return ledger.find(self._engine, run, self._viewer) if is_run_id(run) else None
