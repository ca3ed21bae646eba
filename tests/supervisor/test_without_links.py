"""The tests of kills and of takeover again, on a real file system that has no links."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from support import toy
from support.models import tiny_model
from support.mounts import exfat
from support.runs import outlast
from support.training import small_job, write_rows

from outlast import InputError
from outlast.job.loader import read_job
from outlast.launchers.interface import RunRequest
from outlast.runs.maintenance.verify import verify
from outlast.storage.store import open_store
from outlast.supervisor import claim
from outlast.system.signals import Signals

HERE = Path(__file__).parent
pytestmark = pytest.mark.cluster


@pytest.fixture(scope="module")
def mount(tmp_path_factory):
    with exfat(tmp_path_factory.mktemp("disk")) as root:
        (root / "file").touch()
        for link in (os.link, os.symlink):
            with pytest.raises(OSError):
                link(root / "file", root / "link")
        yield root


def test_a_killed_run_continues_bit_for_bit(mount, run_job, mischief, assert_undisturbed):
    mischief({"do": "SIGKILL", "step": 8, "settled": True})
    assert_undisturbed(run_job(toy.job(), dir=mount / "killed"))


@pytest.mark.long
@pytest.mark.timeout(1800)
def test_kills_and_takeovers_hold(mount, tmp_path):
    chosen = "test_takeover or test_failures or test_stops or a_kill_after_each or (several_creators and disk)"
    folders = [HERE, HERE.parent / "storage/test_store.py"]
    command = [sys.executable, "-m", "pytest", "-q", f"--basetemp={tmp_path / 'b'}", "-m", "not (long or cluster)"]
    environment = os.environ | {"OUTLAST_TEST_MOUNT": str(mount)}
    done = subprocess.run([*command, "-k", chosen, *folders], env=environment, capture_output=True, text=True)
    assert done.returncode == 0 and list(mount.glob("*/run/journal")), done.stdout
    print(done.stdout)


def test_a_model_is_exported_used_and_removed(mount, run_job, tmp_path):
    rows = [json.loads(line) for line in Path(write_rows(tmp_path / "rows.jsonl", 8)).read_text().splitlines()]
    job = small_job(tiny_model(tmp_path / "base"), "", train={"duration": "2steps", "lr": 0.01}, exports={"m": {}})
    job["data"]["train"] = rows
    run = run_job(job, dir=mount / "model")
    assert run.state == "completed" and verify(run.store) == []
    assert (mount / "model/exports/m/model.safetensors").stat().st_size
    run.download("m", mount / "downloaded")
    assert outlast("gc", run.path, "--yes").returncode == 0
    assert not list(mount.glob("model/attempts/*/checkpoints/*")) and verify(run.store) == []
    assert outlast("rm", run.path, "--yes").returncode == 0 and not (mount / "model").exists()


@pytest.mark.long
def test_several_machines_and_a_server_are_refused(mount, spawner):
    store = open_store(mount / "shared")
    request = RunRequest(read_job(toy.job(compute={"launcher": "slurm"})), store, spawner, Signals())
    with pytest.raises(InputError, match="cannot keep the supervisors of several machines apart"):
        claim.next_claim(request, claim.open_journal(store))
    refused = outlast("serve", "--dir", mount / "lab", "--port", 0, timeout=120)
    assert refused.returncode == 2 and "has no hard links" in refused.stderr
