import json
import os
import shlex
import shutil
from pathlib import Path

import pytest
from support.runs import outlast
from support.travelling import SECRET, travelling_job

from outlast import InputError
from outlast.job.loader import read_job
from outlast.launchers.kubernetes.manifests import job_name, merge_patch
from outlast.runs.bundle.transfer import InputBundle, fetch_inputs
from outlast.storage.store import open_store

GPUS = {"ranks": "auto", "gpus_per_node": 4, "threads": 2, "memory": "64GB", "gpu": "H100", "image": "lab/outlast:1"}


@pytest.fixture
def preview(tmp_path):
    job = travelling_job(tmp_path / "work", **GPUS)

    def printed(*overrides):
        """With no kubectl or sbatch, and with nothing listening for the bucket or for Modal."""
        nowhere = dict.fromkeys(("AWS_ENDPOINT_URL", "MODAL_SERVER_URL"), "http://127.0.0.1:9")
        environment = os.environ | nowhere | {"PATH": "", "PASSPHRASE": SECRET, "AWS_EC2_METADATA_DISABLED": "true"}
        environment["HF_TOKEN"] = f"hf_{SECRET}"
        before = sorted(tmp_path.rglob("*"))
        done = outlast("run", job, "--dry-run", "--dir", "s3://bucket/run", *overrides, env=environment, cwd=tmp_path)
        assert done.returncode == 0, done.stderr
        assert SECRET not in done.stdout and sorted(tmp_path.rglob("*")) == before
        return done

    return printed


def test_a_dry_run_shows_what_each_scheduler_would_get(preview):
    done = preview("compute.launcher=kubernetes", "compute.nodes=2", "evals.norm.compute.gpus=1", "compute.queue=q")
    job, service, secret, scoring = json.loads(done.stdout)["items"]
    [container] = job["spec"]["template"]["spec"]["containers"]
    assert container["resources"] == {
        "requests": {"cpu": "8", "memory": "64000000000"},
        "limits": {"memory": "64000000000", "nvidia.com/gpu": "4"},
    }
    assert (job["spec"]["completions"], service["spec"]["clusterIP"], secret["data"]["PASSPHRASE"]) == (2, "None", "")
    assert secret["data"]["HF_TOKEN"] == ""
    assert scoring["metadata"]["labels"]["kueue.x-k8s.io/queue-name"] == "q" and "3 files" in done.stderr

    modal = json.loads(preview("compute.launcher=modal").stdout)
    assert (modal["gpu"], modal["image"], modal["secrets"][0]) == ("H100:4", "lab/outlast:1", "PASSPHRASE")
    assert "HF_TOKEN" in modal["secrets"]
    words = shlex.split(preview("compute.launcher=slurm", "compute.partition=a b").stdout)
    assert {"sbatch", "--gpus-per-node=4", "--cpus-per-task=8", "--partition=a b"} <= set(words)
    assert "Nothing would be submitted" in preview().stderr


def test_a_gpu_comes_with_cores_memory_and_disk_and_its_kind_is_not_dropped_in_silence(preview):
    unsized = ("compute.gpus_per_node=1", "compute.threads=null", "compute.memory=null")
    done = preview("compute.launcher=kubernetes", *unsized)
    pod = json.loads(done.stdout)["items"][0]["spec"]["template"]["spec"]
    requests = {"cpu": "2", "memory": str(8 << 30), "ephemeral-storage": "10Gi"}
    assert pod["containers"][0]["resources"]["requests"] == requests
    assert "nvidia.com/gpu" in [toleration["key"] for toleration in pod["tolerations"]]
    assert "choose the card with compute.pod.spec.nodeSelector" in done.stderr
    modal = json.loads(preview("compute.launcher=modal", *unsized).stdout)
    assert (modal["cpu"], modal["memory"]) == (2, 8192)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["compute.launcher=kubernetes", "compute.image=null"], "needs compute.image"),
        (["compute.launcher=modal", "compute.nodes=2"], "one machine"),
        (["compute.launcher=modal", "compute.gpu=null"], "say which GPUs"),
        (["compute.launcher=modal", "compute.gpu=H100:2"], "gpu: H100 and gpus_per_node: 2"),
        (["compute.launcher=kubernetes", "compute.ranks=8"], "need a GPU each"),
        (["compute.pod.nodeSelector={a: b}"], "Put nodeSelector under"),
    ],
)
def test_what_a_platform_could_not_run_is_refused(tmp_path, overrides, message):
    with pytest.raises(InputError, match=message):
        read_job(travelling_job(tmp_path, **GPUS), overrides)


def test_names_suit_kubernetes_and_a_patch_merges():
    assert [job_name(name, "1a") for name in ("My Job.v2", "7b_lr=1e-4", "模型", "a" * 31 + "-b")] == [
        *("my-job-v2-1a", "run-7b-lr-1e-4-1a", "run-1a", "a" * 31 + "-1a")
    ]
    base = {"a": [{"name": "x", "b": 1, "c": 2}], "words": ["one"], "gone": 1}
    patch = {"a": [{"name": "x", "c": None, "d": 3}, {"name": "y"}], "words": ["two"], "gone": None}
    assert merge_patch(base, patch) == {"a": [{"name": "x", "b": 1, "d": 3}, {"name": "y"}], "words": ["two"]}


def test_files_arrive_as_they_were_sent_and_none_stays_from_an_earlier_visit(tmp_path):
    store, rows = open_store(tmp_path / "run"), tmp_path / "rows"
    rows.mkdir()
    given = {"model": {"pretrained": "any/model"}, "data": {"train": str(rows)}}
    for names in (["a.txt", "b.txt"], ["a.txt"]):
        (rows / "b.txt").unlink(missing_ok=True)
        for name in names:
            (rows / name).write_text(f"{name} of {len(names)}")
        (luggage := InputBundle.of(read_job(given), store.url, [])).send(store)
        luggage.link()
        (rows / "a.txt").write_text("edited since")
        fetch_inputs(store, luggage.job.model_dump(mode="json"))
        arrived = {file.name: file.read_text() for file in Path(luggage.job.data.train[0].path).iterdir()}
        assert arrived == {name: f"{name} of {len(names)}" for name in names}
    assert (rows / "a.txt").read_text() == "edited since"
    shutil.rmtree(luggage.folder)
