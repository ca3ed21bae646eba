"""What travels of the frames and functions that a job was given from Python."""

import pytest

from outlast.job.loader import read_job
from outlast.job.stored.files import write_to_cache
from outlast.runs.bundle.files import collect_upload
from outlast.runs.bundle.transfer import InputBundle

ROWS = b'{"text": "a row"}\n'
SOURCE = b"def score(checkpoint, params):\n    return {}\n"


@pytest.fixture
def job(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    evals = {"mine": {"type": "python", "function": write_to_cache([SOURCE], ".py").url + ":score"}}
    data = {"train": write_to_cache([ROWS], ".jsonl").url}
    return read_job({"model": {"pretrained": "org/model"}, "data": data, "evals": evals})


@pytest.mark.parametrize("is_trusted", [True, False])
def test_a_server_gets_stored_rows_and_stored_code_only_from_a_trusted_user(job, is_trusted):
    tree, files = collect_upload(job, {"trusted": is_trusted, "allowed": []})
    assert files[tree["data"]["train"][0]["path"].removeprefix("upload://")].read_bytes() == ROWS
    function = tree["evals"]["mine"]["function"]
    if is_trusted:
        assert files[function.removeprefix("upload://").removesuffix(":score")].read_bytes() == SOURCE
    else:
        assert function == job.evals["mine"].function and len(files) == 1


def test_a_container_finds_stored_files_in_the_run_folder(job):
    bundle = InputBundle.of(job, "s3://bucket/run", [])
    assert not bundle.files
    assert bundle.job.data.train == job.data.train and bundle.job.evals == job.evals
