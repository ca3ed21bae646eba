"""On macOS a flush must ask for `F_FULLFSYNC`. Linux lacks that call, so here it has a stand-in."""

import errno
import fcntl
import os

import pytest

from outlast.system.files import sync_file, sync_path

F_FULLFSYNC = 51


def flushes_on_macos(monkeypatch, error_number=None):
    flushes = []

    def control(descriptor, command):
        assert command == F_FULLFSYNC
        if error_number:
            raise OSError(error_number, os.strerror(error_number))
        flushes.append("full")

    monkeypatch.setattr(fcntl, "F_FULLFSYNC", F_FULLFSYNC, raising=False)
    monkeypatch.setattr(fcntl, "fcntl", control)
    monkeypatch.setattr(os, "fsync", lambda descriptor: flushes.append("fsync"))
    return flushes


@pytest.mark.parametrize(("error_number", "flush"), [(None, "full"), (errno.ENOTSUP, "fsync")])
def test_files_and_folders_get_the_fullest_flush_that_their_file_system_has(error_number, flush, tmp_path, monkeypatch):
    flushes = flushes_on_macos(monkeypatch, error_number)
    with (tmp_path / "file").open("w") as file:
        sync_file(file)
    sync_path(tmp_path)
    assert flushes == [flush, flush]


def test_a_failing_disk_is_not_taken_for_a_missing_call(tmp_path, monkeypatch):
    flushes_on_macos(monkeypatch, errno.EIO)
    with pytest.raises(OSError, match="Input/output"):
        sync_path(tmp_path)
