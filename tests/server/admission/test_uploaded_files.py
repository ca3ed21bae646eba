import json
import shutil

import pytest
from support.models import tiny_model
from support.runs import write_job
from support.service import small_job

from outlast import InputError
from outlast.job.loader import read_job
from outlast.runs.bundle.files import collect_upload


def test_a_job_scores_the_same_on_the_server_with_only_what_was_uploaded(routes, finish, run_job, tmp_path):
    (home := tmp_path / "my [old] work").mkdir()
    job = small_job(home, model={"pretrained": "base", "lora": {"rank": 2}})
    (tiny_model(home / "base") / "training_args.bin").write_text("never sent")
    for name in ("parts/a/1.jsonl", "parts/2.jsonl"):
        (home / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(home / "train.jsonl", home / name)
    (home / "held out").mkdir()
    (home / "held out/é\u00a01.jsonl").write_text(json.dumps({"prompt": "unseen", "completion": "yes"}))
    (home / "chat.j2").write_text("{% for m in messages %}{{ m.content }}{{ eos_token }}{% endfor %}")
    (home / "sums.jsonl").write_text(json.dumps({"query": "1 + 1 =", "choices": ["2", "3"], "gold": 0}))
    task = {"label": "sums", "dataset_uri": "eval/local_data/sums.jsonl", "icl_task_type": "multiple_choice"}
    (home / "suite").mkdir()
    write_job(home / "suite", {"icl_tasks": [task]}, "tasks.yaml")
    job["data"] = {"train": "parts/**/*.jsonl", "validation": "held out", "chat_template": "chat.j2", "seq_len": 64}
    job["evals"] |= {"suite": {"type": "gauntlet", "tasks": "suite/tasks.yaml"}}
    file = write_job(home, job | {"exports": {}, "drift": False})
    run, local = routes.user("ada").submit(file), run_job(file).status()
    shutil.rmtree(home)
    remote = finish(run.id)
    assert remote["state"] == "completed" and len(remote["evals"]) == 4
    assert [each["metrics"] for each in remote["evals"]] == [each["metrics"] for each in local["evals"]]
    assert "my [old] work" not in json.dumps(remote) and not list(routes.folder.rglob("*.bin"))


def test_files_in_an_allowed_folder_stay_where_they_are(routes, tmp_path):
    run = routes.user("ada").submit(small_job(tmp_path / "allowed"))
    assert run.status()["settings"]["data"]["train"][0]["path"] == str(tmp_path / "allowed/train.jsonl")
    assert not (routes.folder / "uploads").exists()


def test_code_goes_with_its_modules_and_the_files_that_it_names(tmp_path):
    sent = ["loop.py", "lib/more.py", "rows.txt", "shards/1.npy", "score.sh"]
    for name in [*sent, "notes.txt", ".env", "env/pyvenv.cfg", "env/lib/site.py", "runs/a/journal/x.py"]:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    job = {"entrypoint": "loop.py:main", "params": {"rows": "rows.txt", "more": ["shards", ".", "x" * 999]}}
    job = read_job(write_job(tmp_path, job | {"evals": {"a": {"type": "command", "argv": ["./score.sh"]}}}))
    tree, files = collect_upload(job, {"trusted": True, "allowed": []})
    assert (tree["entrypoint"], tree["workdir"]) == ("upload://workdir/loop.py:main", "upload://workdir")
    assert sorted(files) == sorted(f"workdir/{name}" for name in sent)
    assert collect_upload(job, {"trusted": False, "allowed": []})[1] == {}


def test_a_refusal_names_the_line_of_the_job_file_and_comes_before_any_upload(routes, tmp_path):
    ada, file = routes.user("ada"), tmp_path / "job.yaml"
    small_job(tmp_path)
    file.write_text("model: {pretrained: lab/a}\ndata: {train: train.jsonl}\nbudget: {time: 1h}\ncompute: {nodes: 2}\n")
    with pytest.raises(InputError, match=r"job.yaml:4: compute.nodes: a submitted job cannot choose"):
        ada.submit(file)
    (tmp_path / "train.jsonl").write_bytes(b" " * 2_100_000)
    with pytest.raises(InputError, match=r"take 2.1 MB, and the server's limit is 2 MB"):
        ada.submit(file, ["compute.nodes=1"])
    (tmp_path / "train.jsonl").unlink()
    with pytest.raises(InputError, match=r"job.yaml:2: .*train.jsonl does not exist here"):
        ada.submit(file, ["compute.nodes=1"])
    assert not (routes.folder / "uploads").exists()
