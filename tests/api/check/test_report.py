import json
from pathlib import Path

import pandas
import pytest
from support.models import tiny_model
from support.runs import write_job
from support.service import small_job

import outlast
from outlast.cli.main import build_app
from outlast.errors import InputError

LONG = "one two three four five six seven eight nine"


@pytest.fixture
def check(tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def check(job, *arguments, **files):
        for name, rows in files.items():
            (tmp_path / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
        capsys.readouterr()
        build_app()(["check", write_job(tmp_path, job).name, *arguments], standalone_mode=False)
        output = capsys.readouterr().out
        return json.loads(output) if "--json" in arguments else output

    return check


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return {"pretrained": str(tiny_model(tmp_path_factory.mktemp("model"))), "lora": {"rank": 2}}


def rows(*pairs):
    return [{"prompt": prompt, "completion": completion} for prompt, completion in pairs]


def test_check_finds_each_kind_of_data_fault(check, model):
    job = {
        "model": model,
        "data": {
            "train": "train.jsonl",
            "validation": "val.jsonl",
            "seq_len": 60,
            "chat_template": "none",
            "on_bad_row": "skip",
        },
        "evals": {"quiz": {"type": "icl", "dataset_uri": "quiz.jsonl", "icl_task_type": "multiple_choice"}},
    }
    files = {
        "train": rows(
            ("e", "b"), (LONG, "ten"), ("e", "b"), ("c", ""), ("x" * 70, "lost"), ("d", "y" * 68), ("a", "seen")
        ),
        "val": rows(("A ", "other"), ("fresh", "b"), ("one two", "b")),
        "quiz": [{"query": query, "choices": ["a", "b"], "gold": 0} for query in (f"Q: {LONG.upper()}\nA:", "new")],
    }
    data = check(job, "--json", **files)["data"]
    (source,) = data["sources"]
    assert (source["shapes"], source["bad_rows"]["count"]) == ({"prompt and completion": 6}, 1)
    assert data["train"] == {"examples": 3, "tokens": 3 + 48 + 3, "longest": 48}
    cut = data["truncation"]
    assert (cut["shortened"], cut["dropped"], cut["learned_tokens"], cut["learned_tokens_lost"]) == (0, 2, 87, 74)
    histogram = data["lengths"]["histogram"]
    assert [sum(each["rows"] for each in histogram if (each["from"] > 60) == over) for over in (False, True)] == [4, 2]
    assert data["duplicates"]["count"] == 1
    assert [(found["name"], found["shared"], found["rows"]) for found in data["shared"]] == [
        ("validation", 0, 3),
        ("eval quiz", 1, 2),
    ]
    text = check(job)
    for expected in (
        "train.jsonl:4: completion is empty",
        "train.jsonl:5 is left out",
        "train.jsonl:3 matches train.jsonl:1",
        "quiz.jsonl:1 matches train.jsonl:2",
        "No errors, 4 warnings. Next: outlast run job.yaml",
    ):
        assert expected in text
    assert not Path("runs").exists()


def test_check_shows_the_plan_and_marks_what_is_learned(check, model):
    job = {"model": model, "data": {"train": "train.jsonl"}, "train": {"batch_size": 4, "duration": "2epochs"}}
    train = rows(*((f"[red]\x1b[2J{n}", f"é{n}") for n in range(50)))
    report = check(job, "--json", "data.shuffle=false", train=train)
    assert (report["steps"], report["trained_parameters"]) == (25, 2 * 2 * (64 + 48 + 48 + 64 + 3 * 96))
    assert report["defaults"] == ["train.objective", "train.lr", "data.seq_len"]
    assert 0 < report["machine"]["needed_memory"] < report["machine"]["available_memory"]
    assert report["data"]["shared"] == [{"name": "validation", "rows": 1, "shared": 0, "first": [], "complete": True}]
    assert report["data"]["samples"][0]["rows"][0]["pieces"][-1] == {"text": "é0<|endoftext|>", "learned": True}

    text = check(job, "data.shuffle=false", "train.kernels=plain")
    assert "│ [red]\\x1b[2J0\n" in text and "\x1b" not in text
    assert "⟦é0<|endoftext|>⟧" in text
    assert "plain: " in text and "outlast's default" in text


def test_the_function_returns_what_the_command_prints(check, model):
    def steady(lines):
        return [line for line in lines if "GB free" not in line]

    job = {"model": model, "data": {"train": "train.jsonl"}}
    values = check(job, "--json", train=rows(*((f"q{n}", "a") for n in range(9)), ("q1", "a")))
    report = outlast.check("job.yaml")
    values["machine"]["available_memory"] = report["machine"]["available_memory"]
    assert dict(report) == values and report.warnings == values["warnings"]
    assert steady(f"{report} Next: outlast run job.yaml".splitlines()) == steady(check(job).splitlines())


def test_a_frame_is_checked_and_its_text_stays_text_in_a_notebook(model, monkeypatch):
    monkeypatch.setenv("FORCE_COLOR", "1")  # as a Jupyter kernel does
    frame = pandas.DataFrame(rows(("<script>alert(1)</script> $a$", "<b>x</b> & y")) * 3).assign(**{"<i>": 1})
    report = outlast.check({"model": model, "data": {"train": frame, "validation": 0}}, samples=1)
    page = report._repr_html_()
    assert "⟦<b>x</b> & y" in str(report) and "\x1b" not in str(report)
    assert report["data"]["train"]["examples"] == 3 and not any(tag in page for tag in ("<script", "<b>x", "<i>"))
    assert "&lt;script&gt;alert(1)" in page and "&lt;i&gt;" in page
    assert '0.25)">&lt;b&gt;x&lt;/b&gt; &amp; y' in page, "only the reply is marked as learned"


def test_learned_tokens_are_coloured_on_a_terminal(check, model, monkeypatch):
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.delenv("NO_COLOR", raising=False)
    text = check({"model": model, "data": {"train": "t.jsonl"}}, t=[{"prompt": "Q", "chosen": "yes", "rejected": "no"}])
    assert "\x1b[1;32myes<|endoftext|>\x1b[0m" in text and "\x1b[1;32mno<|endoftext|>\x1b[0m" in text


def test_a_model_too_large_for_this_machine_is_warned_of(check, tmp_path):
    (tmp_path / "a.txt").write_text("words " * 500)
    architecture = {"model_type": "llama", "hidden_size": 8192, "intermediate_size": 65536, "num_hidden_layers": 100}
    text = check({"model": {"architecture": architecture}, "data": {"train": "a.txt"}})
    assert "6 windows" in text and "more memory than this machine has free" in text


def test_a_mistake_is_given_the_line_of_its_setting(check, model):
    with pytest.raises(InputError, match=r"^job\.yaml:9: .*absent\.jsonl: no such file"):
        check({"model": model, "data": {"train": "absent.jsonl"}})


def test_jobs_without_training_data_are_checked_too(check, model, tmp_path):
    assert "none: the job has no data.train" in check(
        {"model": {"pretrained": model["pretrained"]}, "exports": {"m": {}}}
    )
    (tmp_path / "checked_loop.py").write_text("print('noise')\ndef main(ctx): ...\n")
    assert check({"entrypoint": "checked_loop.py:main"}, "--json")["warnings"] == []
    assert "n=3" in check({"entrypoint": "checked_loop.py:main", "params": {"n": 3}})
    with pytest.raises(InputError, match="no function named mian"):
        check({"entrypoint": "checked_loop.py:mian"})
    (tmp_path / "checked_loop.py").write_text("def mian(ctx): ...\n")
    assert "which imports" in check({"entrypoint": "checked_loop.py:mian"}), "the edited file is read again"


def test_a_branch_is_checked_against_its_parent(check, tmp_path, run_job):
    job = small_job(tmp_path)
    parent = run_job(job).path
    longer = ["train.duration=40examples", "train.batch_size=8", "--from", f"{parent}@4"]
    assert "run at step 4" in check(job, *longer)
    steps = check(job, *longer, "--json")["steps"]
    assert steps == 7 == run_job(job, *longer[:2], dir=tmp_path / "branch", parent=parent).status()["steps"]
    for overrides, message in (([], "is over by step 4"), (["train.optimizer=sgd"], "keeps its parent's model")):
        with pytest.raises(InputError, match=message):
            check(job, *overrides, "--from", parent)
