import asyncio
import json
import logging
import os
import random
import shutil
import signal
import sys
import weakref
from pathlib import Path

import numpy as np
import pandas
import pytest
import torch
from support.commands import Notes
from support.evals import lively_model, uneven_rows, words, write_rows
from support.models import TINY
from support.runs import write_job
from transformers.utils import logging as transformers_logging

import outlast
from outlast.api.models import loaded_model
from outlast.errors import InputError
from outlast.job.loader import read_job
from outlast.storage.store import open_store
from outlast.supervisor.start import start
from outlast.text import escape_control_characters, score_text

PROMPT = "red fox"


@pytest.fixture(scope="module")
def project(tmp_path_factory, spawner):
    """A folder with a job, and its finished run in `run`."""
    folder, generator = tmp_path_factory.mktemp("project"), random.Random(0)
    rows = [{"query": words(generator), "choices": [words(generator) for _ in "abc"], "gold": 0} for _ in range(12)]
    job = {
        "model": {"pretrained": lively_model(folder / "base"), "lora": {}},
        "drift": False,
        "data": {"train": uneven_rows(folder / "rows.jsonl", 12), "validation": 0.25},
        "train": {"duration": "8steps", "lr": 0.03, "precision": "fp32"},
        "checkpoint": {"every": "4steps"},
        "evals": {
            "val": {"every": "4steps"},
            "pick": {"type": "icl", "dataset_uri": write_rows(folder / "pick.jsonl", rows)}
            | {"icl_task_type": "multiple_choice"},
            "say": {"type": "generate", "prompts": PROMPT, "max_new_tokens": 8},
        },
        "exports": {"model": {}, "small": {"format": "int4"}, "lora": {"format": "adapter"}},
    }
    start(read_job(write_job(folder, job)), open_store(folder / "run"), spawner, False, None)
    assert outlast.open(folder / "run").state == "completed"
    return folder


@pytest.fixture
def run(project):
    return outlast.open(project / "run")


def flat(results):
    return {f"{name}/{metric}": value for name, metrics in results.items() for metric, value in metrics.items()}


def test_eval_repeats_the_runs_scores_for_the_starting_model_and_each_export(command, run):
    status = run.status()
    at_start = {each["name"]: each["metrics"] for each in status["evals"] if each["step"] == 0}
    printed = flat(json.loads(command("eval", "job.yaml", "--json")))
    assert printed == pytest.approx(flat(at_start))
    assert printed == {f"{row['eval']}/{row['metric']}": row["value"] for row in outlast.evaluate("job.yaml")}
    assert len(status["exports"]) == 3
    for export in status["exports"]:
        printed = command("eval", "job.yaml", "--model", f"run/exports/{export['name']}", "--json")
        assert flat(json.loads(printed)) == pytest.approx(export["metrics"])


def test_eval_with_a_model_needs_only_evals(command, project):
    write_job(project, {"evals": {"held": {"type": "loss", "data": "rows.jsonl"}}}, "only.yaml")
    table = command("eval", "only.yaml", "evals.held.limit=5", "--model", "run/exports/small")
    assert table.splitlines()[1].split()[:2] == ["held/loss", "5"] and " to " in table.splitlines()[1]
    frame = pandas.read_json(project / "rows.jsonl", lines=True, dtype=False)
    job = {"evals": {"held": {"type": "loss", "data": frame, "limit": 5}}}
    loss = outlast.evaluate(job, model=Path("run/exports/small"))[0]
    assert table.splitlines()[1].split(maxsplit=2) == ["held/loss", "5", score_text(loss["value"], loss)]
    printed = command(
        "eval", "only.yaml", "evals.held.limit=5", "--model", "run/exports/small", "--json", "--intervals"
    )
    assert json.loads(printed)[0] == loss and loss["low"] < loss["value"] < loss["high"]
    assert "does not exist" in command("eval", "job.yaml", "--model", "./absent", status=2)


def test_a_bad_eval_exits_2_with_its_place_before_any_training(command, project, run_job, tmp_path):
    bad = write_rows(tmp_path / "bad.jsonl", [{"query": "q", "choices": ["a", "b"], "gold": gold} for gold in (0, 2)])
    assert "bad.jsonl:2: gold is 2" in command("eval", "job.yaml", f"evals.pick.dataset_uri={bad}", status=2)
    with pytest.raises(InputError, match=r"bad\.jsonl:2: gold is 2"):
        run_job(project / "job.yaml", f"evals.pick.dataset_uri={bad}")
    assert not (tmp_path / "run/attempts").exists()


def test_export_of_an_earlier_step_is_scored_beside_its_checkpoint(command, run, tmp_path, monkeypatch):
    results, export = [], outlast.Run.export

    def noting_export(*arguments, **options):
        before = process_state()
        results.append(export(*arguments, **options))
        assert process_state() == before
        return results[0]

    monkeypatch.setattr(outlast.Run, "export", noting_export)
    printed = command("export", "run", "--step", 4, "--format", "int8", "--to", tmp_path / "a b" / "out")
    before = next(each for each in run.status()["evals"] if (each["name"], each["step"]) == ("val", 4))["metrics"]
    losses = {row["export"]: row for row in results[0].scores() if (row["eval"], row["metric"]) == ("val", "loss")}
    assert losses[None]["value"] == before["loss"] != losses["int8"]["value"]
    line = next(line for line in printed.splitlines() if line.startswith("val/loss"))
    assert all(loss["low"] and score_text(loss["value"], loss) in line for loss in losses.values())
    card = (tmp_path / "a b/out/README.md").read_text()
    assert "step 4" in card and "| - |" not in card.partition("pick/0-shot/accuracy")[2].partition("\n")[0]
    assert [path.name for path in (tmp_path / "a b").iterdir()] == ["out"]


def test_an_export_that_fails_leaves_nothing(command, project, tmp_path):
    damaged = shutil.copytree(project / "run", tmp_path / "run", symlinks=True)
    for file in damaged.glob("attempts/*/checkpoints/*8/*model*.safetensors"):
        file.write_bytes(file.read_bytes()[:-1] + b"?")
    assert ".safetensors" in command("export", damaged, "--to", tmp_path / "out", status=1)
    assert [path.name for path in tmp_path.iterdir()] == ["run"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["export", "run", "--to", "base"], "nothing is overwritten"),
        (["export", "run", "--to", "s3://bucket/model"], "local folder"),
        (["export", "run", "--step", 5], "Kept: 4, 8"),
        (["export", "run", "--format", "onnx"], "'int8', 'int4'"),
        (["export", "run", "--format", "int4", "--group-size", 24], "do not divide"),
        (["export", "run", "--format", "adapter", "--step", 0], "no adapters"),
        (["chat", "run", "--export", "tiny"], "It has: model, small, lora"),
        (["chat", "run", "--export", "small", "--step", 4], "not both"),
        (["chat", "run", "--prompt", "a" * 5000], "Shorten it"),
        (["diff", "run", 0, 7], "no rows for step 7"),
        (["diff", "run", 0, 8, "--eval", "copa"], "It has: val, pick, say"),
    ],
)
def test_a_wrong_request_exits_2_and_says_what_there_is(command, arguments, message):
    assert message in command(*arguments, status=2)


def test_chat_gives_the_answers_that_the_run_stored(command, run):
    sources = {(): {"step": 8}, ("--step", 0): {"step": 0}, ("--export", "small"): {"export": "small"}}
    answers = [command("chat", "run", *flags, "--prompt", PROMPT, "--max-new-tokens", 8) for flags in sources]
    assert answers == [
        escape_control_characters(run.predictions("say", **of)[0]["prediction"]) + "\n" for of in sources.values()
    ]
    assert answers[0] != answers[1]
    returned = [run.chat(PROMPT, max_new_tokens=8, display=Notes(), **source) for source in sources.values()]
    assert answers == [f"{escape_control_characters(answer)}\n" for answer in returned]


def test_a_conversation_remembers_its_earlier_turns(command, run):
    alone = command("chat", "run", "--max-new-tokens", 8, typed=f"{PROMPT}\n")
    twice = command("chat", "run", "--max-new-tokens", 8, typed=f"{PROMPT}\n\n{PROMPT}\n")
    assert twice.startswith(alone) and twice.removeprefix(alone) not in ("", alone)
    conversation = run.conversation()
    first, second = (conversation.say(PROMPT, 8).answer for _ in range(2))
    assert twice == f"{escape_control_characters(first)}\n{escape_control_characters(second)}\n"
    assert run.chat(conversation.messages[:3], max_new_tokens=8, display=Notes()) == second


@pytest.mark.parametrize(
    ("prompt", "message"),
    [
        ([], "Give a text, or a list of messages"),
        ({"role": "user", "content": "a"}, "Give a text, or a list of messages"),
        (["Hello"], "Message 1 needs a role"),
        ([{"role": "user", "content": "a"}, {"role": "bot", "content": "b"}], "Message 2 needs a role"),
        ([{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}], "End with the user's turn"),
    ],
)
def test_wrong_messages_are_refused(run, prompt, message):
    with pytest.raises(InputError, match=message):
        run.chat(prompt)


def test_one_model_is_kept_between_calls_and_freed_before_another_is_loaded(run, monkeypatch):
    loaded, load_model = [], loaded_model.load_model

    def noting_load(*arguments):
        assert all(model() is None for model in loaded), "two models are in memory"
        model = load_model(*arguments)
        loaded.append(weakref.ref(model))
        return model

    monkeypatch.setattr(loaded_model, "load_model", noting_load)
    outlast.unload_model()
    options = {"max_new_tokens": 8, "display": Notes()}
    answer = run.chat(PROMPT, **options)
    assert outlast.open(run.path).predict([{"prompt": PROMPT}], step=8, **options)[0]["prediction"] == answer
    assert len(loaded) == 1
    assert run.chat(PROMPT, step=0, **options) != answer and len(loaded) == 2
    outlast.unload_model()
    assert loaded[1]() is None


def process_state():
    loggers = [logging.getLogger(name) for name in ("", "outlast", "transformers.generation.configuration_utils")]
    return {
        "folder": Path.cwd(),
        "environment": dict(os.environ),
        "path": list(sys.path),
        "generators": (random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()),
        "torch": (torch.get_num_threads(), torch.is_grad_enabled(), torch.get_default_dtype()),
        "signals": [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)],
        "logging": [(logger.level, list(logger.filters), list(logger.handlers)) for logger in loggers],
        "progress bars": transformers_logging.is_progress_bar_enabled(),
    }


def test_the_functions_print_nothing_and_leave_the_process_as_it_was(run, project, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(logging.getLogger("transformers.generation.configuration_utils"), "filters", [])
    transformers_logging.enable_progress_bar()
    outlast.unload_model()
    quiet = {"display": outlast.Display()}

    def refused_check():
        with pytest.raises(InputError, match="no such file"):
            outlast.check(project / "job.yaml", ["data.train=absent.jsonl"], **quiet)

    calls = {
        "check": lambda: outlast.check(project / "job.yaml", **quiet),
        "evaluate": lambda: outlast.evaluate(project / "job.yaml", model=project / "run/exports/lora", **quiet),
        "chat": lambda: run.chat(PROMPT, max_new_tokens=2, **quiet),
        "predict": lambda: run.predict([{"prompt": PROMPT}], export="model", max_new_tokens=2, **quiet),
        "refused": refused_check,
    }

    async def in_an_event_loop():
        for name, call in calls.items():
            before = process_state()
            call()
            assert process_state() == before, name

    capsys.readouterr()
    with torch.no_grad():
        asyncio.run(in_an_event_loop())
    assert capsys.readouterr() == ("", "")


def test_scores_are_flat_and_hold_all_that_the_status_does(run):
    status, scores = run.status(), pandas.DataFrame(run.scores())
    assert list(scores.columns) == ["eval", "metric", "step", "export", "value", "rows", "low", "high"]
    of_checkpoints = scores[scores["export"].isna()]
    assert [(row.eval, row.step, row.metric, row.value) for row in of_checkpoints.itertuples()] == [
        (result["name"], result["step"], metric, value)
        for result in status["evals"]
        for metric, value in result["metrics"].items()
    ]
    for export in status["exports"]:
        own = scores[scores["export"] == export["name"]]
        assert {f"{row.eval}/{row.metric}": row.value for row in own.itertuples()} == export["metrics"]
        assert set(own["step"]) == {8}
    assert set(scores[scores["eval"] == "pick"]["rows"]) == {12}
    last = run.scores(stderr=True)[-1]
    assert last["stderr"] == status["exports"][-1]["spread"][f"{last['eval']}/{last['metric']}"]["stderr"]
    assert "val/loss" in run._repr_html_() and "small (int4)" in run._repr_html_()


def test_an_export_is_downloaded_whole_and_over_nothing(command, run, tmp_path):
    downloaded = outlast.download(run, "small", to=tmp_path / "function")
    assert command("download", "run", "small", "--to", tmp_path / "command").startswith("Export small is in")
    stored = {file.name: file.read_bytes() for file in Path(run.path, "exports/small").iterdir()}
    for folder in (downloaded.path, tmp_path / "command"):
        assert {file.name: file.read_bytes() for file in folder.iterdir()} == stored
    with pytest.raises(InputError, match="holds files already"):
        outlast.download(run, to=downloaded.path)


def test_diff_shows_exactly_the_rows_that_changed(command, run):
    sides = zip(run.predictions("pick", 0), run.predictions("pick", export="small"), strict=True)
    changed = [a["id"] for a, b in sides if a["prediction"] != b["prediction"]]
    lines = command("diff", "run", 0, "small", "--eval", "pick", "--json").splitlines()
    assert changed and [json.loads(line)["a"]["id"] for line in lines] == changed
    shown = command("diff", "run", 0, "small")
    assert f"pick: {len(changed)} of 12 rows differ" in shown and f"row {changed[0]}" in shown and "val:" not in shown
    assert "pick: 0 of 12 rows differ" in command("diff", "run", 8, "model")
    assert "loss " in command("diff", "run", 4, 8, "--eval", "val")
    rows = outlast.diff(run, 0, "small", eval="pick")
    assert [(row["id"], row["prediction_a"], row["correct_b"]) for row in rows] == [
        (pair["a"]["id"], pair["a"]["prediction"], pair["b"]["correct"]) for pair in map(json.loads, lines)
    ]


def test_a_job_with_no_training_quantizes_and_its_gate_fails_only_that_export(project, run_job, command):
    gate = {"metric": "held/loss", "relative": 0}
    job = {"model": {"pretrained": project / "run/exports/model"}, "train": {"precision": "fp32"}}
    job["evals"] = {"held": {"type": "loss", "data": project / "rows.jsonl"}}
    job["exports"] = {"same": {"max_drop": gate}, "small": {"format": "w4a8", "max_drop": gate}}
    run = run_job(job)
    status = run.status()
    assert (run.exit_status, [export["name"] for export in status["exports"]]) == (1, ["same"])
    assert (
        "% worse, and max_drop allows 0%. On these 12 rows, the 95% interval" in status["failed_exports"][0]["message"]
    )
    assert "same passes its gate" in command("status", run.path)
    assert "passes its gate" in Path(status["exports"][0]["path"], "README.md").read_text()
    assert command("chat", run.path, "--prompt", PROMPT) == command("chat", "run", "--prompt", PROMPT)


def test_a_pretraining_run_on_s3_gates_its_best_step_and_continues_text(s3, run_job, command, tmp_path):
    (tmp_path / "text.txt").write_text("abc" * 400)
    job = {
        "model": {"architecture": {"model_type": "qwen3", **TINY}},
        "data": {"train": tmp_path / "text.txt", "seq_len": 16, "validation": 0.05},
        "train": {"duration": "40steps", "lr": 0.02, "precision": "fp32"},
        "evals": {"val": {"every": "20steps"}, "final": {"type": "loss", "limit": 1}},
        # The worst loss, so that the export is of a step that `final` would not have scored.
        "best": {"metric": "val/loss", "mode": "max"},
        "exports": {"model": {"max_drop": {"metric": "final/loss", "relative": 0.01}}},
    }
    status = run_job(job, dir=s3).status()
    assert [export["step"] for export in status["exports"]] == [20], status["message"]
    assert command("chat", s3, "--export", "model", "--prompt", "ab", "--max-new-tokens", 4) == "cabc\n"


@pytest.fixture
def hub(writable_hub):
    return writable_hub


def test_push_uploads_to_a_private_repository_unless_told_otherwise(command, hub, project, monkeypatch):
    before = set(project.iterdir())
    assert "me/tuned" in command("export", "run", "--export", "small", "--push", "me/tuned")
    assert hub.uploads["me/tuned"] == {it.name: it.read_bytes() for it in (project / "run/exports/small").iterdir()}
    pushed = outlast.open("run").export(format="gguf", score=False, push="me/open", public=True)
    assert (pushed.step, pushed.path, pushed.scores(), pushed.upload.card) == (8, None, [], "README.md")
    assert sorted(hub.uploads["me/open"]) == ["Modelfile", "README.md", "model.gguf"]
    private, public = (hub.uploads[name]["README.md"].decode() for name in ("me/tuned", "me/open"))
    assert "as follows" in private and "as follows" not in public and "curl" not in public
    assert "Scoring was turned off" in public and "no evals" not in public
    assert hub.is_private == {"me/tuned": True, "me/open": False} and set(project.iterdir()) == before
    assert "exists and is public" in command("export", "run", "--push", "me/open", status=2)
    assert "NAME or OWNER/NAME" in command("export", "run", "--push", "a/b/c", status=2)
    monkeypatch.setenv("HF_TOKEN", "hf_wrong")
    message = command("export", "run", "--push", "me/other", status=2)
    assert "HF_TOKEN" in message and "hf_wrong" not in message
