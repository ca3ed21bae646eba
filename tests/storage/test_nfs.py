"""The store on a simulated NFS client. See `lookupcache`, `acdirmax` and `cto` in nfs(5)."""

import errno
import io
import os
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest

from outlast.errors import DamagedError
from outlast.storage import store as store_module
from outlast.storage.hashed_files import check_file, put_bytes, read_checked
from outlast.storage.store import open_store

REMEMBERS_SECONDS = 60


class Client:
    """It remembers absent names under `mount` for a minute, or with `close_to_open` until their folder is opened."""

    def __init__(self, mount, monkeypatch):
        self.mount, self.close_to_open, self.now, self.absent = mount, True, 0.0, {}
        for module, name in [(io, "open"), (os, "open"), (os, "listdir"), (os, "stat"), (os, "lstat")]:
            monkeypatch.setattr(module, name, self._caching(getattr(module, name), opens="stat" not in name))
        mounts = [("/", "ext4"), (mount, "autofs"), (mount, "nfs4")]
        table = [SimpleNamespace(mountpoint=str(at), fstype=kind, opts="rw,vers=4.2") for at, kind in mounts]
        monkeypatch.setattr(psutil, "disk_partitions", lambda all: table)
        monkeypatch.setattr(store_module, "time", SimpleNamespace(monotonic=lambda: self.now, sleep=self._sleep))

    def remember_absent(self, *paths):
        """As if it had looked just before another machine made them."""
        self.absent |= {self.mount / path: self.now + REMEMBERS_SECONDS for path in paths}

    def _sleep(self, seconds):
        self.now += seconds

    def _caching(self, call, opens):
        def cached(path, *arguments, **options):
            if isinstance(path, Path):
                if any(self.absent.get(part, 0) > self.now for part in (path, *path.parents)):
                    raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT))
                if opens and self.close_to_open:
                    self.absent = {name: until for name, until in self.absent.items() if name.parent != path}
            return call(path, *arguments, **options)

        return cached


@pytest.fixture
def client(tmp_path, monkeypatch):
    return Client(tmp_path, monkeypatch)


@pytest.fixture
def store(client):
    return open_store(client.mount / "runs/first", 5)


@pytest.mark.parametrize("absent", [["runs/first/a/file"], ["runs/first/a"], ["runs", "runs/first", "runs/first/a"]])
def test_a_remembered_absence_is_checked_at_once(client, store, absent):
    store.write("a/file", b"theirs")
    answers = [
        (lambda: store.read("a/file"), b"theirs"),
        (lambda: store.size("a/file"), 6),
        (lambda: store.names("a"), ["file"]),
        (lambda: store.delete("a/file") or (client.absent.clear(), store.names("a"))[1], []),
    ]
    for ask, expected in answers:
        client.remember_absent(*absent)
        assert ask() == expected
    assert (client.now, store.errors) == (0, 0)


def test_the_loser_of_a_create_reads_the_winners_file(client, store):
    store.write("entry", b"theirs")
    client.remember_absent("runs/first/entry")
    assert not store.create("entry", b"ours")


def test_where_only_time_helps_a_late_file_is_not_damage(client, store):
    client.close_to_open, stored = False, put_bytes(store, "file", b"theirs")
    client.remember_absent("runs/first/file")
    assert read_checked(store, "file", stored["hash"]) == b"theirs"
    client.remember_absent("runs/first")
    check_file(store, "file", stored)
    assert client.now == 2 * REMEMBERS_SECONDS


def test_many_missing_files_are_waited_for_once_and_on_a_local_disk_not_at_all(client, store):
    for where, seconds in [(open_store(client.mount.with_name("local")), 0), (store, REMEMBERS_SECONDS + 1)]:
        for name in "abc":
            with pytest.raises(DamagedError, match="is missing"):
                read_checked(where, name, "hash")
        assert client.now == seconds


def test_a_file_that_is_replaced_during_a_read_is_read_again(tmp_path, monkeypatch):
    def stale_once(*arguments):
        monkeypatch.undo()
        raise OSError(errno.ESTALE, os.strerror(errno.ESTALE))

    store = open_store(tmp_path, 0)
    store.write("progress", b"new")
    monkeypatch.setattr(io, "open", stale_once)
    assert store.read("progress") == b"new"


def test_a_request_that_the_server_got_twice_has_its_effect(tmp_path, monkeypatch):
    def first_is_sent_twice(name):
        def twice(*arguments):
            monkeypatch.undo()
            getattr(os, name)(*arguments)
            getattr(os, name)(*arguments)

        monkeypatch.setattr(os, name, twice)

    store = open_store(tmp_path, 30)
    first_is_sent_twice("link")
    assert store.create("entry", b"ours")
    first_is_sent_twice("link")
    store.write("linked", tmp_path / "entry")
    first_is_sent_twice("replace")
    store.write("renamed", b"ours")
    assert {path.name: path.read_bytes() for path in tmp_path.iterdir()} == dict.fromkeys(
        ["entry", "linked", "renamed"], b"ours"
    )


def test_a_deleted_file_that_is_still_open_is_not_listed_and_holds_no_delete_up(tmp_path, monkeypatch):
    def unlink(path, unlink=os.unlink, **options):
        if Path(path).name.startswith(".nfs"):
            raise OSError(errno.EBUSY, os.strerror(errno.EBUSY))
        unlink(path, **options)

    store = open_store(tmp_path, 0)
    for name in ("000001.jsonl", ".nfs000000000a2c4e1f00000003", "weights"):
        store.write(f"folder/{name}", b"data")
    assert store.names("folder") == ["000001.jsonl", "weights"]
    monkeypatch.setattr(os, "unlink", unlink)
    store.delete("folder")
    assert [path.name for path in (tmp_path / "folder").iterdir()] == [".nfs000000000a2c4e1f00000003"]
