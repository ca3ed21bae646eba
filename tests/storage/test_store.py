import errno
import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from outlast.errors import InputError, StorageError
from outlast.storage.hashed_files import check_file, put_bytes
from outlast.storage.local_store import LocalStore
from outlast.storage.store import Store, open_store
from outlast.storage.streams import SEGMENT_BYTES, StreamWriter, read_stream


@pytest.fixture(params=["disk", "s3"])
def store(request, tmp_path):
    return open_store(tmp_path / "a run" if request.param == "disk" else request.getfixturevalue(request.param), 30)


def test_files_are_read_listed_and_deleted_alike_on_every_store(store):
    store.write("a/1/file $(x) é.bin", b"0123456789")
    store.write("a/10/other", b"")
    assert store.read("a/1/file $(x) é.bin", 2, 3) == b"234"
    assert store.size("a/1/file $(x) é.bin") == 10
    assert (store.names(), store.names("a"), store.names("none")) == (["a"], ["1", "10"], [])
    assert store.names("a/1") == ["file $(x) é.bin"]
    store.delete("a/1")
    store.delete("a/1")
    assert store.names("a/1") == [] and store.read("a/10/other") == b""
    with pytest.raises(FileNotFoundError):
        store.read("a/1/file $(x) é.bin")


def test_a_file_of_many_parts_arrives_whole(store):
    data = os.urandom(20 << 20)
    store.write("big", memoryview(data))
    assert store.read("big") == data


def test_exactly_one_of_several_creators_wins(store):
    with ThreadPoolExecutor(3) as pool:
        won = list(pool.map(lambda n: store.create("entry", b"%d" % n), range(3)))
    assert won.count(True) == 1
    assert store.read("entry") == b"%d" % won.index(True)


@pytest.mark.parametrize("number", [errno.EPERM, errno.ENOTSUP, errno.ENOSYS])
@pytest.mark.parametrize("moment", ["iterdir", "lstat", "rename"])
def test_without_links_a_rival_that_comes_at_any_moment_leaves_one_winner(number, moment, tmp_path, monkeypatch):
    def refuse(*_):
        raise OSError(number, os.strerror(number))

    def after_a_rival(*arguments, **options):
        monkeypatch.setattr(Path, moment, real)
        assert open_store(tmp_path, 5).create("entry", b"rival")
        return real(*arguments, **options)

    real, store = getattr(Path, moment), open_store(tmp_path, 5)
    monkeypatch.setattr(os, "link", refuse)
    monkeypatch.setattr(Path, moment, after_a_rival)
    assert not store.create("entry", b"ours") and not store.fences_other_machines
    assert store.read("entry") == b"rival" and os.listdir(tmp_path) == ["entry"]  # noqa: PTH208


def test_a_create_whose_answer_was_lost_knows_its_own_write(tmp_path):
    class LosesAnswers(LocalStore):
        def create(self, path, data):
            super().create(path, data)
            raise TimeoutError("no answer")

    assert Store(str(tmp_path), LosesAnswers(tmp_path), 5).create("entry", b"mine")


def test_a_stream_is_read_once_across_segments(store):
    writer, cursor, read = StreamWriter(store, "rows", durable=False), {}, []
    rows = [{"n": n, "text": "x" * (SEGMENT_BYTES // 7)} for n in range(20)]
    for start in range(0, 20, 5):
        writer.write(rows[start : start + 5])
        read += read_stream(store, "rows", cursor)
    assert read == rows and len(store.names("rows")) == 3


def test_wrong_credentials_are_reported_without_the_secret(s3, monkeypatch):
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "not-the-right-one")
    with pytest.raises(StorageError, match="credentials") as raised:
        open_store(s3, patience_seconds=0.1).names()
    assert "not-the-right-one" not in str(raised.value)


@pytest.mark.parametrize(
    "url",
    [
        "s3://me:hunter22@bucket/run",
        "az://box/run?sig=hunter22",
        "s3://hunter22@account.dfs.core.windows.net/run",
        "abfss://hunter22@bucket/run",
        "abfss://box:hunter22@account.dfs.core.windows.net/run",
        "abfss://box@account.dfs.core.windows.net:hunter22@host/run",
        "abfss://box@account.dfs.core.windows.net/run?sig=hunter22",
    ],
)
def test_a_secret_in_a_url_is_refused_and_not_repeated(url):
    with pytest.raises(InputError) as raised:
        open_store(url)
    assert "hunter22" not in str(raised.value)


def test_a_store_that_would_end_with_its_process_is_refused():
    with pytest.raises(InputError, match="cannot hold a run"):
        open_store("memory:///run")


KILLED_WHILE_WRITING = """
import os, sys
from outlast.storage.hashed_files import scratch_folder
from outlast.storage.store import open_store

store = open_store(sys.argv[1])
store.write("try/kept/scratch-notes", b"whole")
with scratch_folder(store, "try") as folder:
    (folder / "file").write_bytes(b"copy")
    os.fsync = lambda _: os.kill(os.getpid(), 9)
    store.write("try/model/file", folder / "file")
"""


def test_what_a_killed_writer_left_is_removed(tmp_path):
    def files():
        return {path for path in tmp_path.rglob("*") if path.is_file()}

    assert subprocess.run([sys.executable, "-c", KILLED_WHILE_WRITING, tmp_path]).returncode == -signal.SIGKILL
    assert len(files()) == 3
    open_store(tmp_path).remove_partial_files("try")
    assert len(files()) == 2 and not any(path.name.endswith("partial") for path in files())


def test_a_live_write_outlasts_the_removal_of_its_partial_file(tmp_path, monkeypatch):
    store, removals = open_store(tmp_path, 30), iter([True, True])
    monkeypatch.setattr(os, "fsync", lambda _: next(removals, False) and store.remove_partial_files())
    store.write("file", b"whole")
    assert store.read("file") == b"whole" and store.errors == 2


@pytest.mark.parametrize("number", [errno.ENOSPC, errno.EDQUOT])
def test_a_full_disk_is_named_and_gets_its_room_back(tmp_path, monkeypatch, number):
    def fail(_):
        raise OSError(number, os.strerror(number))

    monkeypatch.setattr(os, "fsync", fail)
    with pytest.raises(StorageError, match="the disk is full"):
        open_store(tmp_path, 0).write("file", b"data")
    assert not list(tmp_path.iterdir())


@pytest.mark.skipif(sys.platform != "linux", reason="needs /dev/full")
def test_a_full_disk_under_a_local_copy_is_named_and_is_not_damage(tmp_path):
    store = open_store(tmp_path)
    (tmp_path / "copy").symlink_to("/dev/full")
    with pytest.raises(StorageError, match="copy: the disk is full"):
        check_file(store, "file", put_bytes(store, "file", b"data"), copy_to=tmp_path / "copy")
