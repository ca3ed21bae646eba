import base64
import hashlib
import hmac
import os
import subprocess
from contextlib import closing
from pathlib import Path
from urllib.parse import urlencode

import httpx
import pytest
from support import toy
from support.object_server import ObjectServer
from support.runs import wait_for
from support.s3 import KEYS

from outlast import InputError
from outlast.runs.maintenance.verify import verify
from outlast.storage.store import open_store
from outlast.system.ports import free_ports

AZURITE = Path(__file__).parents[2] / ".tools/azurite/node_modules/.bin/azurite-blob"


@pytest.fixture
def azure(tmp_path, monkeypatch):
    if not AZURITE.exists():
        (pytest.fail if os.environ.get("CI") else pytest.skip)("Azurite is not installed: see `make tools`")
    (port,), key = free_ports(1), base64.b64encode(os.urandom(32))
    command = [AZURITE, "--blobHost", "127.0.0.1", "--blobPort", str(port), "--inMemoryPersistence", "--silent"]
    environment = os.environ | {"AZURITE_ACCOUNTS": f"tests:{key.decode()}"}
    server = subprocess.Popen([*command, "--disableTelemetry", "--skipApiVersionCheck"], env=environment, cwd=tmp_path)
    endpoint = f"http://127.0.0.1:{port}/tests"
    grant = {"sp": "cw", "ss": "b", "srt": "c", "se": "2099-01-01T00:00:00Z", "sv": "2019-12-12"}
    signed = "tests\n{sp}\n{ss}\n{srt}\n\n{se}\n\n\n{sv}\n".format(**grant).encode()
    grant["sig"] = base64.b64encode(hmac.digest(base64.b64decode(key), signed, hashlib.sha256)).decode()

    def make_container():
        try:
            return httpx.put(f"{endpoint}/runs?restype=container&{urlencode(grant)}").raise_for_status()
        except httpx.TransportError:
            return None

    try:
        wait_for(make_container)
        monkeypatch.setenv("AZURE_STORAGE_ACCOUNT_KEY", key.decode())
        monkeypatch.setenv("AZURE_STORAGE_ENDPOINT", endpoint)
        yield "abfss://runs@tests.dfs.core.windows.net/first"
    finally:
        server.kill()
        server.wait()


def test_a_run_on_azure_survives_a_kill(azure, run_job, mischief, assert_undisturbed, monkeypatch):
    mischief({"do": "SIGKILL", "step": 8, "settled": True})
    run = run_job(toy.job(), dir=azure)
    assert [attempt["resumes"] for attempt in run.status()["attempts"]] == [0, 6]
    assert_undisturbed(run)
    monkeypatch.setenv("AZURE_STORAGE_ACCOUNT_NAME", "tests")
    assert verify(open_store("az://runs/first")) == []


def test_a_model_is_trained_scored_and_exported_on_s3_with_a_profile(s3, run_job, tmp_path, monkeypatch):
    keys = [f"{name.lower()}={value}" for name, value in KEYS.items() if name != "AWS_REGION"]
    (tmp_path / "config").write_text("\n".join(["[profile lab]", f"region={KEYS['AWS_REGION']}", *keys]))
    for name in KEYS:
        monkeypatch.delenv(name)
    monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "config"))
    monkeypatch.setenv("AWS_PROFILE", "lab")
    (text := tmp_path / "text.txt").write_text("To be, or not to be. " * 200)
    architecture = {"model_type": "llama", "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1}
    job = {
        "model": {"architecture": architecture | {"num_attention_heads": 2}},
        "data": {"train": text, "seq_len": 32, "validation": 0.1},
        "train": {"duration": "2steps", "batch_size": 2},
    }
    run = run_job(job, dir=s3)
    (export,) = run.status()["exports"]
    assert export["path"].startswith(s3) and export["metrics"]["val/loss"] > 0
    run.download("model", tmp_path / "model")
    assert {"README.md", "config.json", "tokenizer.json"} <= {path.name for path in (tmp_path / "model").iterdir()}
    assert verify(open_store(s3)) == []


def test_a_store_without_create_if_absent_is_refused_at_the_start(run_job, monkeypatch):
    with closing(ObjectServer()) as server:
        server.answer("PUT", (200, b""), times=2)  # like the S3 look-alikes that ignore If-None-Match
        for name, value in (KEYS | {"AWS_ENDPOINT_URL": server.url}).items():
            monkeypatch.setenv(name, value)
        with pytest.raises(InputError, match="only if it is absent"):
            run_job(toy.job(), dir="s3://careless/run")
