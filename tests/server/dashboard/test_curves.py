import math

import numpy as np
import pytest

from outlast.runs import layout
from outlast.runs.journal.entries import AttemptStarted
from outlast.runs.journal.state import RunState
from outlast.server.dashboard.curves import Curves, Series, downsample
from outlast.storage.store import open_store
from outlast.storage.streams import StreamWriter

ALL = (0, math.inf, 100_000)


def points(series):
    return list(zip(series["steps"], series["values"], strict=True))


@pytest.mark.parametrize("length", [1001, 1999, 123_457, 1_000_000])
def test_downsampling_keeps_every_spike_at_its_own_step(length):
    steps, values = np.arange(1.0, length + 1), np.random.default_rng(length).normal(size=length)
    spikes = {int(step): 50.0 * (-1) ** index for index, step in enumerate(np.linspace(2, length - 1, 40))}
    values[np.array(list(spikes)) - 1] = list(spikes.values())
    kept = downsample(Series(steps, values), 0, math.inf, 500)
    assert len(kept["steps"]) <= 1002 and (kept["steps"][0], kept["steps"][-1]) == (1, length)
    assert set(spikes.items()) <= set(points(kept))
    assert all(values[step - 1] == value for step, value in points(kept))
    assert downsample(Series(steps, values), 100, 110, 500)["steps"] == list(range(99, 112))


def test_curves_have_the_current_value_of_each_step_with_or_without_their_cache(tmp_path):
    store, state = open_store(tmp_path), RunState()
    curves = Curves(store)
    for number, resumes, last in ((1, 0, 5000), (2, 4000, 4500), (3, 3000, 6000)):
        state.apply(AttemptStarted(number, 1, resumes), 0)
        writer = StreamWriter(store, layout.metrics(number), durable=False, columns=True)
        for part in (range(resumes + 1, last - 10), range(last - 10, last + 1)):
            for first in part[::500]:
                writer.write(
                    {"step": step, "loss": loss, "tokens": 4 * step, "time": 1e6 * number + step / 2, "text": "x" * 99}
                    | ({"rare": [math.nan, "text", step][step // 1000 % 3]} if step % 1000 == 0 else {})
                    for step in range(first, min(first + 500, part.stop))
                    for loss in (-1, number)
                )
            found = curves.downsampled(state.attempts, *ALL)["series"]
    assert list(found) == ["loss", "tokens", "rare", "tokens/s"]
    assert points(found["loss"]) == [(step, 1 if step <= 3000 else 3) for step in range(1, 6001)]
    assert points(found["rare"]) == [(2000, 2000), (5000, 5000)]
    assert set(found["tokens/s"]["values"]) == {8}, "a restart is not a slow step"

    cut, emptied, missing, *_ = sorted(tmp_path.glob("attempts/1/columns/*"))
    cut.write_bytes(cut.read_bytes()[:-8])
    emptied.write_bytes(b"")
    missing.unlink()
    assert Curves(store).downsampled(state.attempts, *ALL)["series"] == found
