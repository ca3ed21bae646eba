import csv
import json
from pathlib import Path

import pandas
import pytest
from support.commands import Notes
from support.models import tiny_model
from support.runs import outlast as run_command

import outlast
from outlast import InputError
from outlast.api.init.split_settings import split_settings
from outlast.job.loader import read_job
from outlast.job.yaml_files import parse_yaml

COLOURS = ["red", "green", "it's: #blue"]
ROWS = {
    "labels": (
        lambda n: {"id": n, "text": f"Thing {n} is here.", "label": n % 3, "label_text": COLOURS[n % 3]},
        "label",
        {"prompt": "text", "completion": "label_text"},
    ),
    "numbers": (
        lambda n: {"Answer": f"Add one. #### {n + 1:,}", "Question": f"{n} + 1?"},
        "last_number",
        {"prompt": "Question", "completion": "Answer"},
    ),
    "json": (lambda n: {"prompt": f"Wrap {n}.", "completion": json.dumps({"n": n})}, "json", {}),
    "words": (lambda n: {"en": f"Thing {n}", "no": f"Ting {n} her"}, "exact", {"prompt": "en", "completion": "no"}),
    "prose": (
        lambda n: {
            "Sub ject": f"No. {n}",
            "body": "It is so.",
            "lang": "en",
            "reply": f"Thanks for note {n}, and be well.",
        },
        "none",
        {"prompt": "Sub ject: {Sub ject}\nbody: {body}", "completion": "{reply}"},
    ),
    "documents": (lambda n: {"id": n, "body": f"Document {n}. " * 20}, None, {"text": "body"}),
}


@pytest.fixture
def model(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return str(tiny_model(tmp_path / "tiny", "llama", hidden_size=64, num_hidden_layers=1))


def write_csv(path, rows):
    with path.open("w", newline="") as file:
        writer = csv.DictWriter(file, rows[0])
        writer.writeheader()
        writer.writerows(rows)
    return str(path)


def write_job(rows, model, to, **options):
    """Return the text of the job file that `init` writes."""
    outlast.init(rows, model=model, to=to, **options)
    return to.read_text()


@pytest.mark.parametrize("kind", ROWS)
def test_the_columns_and_the_score_suit_the_rows(tmp_path, model, kind):
    row, match, columns = ROWS[kind]
    (tmp_path / "jobs").mkdir()
    data = write_csv(tmp_path / "my: rows #1.csv", [row(n) for n in range(60)])
    text = write_job(data, model, tmp_path / "jobs/job.yaml")
    job = read_job(tmp_path / "jobs/job.yaml")
    assert (job.data.columns or job.data.format, job.data.train[0].path) == (columns, data)
    assert getattr(job.evals.get("answers"), "match", None) == match and len(text.splitlines()) <= 24


@pytest.mark.parametrize("rare", [{"content": json.dumps({"n": "x" * 150})}, {"reasoning_content": "y" * 160}])
def test_the_score_has_room_for_the_longest_reply_and_its_reasoning(rare, tmp_path, model):
    replies = [{"role": "assistant", "content": json.dumps({"n": n})} for n in range(120)]
    replies[77] |= rare
    rows = [{"messages": [{"role": "user", "content": f"Wrap {n}."}, reply]} for n, reply in enumerate(replies)]
    (tmp_path / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    write_job("rows.jsonl", model, tmp_path / "job.yaml")
    answers = read_job(tmp_path / "job.yaml").evals["answers"]
    assert answers.match == "json" and answers.max_new_tokens > 160


@pytest.mark.parametrize(("name", "content"), [("rows.csv", "prompt,completion\n"), ("rows.jsonl", "")])
def test_a_file_without_rows_gets_no_job(name, content, tmp_path, model):
    (tmp_path / name).write_text(content)
    with pytest.raises(InputError, match="The data is empty"):
        write_job(name, model, tmp_path / "job.yaml")
    assert not (tmp_path / "job.yaml").exists()


def test_the_job_runs_as_it_is_and_nothing_is_overwritten(tmp_path, model, run_job, command):
    rows = [ROWS["labels"][0](n) for n in range(30)]
    write_csv(tmp_path / "rows.csv", [*rows, rows[0] | {"label_text": ""}])
    assert "leaves out 1 row, as in rows.csv:32" in command("init", "rows.csv", "--model", "tiny")
    status = run_job(tmp_path / "job.yaml").status()
    assert {"val/loss", "answers/macro_f1"} <= status["exports"][0]["metrics"].keys()
    assert 0 < status["time"]["data"] < status["time"]["training"]
    assert "waiting for data" in command("status", status["path"])
    before = (tmp_path / "job.yaml").read_text()
    assert "--to" in command("init", "rows.csv", status=2) and (tmp_path / "job.yaml").read_text() == before


def test_the_function_returns_the_job_that_the_command_writes_and_a_frame_stays_in_it(tmp_path, model, command):
    rows = [ROWS["labels"][0](n) for n in range(30)]
    write_csv(tmp_path / "rows.csv", rows)
    printed = command("init", "rows.csv", "--model", "tiny")
    written, _ = parse_yaml((tmp_path / "job.yaml").read_text(), "job.yaml")
    files, display = set(tmp_path.iterdir()), Notes()
    assert outlast.init("rows.csv", model="tiny", display=display) == written
    columns_note, *warnings = display.notes
    assert columns_note.startswith("The job takes prompt from 'text', completion from 'label_text'. The model sees")
    assert "nothing of 'id'" in columns_note
    assert warnings == [line for line in printed.splitlines() if line.startswith("Warning: ")]
    frame = pandas.DataFrame(rows)
    job = outlast.init(frame, model="tiny")
    assert job["data"].pop("train") is frame and written["data"].pop("train") == "rows.csv"
    assert job == written and set(tmp_path.iterdir()) == files
    with pytest.raises(InputError, match="cannot hold rows that are in memory"):
        outlast.init(frame, model="tiny", to="other.yaml")


def test_a_job_is_written_into_a_folder_that_exists_under_a_relative_path(tmp_path, model):
    data = write_csv(tmp_path / "rows.csv", [ROWS["words"][0](n) for n in range(20)])
    (tmp_path / "jobs").mkdir()
    job = outlast.init("rows.csv", model="tiny", to="jobs/job.yaml")
    assert [file.name for file in (tmp_path / "jobs").iterdir()] == ["job.yaml"]
    assert read_job("jobs/job.yaml").data.train[0].path == read_job(job).data.train[0].path == data


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('{"a": {"b": [1]}}\n', "rows.jsonl:1: the fields 'a' fit no known shape"),
        ('{"text": "a"}\n{\n', "rows.jsonl:2"),
        ("", "empty"),
    ],
)
def test_a_file_that_cannot_be_trained_on_gets_its_cause_and_no_job(tmp_path, model, content, message):
    (tmp_path / "rows.jsonl").write_text(content)
    with pytest.raises(InputError, match=message):
        write_job("rows.jsonl", model, tmp_path / "job.yaml")
    assert not (tmp_path / "job.yaml").exists()


def test_a_question_about_the_columns_is_answered_on_the_command_line(tmp_path, model, command):
    rows = [{"Frage": f"Why {n}?", "Ort": f"In {n}.", "Weg": f"So {n}.", "answer": n, "id": n} for n in range(20)]
    write_csv(tmp_path / "rows.csv", rows)
    init = ["init", "rows.csv", "--model", "tiny"]
    assert "--column prompt=Weg" in command(*init, status=2) and not (tmp_path / "job.yaml").exists()
    answer = ["--column", "prompt=Frage", "--column", "prompt=Ort", "--format", "completion={Weg} {answer}"]
    assert "completion is given twice" in command(*init, *answer, "--column", "completion=Weg", status=2)
    assert "sees nothing of 'id'" in command(*init, *answer)
    patterns = {"prompt": "Frage: {Frage}\nOrt: {Ort}", "completion": "{Weg} {answer}"}
    assert read_job(tmp_path / "job.yaml").data.format == patterns


def test_a_txt_file_with_tabs_is_running_text_if_the_user_says_so(tmp_path, model):
    (tmp_path / "play.txt").write_text("HAMLET\tTo be, or not to be.\n" * 99)
    text = write_job("play.txt", model, tmp_path / "job.yaml", column={"text": "text"})
    assert "tokens of text" in text


def test_a_headerless_table_in_another_encoding_is_read_whole_from_another_folder(tmp_path, model, monkeypatch):
    labels = ["Café", *["café", "thé"] * 6]
    lines = "".join(f"order {n} is here,{label}\n" for n, label in enumerate(labels))
    (tmp_path / "rows.csv").write_text(lines, encoding="cp1252")
    (tmp_path / "far/away").mkdir(parents=True)
    (tmp_path / "link").symlink_to("far/away")
    text = write_job("rows.csv", "tiny", Path("link/new/job.yaml"), encoding="cp1252")
    assert "spellings: [café]" in text
    assert "system" not in text and "seq_len" not in text and "on_bad_row" not in text
    monkeypatch.chdir(tmp_path / "far/away/new")
    report = outlast.check("job.yaml", ["data.validation=0", "data.shuffle=false", "evals={}"], samples=20)
    rows = [sample["rows"][0]["pieces"] for sample in report["data"]["samples"]]
    assert len(rows) == len(labels)
    assert "order 0 is" in rows[0][0]["text"] and rows[0][1]["text"].startswith("café")


@pytest.mark.parametrize(
    ("odd", "message"),
    [
        ({"prompt": "Q", "completion": "A", "images": ["a.png"]}, "holds an image.*ignore=..images"),
        ({"question": "Q", "answer": "A"}, "fit no known shape"),
        ({"prompt": "Q", "chosen": "A", "rejected": "B"}, "shape is preference"),
    ],
)
def test_rows_that_may_be_misread_are_skipped_only_on_request(tmp_path, model, odd, message):
    rows = [*({"prompt": f"Q{n}", "completion": f"A{n}"} for n in range(30)), odd]
    (tmp_path / "rows.jsonl").write_text("".join(f"{json.dumps(row)}\n" for row in rows))
    with pytest.raises(InputError, match=f"rows.jsonl:31: .*{message}.*skip_bad_rows=True"):
        write_job("rows.jsonl", model, tmp_path / "job.yaml")
    text = write_job("rows.jsonl", model, tmp_path / "job.yaml", skip_bad_rows=True)
    assert "on_bad_row: skip" in text


@pytest.mark.long
@pytest.mark.timeout(3600)
def test_each_sample_file_gives_a_scored_export(tmp_path, real_data, subtests):
    for file in sorted([*real_data.glob("finetune/*"), *real_data.glob("text/*")]):
        with subtests.test(file.name):
            (folder := tmp_path / file.stem).mkdir()
            for arguments in (["init", file], ["run", "job.yaml", "train.duration=2steps"]):
                done = run_command(*arguments, cwd=folder)
                assert done.returncode == 0, done.stderr
            assert outlast.status(folder / "runs/job")["exports"][0]["metrics"]["val/loss"]


def test_test_rows_are_set_aside_only_of_a_file_that_can_spare_them():
    def shares(examples, labels):
        return {key: setting.value for key, setting in split_settings(examples, labels, True, on_gpu=False).items()}

    assert shares(400, 10) == {"data.validation": 0.1, "data.stratify": True}
    assert shares(1000, 0) == {"data.validation": 0.1, "data.test": 0.1}
    assert shares(10_000, 200) == {"data.validation": 0.04, "data.test": 0.04, "data.stratify": True}


def test_init_promises_every_label_a_held_out_row_only_where_there_are_enough():
    assert "every label has rows" in str(split_settings(400, 10, True, on_gpu=False)["data.stratify"])
    assert "to score all 77 labels" in str(split_settings(308, 77, True, on_gpu=False)["data.stratify"])
