"""The user's own source files are a part of an unnamed job's name, and of the keys of the evals that they judge."""

from pathlib import Path

import pytest

from outlast.job.identity import is_scored_as_now, rows_key, with_code_hashes, work_keys
from outlast.job.loader import read_job

FILES = {
    "judge.py": "import json\nfrom toolbox import counting\n",
    "toolbox/__init__.py": "",
    "toolbox/counting.py": "from .limits import MOST\n",
    "toolbox/limits.py": "MOST = 3\n",
    "unrelated.py": "",
}


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("toolbox").mkdir()
    for name, text in FILES.items():
        Path(name).write_text(text)


def job_with(function):
    rewards = [{"function": function}]
    return read_job(
        {"model": {"pretrained": "a/b"}, "data": {"train": [{"prompt": "a"}]}, "train": {"rewards": rewards}}
    )


def edit(name):
    Path(name).write_text(FILES[name] + "EDITED = True\n")


@pytest.mark.parametrize("function", ["judge.py:f", "judge:f"])
@pytest.mark.parametrize("file", FILES)
def test_an_unnamed_job_gets_another_name_when_a_file_that_it_trains_with_changes(function, file):
    before = job_with(function).name
    edit(file)
    assert (job_with(function).name == before) == (file == "unrelated.py")


@pytest.mark.parametrize("function", ["judge.py:f", "judge:f"])
def test_an_edit_changes_an_evals_key_but_not_its_rows_nor_a_key_recorded_without_the_code(function):
    job = job_with(function)
    plain = work_keys(job, {})
    before = with_code_hashes(job, plain, {})
    edit("judge.py")
    after = with_code_hashes(job, plain, before)["eval/val"]
    assert after != before["eval/val"] and rows_key(after) == plain["eval/val"]
    assert is_scored_as_now(job, "val", after)
    assert with_code_hashes(job, plain, recorded=plain) == plain


def test_a_librarys_function_is_not_hashed():
    job = job_with("json:dumps")
    assert with_code_hashes(job, work_keys(job, {}), {}) == work_keys(job, {})


@pytest.mark.parametrize("file", FILES)
@pytest.mark.parametrize(
    "spec", [{"type": "python", "function": "judge.py:f"}, {"type": "generate", "match": {"function": "judge.py:f"}}]
)
def test_an_evals_key_changes_with_every_file_that_its_function_uses(spec, file):
    job = read_job({"model": {"pretrained": "a/b"}, "data": {"train": [{"prompt": "a"}]}, "evals": {"it": spec}})
    before = with_code_hashes(job, work_keys(job, {}), {})
    edit(file)
    after = with_code_hashes(job, work_keys(job, {}), before)
    assert (after["eval/it"] == before["eval/it"]) == (file == "unrelated.py")
