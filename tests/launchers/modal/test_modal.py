"""The real client and container entry point, against a stand-in for the server."""

import json
import os
import signal
from contextlib import closing
from pathlib import Path

import pytest
from grpclib.const import Status
from modal_proto import api_pb2 as api
from support.hub import TOKEN
from support.modal_server import ModalServer
from support.runs import OUTLAST, outlast, status_when, wait_for
from support.s3 import KEYS
from support.service import Server, small_job
from support.travelling import SECRET, bits, travelling_job

import outlast as package
from outlast.job.loader import read_job
from outlast.launchers.modal.scheduler import ModalScheduler
from outlast.launchers.scheduler.interface import SchedulerError
from outlast.runs.views.reader import open_reader
from outlast.storage.store import open_store

pytestmark = pytest.mark.slow


@pytest.fixture
def modal(tmp_path, monkeypatch, s3):
    # Modal keeps one client for a process, which an earlier test may have connected to its own server.
    monkeypatch.setattr("modal.client._Client._client_from_env", None)
    (folder := tmp_path / "modal").mkdir()
    image = {name: os.environ[name] for name in ("PATH", "PYTHONPATH", "OUTLAST_TEST_CONSTANTS", "OUTLAST_CACHE")}
    with closing(ModalServer(folder, image | {"HOME": str(folder)})) as server:
        for name, value in (server.environment | {"PASSPHRASE": SECRET}).items():
            monkeypatch.setenv(name, value)
        yield server


def stepping(url, after=0):
    def has_stepped(status):
        assert status["state"] != "failed", status["message"]
        return any(
            each["outcome"] == "running" and (each["step"] or 0) > each["resumes"]
            for each in status["attempts"][after:]
        )

    return len(status_when(url, has_stepped)["attempts"])


def bits_of(url):
    return bits(outlast("metrics", url, "--json").stdout, open_reader(url).status())


@pytest.mark.long
def test_a_job_outlasts_its_command_a_preemption_and_the_time_limit(modal, s3, tmp_path, start_process, monkeypatch):
    constants = json.loads(os.environ["OUTLAST_TEST_CONSTANTS"])
    constants["outlast.launchers.modal.function"] = {"CALL_SECONDS": 100, "_SAVE_SECONDS": 60}
    monkeypatch.setenv("OUTLAST_TEST_CONSTANTS", json.dumps(constants))
    modal.image["OUTLAST_TEST_CONSTANTS"] = json.dumps(constants)
    job, url = travelling_job(tmp_path / "work", launcher="modal", memory="2Gi"), f"{s3}/run"
    run = [*OUTLAST, "run", job, "--dir", url, f"compute.env.GATE={s3}/gate"]
    command = start_process(run, {})
    attempt = stepping(url)
    command.kill()
    [call], [app] = modal.calls, modal.apps
    assert app.app_state == api.APP_STATE_DETACHED and call.function[2].resources.memory_mb == 2048
    sources = Path(package.__file__).parent
    assert (
        {file.name for file in sources.rglob("*.c")}
        == {file.name for file in (modal.folder / "root/outlast").rglob("*.c")}
        != set()
    )
    assert any("transformers==" in line for line in modal.images)

    call.container.send_signal(signal.SIGINT)
    wait_for(lambda: open_reader(url).status()["saved_step"])
    (tmp_path / "work").rename(tmp_path / "away")  # so that the next container must take its files from the bucket
    stepping(url, after=attempt)
    (tmp_path / "away").rename(tmp_path / "work")
    command = start_process(run, {})
    wait_for(lambda: len(call.endings) == 2)
    open_store(f"{s3}/gate").write("open", b"")
    assert command.wait() == 0 and "Following Modal app" in command.output.read_text(), command.output.read_text()
    wait_for(lambda: call.output)
    assert call.endings[:2] == ["preempted", "raised"] and call.endings[-1] == "returned" and modal.calls == [call]
    assert not any(each["lost_steps"] for each in open_reader(url).status()["attempts"])

    logs = "\n".join(line["text"] for line in open_reader(url).logs())
    assert "with $(PASSPHRASE) $$ and ***" in logs
    for secret in (SECRET, KEYS["AWS_SECRET_ACCESS_KEY"]):
        assert secret not in logs + (modal.folder / "containers.log").read_text() + str(
            [call.function, call.input, modal.images]
        )
        assert any(secret in each.values() for each in modal.secrets.values())
    assert outlast("run", job, "--dir", tmp_path / "local", "compute.launcher=local").returncode == 0
    assert bits_of(url) == bits_of(tmp_path / "local")


def test_a_stop_ends_the_call_and_a_container_without_the_bucket_says_so(modal, s3, tmp_path, start_process):
    job, url = travelling_job(tmp_path / "work", launcher="modal", ranks=1, image="lab/outlast"), f"{s3}/run"
    refused = outlast("run", job, cwd=tmp_path)
    assert refused.returncode == 2 and "a Modal app cannot see it" in refused.stderr and not modal.apps
    run = [*OUTLAST, "run", job, "--dir", url, f"compute.env.GATE={s3}/gate"]
    blind = start_process([*run, "compute.secrets=[PASSPHRASE]"], {})
    assert blind.wait() == 2 and "credentials in compute.secrets" in blind.output.read_text(), blind.output.read_text()

    unknown = start_process([*run, "compute.image_secret=absent"], {})
    assert unknown.wait() == 2 and "no Secret named absent" in unknown.output.read_text() and len(modal.apps) == 1

    modal.named_secrets["registry"] = "st-registry"
    (tmp_path / "token").write_text(TOKEN)  # as `hf auth login` leaves it
    command = start_process([*run, "compute.image_secret=registry"], {"HF_TOKEN_PATH": str(tmp_path / "token")})
    wait_for(lambda: len(modal.calls) == 2)
    stepping(url)
    assert "st-registry" in modal.registry_secrets and any(TOKEN in each.values() for each in modal.secrets.values())

    # Modal's own trouble is not the call's end.
    scheduler = ModalScheduler(read_job(job), open_store(url))
    [app] = scheduler.live_jobs("")
    for modal.refusal in (Status.INTERNAL, Status.RESOURCE_EXHAUSTED, Status.PERMISSION_DENIED, Status.ABORTED):
        with pytest.raises(SchedulerError, match="Modal does not answer"):
            scheduler.describe(app.id)
    modal.refusal = None
    assert command.poll() is None
    command.send_signal(signal.SIGINT)
    assert command.wait() == 75
    assert wait_for(lambda: modal.calls[1].output) and [call.endings for call in modal.calls] == [["returned"]] * 2
    assert open_reader(url).status()["saved_step"] > 0 and "FROM lab/outlast" in modal.images
    store = open_store(url)
    assert any("token: ***" in line["text"] for line in open_reader(url).logs())
    assert not [path for path in store.files() if TOKEN.encode() in store.read(path)]


def test_a_teams_server_trains_a_model_on_modal_with_its_runs_in_a_bucket(modal, s3, tmp_path):
    settings = ["compute.launcher=modal", f"compute.secrets=[{', '.join(name for name in KEYS if 'KEY' in name)}]"]
    with closing(Server(tmp_path / "lab", None, "--slots", 1, "--runs", s3, *settings)) as server:
        ada = server.user("ada")
        status = (run := ada.submit(small_job(tmp_path))).wait()
        assert (status["state"], status["path"]) == ("completed", f"{s3}/{run.id}"), status["message"]
        assert status["charged_seconds"] > 0 and len(modal.calls) == 1
        assert not any("MODAL_TOKEN_SECRET" in each for each in modal.secrets.values())
        run.download("model", tmp_path / "model")
        assert (tmp_path / "model/model.safetensors").stat().st_size
        assert outlast("rm", run.id, "--yes", env=server.environment("ada")).returncode == 0
        assert run.state == "removed" and not open_store(status["path"]).total_size()
