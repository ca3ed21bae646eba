from types import SimpleNamespace

from outlast.training.warning_log import WarningLog


def test_every_distinct_warning_is_recorded_once():
    recorded = {}
    log = WarningLog(SimpleNamespace(world_size=1, record=recorded.update))
    warnings = [f"Warning {number}." for number in range(30)]
    for _ in range(2):
        log.add(*warnings)
        log.report()
    assert [line for line in recorded["warning"].splitlines() if line.startswith("Warning")] == warnings
