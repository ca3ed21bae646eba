"""Checkpoints of so many ranks that each one's part has a file of its own."""

import shutil

import pytest
from support import many_ranks
from support.committing import commit

from outlast.errors import DamagedError
from outlast.runs import manifest
from outlast.storage.store import open_store

RANKS = 24
SHAPES = {"model": {f"w{n}": (96, 3) for n in range(30)} | {"odd": (53, 2), "short": (8,), "none": (0, 2)}}


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    store = open_store(tmp_path_factory.mktemp("many-ranks"))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(manifest, "_INLINE_BYTES", 0)
        many_ranks.save(store, RANKS, SHAPES)
    return store.url, commit(store, RANKS)


@pytest.fixture
def saved(original, tmp_path):
    """A copy of that checkpoint in `tmp_path`: its store, and its commit."""
    folder, committed = original
    return open_store(shutil.copytree(folder, tmp_path / "run")), committed


@pytest.mark.parametrize("ranks", [1, 7, 24, 50])
def test_any_number_of_ranks_finds_its_rows_and_reads_only_its_share(saved, ranks, tmp_path):
    everything = sum(file.stat().st_size for file in tmp_path.rglob("part-*"))
    most = max(many_ranks.load(*saved, SHAPES, rank, ranks) for rank in range(ranks))
    assert most > everything if ranks == 1 else most < everything * (0.5 if ranks >= RANKS else 0.9)


@pytest.mark.parametrize("harm", ["flipped", "missing"])
def test_a_damaged_part_is_named(saved, harm, tmp_path):
    (file,) = tmp_path.rglob("part-5.json")
    file.write_bytes(file.read_bytes().replace(b'"w3"', b'"w4"')) if harm == "flipped" else file.unlink()
    with pytest.raises(DamagedError, match=r"part-5\.json"):
        many_ranks.load(*saved, SHAPES, 0, 1)
    assert bool(manifest.missing_file(*saved)) == (harm == "missing")
