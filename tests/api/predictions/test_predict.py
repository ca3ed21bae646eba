"""`Run.predict` and `outlast predict`, on a run that has learned two answers and is no classifier."""

import csv
import datetime
import json
import random
import signal
import time

import openpyxl
import pandas
import polars
import pyarrow.parquet
import pytest
from support.commands import Notes
from support.evals import lively_model, write_rows
from support.jobs import data_of, spec_of
from support.models import tiny_model
from support.runs import write_job

import outlast
from outlast.api.predictions.unfinished_file import UnfinishedFile
from outlast.data.prompting.rows_to_answer import RowsToAnswer
from outlast.errors import InputError
from outlast.job.loader import read_job
from outlast.models.chat.tokenizer import load_tokenizer
from outlast.storage.store import open_store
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
        "evals": {"val": {"type": "generate", "match": {"regex": "^(=up|-1)$"}, "max_new_tokens": 5}},
        "exports": {"model": {}, "file": {"format": "gguf", "max_drop": {"metric": "val/accuracy", "relative": 0}}},
    }
    # There are only two prompts, and both must be learned.
    job["data"]["validation"] = 0
    job["evals"]["val"]["data"] = "train.csv"
    start(read_job(write_job(folder, job)), open_store(folder / "run"), spawner, False, None)
    return folder


def lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


@pytest.mark.parametrize("model", [[], ["--export", "model"], ["--export", "file"], ["--model", "run/exports/model"]])
@pytest.mark.parametrize("labelled", [False, True])
def test_every_row_keeps_its_columns_and_gets_its_answer(model, labelled, command, tmp_path):
    rows = table(tmp_path / "new.csv", 70, labelled)
    command("predict", "run", tmp_path / "new.csv", "--to", tmp_path / "out.jsonl", *model)
    assert lines(tmp_path / "out.jsonl") == [row | {"prediction": LABELS[row["text"]]} for row in rows]
    assert sorted(file.name for file in tmp_path.iterdir()) == ["new.csv", "out.jsonl"]


def test_the_function_returns_the_rows_that_the_command_writes(command, tmp_path, capsys):
    table(tmp_path / "new.csv", 70)
    command("predict", "run", tmp_path / "new.csv", "--to", tmp_path / "out.jsonl", "--step", 0, "--max-new-tokens", 4)
    display = Notes()
    rows = outlast.open("run").predict(tmp_path / "new.csv", step=0, max_new_tokens=4, display=display)
    assert rows == lines(tmp_path / "out.jsonl") and {row["prediction"] for row in rows}.isdisjoint(LABELS.values())
    # A slow machine also prints its progress.
    (note,) = [line for line in command.printed.err.splitlines() if not line.startswith("Answering: ")]
    assert note.startswith("70 rows had the answer cut, at --max-new-tokens")
    assert display.notes == [note.replace("--max-new-tokens", "`max_new_tokens`")]
    assert capsys.readouterr() == ("", "")


def as_dataset(rows):
    return pytest.importorskip("datasets").Dataset.from_list(rows)


@pytest.mark.parametrize("make_table", [list, pandas.DataFrame, polars.DataFrame, polars.LazyFrame, as_dataset])
def test_rows_in_memory_come_back_in_order_with_their_own_values(make_table, project):
    noon = datetime.datetime(2024, 5, 1, 12)
    rows = [{"id": f"{n:03}", "text": ("aaa", "zzz")[n % 3 == 0], "at": noon, "price": 2.0} for n in range(70)]
    answered = outlast.open(project / "run").predict(make_table(rows))
    assert answered == [row | {"prediction": LABELS[row["text"]]} for row in rows]
    assert isinstance(answered[0]["price"], float) and "prediction" not in rows[0]


def test_a_frames_gaps_and_index_come_back_and_its_bad_rows_keep_their_places(project):
    frame = pandas.DataFrame({"key": [7, 8, 9], "text": ["zzz", None, "aaa"], "n": [1, None, 3]}).set_index("key")
    run = outlast.open(project / "run")
    with pytest.raises(outlast.InputError, match="text is empty"):
        run.predict(frame)
    answered = pandas.DataFrame(run.predict(frame, skip_bad_rows=True, column="label", display=Notes()))
    pandas.testing.assert_frame_equal(answered.set_index("key").drop(columns="label"), frame)
    assert answered["label"].fillna("none").tolist() == ["-1", "none", "=up"]
    assert run.predict(frame["text"].dropna())[1] == {"text": "aaa", "prediction": "=up"}


@pytest.mark.parametrize(
    ("rows", "options", "message"),
    [
        ([], {}, "rows has no rows"),
        (7, {}, "must be a path, a pandas or Polars frame"),
        ({"text": ["aaa"]}, {}, r"rows is a dict.*DataFrame\(columns\)"),
        ("is aaa and/or zzz?", {}, r"is no file.*run\.chat\(text\)"),
        (pandas.DataFrame({"text": ["aaa"], "label": ["x"]}).iloc[0], {}, r"one row of a frame.*iloc\[\[0\]\]"),
        ([{"text": b"aaa"}], {}, "the column 'text' holds values such as bytes"),
        ([7], {}, "a row must be a dict"),
        ([{"text": "aaa", "prediction": 1}], {}, "already has a column prediction"),
        ([{"text": "aaa"}], {"max_new_tokens": 0}, "at least 1"),
        ([{"text": "aaa"}], {"step": 0, "export": "model"}, "only one of"),
    ],
)
def test_a_wrong_call_raises_an_input_error(rows, options, message, project):
    with pytest.raises(outlast.InputError, match=message):
        outlast.open(project / "run").predict(rows, **options)


def test_a_csv_has_every_column_and_no_formula(command, tmp_path):
    (tmp_path / "new.jsonl").write_text('{"text": "aaa", "n": 1.50}\n{"text": "zzz", "tags": ["é"]}\n')
    command("predict", "run", tmp_path / "new.jsonl", "--to", tmp_path / "out.csv")
    assert (tmp_path / "out.csv").read_text() == 'text,n,tags,prediction\naaa,1.50,,\'=up\nzzz,,"[""é""]",-1\n'


def test_conversations_and_other_models_are_answered(command, tmp_path):
    turns = [{"role": "user", "content": "Is zzz"}, {"role": "assistant", "content": "wrong"}]
    rows = [{"messages": turns}, {"text": "aaa"}, {"text": "aaa", "image_url": "a.png"}]
    (tmp_path / "new.json").write_text(json.dumps(rows))
    for name, flags in (("ours", []), ("start", ["--step", 0]), ("base", ["--model", "base"])):
        command(
            "predict", "run", tmp_path / "new.json", "--to", tmp_path / f"{name}.jsonl", "--max-new-tokens", 6, *flags
        )
    assert [row["prediction"] for row in lines(tmp_path / "ours.jsonl")] == ["-1", "=up", "=up"]
    assert lines(tmp_path / "start.jsonl") == lines(tmp_path / "base.jsonl") != lines(tmp_path / "ours.jsonl")


@pytest.mark.parametrize(
    ("content", "to", "message"),
    [
        ('{"text": "a"}\n{"txet": "b"}', "out.csv", "new.jsonl:2"),
        ('{"prompt": "a"}', "out.csv", "the job reads 'text', but the row's fields are 'prompt'"),
        ('{"text": "a", "prediction": 1}', "out.csv", "--column"),
        ('{"text": "a"}', "new.jsonl", "nothing is overwritten"),
        ('{"text": "a"}', "out.xlsx", ".jsonl or .csv"),
    ],
)
def test_bad_input_writes_nothing(content, to, message, command, tmp_path):
    (tmp_path / "new.jsonl").write_text(content)
    assert message in command("predict", "run", tmp_path / "new.jsonl", "--to", tmp_path / to, status=2)
    assert [file.read_text() for file in tmp_path.iterdir()] == [content]


def test_an_empty_cell_is_named_and_can_be_passed_over(command, tmp_path):
    (tmp_path / "new.csv").write_text("text,id\naaa,1\n,2\nzzz,3\n")
    arguments = ["predict", "run", tmp_path / "new.csv", "--to", tmp_path / "out.jsonl"]
    refusal = command(*arguments, status=2)
    assert "new.csv:3: text is empty" in refusal and "--skip-bad-rows" in refusal
    command(*arguments, "--skip-bad-rows")
    assert [row["prediction"] for row in lines(tmp_path / "out.jsonl")] == ["=up", None, "-1"]


def test_only_a_column_of_the_prompt_needs_its_formulas_calculated(command, tmp_path):
    for name, header in (("other", ["text", "total"]), ("prompt", ["total", "text"])):
        workbook = openpyxl.Workbook()
        workbook.active.append(header)
        workbook.active.append(["zzz", "=1+1"])
        workbook.save(tmp_path / f"{name}.xlsx")
    arguments = ["--to", tmp_path / "out.jsonl"]
    assert "text has no value" in command("predict", "run", tmp_path / "prompt.xlsx", *arguments, status=2)
    command("predict", "run", tmp_path / "other.xlsx", *arguments)
    assert lines(tmp_path / "out.jsonl") == [{"text": "zzz", "total": "=1+1", "prediction": "-1"}]


def test_a_prompt_is_never_cut_and_one_that_leaves_no_room_is_refused(command, project, tmp_path):
    context = json.loads((project / "base/config.json").read_text())["max_position_embeddings"]
    (tmp_path / "new.csv").write_text(f"text\naaa\n{'a' * context}\n")
    refusal = command("predict", "run", tmp_path / "new.csv", "--to", tmp_path / "out.csv", status=2)
    assert "new.csv:3: the prompt has" in refusal and not (tmp_path / "out.csv").exists()
    # The answer may be as long as the context, and the question still keeps all its tokens.
    (tmp_path / "new.csv").write_text("text\naaa\nzzz\n")
    command("predict", "run", tmp_path / "new.csv", "--to", tmp_path / "out.jsonl", "--max-new-tokens", context - 1)
    assert [row["prediction"] for row in lines(tmp_path / "out.jsonl")] == ["=up", "-1"]


def test_by_default_an_answer_may_be_as_long_as_those_that_were_learned(command, run_job, tmp_path):
    model = lively_model(tmp_path / "model", max_position_embeddings=400)
    rows = write_rows(tmp_path / "rows.jsonl", [{"prompt": "Go", "completion": "a" * 300}, {"prompt": "No"}])
    data = {"train": rows, "chat_template": "none", "on_bad_row": "skip"}
    train = {"duration": "4steps", "lr": 0.03, "precision": "fp32"}
    run = run_job({"model": {"pretrained": str(model)}, "data": data, "train": train, "exports": {}})
    new = write_rows(tmp_path / "new.jsonl", [{"prompt": "Go"}, {"prompt": "Go" * 200}])
    command("predict", run.path, new, "--to", tmp_path / "out.jsonl")
    learned, too_long = (row["prediction"] for row in lines(tmp_path / "out.jsonl"))
    assert len(learned) >= 300 and too_long is None


def test_it_continues_after_a_kill(command, project, start_command, tmp_path):
    rows, out = table(tmp_path / "new.csv", 1500, labelled=False), tmp_path / "out.jsonl"
    arguments = ["predict", project / "run", tmp_path / "new.csv", "--to", out]
    process = start_command(*arguments)
    while not (out.exists() and out.read_text().count("\n") > 100):
        assert process.poll() is None, process.output.read_text()
        time.sleep(0.01)
    process.send_signal(signal.SIGKILL), process.wait()
    left = out.read_bytes()
    assert "another model, file or settings" in command(*arguments, "--max-new-tokens", 9, status=2)
    out.write_bytes(edited := left.replace(b'"000"', b'"OLD"'))
    assert "has been changed" in command(*arguments, status=2) and out.read_bytes() == edited
    out.write_bytes(left)
    command(*arguments)
    assert lines(out) == [row | {"prediction": LABELS[row["text"]]} for row in rows]


def test_a_file_is_continued_from_wherever_a_write_was_cut_and_only_from_its_own_bytes(tmp_path):
    out, whole = tmp_path / "out.csv", "first\né second\n".encode()
    begun = UnfinishedFile(out, "key")
    begun.append("first\n", {"rows": 1})
    begun.append("é second\n", {"rows": 2})
    for size in range(len("first\n"), len(whole) + 1):
        out.write_bytes(whole[:size])
        assert UnfinishedFile(out, "key").counts == {"rows": 2} and out.read_bytes() == whole
    for edited in (whole + b"my note\n", whole.replace(b"first", b"FIRST"), whole.replace(b"sec", b"SEC"), whole[:3]):
        out.write_bytes(edited)
        with pytest.raises(InputError, match="has been changed"):
            UnfinishedFile(out, "key")
        assert out.read_bytes() == edited
    with pytest.raises(InputError, match="has been changed"):
        begun.append("third\n", {"rows": 3})


def test_a_users_file_under_the_markers_name_is_left_alone(tmp_path):
    (tmp_path / "out.csv.unfinished").write_text("my draft")
    with pytest.raises(InputError, match="nothing is overwritten"):
        UnfinishedFile(tmp_path / "out.csv", "key")


def test_unnamed_and_repeated_columns_come_back_as_they_were(command, tmp_path):
    (tmp_path / "new.csv").write_bytes(",text,note,note,\nk1,zzz,@ann,café,+44\n".encode("cp1252"))
    arguments = ["predict", "run", tmp_path / "new.csv", "--to"]
    assert "--encoding" in command(*arguments, tmp_path / "out.csv", status=2)
    for name in ("out.csv", "out.jsonl"):
        command(*arguments, tmp_path / name, "--encoding", "cp1252")
    assert (tmp_path / "out.csv").read_text() == ",text,note,note,,prediction\nk1,zzz,@ann,café,+44,-1\n"
    cells = {"": "k1", "text": "zzz", "note": "@ann", "note.1": "café", ".1": "+44", "prediction": "-1"}
    assert lines(tmp_path / "out.jsonl") == [cells]


def test_nulls_numbers_and_workbooks_come_back_as_they_were(command, tmp_path):
    (folder := tmp_path / "new").mkdir()
    (folder / "a.jsonl").write_text('{"text": "zzz", "more": {"n": [0.10000000000000000001]}}')
    row = {"text": "zzz", "customer": {"name": "Ann", "phone": None}, "raw": b"\xff"}
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist([row]), folder / "b.parquet")
    workbook = openpyxl.Workbook()
    for cells in (["New tickets"], ["id", "text"], [7, "zzz"]):
        workbook.active.append(cells)
    workbook.save(folder / "c.xlsx")
    command("predict", "run", folder / "*", "--to", tmp_path / "out.jsonl")
    assert (tmp_path / "out.jsonl").read_text().splitlines() == [
        '{"text": "zzz", "more": {"n": [0.10000000000000000001]}, "prediction": "-1"}',
        '{"text": "zzz", "customer": {"name": "Ann", "phone": null}, "raw": "/w==", "prediction": "-1"}',
        '{"id": "7", "text": "zzz", "prediction": "-1"}',
    ]


@pytest.fixture
def to_answer(tmp_path):
    """The rows of a file, as the cells of each and its prompt's text, for a job that skips bad rows."""

    def to_answer(content, name="new.csv", trained_on="prompt,completion\na,b\n", **data):
        (tmp_path / "train.csv").write_text(trained_on)
        (tmp_path / name).write_text(content)
        data = {"train": str(tmp_path / "train.csv"), "on_bad_row": "skip", "seq_len": 64} | data
        job = read_job({"model": {"architecture": {"model_type": "qwen3"}}, "data": data})
        rows = RowsToAnswer(str(tmp_path / name), data_of(job), load_tokenizer(spec_of(job)), "utf-8", converses=True)
        return [([value for _, value in row.cells], row.prompt and row.prompt.text) for row in rows]

    return to_answer


BODY = {"columns": {"prompt": "body", "completion": "label"}}
TICKET = {"format": {"prompt": "{subject}: {body}", "completion": "{label}"}}


@pytest.mark.parametrize(
    ("content", "job", "message"),
    [
        ("text\na\n", BODY, "the job reads 'body'"),
        ("text\na\n", {}, "would be continued as running text"),
        ("other\na\n", {}, "fit no known"),
        ("prompt\na\n", TICKET, "the job reads 'subject', 'body'"),
        ("body\na\n", TICKET, "the job reads 'subject',"),
        ("body\na\n", {"columns": {"prompt": "body", "system": "rules"}}, "the job reads 'rules'"),
        ("body,body\na,b\n", BODY, "two columns have that name"),
        ("prompt,system,system\na,b,c\n", {}, "two columns have that name"),
    ],
)
def test_a_file_that_lacks_the_jobs_columns_is_refused_even_if_bad_rows_are_skipped(content, job, message, to_answer):
    with pytest.raises(InputError, match=message):
        to_answer(content, **job)


@pytest.mark.parametrize(("column", "job"), [("body", BODY), ("prompt", {})])
def test_an_empty_cell_is_not_taken_for_a_missing_column(column, job, to_answer):
    with pytest.raises(InputError, match=f"new.csv:3: {column} is empty. Fix the row"):
        to_answer(f"id,{column}\n1,a\n2,\n", on_bad_row="error", **job)


def test_a_file_may_use_our_name_for_a_column_that_the_job_only_renames(to_answer):
    assert to_answer("prompt\na\n", **BODY) == [(["a"], "a")]


def test_running_text_is_continued_by_a_run_that_learned_running_text(to_answer):
    assert to_answer("id,text\n1,a\n2,\n", trained_on="text\na\n") == [(["1", "a"], "a"), (["2", None], None)]


def test_a_skipped_row_keeps_its_cells(to_answer):
    found = to_answer("id,body\n1,a\n2\n3,b,c\n4,\n", **BODY)
    assert found == [(["1", "a"], "a"), (["2", None], None), (["3", "b", "c"], None), (["4", None], None)]
    found = to_answer('{"body": "a"}\n{"id": 2}\n{"id": 3, oops\n', "new.jsonl", **BODY)
    assert found == [(["a"], "a"), ([2], None), (['{"id": 3, oops'], None)]


def test_bare_texts_bytes_and_class_labels_come_back_as_the_user_knows_them(project):
    datasets = pytest.importorskip("datasets")
    run = outlast.open(project / "run")
    answered = {"text": "aaa", "prediction": "=up"}
    assert run.predict(["aaa"]) == run.predict(pandas.Series(["aaa"])) == run.predict(polars.Series(["aaa"]))
    assert run.predict(["aaa"]) == [answered]
    assert run.predict([{"text": "aaa", "raw": b"x"}]) == [answered | {"raw": b"x"}]
    labelled = datasets.Dataset.from_list([{"text": "aaa", "label": "=up"}]).class_encode_column("label")
    assert run.predict(labelled) == [answered | {"label": "=up"}]
    messages = pandas.Series([{"role": "user", "content": "aaa", "tool_calls": None}]).to_numpy()
    assert run.chat(messages) == "=up"


def test_evaluate_reads_rows_as_the_run_does_unless_the_job_says_how(project):
    run = outlast.open(project / "run")
    rows = [{"text": text, "label": label} for text, label in LABELS.items()]
    evals = {"loss": {"type": "loss", "data": rows}, "say": {"type": "generate", "match": "label", "data": rows}}
    display = Notes()
    scores = outlast.evaluate({"evals": evals}, model=run, display=display)
    spelt_out = {key: run.settings["data"][key] for key in ("format", "system")}
    assert scores == outlast.evaluate({"evals": evals, "data": spelt_out, "model": {"pretrained": run}})
    assert {score["metric"]: score["value"] for score in scores}["accuracy"] == 1 and not display.notes

    own_reading = {"evals": {"loss": evals["loss"]}, "data": {"columns": {"text": "label"}}}
    assert "bits_per_byte" in [score["metric"] for score in outlast.evaluate(own_reading, model=run)]


@pytest.mark.parametrize("settings", [{"type": "loss"}, {"type": "generate", "max_new_tokens": 1}])
def test_evaluate_warns_of_text_that_is_scored_without_its_column(project, settings):
    evals = {"test": settings | {"data": [{"text": "aaa zzz", "kind": "x"}]}}
    display = Notes()
    outlast.evaluate({"evals": evals}, model=project / "base", display=display)
    (warning,) = display.notes
    assert warning.startswith("Warning: evals.test.data: text is scored as running text, without 'kind'.")


def test_a_diff_has_the_whole_answer_where_no_label_was_found(project):
    run = outlast.open(project / "run")
    differing = outlast.diff(run, 0, 150)
    html = differing._repr_html_()
    assert "step 150 gains 40 and loses 0" in html and html.count("<tr") == 21 and "20 more" in html
    row = differing[0]
    assert row["prediction_a"] is None and row["output_a"] == run.predictions("val", step=0)[0]["output"]
