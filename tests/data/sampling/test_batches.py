import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from outlast.data.sampling.batches import Batch, micro_batches, split_step
from outlast.models.sample import Sample


def example_of(*lengths):
    return tuple(Sample(np.arange(length), np.arange(length) > 0) for length in lengths)


@settings(derandomize=True, deadline=None, max_examples=60)
@given(st.lists(st.lists(st.integers(2, 40), min_size=1, max_size=2), max_size=12), st.integers(1, 120), st.booleans())
def test_micro_batches_keep_every_example_in_order_and_within_the_limit(lengths, limit, pads):
    examples = [example_of(*pair) for pair in lengths]
    parts = micro_batches(examples, limit, pads=pads)
    assert [id(example) for part in parts for example in part] == list(map(id, examples))
    for part in parts:
        sizes = [len(sample.tokens) for example in part for sample in example]
        assert len(part) == 1 or (len(sizes) * max(sizes) if pads else sum(sizes)) <= limit


def test_micro_batches_are_even():
    parts = micro_batches([example_of(10) for _ in range(8)], 70, pads=False)
    assert [len(part) for part in parts] == [4, 4]


@pytest.mark.parametrize("ranks", [1, 2, 3, 20])
def test_a_step_is_dealt_out_whole_and_evenly(ranks):
    lengths = [31, 80, 12, 55, 55, 9, 73, 40]
    indices = [*range(8), 2, 2]
    step = Batch([example_of(lengths[index]) for index in indices], indices)
    by_rank = split_step(step, ranks, 100, pads=False)
    parts = [part for of_rank in by_rank for part in of_rank]
    assert sorted(index for part in parts for index in part.indices) == sorted(indices)
    assert [part.tokens for part in parts] == [sum(lengths[index] for index in part.indices) for part in parts]
    loads = [sum(part.tokens for part in of_rank) for of_rank in by_rank]
    assert max(loads) - min(loads) <= max(lengths)
