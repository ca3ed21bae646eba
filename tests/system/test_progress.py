from types import SimpleNamespace

import pytest

from outlast.system import progress
from outlast.system.progress import Progress, reported_to


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(now=0.0)
    monkeypatch.setattr(progress, "time", SimpleNamespace(monotonic=lambda: clock.now))
    return clock


def work_for(seconds, clock):
    report = Progress("Reading", 100)
    clock.now += seconds
    report.update(50, "5 rows")
    report.finish("10 rows")


def test_progress_goes_to_the_callers_function_and_only_within_the_block(clock, capsys):
    lines = []
    with reported_to(lambda text, done: lines.append((text, done))):
        work_for(1, clock)
    assert lines == [("Reading: 50%, 5 rows, 1.0s left", False), ("Reading: 10 rows in 1.0s", True)]
    assert not capsys.readouterr().err
    work_for(6, clock)
    assert capsys.readouterr().err == "Reading: 50%, 5 rows, 6.0s left\nReading: 10 rows in 6.0s\n"
    assert len(lines) == 2


def test_quick_work_leaves_no_line_in_a_log(clock, capsys):
    work_for(4, clock)
    assert not capsys.readouterr().err
