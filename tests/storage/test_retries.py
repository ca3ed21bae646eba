"""How a store behaves through an outage, on a clock that only sleeping moves."""

import errno
import subprocess
import sys
import time

import pytest

from outlast.errors import RefusedError, StorageError
from outlast.storage.local_store import LocalStore
from outlast.storage.store import Store


@pytest.fixture
def pauses(monkeypatch):
    slept = []
    monkeypatch.setattr(time, "sleep", slept.append)
    monkeypatch.setattr(time, "monotonic", lambda: 1000 + sum(slept))
    return slept


def failing_store(folder, errors, patience_seconds):
    """A store whose reads raise `errors` one by one, and then succeed."""

    class Failing(LocalStore):
        def read(self, *_):
            if errors:
                raise errors.pop(0)
            return b"data"

    return Store(str(folder), Failing(folder), patience_seconds)


def test_an_outage_is_sat_through_with_growing_pauses_and_one_warning(tmp_path, pauses, caplog):
    store = failing_store(tmp_path, [OSError(errno.EIO, "down")] * 8, 900)
    assert store.read("file") == b"data"
    assert pauses == [0.05, 0.1, 0.2, 0.4, 0.8, 1.6, 2, 2] and store.errors == 8
    assert caplog.messages == [f"{tmp_path}/file: down. Trying again for up to 900 s."]


@pytest.mark.parametrize(
    ("number", "raised", "waited"),
    [(errno.EIO, StorageError, 11.15), (errno.EACCES, RefusedError, 3.15), (errno.EROFS, RefusedError, 0)],
)
def test_patience_depends_on_the_error(tmp_path, pauses, number, raised, waited):
    with pytest.raises(StorageError, match="file: no") as error:
        failing_store(tmp_path, [OSError(number, "no")] * 100, 10).read("file")
    assert error.type is raised and sum(pauses) == pytest.approx(waited)


def test_a_file_found_missing_after_an_outage_is_not_waited_for(tmp_path, pauses):
    store = failing_store(tmp_path, [OSError(errno.EIO, "down"), FileNotFoundError()], 900)
    with pytest.raises(FileNotFoundError):
        store.read("file")
    assert pauses == [0.05] and store.errors == 1


def test_a_reader_does_not_import_the_retry_library_and_a_writer_does_so_before_it_needs_it(tmp_path):
    script = """
import sys
from outlast.storage.store import open_store, open_to_read
assert not open_to_read(sys.argv[1]).exists("file") and "tenacity" not in sys.modules
open_store(sys.argv[1], 900)
assert "tenacity" in sys.modules
"""
    subprocess.run([sys.executable, "-c", script, tmp_path], check=True)
