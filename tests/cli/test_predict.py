"""`outlast predict`, on a run that has learned to label."""

import csv
import json
import random
import signal
import time

import pytest
from support.models import tiny_model
from support.runs import write_job

from outlast.job.reading import read_job
from outlast.runs.store import open_store
from outlast.supervisor.start import start

LABELS = {"aaa": "=up", "zzz": "-1"}


def table(path, count, labelled=True):
    words = random.Random(count).choices(list(LABELS), k=count)
    rows = [
        {"id": f"{n:03}", "text": it, "note": 'é, "so"\nit is'} | ({"label": LABELS[it]} if labelled else {})
        for n, it in enumerate(words)
    ]
    with path.open("w", newline="", encoding="utf-8-sig") as file:
        writer = csv.DictWriter(file, list(rows[0]), delimiter=";")
        writer.writeheader(), writer.writerows(rows)
    return rows


@pytest.fixture(scope="module")
def project(tmp_path_factory, spawner):
    folder = tmp_path_factory.mktemp("labelling")
    table(folder / "train.csv", 40)
    job = {
        "model": {"pretrained": tiny_model(folder / "base")},
        "data": {"train": "train.csv", "format": {"prompt": "Is {text}", "completion": "{label}"}, "system": "Say."},
        "train": {"duration": "150steps", "batch_size": 4, "lr": 0.005, "precision": "fp32"},
        "evals": {"val": {"type": "generate", "match": "label", "max_new_tokens": 5}},
        "exports": {"model": {}, "file": {"format": "gguf", "max_drop": {"metric": "val/macro_f1", "relative": 0}}},
    }
    job["data"]["validation"] = 0.2
    start(read_job(write_job(folder, job)), open_store(folder / "run"), spawner, False, None)
    return folder


def lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


@pytest.mark.parametrize("model", [[], ["--export", "model"], ["--export", "file"], ["--model", "run/exports/model"]])
@pytest.mark.parametrize("labelled", [False, True])
def test_every_row_keeps_its_columns_and_gets_its_answer(model, labelled, outlast, tmp_path):
    rows = table(tmp_path / "new.csv", 70, labelled)
    outlast("predict", "run", tmp_path / "new.csv", "--to", tmp_path / "out.jsonl", *model)
    assert lines(tmp_path / "out.jsonl") == [row | {"prediction": LABELS[row["text"]]} for row in rows]
    assert sorted(file.name for file in tmp_path.iterdir()) == ["new.csv", "out.jsonl"]


def test_a_csv_has_every_column_and_no_formula(outlast, tmp_path):
    (tmp_path / "new.jsonl").write_text('{"text": "aaa", "n": 1.50}\n{"text": "zzz", "tags": ["é"]}\n')
    outlast("predict", "run", tmp_path / "new.jsonl", "--to", tmp_path / "out.csv")
    assert (tmp_path / "out.csv").read_text() == 'text,n,tags,prediction\naaa,1.50,,\'=up\nzzz,,"[""é""]",-1\n'


def test_other_shapes_and_other_models_are_answered(outlast, tmp_path):
    turns = [{"role": "user", "content": "Is zzz"}, {"role": "assistant", "content": "wrong"}]
    rows = [{"messages": turns}, {"instruction": "Is aaa"}, {"prompt": "Is aaa", "chosen": "a", "rejected": "b"}]
    (tmp_path / "new.json").write_text(json.dumps(rows))
    for name, flags in (("ours", []), ("start", ["--step", 0]), ("base", ["--model", "base"])):
        outlast(
            "predict", "run", tmp_path / "new.json", "--to", tmp_path / f"{name}.jsonl", "--max-new-tokens", 6, *flags
        )
    assert [row["prediction"] for row in lines(tmp_path / "ours.jsonl")] == ["-1", "=up", "=up"]
    assert lines(tmp_path / "start.jsonl") == lines(tmp_path / "base.jsonl") != lines(tmp_path / "ours.jsonl")


@pytest.mark.parametrize(
    ("content", "to", "message"),
    [
        ('{"text": "a"}\n{"txet": "b"}', "out.csv", "new.jsonl:2"),
        ('{"text": "a", "prediction": 1}', "out.csv", "--column"),
        ('{"text": "a"}', "new.jsonl", "nothing is overwritten"),
        ('{"text": "a"}', "out.xlsx", ".jsonl or .csv"),
    ],
)
def test_bad_input_writes_nothing(content, to, message, outlast, tmp_path):
    (tmp_path / "new.jsonl").write_text(content)
    assert message in outlast("predict", "run", tmp_path / "new.jsonl", "--to", tmp_path / to, status=2)
    assert [file.read_text() for file in tmp_path.iterdir()] == [content]


def test_it_continues_after_a_kill(outlast, project, start_command, tmp_path):
    rows, out = table(tmp_path / "new.csv", 1500, labelled=False), tmp_path / "out.jsonl"
    command = ["predict", project / "run", tmp_path / "new.csv", "--to", out]
    process = start_command(*command)
    while not (out.exists() and out.read_text().count("\n") > 100):
        assert process.poll() is None, process.output.read_text()
        time.sleep(0.01)
    process.send_signal(signal.SIGKILL), process.wait()
    out.write_text(out.read_text().replace('"000"', '"OLD"') + '{"id": "half a li')
    assert "another model, file or settings" in outlast(*command, "--max-new-tokens", 9, status=2)
    outlast(*command)
    rows[0]["id"] = "OLD"
    assert lines(out) == [row | {"prediction": LABELS[row["text"]]} for row in rows]
