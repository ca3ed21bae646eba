import re
import xml.etree.ElementTree as ElementTree
from base64 import b64decode
from dataclasses import replace

import IPython.display
import pytest
from support.gated import gated_job

import outlast
from outlast.api.display.curve import curve_svg
from outlast.api.display.following import following
from outlast.api.display.notebook import NotebookDisplay, run_html
from outlast.api.display.terminal import LineDisplay, TerminalDisplay

MARKUP = "<img src=x onerror=alert(1)>"
PROGRESS = outlast.RunProgress("runs/none", attempt=1, step=3, steps=6, metrics={"loss": 1.5}, saved_step=2)


def points_of(svg):
    line = ElementTree.fromstring(svg).find("{*}polyline")
    return [tuple(map(float, point.split(","))) for point in line.get("points").split()]


def curve_in(markup):
    return b64decode(re.search(r'base64,([^"]+)', markup)[1]).decode()


@pytest.fixture
def outputs(monkeypatch):
    """Every version of each output that a notebook is sent."""
    shown = []

    class Handle(list):
        def update(self, bundle, raw):
            self.append(bundle)

    def display(bundle, raw, display_id):
        shown.append(Handle([bundle]))
        return shown[-1]

    monkeypatch.setattr(IPython.display, "display", display)
    return shown


def test_a_falling_loss_is_drawn_falling_and_only_as_far_as_the_run_has_come():
    (x1, y1), (x2, y2) = points_of(curve_svg("loss", {1: 3.0, 2: float("nan"), 5: 1.0}, {}, steps=10))
    assert x1 < x2 and y1 < y2
    assert x2 < points_of(curve_svg("loss", {1: 3.0, 5: 1.0}, {}, steps=5))[1][0]


def test_a_long_or_flat_curve_can_be_drawn():
    assert len(points_of(curve_svg("loss", dict.fromkeys(range(1, 100_001), 2.0), {0: 2.0}, None))) == 250


def test_a_log_gets_a_step_line_at_most_every_ten_seconds(capsys):
    now = [0]
    display = LineDisplay(lambda: now[0])
    for now[0], step in [(0, 3), (5, 4), (11, 5), (30, 5)]:
        display.run_progress(replace(PROGRESS, step=step))
    assert capsys.readouterr().out.splitlines() == [f"step {n}/6  loss 1.5; last commit: step 2" for n in (3, 5)]


def test_a_terminal_gets_a_bar_and_no_control_character_of_the_users(capsys, monkeypatch):
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    display = TerminalDisplay()
    display.run_progress(PROGRESS)
    display.run_event("[red]\x07hello")
    display.run_left()
    printed = capsys.readouterr().out
    assert "█" * 15 + "░" * 15 + "  step 3/6  loss 1.5" in printed and "[red]hello" in printed


def test_a_notebook_gets_one_output_whose_curve_grows_and_whose_text_stays_text(outputs):
    display = NotebookDisplay()
    display.run_followed(f"runs/{MARKUP}")
    display.run_event(MARKUP)
    for step in (1, 2, 3):
        display.run_progress(replace(PROGRESS, step=step, metrics={MARKUP: 1 / step}))
    (versions,) = outputs
    assert [len(points_of(curve_in(version["text/html"]))) for version in versions[1:]] == [1, 2, 3]
    last = versions[-1]["text/html"]
    assert "<img src=x" not in last + curve_in(last) and last.count("&lt;img src=x") == 3


def test_a_notebook_ends_with_the_whole_curve_the_scores_and_what_the_loop_printed(outputs, run_job, tmp_path):
    display = NotebookDisplay()
    with following(str(tmp_path / "run"), display):
        run = run_job(gated_job(tmp_path, 20, params={"say": MARKUP}, name=MARKUP))
    display.run_ended(run.status())
    (versions,) = outputs
    for markup in (versions[-1]["text/html"], run_html(run.status())):
        assert len(points_of(curve_in(markup))) == 20 and "val/loss" in curve_in(markup)
        assert "completed at step 20" in markup and "<td " in markup and "<img src=x" not in markup
    assert f"  | {MARKUP}" in versions[-1]["text/plain"]
