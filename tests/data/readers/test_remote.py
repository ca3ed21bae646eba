import gzip
import json

import pytest

from outlast.data.formats.source import read_rows
from outlast.errors import InputError
from outlast.storage.store import open_store


def line(text):
    return json.dumps({"prompt": text, "completion": "a"}).encode() + b"\n"


def test_s3_objects_prefixes_and_globs_are_read_and_follow_their_etag(s3, load, shown):
    store = open_store(s3)
    for path, content in {
        "d/1.jsonl": line("1"),
        "d/sub/2.jsonl.gz": gzip.compress(line("2")),
        "d/_SUCCESS": b"",
    }.items():
        store.write(path, content)

    def texts(path):
        return shown(load(f"{s3}/{path}", chat_template="none").train)

    assert texts("d/1.jsonl") == texts("d/*.jsonl") == ["1«a¶»"]
    assert texts("d") == texts("d/") == texts("d/**/[1-2].json*") == ["1«a¶»", "2«a¶»"]
    (before,) = load(f"{s3}/d/1.jsonl").sources[0].prepared.source.files
    written = before.path.stat().st_mtime_ns
    texts("d/1.jsonl")
    assert before.path.stat().st_mtime_ns == written
    store.write("d/1.jsonl", line("9"))
    assert texts("d/1.jsonl") == ["9«a¶»"]

    store.write("d/1.jsonl", line("1") + b"{\n")
    with pytest.raises(InputError, match=f"{s3}/d/1.jsonl:2: not valid JSON"):
        texts("d")
    with pytest.raises(InputError, match="no such object or prefix"):
        texts("absent.jsonl")


def test_wrong_s3_credentials_are_an_input_error_that_does_not_show_them(s3, load, monkeypatch):
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "not-the-secret")
    with pytest.raises(InputError, match="credentials") as caught:
        load(f"{s3}/a.jsonl")
    assert "not-the-secret" not in str(caught.value)


@pytest.fixture
def datasets(monkeypatch):
    import datasets

    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    return datasets


CARD = """---
configs:
- config_name: main
  default: true
  data_files: [{split: train, path: a.jsonl}, {split: test, path: b.jsonl}]
- config_name: other
  data_files: [{split: train, path: c.jsonl}]
---
"""


def test_a_dataset_folder_gives_one_split_of_one_config(datasets, write, load, shown, tmp_path):
    write(CARD, "set/README.md")
    for name in "abc":
        write(line(f"{name}1") + line(f"{name}2"), f"set/{name}.jsonl")

    def prompts(suffix):
        return [text[:2] for text in shown(load(f"{tmp_path}/set{suffix}", chat_template="none").train)]

    assert prompts("") == ["a1", "a2"]
    assert prompts(":test[:1]") == ["b1"]
    assert prompts(":other:train") == ["c1", "c2"]
    write(line("a3"), "set/a.jsonl")
    assert prompts("") == ["a3"]
    with pytest.raises(InputError, match=r"Unknown split.*NAME:CONFIG:SPLIT"):
        prompts(":tset")


def test_a_saved_dataset_is_read_without_the_nulls_that_arrow_added(datasets, tmp_path):
    rows = [{"tools": [{"city": "x"}]}, {"tools": [{"symbol": "y"}]}]
    datasets.DatasetDict(train=datasets.Dataset.from_list(rows)).save_to_disk(tmp_path / "saved")
    assert list(read_rows(tmp_path / "saved")) == [(f"{tmp_path}/saved:{n + 1}", row) for n, row in enumerate(rows)]


def test_a_name_that_is_neither_a_folder_nor_a_dataset_says_so(load, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    with pytest.raises(InputError, match="data/train: no such folder, and no dataset"):
        load("data/train")
