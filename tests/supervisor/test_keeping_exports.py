import shutil
from pathlib import Path

import pytest
from support.models import tiny_model
from support.training import small_job, write_rows

from outlast.runs.maintenance.verify import verify
from outlast.storage.store import open_store


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    """It exports its last step, and once `best` is set, its first."""
    folder = tmp_path_factory.mktemp("job")
    rows = write_rows(folder / "rows.jsonl", 8)
    return small_job(
        tiny_model(folder / "base"),
        rows,
        train={"duration": "2steps", "lr": 0.01},
        checkpoint={"every": "1steps"},
        exports={"model": {}},
    )


@pytest.fixture(scope="module")
def exported(job, stored_run):
    return stored_run(job)


def weights(folder):
    return (Path(folder) / "model.safetensors").read_bytes()


def test_an_export_that_fails_its_scoring_is_kept_until_another_replaces_it(job, run_job, tmp_path):
    job = job | {
        "evals": {"held": {"type": "loss", "data": job["data"]["train"], "baseline": False}},
        "exports": {"small": {"format": "w4a8", "max_drop": {"metric": "held/loss", "relative": 0}}},
    }
    (first,) = run_job(job).status()["failed_exports"]
    written = weights(first["path"])
    assert not (tmp_path / "run/exports/small").exists()
    (second,) = run_job(job).status()["failed_exports"]
    assert weights(second["path"]) == written and not Path(first["path"]).exists()


def test_a_copied_run_gets_the_new_export_under_its_name(job, exported, run_job, tmp_path):
    old = weights(exported / "exports/model")
    shutil.copytree(exported, copy := tmp_path / "copy")
    assert verify(open_store(copy)) == []
    (copy / "exports/model/notes.txt").write_text("mine")
    (export,) = run_job(job | {"best": {"metric": "tokens", "mode": "min"}}, dir=copy).status()["exports"]
    assert weights(copy / "exports/model") == weights(export["path"]) != old
    (aside,) = (copy / "exports").glob("_model-*")
    assert [path.name for path in aside.iterdir()] == ["notes.txt"]

    shutil.rmtree(copy / "exports/model")
    shutil.copytree(exported / "exports/model", copy / "exports/model")
    assert "is not the export of step 1" in verify(open_store(copy))[0]
    run_job(job | {"best": {"metric": "tokens", "mode": "min"}}, dir=copy)
    assert weights(copy / "exports/model") != old


def test_a_copy_in_a_bucket_loses_the_old_export_under_its_name(job, exported, run_job, s3, tmp_path):
    shutil.copytree(exported, copy := tmp_path / "copy")
    bucket = open_store(s3)
    for path in filter(Path.is_file, copy.rglob("*")):
        bucket.write(path.relative_to(copy).as_posix(), path)
    assert "model.safetensors" in bucket.names("exports/model")
    assert run_job(job | {"best": {"metric": "tokens", "mode": "min"}}, dir=s3).status()["exports"][0]["step"] == 1
    assert bucket.names("exports/model") == [] and verify(bucket) == []
