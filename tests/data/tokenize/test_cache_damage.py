"""Whatever is read more than once is checked as it is read."""

import gzip
import io
import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from datetime import datetime
from pathlib import Path

import numpy as np
import pyarrow.parquet
import pytest
from support.jobs import data_of, spec_of
from support.killing import assert_same_bits, resumed_from
from support.models import tiny_model
from support.training import plan_of, small_job, write_rows

from outlast.data.sampling.training_data import load_data
from outlast.data.tokenize import token_cache
from outlast.errors import InputError, OutlastError
from outlast.models.chat.tokenizer import load_tokenizer
from outlast.storage import cache
from outlast.storage.cache import file_content, repairs
from outlast.storage.store import open_store

ROWS = [{"prompt": f"q{n}", "completion": "answer"} for n in range(20)]
TOKENS = np.arange(700_000, dtype=np.uint16) % 251


def flip(path):
    """One bit, in place and with the time put back."""
    before = path.stat()
    with path.open("r+b") as file:
        file.seek(before.st_size // 2)
        byte = file.read(1)[0]
        file.seek(-1, os.SEEK_CUR)
        file.write(bytes([byte ^ 1]))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


DAMAGE = {
    "cut": lambda path: os.truncate(path, path.stat().st_size // 2),
    "zeroed": lambda path: path.write_bytes(bytes(path.stat().st_size)),
    "flipped": flip,
    "missing": Path.unlink,
}
each_damage = pytest.mark.parametrize("damage", DAMAGE.values(), ids=DAMAGE)


@pytest.fixture
def root(tmp_path, monkeypatch):
    """An empty cache, in which a file is known by its times as soon as it is written."""
    monkeypatch.setenv("OUTLAST_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(cache, "SETTLED_SECONDS", 0)
    repairs.take()
    yield tmp_path / "cache"
    repairs.take()


@pytest.fixture
def silent(monkeypatch):
    """Damage leaves no trace in a file's times, as when a disk decays."""
    monkeypatch.setattr(cache, "stamp_of", lambda path: [path.stat().st_size, 0, 0])


def npy(tokens):
    np.save(content := io.BytesIO(), tokens)
    return content.getvalue()


def all_tokens(data):
    return np.concatenate([example[0].tokens for example in data.train])


@each_damage
def test_damage_to_any_file_of_the_cache_is_repaired_and_told(damage, root, write, load, shown):
    chat = {"messages": [{"role": role, "content": "two questions"} for role in ("user", "assistant") * 2]}
    path = write([*ROWS, {"prompt": "bad"}, chat])  # so that no file of the cache is empty
    expected = load(path, on_bad_row="skip")
    texts = shown(expected.train)
    files = [file for file in root.rglob("*") if file.is_file() and file.suffix != ".lock"]
    assert {file.name for file in files} >= {"tokens", "learned", "records", "summary.json", "hashes.json", "value"}
    for file in files:
        damage(file)
        data = load(path, on_bad_row="skip")
        assert (shown(data.train), data.content, data.warnings) == (texts, expected.content, expected.warnings)
        (note,) = repairs.take()
        assert str(file) in note


@each_damage
@pytest.mark.parametrize("kind", ["tokens/*/tokens", "shards/*/shard.npy", "blocks/*"])
def test_a_large_entry_is_checked_by_blocks_while_it_is_in_use(kind, damage, root, silent, write, load, monkeypatch):
    path = write(gzip.compress(npy(TOKENS), 1), "a.npy.gz") if "shard" in kind else write("text " * 140_000, "a.txt")
    expected = all_tokens(load(path))
    hashed, hash_file = [], cache.hash_file
    monkeypatch.setattr(cache, "hash_file", lambda path: hashed.append(path.stat().st_size) or hash_file(path))
    data = load(path)
    assert max(hashed) < cache.SMALL_BYTES
    damage(*root.glob(kind))
    assert np.array_equal(all_tokens(data), expected) and len(repairs.take()) == 1
    assert np.array_equal(all_tokens(load(path)), expected) and not repairs.take()


def test_ranks_that_find_the_same_damage_rebuild_once(root, write, load, shown, monkeypatch):
    path = write(ROWS)
    ranks = [load(path) for _ in range(4)]
    expected, builds, build = shown(ranks[0].train), [], token_cache._write
    monkeypatch.setattr(token_cache, "_write", lambda *arguments: builds.append(build(*arguments)))
    flip(*root.glob("tokens/*/tokens"))
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(lambda data: shown(data.train), ranks)) == [expected] * 4
    assert len(builds) == 1


def test_a_run_hears_of_a_repair_that_its_eval_made(root, write, load, shown):
    path = write(ROWS)
    ranks = load(path)
    ranks.check_cache()
    assert shown(ranks.train) and not repairs.take()
    next(root.glob("tokens/*/tokens")).unlink()
    load(path), repairs.take()
    ranks.check_cache()
    assert len(repairs.take()) == 1


def test_a_cache_is_not_rebuilt_from_a_file_that_has_changed(root, write, load, shown):
    path = write(ROWS)
    data = load(path)
    flip(Path(path))
    assert len(shown(data.train)) == 20
    flip(*root.glob("tokens/*/tokens"))
    with pytest.raises(InputError, match=f"{path} has changed"):
        shown(data.train)


def test_a_rebuild_that_gives_other_tokens_is_an_error(root, write, load, shown):
    template = write("{% for m in messages %}{{ range(99999) | random }}{{ m.content }}{% endfor %}", "random.jinja")
    data = load(write(ROWS), chat_template=template, on_bad_row="skip")
    flip(*root.glob("tokens/*/tokens"))
    with pytest.raises(OutlastError, match="tokens was damaged, and making it again gives other content"):
        shown(data.train)


def test_a_template_that_prints_the_time_keeps_it_in_any_cache(root, write, make_job, shown):
    template = write("{{ strftime_now('%Y %f') }}{% for m in messages %}{{ m.content }}{% endfor %}", "date.jinja")
    job = make_job(write(ROWS), chat_template=template)
    first = load_data(data_of(job), tokenizer := load_tokenizer(spec_of(job)))
    expected, date = shown(first.train), first.sources[0].prepared.date
    assert expected[0].startswith(datetime.fromisoformat(date).strftime("%Y %f"))
    shutil.rmtree(root / "tokens")
    assert shown(load_data(data_of(job), tokenizer).train) == expected
    shutil.rmtree(root)
    assert shown(load_data(data_of(job), tokenizer, [date]).train) == expected


@pytest.mark.parametrize("name", ["a.txt", "a.txt.zst", "a.parquet"])
def test_a_file_that_changes_while_it_is_tokenized_leaves_no_entry(name, root, write, load, monkeypatch):
    path, text = Path(write("", name)), np.random.default_rng(0).bytes(1_500_000).hex()
    if "parquet" in name:
        pyarrow.parquet.write_table(pyarrow.table({"text": [text]}), path)
    else:
        path.write_bytes(pyarrow.compress(text.encode(), "zstd", asbytes=True) if "zst" in name else text.encode())
    build = token_cache._write
    monkeypatch.setattr(token_cache, "_write", lambda *arguments: (flip(path), build(*arguments), flip(path)))
    with pytest.raises(InputError, match=f"{path} has changed"):
        load(str(path))
    assert not list(root.glob("tokens/*/tokens"))


@pytest.mark.parametrize("size", [20_000, 700_000])
@pytest.mark.parametrize("damage", [*DAMAGE.values(), "replaced"], ids=[*DAMAGE, "replaced"])
def test_a_shard_that_changes_while_it_is_in_use_is_named(damage, size, root, silent, write, load):
    path = write(npy(TOKENS[:size]), "a.npy")
    data = load(path)
    assert np.array_equal(data.train[1][0].tokens, TOKENS[4096:8192])
    Path(write(npy(TOKENS[:size][::-1]), "b.npy")).replace(path) if damage == "replaced" else damage(Path(path))
    with pytest.raises(InputError, match=f"{path} has changed or gone"):
        all_tokens(data)
    if damage is flip:
        assert load(path, model={"architecture": {"model_type": "qwen3", "vocab_size": 999}}).content != data.content


def test_a_large_file_is_hashed_once_and_again_when_it_or_its_stored_hash_changes(root, write, monkeypatch):
    path, hashed, hash_file = Path(write("a" * (2 << 20), "a.txt")), [], cache.hash_file
    monkeypatch.setattr(cache, "hash_file", lambda file: hashed.append(file) or hash_file(file))
    first = file_content(path)
    assert (file_content(path), hashed.count(path)) == (first, 1)
    flip(*root.glob("hashes/*/value"))
    assert (file_content(path), hashed.count(path)) == (first, 2)
    flip(path)
    assert file_content(path) != first


def test_a_damaged_copy_of_an_object_is_fetched_again(root, s3, load, shown):
    open_store(s3).write("a.txt", b"some text")
    expected = load(f"{s3}/a.txt")
    flip(*root.glob("downloads/*/data.txt"))
    assert load(f"{s3}/a.txt").content == expected.content and "data.txt had changed" in repairs.take()[0]
    for pattern in ("downloads/*/data.txt", "tokens/*/tokens"):
        flip(*root.glob(pattern))
    open_store(s3).write("a.txt", b"more text")
    with pytest.raises(InputError, match=f"{s3}/a.txt: it has changed"):
        shown(expected.train)


def meddle(checkpoint, params):
    """An eval that damages files while the ranks wait for it."""
    for path in params["paths"] if checkpoint.step == 2 else ():
        DAMAGE["zeroed"](Path(path))
    return {"ran": 1}


def meddling(*paths):
    spec = {"type": "python", "function": f"{__file__}:meddle", "every": "2steps", "baseline": False}
    return [f"evals.meddle={spec | {'params': {'paths': list(map(str, paths))}}}", "compute.eval_backlog=1"]


def test_a_run_whose_cache_is_damaged_says_so_and_ends_as_an_undisturbed_one(run_job, tmp_path):
    rows = write_rows(tmp_path / "rows.jsonl", 30, seed=404)
    train = {"duration": "6steps", "batch_size": 2}
    job = small_job(tiny_model(tmp_path / "model"), rows, train=train, compute={"ranks": 2})
    calm = run_job(job, dir=tmp_path / "calm")
    tokens = plan_of(job).data.sources[0].prepared.folder / "tokens"
    DAMAGE["cut"](tokens.with_name("learned"))
    run = run_job(job, *meddling(tokens))
    assert_same_bits(run, calm)
    before, during = run.status()["warnings"]
    assert "learned had" in before and str(tokens) in during and resumed_from(run) == [0]


def test_a_run_whose_shard_changes_fails_and_names_it(run_job, tmp_path, write):
    shard = write(npy(TOKENS[:2000]), "a.npy")
    job = small_job(tiny_model(tmp_path / "model"), shard, data={"seq_len": 16}, train={"duration": "8steps"})
    status = run_job(job, *meddling(shard)).status()
    assert status["state"] == "failed" and f"{shard} has changed" in status["message"]
