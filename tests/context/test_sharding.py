"""Every kind of dataset that `Context.shard` takes, with the ranks played by one process."""

from itertools import islice

import datasets
import pytest

from outlast.context.sharding import Sharder

ROWS = [{"n": n} for n in range(12)]
KINDS = {
    "sequence": lambda: ROWS,
    "iterable": lambda: iter(ROWS),
    "hf": lambda: datasets.Dataset.from_list(ROWS),
    "hf_stream": lambda: datasets.Dataset.from_list(ROWS).to_iterable_dataset(),
}


def steps(sharders, make, shuffle):
    """For each step of two epochs, the item of each rank."""
    for _ in range(2):
        shards = [sharder.shard(make(), "data", None, shuffle, drop_last=False) for sharder in sharders]
        yield from zip(*shards, strict=True)


@pytest.mark.parametrize("ranks_after", [1, 3])
@pytest.mark.parametrize(("kind", "shuffle"), [*((kind, False) for kind in KINDS), ("sequence", True), ("hf", True)])
def test_each_item_comes_once_an_epoch_across_a_change_of_ranks(kind, shuffle, ranks_after):
    before = [Sharder(rank, 2, seed=0, saved={}) for rank in range(2)]
    taken = list(islice(steps(before, KINDS[kind], shuffle), 9))
    after = [Sharder(rank, ranks_after, seed=0, saved=before[0].positions) for rank in range(ranks_after)]
    taken += steps(after, KINDS[kind], shuffle)
    numbers = [item["n"] for items in taken for item in items]
    assert sorted(numbers[:12]) == sorted(numbers[12:]) == list(range(12))
    assert (numbers[:12] != numbers[12:]) == shuffle
