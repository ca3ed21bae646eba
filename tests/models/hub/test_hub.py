"""Finding a model's files, against a hub on loopback."""

import json
import os
import shutil
import time
from email.utils import formatdate
from types import SimpleNamespace

import pytest
from huggingface_hub import HfApi, constants, hf_hub_download
from support.hub import COMMIT, TOKEN, Hub
from support.models import tiny_model
from transformers import AutoModelForCausalLM

from outlast.data.formats.source import read_rows
from outlast.errors import InputError
from outlast.models.hub import files as hub_module
from outlast.models.hub.files import model_digest, model_folder


@pytest.fixture(scope="module")
def published(tmp_path_factory):
    folder = tiny_model(tmp_path_factory.mktemp("published"))
    (folder / "onnx").mkdir()
    for other in ("pytorch_model.bin", "consolidated.safetensors", "model.gguf", "onnx/tokenizer.model", "README.md"):
        (folder / other).write_text(other)
    return folder


@pytest.fixture
def waits(monkeypatch):
    """Our pauses between tries. Neither they nor huggingface_hub's own take any time."""
    asked = []
    monkeypatch.setattr("outlast.models.hub.retries.sleep", asked.append)
    for module in ("utils._http", "file_download"):
        monkeypatch.setattr(f"huggingface_hub.{module}.time", SimpleNamespace(**vars(time) | {"sleep": lambda _: None}))
    return asked


@pytest.fixture
def hub(published, tmp_path, monkeypatch, waits):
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
    hub_module._snapshot_with_small_files.cache_clear()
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


NEWER = "ab" * 20


@pytest.mark.parametrize("part", ["GET /api", "HEAD /some", "GET /some/model/resolve/" + COMMIT + "/model.safe"])
@pytest.mark.parametrize("status", [429, 500, 503, 529, 0])
def test_a_passing_fault_in_any_request_is_waited_out(hub, published, part, status):
    hub.faults[part] = [(status, {})] * 6
    folder, _ = find("some/model", weights=True)
    assert (folder / "model.safetensors").read_bytes() == (published / "model.safetensors").read_bytes()
    assert not hub.faults[part]


def test_the_wait_is_as_long_as_the_hub_asks(hub, waits):
    hub.faults["/api"] = [
        (429, {"RateLimit": '"api";r=0;t=55', "RateLimit-Policy": '"fixed window";"api";q=500;w=300'}),
        (429, {"Retry-After": "17"}),
        (503, {"Retry-After": formatdate(time.time() + 300, usegmt=True)}),
        (502, {"RateLimit": '"api";r=499;t=200', "Retry-After": "soon"}),
    ]
    find("some/model")
    assert waits == [56, 17, pytest.approx(270, abs=30), 8]


@pytest.mark.parametrize(
    ("status", "headers", "pauses"),
    [(503, {}, [1, 2, 4, 8, 16, 30]), (429, {"Retry-After": "3600"}, []), (403, {}, [])],
)
def test_waiting_ends_with_the_hubs_answer(hub, waits, status, headers, pauses):
    hub.faults[""] = [(status, headers)] * 100
    with pytest.raises(InputError, match=f"the hub answered {status}"):
        find("some/model")
    assert waits == pauses


@pytest.mark.parametrize("status", [429, 503, 0])
def test_a_whole_cached_model_waits_for_nothing(hub, waits, caplog, status):
    found = find("some/model", weights=True)
    hub.faults[""] = [(status, {})] * 100
    assert find("some/model", weights=True) == found and not waits
    assert COMMIT in caplog.text


@pytest.mark.parametrize("offline", [False, True])
@pytest.mark.parametrize("stale", ["ref to nothing", "ref to no weights", "no ref", "listing", "cut listing"])
def test_a_cached_model_is_used_whatever_the_caches_indexes_say(hub, tmp_path, monkeypatch, stale, offline):
    monkeypatch.setenv("OUTLAST_CACHE", str(tmp_path / "cache"))
    found = find("some/model", weights=True)
    (listing,) = (tmp_path / "cache/hub_listings").iterdir()
    hub.commit = NEWER
    {
        "ref to nothing": lambda: HfApi().resolve_revision("some/model"),
        "ref to no weights": lambda: find("some/model"),
        "no ref": (tmp_path / "hub/models--some--model/refs/main").unlink,
        "listing": (found[0] / "generation_config.json").unlink,
        "cut listing": lambda: listing.write_text('["conf'),
    }[stale]()
    hub.faults[""] = [(503, {})] * 100
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", offline)
    assert find("some/model", weights=True) == find("some/model", COMMIT, weights=True) == found


def test_another_branchs_files_never_stand_in(hub, tmp_path):
    find("some/model", weights=True)
    refs = tmp_path / "hub/models--some--model/refs"
    (refs / "main").rename(refs / "early")
    hub.is_broken = True
    assert find("some/model", "early")[1] == COMMIT
    for revision in (None, "late", NEWER):
        with pytest.raises(InputError, match="is not on this machine"):
            find("some/model", revision)


def test_an_index_of_shards_that_one_file_replaced_is_passed_over(hub, published, tmp_path):
    hub.models["some/stale"] = shutil.copytree(published, tmp_path / "stale")
    index = {"weight_map": {"lm_head.weight": "model-00001-of-00002.safetensors"}}
    (tmp_path / "stale/model.safetensors.index.json").write_text(json.dumps(index))
    AutoModelForCausalLM.from_pretrained(find("some/stale", weights=True)[0])


def test_a_dataset_is_waited_for_and_its_cached_rows_outlast_the_hub(hub, waits, tmp_path, monkeypatch):
    import datasets

    monkeypatch.setenv("OUTLAST_CACHE", str(tmp_path / "cache"))
    settings = {"HF_ENDPOINT": hub.url, "HF_HUB_OFFLINE": False, "HF_UPDATE_DOWNLOAD_COUNTS": False}
    settings |= {
        "USE_PARQUET_EXPORT": False,
        "HUB_DATASETS_URL": hub.url + "/datasets/{repo_id}/resolve/{revision}/{path}",
    }
    for name, value in settings.items():
        monkeypatch.setattr(datasets.config, name, value)
    (folder := tmp_path / "rows").mkdir()
    (folder / "README.md").write_text("---\nconfigs: [{config_name: default, data_files: train.jsonl}]\n---\n")
    (folder / "train.jsonl").write_text('{"text": "old"}\n')
    hub.models["some/rows"] = folder

    def texts():
        return [row["text"] for _, row in read_rows("some/rows")]

    hub.faults = {"GET /api": [(429, {"Retry-After": "7"})], "GET /datasets": [(502, {})]}
    assert (texts(), waits) == (["old"], [7, 1])
    (folder / "train.jsonl").write_text('{"text": "new"}\n')
    hub.commit, hub.faults = NEWER, {"/resolve/": [(503, {})] * 1000}
    assert texts() == ["old"]
    hub.faults = {"": [(503, {})] * 1000}
    assert texts() == ["old"]
    hub.faults = {}
    assert texts() == ["new"]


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
