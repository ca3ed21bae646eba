"""`chat`, `predict` and evals put a job's format around a text once, whichever of the run's models answers."""

import json

import pytest
from support.evals import lively_model, write_rows
from support.runs import write_job

import outlast
from outlast.job.loader import read_job
from outlast.storage.store import open_store
from outlast.supervisor.start import start
from outlast.text import escape_control_characters

SHORT = ("--max-new-tokens", 8)


@pytest.fixture(scope="module")
def project(tmp_path_factory, spawner):
    folder = tmp_path_factory.mktemp("project")
    rows = write_rows(folder / "rows.jsonl", [{"text": "red fox", "kind": "beast"}] * 2)
    job = {
        "model": {"pretrained": lively_model(folder / "base"), "lora": {}},
        "data": {"train": rows, "validation": 0, "format": {"prompt": "Sort: {text}!", "completion": "{kind}"}},
        "train": {"duration": "1steps", "precision": "fp32"},
        "evals": {"say": {"type": "generate", "prompts": "red fox", "max_new_tokens": 8}},
        "exports": {"model": {}},
    }
    start(read_job(write_job(folder, job)), open_store(folder / "run"), spawner, False, None)
    return folder


def test_chat_and_predict_give_one_answer_to_a_bare_text(command, project):
    answers = []
    for number, source in enumerate([(), ("--export", "model"), ("--model", "run/exports/model")]):
        command("predict", "run", "rows.jsonl", "--to", f"{number}.jsonl", "--column", "said", *source, *SHORT)
        answers.append(json.loads((project / f"{number}.jsonl").read_text().splitlines()[0])["said"])
    assert answers[0] and answers == answers[:1] * 3

    assert [row["prediction"] for row in outlast.open(project / "run").predictions("say")] == answers[:1]

    def chat(text, *source):
        return command("chat", "run", "--prompt", text, *source, *SHORT)

    assert chat("red fox") == chat("Sort: red fox!") == chat("red fox", "--export", "model") != chat("Sort: red fox")
    assert chat("red fox") == f"{escape_control_characters(answers[0])}\n"

    (project / "rows.jsonl").unlink()
    outlast.unload_model()
    assert chat("red fox") == f"{escape_control_characters(answers[0])}\n"
