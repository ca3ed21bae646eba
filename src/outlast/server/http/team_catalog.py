"""What the dashboard is told of a user's runs on a server. It is what the API says."""

import json

import sqlalchemy as sa

from outlast.runs.views.listing import Listing
from outlast.server.dashboard.catalog import Catalog
from outlast.server.protocol import is_run_id
from outlast.server.queue import ledger
from outlast.server.queue.run_views import Views, reworded, set_up_lines
from outlast.server.rules import Rules
from outlast.storage.records import Json


class TeamCatalog(Catalog):
    def __init__(self, rules: Rules, engine: sa.Engine, views: Views, viewer: sa.Row) -> None:
        self._rules, self._engine, self._views, self._viewer = rules, engine, views, viewer

    def _row(self, run: str) -> sa.Row | None:
        return ledger.find(self._engine, run, self._viewer) if is_run_id(run) else None

    def location(self, run: str) -> str | None:
        return self._rules.location(run) if self._row(run) else None

    def rows(self, listing: Listing, limit: int) -> tuple[list[Json], int]:
        entries = self._views.queue(self._viewer, True, limit, 0)
        rows = listing.rows([(entry["run"], self._rules.location(entry["run"])) for entry in entries])
        total = ledger.count(self._engine, self._viewer)
        return [{"created": each["submitted"]} | row | each for row, each in zip(rows, entries, strict=True)], total

    def status(self, run: str) -> Json | None:
        return json.loads(self._views.status_json(row)) if (row := self._row(run)) else None

    def reworded(self, text: str, run: str) -> str:
        return reworded(text, run)

    def logs_without_folder(self, run: str) -> list[Json]:
        return set_up_lines(row) if (row := self._row(run)) else []
