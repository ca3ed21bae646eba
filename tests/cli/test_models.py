import json
import random
import shutil

import pytest
from support.evals import lively_model, uneven_rows, words, write_rows
from support.models import TINY
from support.runs import write_job

from outlast.job.loader import read_job
from outlast.runs.views.reader import Run
from outlast.storage.store import open_store
from outlast.supervisor.start import start

PROMPT = "red fox"


@pytest.fixture(scope="module")
def project(tmp_path_factory, spawner):
    """A folder with a job, and its finished run in `run`."""
    folder, generator = tmp_path_factory.mktemp("project"), random.Random(0)
    rows = [{"query": words(generator), "choices": [words(generator) for _ in "abc"], "gold": 0} for _ in range(12)]
    job = {
        "model": {"pretrained": lively_model(folder / "base"), "lora": {}},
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
    assert Run(open_store(folder / "run")).state == "completed"
    return folder


@pytest.fixture
def run(project):
    return Run(open_store(project / "run"))


def flat(results):
    return {f"{name}/{metric}": value for name, metrics in results.items() for metric, value in metrics.items()}


def test_eval_repeats_the_runs_scores_for_the_starting_model_and_each_export(outlast, run):
    status = run.status()
    at_start = {each["name"]: each["metrics"] for each in status["evals"] if each["step"] == 0}
    assert flat(json.loads(outlast("eval", "job.yaml", "--json"))) == pytest.approx(flat(at_start))
    assert len(status["exports"]) == 3
    for export in status["exports"]:
        printed = outlast("eval", "job.yaml", "--model", f"run/exports/{export['name']}", "--json")
        assert flat(json.loads(printed)) == pytest.approx(export["metrics"])


def test_eval_with_a_model_needs_only_evals(outlast, project):
    write_job(project, {"evals": {"held": {"type": "loss", "data": "rows.jsonl"}}}, "only.yaml")
    table = outlast("eval", "only.yaml", "evals.held.limit=5", "--model", "run/exports/small")
    assert table.splitlines()[1].split()[:2] == ["held/loss", "5"] and "±" in table.splitlines()[1]
    assert "does not exist" in outlast("eval", "job.yaml", "--model", "./absent", status=2)


def test_a_bad_eval_exits_2_with_its_place_before_any_training(outlast, project, run_job, tmp_path):
    from outlast.errors import InputError

    bad = write_rows(tmp_path / "bad.jsonl", [{"query": "q", "choices": ["a", "b"], "gold": gold} for gold in (0, 2)])
    assert "bad.jsonl:2: gold is 2" in outlast("eval", "job.yaml", f"evals.pick.dataset_uri={bad}", status=2)
    with pytest.raises(InputError, match=r"bad\.jsonl:2: gold is 2"):
        run_job(project / "job.yaml", f"evals.pick.dataset_uri={bad}")
    assert not (tmp_path / "run/attempts").exists()


def test_export_of_an_earlier_step_is_scored_beside_its_checkpoint(outlast, run, tmp_path):
    printed = outlast("export", "run", "--step", 4, "--format", "int8", "--to", tmp_path / "a b" / "out")
    before = next(each for each in run.status()["evals"] if (each["name"], each["step"]) == ("val", 4))["metrics"]
    assert f"{before['loss']:.4f} ±" in next(line for line in printed.splitlines() if line.startswith("val/loss"))
    card = (tmp_path / "a b/out/README.md").read_text()
    assert "step 4" in card and "| - |" not in card.partition("pick/0-shot/accuracy")[2].partition("\n")[0]
    assert [path.name for path in (tmp_path / "a b").iterdir()] == ["out"]


def test_an_export_that_fails_leaves_nothing(outlast, project, tmp_path):
    damaged = shutil.copytree(project / "run", tmp_path / "run", symlinks=True)
    for file in damaged.glob("attempts/*/checkpoints/*8/*model*.safetensors"):
        file.write_bytes(file.read_bytes()[:-1] + b"?")
    assert ".safetensors" in outlast("export", damaged, "--to", tmp_path / "out", status=1)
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
def test_a_wrong_request_exits_2_and_says_what_there_is(outlast, arguments, message):
    assert message in outlast(*arguments, status=2)


def test_chat_gives_the_answers_that_the_run_stored(outlast, run):
    from outlast.text import printable

    sources = {(): {"step": 8}, ("--step", 0): {"step": 0}, ("--export", "small"): {"export": "small"}}
    answers = [outlast("chat", "run", *flags, "--prompt", PROMPT, "--max-new-tokens", 8) for flags in sources]
    assert answers == [printable(run.predictions("say", **of)[0]["prediction"]) + "\n" for of in sources.values()]
    assert answers[0] != answers[1]


def test_a_conversation_remembers_its_earlier_turns(outlast):
    alone = outlast("chat", "run", "--max-new-tokens", 8, typed=f"{PROMPT}\n")
    twice = outlast("chat", "run", "--max-new-tokens", 8, typed=f"{PROMPT}\n\n{PROMPT}\n")
    assert twice.startswith(alone) and twice.removeprefix(alone) not in ("", alone)


def test_diff_shows_exactly_the_rows_that_changed(outlast, run):
    sides = zip(run.predictions("pick", 0), run.predictions("pick", export="small"), strict=True)
    changed = [a["id"] for a, b in sides if a["prediction"] != b["prediction"]]
    lines = outlast("diff", "run", 0, "small", "--eval", "pick", "--json").splitlines()
    assert changed and [json.loads(line)["a"]["id"] for line in lines] == changed
    shown = outlast("diff", "run", 0, "small")
    assert f"pick: {len(changed)} of 12 rows differ" in shown and f"row {changed[0]}" in shown and "val:" not in shown
    assert "pick: 0 of 12 rows differ" in outlast("diff", "run", 8, "model")
    assert "loss " in outlast("diff", "run", 4, 8, "--eval", "val")


def test_a_job_with_no_training_quantizes_and_its_gate_fails_only_that_export(project, run_job, outlast):
    gate = {"metric": "held/loss", "relative": 0}
    job = {"model": {"pretrained": project / "run/exports/model"}, "train": {"precision": "fp32"}}
    job["evals"] = {"held": {"type": "loss", "data": project / "rows.jsonl"}}
    job["exports"] = {"same": {"max_drop": gate}, "small": {"format": "w4a8", "max_drop": gate}}
    run = run_job(job)
    status = run.status()
    assert (run.exit_status, [export["name"] for export in status["exports"]]) == (1, ["same"])
    assert "% worse" in status["failed_exports"][0]["message"]
    assert outlast("chat", run.path, "--prompt", PROMPT) == outlast("chat", "run", "--prompt", PROMPT)


def test_a_pretraining_run_on_s3_gates_its_best_step_and_continues_text(s3, run_job, outlast, tmp_path):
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
    assert outlast("chat", s3, "--export", "model", "--prompt", "ab", "--max-new-tokens", 4) == "cabc\n"


@pytest.fixture
def hub(writable_hub):
    return writable_hub


def test_push_uploads_to_a_private_repository_unless_told_otherwise(outlast, hub, project, monkeypatch):
    before = set(project.iterdir())
    assert "me/tuned" in outlast("export", "run", "--export", "small", "--push", "me/tuned")
    assert hub.uploads["me/tuned"] == {it.name: it.read_bytes() for it in (project / "run/exports/small").iterdir()}
    outlast("export", "run", "--format", "gguf", "--no-score", "--push", "me/open", "--public")
    assert sorted(hub.uploads["me/open"]) == ["Modelfile", "README.md", "model.gguf"]
    private, public = (hub.uploads[name]["README.md"].decode() for name in ("me/tuned", "me/open"))
    assert "as follows" in private and "as follows" not in public and "curl" not in public
    assert "Scoring was turned off" in public and "no evals" not in public
    assert hub.is_private == {"me/tuned": True, "me/open": False} and set(project.iterdir()) == before
    assert "exists and is public" in outlast("export", "run", "--push", "me/open", status=2)
    assert "NAME or OWNER/NAME" in outlast("export", "run", "--push", "a/b/c", status=2)
    monkeypatch.setenv("HF_TOKEN", "hf_wrong")
    message = outlast("export", "run", "--push", "me/other", status=2)
    assert "HF_TOKEN" in message and "hf_wrong" not in message
