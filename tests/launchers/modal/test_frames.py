"""A job's frames reach a scheduler's container through the run folder alone."""

import os
from contextlib import closing

import pandas as pd
import pytest
from support.modal_server import ModalServer
from support.s3 import KEYS
from support.service import small_job

import outlast


@pytest.mark.slow
def test_a_container_with_an_empty_cache_trains_on_a_frame(s3, tmp_path, monkeypatch):
    secrets = [name for name in KEYS if "KEY" in name]
    job = small_job(tmp_path, compute={"launcher": "modal", "secrets": secrets}, exports={})
    job["data"]["train"] = pd.read_json(job["data"]["train"], lines=True)
    job["train"]["kernels"] = "plain"
    (home := tmp_path / "container").mkdir()
    image = {name: os.environ[name] for name in ("PATH", "PYTHONPATH", "OUTLAST_TEST_CONSTANTS")}
    with closing(ModalServer(home, image | {"HOME": str(home), "OUTLAST_CACHE": str(home / "cache")})) as server:
        for name, value in server.environment.items():
            monkeypatch.setenv(name, value)
        run = outlast.run(job, dir=s3)
    assert run.state == "completed", run.status()["message"]
    assert len(list(home.glob("cache/inputs/*/rows.jsonl"))) == 1
