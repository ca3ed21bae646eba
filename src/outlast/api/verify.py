"""`outlast.verify`: checking a run's hashes, that its training repeats, and that its exports are served right."""

from collections.abc import Callable
from dataclasses import asdict, dataclass, field

from outlast.api.arguments import location_of, require_at_least
from outlast.api.display import Display, default_display
from outlast.api.models.kept_model import unload_model
from outlast.api.process_state import in_callers_process
from outlast.api.run import RunLike, open_run
from outlast.errors import InputError
from outlast.runs import layout
from outlast.runs.maintenance.verify import verify as find_damage
from outlast.runs.views.reader import locate
from outlast.storage.records import Json
from outlast.storage.store import open_to_read
from outlast.text import counted
from outlast.wording import worded_for_python


@dataclass(frozen=True)
class Verification:
    """What `verify` found. It is true if everything passed."""

    problems: list[str]
    """A sentence for each damaged or missing file. If there is any, nothing else was checked."""
    same_bits: bool | None = None
    """Whether training again gave the same bits, or None without `replay`."""
    runtimes: list[Json] = field(default_factory=list)
    """What `verify_runtimes` returned. It is empty without `runtime`."""

    @property
    def passed(self) -> bool:
        """Whether `outlast verify` would exit with 0."""
        has_runtime_faults = any(report["faults"] for report in self.runtimes)
        return not self.problems and self.same_bits is not False and not has_runtime_faults

    def __bool__(self) -> bool:
        return self.passed


@worded_for_python
def verify(
    run: RunLike,
    *,
    replay: bool = False,
    runtime: bool = False,
    export: str | None = None,
    limit: int | None = None,
    on_report: Callable[[Json], None] | None = None,
    display: Display | None = None,
) -> Verification:
    """Check every hash that a run has stored, and return what was found. The run is not changed.

    `replay` also trains again between the last two checkpoints. `runtime` also calls `verify_runtimes`, with `export`,
    `limit` and `on_report`.
    """
    display = display or default_display()
    if not runtime and (export or limit):
        raise InputError("--export and --limit go with --runtime. Add it, or leave them out.")
    # The run is not opened yet, since a damaged journal is a finding here, and not an error.
    store = open_to_read(locate(location_of(run)))
    problems = find_damage(store) if store.names(layout.JOURNAL) else []
    if problems:
        return Verification(problems)
    opened = open_run(run)
    status = opened.status()
    contents = f"{counted(len(status['checkpoints']), 'checkpoint')} and {counted(len(status['exports']), 'export')}"
    display.note(f"{store.url} is intact: its journal, its metrics, {contents}.")
    same_bits = None
    if replay:
        from outlast.supervisor.replay import replay as train_again

        unload_model()
        same_bits, finding = train_again(store, opened.read_state())
        display.note(finding)
    reports = verify_runtimes(opened, export, limit, on_report=on_report, display=display) if runtime else []
    return Verification([], same_bits, reports)


@worded_for_python
def verify_runtimes(
    run: RunLike,
    export: str | None = None,
    limit: int | None = None,
    *,
    on_report: Callable[[Json], None] | None = None,
    display: Display | None = None,
) -> list[Json]:
    """Start a run's exports in the runtimes that are installed, and compare their replies with ours.

    Returns one dict for each export and runtime, as `outlast verify --runtime --json` prints them. `export` names the
    only export to check, and `limit` is the most rows to send. `on_report` is called with each dict once it is ready.
    """
    display = display or default_display()
    require_at_least("limit", limit, 1)
    opened = open_run(run)
    unload_model()
    reports = []
    with in_callers_process(display):
        from outlast.api.models.runtime_checks import runtime_reports

        for report in runtime_reports(opened, export, limit, display.note):
            reports.append(asdict(report))
            if on_report:
                on_report(reports[-1])
    if not reports:
        display.note("No runtime was found, so no export has been checked in one.")
    return reports
