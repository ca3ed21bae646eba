"""Finding a model's files, against a hub on loopback."""

import os
import shutil

import pytest
from huggingface_hub import constants, hf_hub_download
from support.hub import COMMIT, TOKEN, Hub
from support.models import tiny_model
from transformers import AutoModelForCausalLM

from outlast.errors import InputError
from outlast.training import hub as hub_module
from outlast.training.hub import model_digest, model_folder


@pytest.fixture(scope="module")
def published(tmp_path_factory):
    folder = tiny_model(tmp_path_factory.mktemp("published"))
    (folder / "onnx").mkdir()
    for other in ("pytorch_model.bin", "consolidated.safetensors", "model.gguf", "onnx/tokenizer.model", "README.md"):
        (folder / other).write_text(other)
    return folder


@pytest.fixture
def hub(published, tmp_path, monkeypatch):
    server = Hub()
    server.models = dict.fromkeys(("some/model", "some/gated", "some/private"), published)
    monkeypatch.setattr(constants, "ENDPOINT", server.url)
    monkeypatch.setattr(
        constants, "HUGGINGFACE_CO_URL_TEMPLATE", server.url + "/{repo_id}/resolve/{revision}/{filename}"
    )
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(constants, "HF_TOKEN_PATH", str(tmp_path / "token"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.delenv("HF_TOKEN", raising=False)
    yield server
    server.shutdown()
    server.server_close()


def find(name, revision=None, weights=False):
    """As a new process would."""
    hub_module._small_files.cache_clear()
    return model_folder(str(name), revision, weights=weights, key="model.pretrained")


def test_only_the_needed_files_are_downloaded_and_only_once(hub):
    assert find("some/model")[1] == COMMIT
    small = sorted(hub.downloads)
    assert small == ["config.json", "generation_config.json", "tokenizer.json", "tokenizer_config.json"]
    for _ in range(2):
        folder, _ = find("some/model", weights=True)
    assert sorted(hub.downloads) == sorted([*small, "model.safetensors"])
    AutoModelForCausalLM.from_pretrained(folder)


def test_every_shard_is_downloaded(hub, published, tmp_path):
    hub.models["some/shards"] = tmp_path / "shards"
    AutoModelForCausalLM.from_pretrained(published).save_pretrained(tmp_path / "shards", max_shard_size="40KB")
    folder, _ = find("some/shards", weights=True)
    assert len(list(folder.glob("*.safetensors"))) == len(list((tmp_path / "shards").glob("*.safetensors"))) > 1


@pytest.mark.parametrize("revision", [None, COMMIT])
def test_a_mirror_that_lists_only_its_branch_will_do(hub, revision):
    hub.lists_commits = False
    folder, commit = find("some/model", revision, weights=True)
    assert commit == COMMIT and (folder / "tokenizer.json").exists() and (folder / "model.safetensors").exists()


def test_weights_in_another_format_are_taken_or_missed(hub, published, tmp_path):
    hub.models["some/old"] = shutil.copytree(published, tmp_path / "old", ignore=lambda *_: ["model.safetensors"])
    assert (find("some/old", weights=True)[0] / "pytorch_model.bin").exists()
    hub.models["some/bare"] = shutil.copytree(published, tmp_path / "bare", ignore=lambda *_: hub_module.WEIGHT_FILES)
    with pytest.raises(InputError, match=r"lacks model\.safetensors"):
        find("some/bare", weights=True)
    hub.models["some/gguf"] = tmp_path / "gguf"
    (tmp_path / "gguf").mkdir()
    (tmp_path / "gguf/model.gguf").touch()
    with pytest.raises(InputError, match=r"has no config\.json and no tokenizer"):
        find("some/gguf")


@pytest.mark.parametrize("offline", [False, True])
def test_a_cache_that_another_tool_filled_is_used_and_online_completed(hub, monkeypatch, offline):
    for file in ("config.json", "model.safetensors"):
        hf_hub_download("some/model", file)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", offline)
    folder, commit = find("some/model", weights=True)
    assert commit == COMMIT and hub.downloads.count("model.safetensors") == 1
    assert (folder / "tokenizer.json").exists() != offline


def test_a_process_looks_up_a_branch_once(hub):
    find("some/model")
    hub.requests.clear()
    model_folder("some/model", weights=True, key="model.pretrained")
    assert hub.requests and all(request.endswith(f"/{COMMIT}/model.safetensors") for request in hub.requests)


def test_a_restart_on_its_commit_asks_the_hub_nothing(hub):
    first = find("some/model", weights=True)
    hub.requests.clear()
    assert find("some/model", COMMIT, weights=True) == first
    assert model_digest("some/model", COMMIT) == COMMIT
    assert not hub.requests


@pytest.mark.parametrize(
    ("name", "revision", "message"),
    [
        ("some/modle", None, "neither a folder nor a model on the hub. Check the spelling"),
        ("some/private", None, "for a private model, set HF_TOKEN"),
        ("some/gated", None, "is gated. Accept its terms at http.*/some/gated, and set HF_TOKEN"),
        ("some/model", "v9", "has no branch, tag or commit v9"),
        ("not a/name!", None, "neither a folder nor a model"),
        ("/no/such/folder", None, "does not exist"),
        (__file__, None, "is a file. Give the folder"),
    ],
)
def test_a_model_that_cannot_be_had_is_the_users_error(hub, name, revision, message):
    with pytest.raises(InputError, match=message) as raised:
        find(name, revision)
    assert raised.value.key == "model.pretrained"


@pytest.mark.parametrize("name", ["some/gated", "some/private"])
def test_hf_token_opens_gated_and_private_models(hub, monkeypatch, name):
    monkeypatch.setenv("HF_TOKEN", TOKEN)
    assert (find(name, weights=True)[0] / "model.safetensors").exists()


def test_offline_uses_the_cache_and_says_what_is_missing(hub, monkeypatch):
    found = find("some/model")
    hub.requests.clear()
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert find("some/model") == found
    for name, weights in (("some/model", True), ("some/other", False)):
        with pytest.raises(InputError, match="is not on this machine, and HF_HUB_OFFLINE is set"):
            find(name, weights=weights)
    assert not hub.requests


def test_a_hub_that_refuses_or_is_gone_still_leaves_the_cache(hub):
    found = find("some/model", weights=True)
    hub.is_broken = True
    assert find("some/model", weights=True) == found
    with pytest.raises(InputError, match="the hub answered 403"):
        find("some/other")
    hub.shutdown()
    hub.server_close()
    assert find("some/model", weights=True) == found
    with pytest.raises(InputError, match="the hub cannot be reached"):
        find("some/other")


def test_a_folders_digest_follows_its_content_alone(tmp_path):
    original = tiny_model(tmp_path / "original")
    copy = shutil.copytree(original, tmp_path / "copy")
    (copy / "README.md").write_text("notes")
    os.utime(copy / "config.json", (0, 0))
    assert model_digest(str(copy)) == model_digest(str(original))
    tiny_model(copy, seed=1)
    assert model_digest(str(copy)) != model_digest(str(original))


def test_a_folder_without_weights_is_refused_when_they_are_needed(tmp_path):
    (tiny_model(tmp_path) / "model.safetensors").unlink()
    with pytest.raises(InputError, match=r"lacks model\.safetensors"):
        find(tmp_path, weights=True)


@pytest.mark.parametrize("on_s3", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_a_run_stands_for_its_hf_export(run_job, tmp_path, request, on_s3):
    (tmp_path / "text.txt").write_text("To be, or not to be. " * 20)
    job = {
        "model": {"pretrained": str(tiny_model(tmp_path / "start"))},
        "data": {"train": str(tmp_path / "text.txt"), "seq_len": 16, "validation": 0},
        "train": {"duration": "1steps"},
    }
    place = request.getfixturevalue("s3") if on_s3 else tmp_path / "run"
    run_job(job | {"exports": {}}, dir=place)
    with pytest.raises(InputError, match="has no hf export"):
        find(place)
    run_job(job, dir=place).download("model", tmp_path / "export")
    AutoModelForCausalLM.from_pretrained(find(place, weights=True)[0])
    assert model_digest(str(place)) == model_digest(str(tmp_path / "export")) != model_digest(str(tmp_path / "start"))
