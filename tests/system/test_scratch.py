import os
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from outlast.system import scratch

OWNER = """
import os, sys
from outlast.system import scratch
path = scratch.folder()
(path / "weights").write_text("x")
if sys.argv[1] == "short-lived child":
    if not os.fork():
        scratch.folder(), scratch.sweep(), sys.exit()
    os.wait()
if sys.argv[1] != "long-lived child" or not os.fork():
    print(path, flush=True)
sys.stdin.read()
"""


@pytest.fixture
def start(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    started = []

    def start(kind="alone"):
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        owner = subprocess.Popen(
            [sys.executable, "-c", OWNER, kind], env=os.environ | {"TMPDIR": str(tmp_path)}, **pipes
        )
        started.append(owner)
        return owner, Path(owner.stdout.readline().strip()) / "weights"

    yield start
    for owner in started:
        owner.stdin.close(), owner.stdout.close(), owner.wait()


@pytest.mark.parametrize("kind", ["alone", "short-lived child", "long-lived child"])
def test_a_folder_is_swept_only_once_its_process_is_dead(start, tmp_path, kind):
    owner, file = start(kind)
    scratch.sweep()
    assert file.exists()
    owner.send_signal(signal.SIGKILL)
    owner.wait()
    scratch.sweep()
    assert not list(tmp_path.iterdir())


def test_the_next_process_sweeps_and_leaves_nothing_of_its_own(start, tmp_path):
    (tmp_path / "outlast-notes").mkdir()
    killed, file = start()
    killed.kill()
    killed.wait()
    successor, _ = start()
    assert not file.exists()
    successor.stdin.close()
    successor.wait()
    assert list(tmp_path.iterdir()) == [tmp_path / "outlast-notes"]


WRITER = """
import sys
from pathlib import Path
from outlast.system import scratch
with scratch.folder_beside(Path(sys.argv[1])) as folder:
    (folder / "weights").write_text("x")
    print(folder / "weights", flush=True)
    sys.stdin.read()
"""


def test_a_folder_beside_a_target_goes_with_its_writer_and_never_before(tmp_path):
    (tmp_path / ".model.mine").mkdir()
    command = [sys.executable, "-c", WRITER, tmp_path / "model"]
    writers = [subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) for _ in range(3)]
    terminated, killed, live = (Path(writer.stdout.readline().strip()) for writer in writers)
    for writer, number in zip(writers, (signal.SIGTERM, signal.SIGKILL), strict=False):
        writer.send_signal(number)
        writer.wait()
    assert writers[0].returncode == 128 + signal.SIGTERM and not terminated.exists() and killed.exists()
    with scratch.folder_beside(tmp_path / "another"):
        assert not killed.exists() and live.exists()
    for writer in writers:
        writer.communicate()
    assert [path.name for path in tmp_path.iterdir()] == [".model.mine"]
    assert signal.getsignal(signal.SIGTERM) is signal.SIG_DFL
