import sys
from types import ModuleType

import huggingface_hub
import pytest
from huggingface_hub import constants
from support.hub import TOKEN
from support.models import tiny_model
from support.training import small_job, write_rows

from outlast import InputError
from outlast.job.loader import read_job
from outlast.launchers.credentials import secret_variables
from outlast.launchers.process.spawner import Spawner
from outlast.models.hub.files import model_folder
from outlast.workers.prepare import prepare

JOB = {"model": {"pretrained": "lab/model"}, "data": {"train": "rows.jsonl"}}


@pytest.fixture(autouse=True)
def signed_out(tmp_path, monkeypatch):
    for name in ("HF_TOKEN", "HUGGING_FACE_HUB_TOKEN", "HF_ENDPOINT", "HF_HUB_DISABLE_IMPLICIT_TOKEN"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr(constants, "HF_TOKEN_PATH", str(tmp_path / "token"))


def test_the_token_travels_only_to_its_own_hub_and_unless_it_is_withheld(tmp_path, monkeypatch):
    assert secret_variables(read_job(JOB), []) == {}
    (tmp_path / "token").write_text(TOKEN)
    assert secret_variables(read_job(JOB), []) == {"HF_TOKEN": TOKEN}
    assert secret_variables(read_job(JOB, ["compute.env.HF_ENDPOINT=http://127.0.0.1:2"]), []) == {}
    monkeypatch.setenv("HF_ENDPOINT", "http://127.0.0.1:1")
    assert secret_variables(read_job(JOB), []) == {"HF_TOKEN": TOKEN, "HF_ENDPOINT": "http://127.0.0.1:1"}
    monkeypatch.setenv("HF_HUB_DISABLE_IMPLICIT_TOKEN", "1")
    assert "HF_TOKEN" not in secret_variables(read_job(JOB), [])


def test_a_token_that_only_a_colab_notebook_can_read_reaches_the_ranks(monkeypatch):
    monkeypatch.setattr(huggingface_hub, "get_token", lambda: TOKEN)
    assert "HF_TOKEN" not in Spawner.environment_for(read_job(JOB).compute, "run")
    monkeypatch.setitem(sys.modules, "google.colab", ModuleType("google.colab"))
    assert Spawner.environment_for(read_job(JOB).compute, "run")["HF_TOKEN"] == TOKEN


def test_a_gated_model_that_only_this_machine_has_is_refused_for_a_container(writable_hub, tmp_path, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(
        constants, "HUGGINGFACE_CO_URL_TEMPLATE", writable_hub.url + "/{repo_id}/resolve/{revision}/{filename}"
    )
    writable_hub.models["lab/gated-for-pods"] = tiny_model(tmp_path / "model")
    model_folder("lab/gated-for-pods", weights=True, key="model")
    job = small_job("lab/gated-for-pods", write_rows(tmp_path / "rows.jsonl", 4))
    assert prepare(read_job(job, ["compute.launcher=modal"]))
    monkeypatch.delenv("HF_TOKEN")
    assert prepare(read_job(job))
    with pytest.raises(InputError, match="lab/gated-for-pods is gated"):
        prepare(read_job(job, ["compute.launcher=modal"]))
