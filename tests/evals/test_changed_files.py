"""An eval's scores are all of the same rows, whatever happens to its files."""

import json
import os
import shutil
from pathlib import Path

import pytest
from support.evals import lively_model, planned, uneven_rows, write_rows
from support.harness_tasks import MULTIPLE_CHOICE, harness_task
from support.jobs import check_evals, score_checkpoint, spec_of

from outlast.api.models.export_writer import export_model
from outlast.api.models.run_models import model_at
from outlast.errors import InputError, OutlastError
from outlast.job.identity import work_keys
from outlast.job.loader import read_job
from outlast.job.resolved import ModelJob
from outlast.job.settings.evals import Export
from outlast.job.settings.job import Job
from outlast.models.chat.tokenizer import load_tokenizer
from outlast.runs.journal.entries import Cause
from outlast.runs.journal.messages import ExitReport
from outlast.supervisor.single_tasks import run_task
from outlast.workers.prepare import prepare
from outlast.workers.run_inputs import job_as_run_began, require_unchanged_models

TEMPLATE = "{% for m in messages %}{{ m.content }}{{ eos_token if m.role == 'assistant' }}{% endfor %}"


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return Path(os.environ["OUTLAST_CACHE"])


def choices(path, count=4):
    return write_rows(path, [{"query": f"q{n}", "choices": ["a", "bb"], "gold": n % 2} for n in range(count)])


def sections(kind, folder):
    """The sections of a job whose eval `it` reads `rows.jsonl`."""
    rows = folder / "rows.jsonl"
    if kind in ("icl", "gauntlet"):
        task = {"dataset_uri": choices(rows), "icl_task_type": "multiple_choice", "num_fewshot": [1]}
        other = task | {"label": "b", "dataset_uri": choices(folder / "other.jsonl")}
        (folder / "tasks.yaml").write_text(json.dumps({"icl_tasks": [task | {"label": "a"}, other]}))
        return {"evals": {"it": {"type": kind} | (task if kind == "icl" else {"tasks": "tasks.yaml"})}}
    uneven_rows(rows)
    return {
        "validation": {"data": {"train": uneven_rows(folder / "train.jsonl", seed=1), "validation": str(rows)}},
        "share": {"data": {"train": str(rows), "validation": 0.5}},
        "loss": {"evals": {"it": {"type": "loss", "data": str(rows)}}},
        "generate": {"evals": {"it": {"type": "generate", "data": str(rows), "max_new_tokens": 2}}},
    }[kind] | ({"evals": {"it": {"type": "loss"}}} if kind in ("validation", "share") else {})


def begin(model, **given):
    """Set-up, and then a function that scores as a worker of that run would."""
    plan = planned(model, **given)
    keys = work_keys(plan.job, check_evals(plan)[0])
    job = Job.model_validate(plan.job.model_dump(mode="json"))
    return lambda: score_checkpoint(job, "it", None, keys)


def lines(file):
    return file.read_text().splitlines(keepends=True)


CHANGES = {
    "edited": lambda file: file.write_text("".join(lines(file)[1:] + lines(file)[1:2])),
    "cut": lambda file: file.write_bytes(file.read_bytes()[:-9]),
    "removed": Path.unlink,
}


@pytest.mark.parametrize("kind", ["validation", "share", "loss", "generate", "icl", "gauntlet"])
def test_a_changed_file_leaves_the_scores_as_they_were_or_is_named(tmp_path, model, cache, kind):
    score = begin(model, **sections(kind, tmp_path))
    before, file = score(), tmp_path / "rows.jsonl"
    assert not before.notes
    for change in CHANGES.values():
        change(file)
        after = score()
        assert (after.metrics, after.rows) == (before.metrics, before.rows)
        assert "rows.jsonl" in after.notes[-1]

        copies = {copy: copy.read_bytes() for copy in (cache / "eval_rows").iterdir()}
        for copy, content in copies.items():
            copy.write_bytes(content.replace(b"1", b"2"))
        with pytest.raises(InputError, match=r"rows\.jsonl"):
            score()
        for copy, content in copies.items():
            copy.write_bytes(content)


def test_an_edited_file_of_tasks_changes_no_score(tmp_path, model):
    score = begin(model, **sections("gauntlet", tmp_path))
    before = score()
    (tmp_path / "tasks.yaml").write_text((tmp_path / "tasks.yaml").read_text().replace("[1]", "[2]"))
    assert score().rows == before.rows


def test_a_harness_task_whose_examples_changed_fails_and_names_its_files(tmp_path, model):
    files = {"test": choices(tmp_path / "test.jsonl"), "train": choices(tmp_path / "examples.jsonl")}
    source = {"data_files": files, "cache_dir": str(tmp_path / "datasets")}
    settings = MULTIPLE_CHOICE | {"dataset_kwargs": source, "fewshot_split": "train", "num_fewshot": 1}
    score = begin(model, evals={"it": {"type": "harness", "tasks": harness_task(tmp_path, "pick", "", settings)}})
    assert not score().notes
    choices(tmp_path / "examples.jsonl", 3)
    with pytest.raises(InputError, match=r"pick\.yaml or .*examples\.jsonl has changed"):
        score()


def test_the_last_releases_work_keys_still_name_the_same_work(tmp_path, model):
    """Another key would void the results that its runs hold."""
    answers = write_rows(tmp_path / "answers.jsonl", [{"context": "q", "answer": "a", "aliases": ["longer"]}] * 2)
    rows = uneven_rows(tmp_path / "train.jsonl")
    evals = {kind: {"type": kind, "data": rows} for kind in ("loss", "generate")}
    evals["icl"] = {"type": "icl", "dataset_uri": answers, "icl_task_type": "generation_task_with_answers"}
    evals["gauntlet"] = sections("gauntlet", tmp_path)["evals"]["it"]
    data = {"train": rows, "validation": 0.3}
    plan = planned(model, data=data, evals=evals)
    keys = work_keys(plan.job, check_evals(plan)[0])
    assert keys.pop("eval/generate") != "de0e84777ea82529", "its answers are judged in another way"
    assert {name: key for name, key in keys.items() if name.startswith("eval/")} == {
        "eval/val": "b1e6106081d158c5",
        "eval/loss": "fcf114a2dc463fb9",
        "eval/icl": "e6b1efd35bbe7470",
        "eval/gauntlet": "d999e5b974973539",
    }


def test_a_run_keeps_its_chat_template_and_refuses_another_model_or_tokenizer(tmp_path, cache):
    (template := tmp_path / "chat.jinja").write_text(TEMPLATE)
    model = {"pretrained": str(lively_model(tmp_path / "model")), "tokenizer": str(lively_model(tmp_path / "words"))}
    data = {"train": uneven_rows(tmp_path / "rows.jsonl"), "chat_template": str(template)}
    began = prepare(read_job({"model": model, "data": data}))

    def reread():
        return load_tokenizer(spec_of(job_as_run_began(ModelJob.model_validate(began.job), began.content)))

    template.write_text("Now: " + TEMPLATE)
    assert reread().chat_template == TEMPLATE
    shutil.rmtree(cache / "chat_templates")
    with pytest.raises(InputError, match=r"chat\.jinja has changed"):
        reread()
    template.write_text(TEMPLATE)
    tokenizer = reread()
    tokenizer.add_tokens(["new"])
    tokenizer.save_pretrained(tmp_path / "words")
    with pytest.raises(InputError, match="words has changed"):
        reread()
    lively_model(tmp_path / "model", seed=1)
    with pytest.raises(InputError, match="model has changed"):
        reread()


def test_only_a_loss_eval_needs_the_teacher_as_it_was(tmp_path, model):
    teacher = shutil.copytree(model, tmp_path / "teacher")
    data = {"train": uneven_rows(tmp_path / "rows.jsonl"), "validation": 0.3}
    plan = planned(model, data=data, train={"teacher": str(teacher)}, evals={"say": {"type": "generate"}})
    require_unchanged_models(plan.job, plan.content, ["val"])
    (teacher / "config.json").write_text("{}")
    require_unchanged_models(plan.job, plan.content, ["say"])
    with pytest.raises(InputError, match="teacher has changed"):
        require_unchanged_models(plan.job, plan.content, ["val"])


def test_a_run_never_compares_scores_of_different_rows(tmp_path, model, cache, run_job, monkeypatch):
    """Its first eval replaces the rows of the second, as a person might while it trains."""
    rows, other = uneven_rows(tmp_path / "rows.jsonl"), uneven_rows(tmp_path / "other.jsonl", 3, seed=2)
    edit = ["sh", "-c", 'cp "$0" "$1"; echo "{}"', other, rows]
    job = {
        "model": {"pretrained": str(model)},
        "data": {"train": uneven_rows(tmp_path / "train.jsonl", seed=1), "validation": 0},
        "train": {"duration": "2steps", "precision": "fp32"},
        "evals": {
            "edit": {"type": "command", "argv": edit, "every": "1steps"},
            "it": {"type": "loss", "data": rows, "every": "1steps"},
        },
        "best": {"metric": "it/loss"},
        "exports": {"model": {"max_drop": {"metric": "it/loss", "relative": 1e-4}}},
    }
    run = run_job(job)
    status = run.status()
    assert (status["state"], Path(rows).read_text()) == ("completed", Path(other).read_text())
    scored = [*status["evals"], *status["exports"]]
    assert [spread["rows"] for each in scored for name, spread in each["spread"].items() if "loss" in name] == [7] * 4

    # Without the copy, `outlast export` scores the checkpoint again. Its files stay when only their scoring fails.
    shutil.rmtree(cache / "eval_rows")
    known = {each["name"]: each for each in status["evals"] if each["step"] == 2}
    references, notes = [], []

    def fail(spawner, folder, role, task, *check):
        if role != "score":
            return run_task(spawner, folder, role, task, *check)
        references.append(task.scoring.reference)
        return ExitReport(Cause.ERROR)

    monkeypatch.setattr("outlast.supervisor.single_tasks.run_task", fail)
    with pytest.raises(OutlastError, match="was written whole and is kept"), model_at(run, 2) as chosen:
        export_model(chosen, run.path, Export(), tmp_path / "out", known, score=True, note=notes.append)
    assert references[0]["it"]["spread"]["loss"]["rows"] == 3 and (tmp_path / "out/model.safetensors").exists()
    assert "rows.jsonl has changed" in "".join(notes)

    again = run_job(job).status()
    assert [(e["step"], e["spread"]["loss"]["rows"]) for e in again["evals"] if e["name"] == "it"] == [
        (0, 3),
        (1, 3),
        (2, 3),
    ]
    assert again["exports"][0]["spread"]["it/loss"]["rows"] == 3
