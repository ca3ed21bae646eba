"""`outlast.audit`, and the list that it returns."""

from outlast.api.arguments import require_at_least
from outlast.api.diff.sides import Side
from outlast.api.display import Display, default_display
from outlast.api.models.kept_model import unload_model
from outlast.api.process_state import in_callers_process
from outlast.api.run import RunLike, open_run
from outlast.errors import InputError, OutlastError
from outlast.runs import layout
from outlast.runs.views.audits import Suspect
from outlast.storage.records import Json
from outlast.text import counted
from outlast.wording import worded_for_python


class Audit(list[Suspect]):
    """A list with one dict for each of the most suspect rows, the most suspect first."""

    def __init__(self, suspects: list[Suspect], conflicts: list[Json], rows: int, step: int) -> None:
        super().__init__(suspects)
        self.conflicts = conflicts
        """Each prompt that has different answers: its `input`, and `rows` with `file`, `line` and `answer`."""
        self.rows = rows
        """The number of rows that were looked at."""
        self.step = step
        self.likely = sum(suspect["likely"] for suspect in suspects)
        """How many of the listed rows, from the first on, are likely wrong."""

    @property
    def summary(self) -> str:
        """A sentence on how many rows are likely wrong, and how many prompts have different answers."""
        likely = f"{self.likely:,} of {counted(self.rows, 'row')} likely {'has' if self.likely == 1 else 'have'}"
        conflicts = f"{counted(len(self.conflicts), 'prompt')} {'has' if len(self.conflicts) == 1 else 'have'}"
        return f"{likely} a wrong answer, and {conflicts} different answers."

    def as_json(self) -> Json:
        """Return what `outlast audit --json` prints."""
        counts = {"step": self.step, "rows": self.rows, "likely": self.likely}
        return counts | {"suspects": list(self), "conflicts": self.conflicts}

    def _repr_html_(self) -> str:
        from outlast.api.display.notebook import rows_html

        return rows_html([self.summary], [dict(suspect) for suspect in self])


@worded_for_python
def audit(
    run: RunLike,
    *,
    step: int | None = None,
    export: str | None = None,
    limit: int | None = None,
    display: Display | None = None,
) -> Audit:
    """Return the rows of a run's files whose answers are most likely wrong, held-out rows included.

    The files are read as they are now. The model is the one that the run ships, or that at `step`, or an `export`.
    `limit` is the number of rows to list. The result is also stored in the run's folder, for its page.
    """
    display = display or default_display()
    require_at_least("step", step, 0)
    require_at_least("limit", limit, 1)
    if export and step is not None:
        raise InputError("Give --step or --export, not both: an export is of one step.")
    opened = open_run(run)
    if not opened.settings["data"]["train"]:
        raise InputError(f"{opened.path} has no data.train, so it has no rows to audit.")
    chosen = export or step
    side = Side.named(opened) if chosen is None else Side.of(opened, chosen)
    unload_model()
    with in_callers_process(display):
        from outlast.api.audit.suspects import find_suspects

        found = Audit(*find_suspects(side, limit), step=side.step)
    try:
        opened.store.write_json(layout.LATEST_AUDIT, found.as_json())
    except (OSError, OutlastError) as error:
        display.note(f"The result could not be stored in {opened.path}, so the run's page will not show it: {error}")
    return found
