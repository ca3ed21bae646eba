from types import SimpleNamespace

import pytest

from outlast.job.settings.training import Train
from outlast.training.optim.schedule import Start, TrainState, make_schedule

# 100 examples of 10 tokens.
DATA = SimpleNamespace(epoch=100, position_after=lambda tokens, start: start - (-tokens // 10))


def schedule_of(progress=None, step_seconds=None, start=None, **train):
    settings = Train(**{"batch_size": 8, "lr": 1.0, "duration": "100steps"} | train)
    return make_schedule(settings, DATA, progress or TrainState(), step_seconds, start)


@pytest.mark.parametrize(
    ("duration", "steps", "examples"),
    [
        ("7steps", 7, 56),
        ("1epoch", 13, 100),
        ("2epochs", 25, 200),
        ("0.07epochs", 1, 7),
        ("17examples", 3, 17),
        ("160tokens", 2, 16),
        ("161tokens", 3, 24),
        ("1min", 30, 240),
        ("0.1s", 1, 8),
    ],
)
def test_each_unit_gives_its_steps_from_any_point_of_the_run(duration, steps, examples):
    first = schedule_of(duration=duration, step_seconds=2)
    assert (first.steps, first.examples) == (steps, examples)
    progress = TrainState(position=40)
    for step in range(1, steps + 1):
        positions = first.next_positions(progress)
        assert positions
        progress = TrainState(step, positions.stop, progress.examples + len(positions))
        assert schedule_of(progress, duration=duration, step_seconds=2) == first
    assert (progress.examples, progress.position) == (examples, 40 + examples)


def test_a_branch_with_another_batch_size_still_ends_on_the_epoch():
    schedule = schedule_of(TrainState(step=5, position=40, examples=40), duration="1epoch", batch_size=16)
    assert (schedule.steps, schedule.examples) == (9, 100)


def test_a_branchs_epochs_leave_out_the_examples_of_sources_that_it_does_not_read():
    progress, start = TrainState(step=30, position=240, examples=240), Start(30, 240, 240, 2400, elsewhere=200)
    assert schedule_of(progress, start=start, duration="1epoch").examples == 300
    assert schedule_of(progress, start=start, duration="250examples").examples == 250


@pytest.mark.parametrize("warmup", ["80examples", "400tokens"])
def test_a_branch_counts_its_parents_steps_and_tokens_as_they_were(warmup):
    # The parent's examples had 5 tokens, and its steps 8 examples.
    progress, start = TrainState(30, 240, 240, 1200), Start(30, 240, 240, 1200)
    schedule = schedule_of(progress, start=start, duration="1400tokens", warmup=warmup, batch_size=2)
    assert (schedule.steps, schedule.warmup_steps) == (40, 10)


@pytest.mark.parametrize("warmup", ["10steps", "10%", "80examples", "0.8epochs", "800tokens", "20s"])
def test_warmup_takes_any_unit(warmup):
    schedule = schedule_of(warmup=warmup, step_seconds=2)
    assert [schedule.lr(step) for step in (1, 5, 10)] == pytest.approx([0.1, 0.5, 1])


def test_a_short_last_step_does_not_move_the_warmup():
    ended = TrainState(step=13, position=100, examples=100)
    assert schedule_of(ended, duration="1epoch", warmup="10steps") == schedule_of(duration="1epoch", warmup="10steps")


@pytest.mark.parametrize(
    ("name", "rates"),
    [
        ("cosine", {20: 1, 40: 0.1 + 0.9 * 0.853553, 60: 0.55, 100: 0.1}),
        ("linear", {20: 1, 40: 0.775, 60: 0.55, 100: 0.1}),
        ("constant", {20: 1, 60: 1, 100: 1}),
        ("wsd", {20: 1, 80: 1, 90: 0.55, 100: 0.1}),
    ],
)
def test_schedules_have_their_shapes(name, rates):
    schedule = schedule_of(schedule=name, warmup="20steps")
    assert {step: schedule.lr(step) for step in rates} == pytest.approx(rates)


@pytest.mark.parametrize("name", ["cosine", "linear", "constant", "wsd"])
@pytest.mark.parametrize("duration", ["1steps", "50steps"])
def test_without_warmup_the_first_step_has_the_whole_rate(name, duration):
    assert schedule_of(schedule=name, warmup="0", duration=duration).lr(1) == 1
