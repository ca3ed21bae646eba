"""The Dockerfile, built by Buildah. No registry is needed: the base is a fresh Debian, and kubectl is on loopback."""

import os
import shutil
import subprocess
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
from support.kubernetes import PROGRAMS
from support.needs import lacking
from support.runs import write_job

PROJECT = Path(__file__).parents[1]
HADOLINT = PROJECT / ".tools/hadolint/bin/hadolint"
pytestmark = [pytest.mark.long, pytest.mark.timeout(3600)]
_LIKE_GKES_DRIVER = """
import ctypes
from outlast.system.gpus import count_gpus
print(ctypes.CDLL("libcuda.so.1").cuInit(0), count_gpus({}))
"""


def call(*argv):
    done = subprocess.run(list(map(str, argv)), capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-3000:]
    return done.stdout.strip()


@pytest.fixture(scope="module")
def buildah(tmp_path_factory):
    """Calls Buildah, with a store of its own that holds the image `base`."""
    if os.geteuid() != 0 or not (shutil.which("buildah") and shutil.which("debootstrap")):
        lacking("this needs root, and Debian's buildah and debootstrap")
    folder = tmp_path_factory.mktemp("buildah")
    buildah = partial(call, "buildah", f"--root={folder}/store", f"--runroot={folder}/state")
    container = buildah("from", "scratch")
    root = Path(buildah("mount", container))
    call("debootstrap", "--variant=minbase", "--include=python3,python3-pip,ca-certificates", "bookworm", root)
    shutil.copy("/etc/ssl/certs/ca-certificates.crt", root / "etc/ssl/certs")
    # pip finds its packages as it does on this machine.
    variables = [f"--env={name}={value}" for name, value in os.environ.items() if name.startswith("PIP_")]
    buildah("config", "--env=PATH=/usr/local/bin:/usr/bin:/usr/sbin", "--env=PIP_COMPILE=0", *variables, container)
    buildah("commit", "--rm", container, "base")
    yield buildah
    buildah("rm", "--all")
    buildah("rmi", "--all", "--force")


@pytest.fixture
def downloads(tmp_path):
    """The address of kubectl's downloads. The one for ARM is a stand-in."""
    for architecture in ("amd64", "arm64"):
        (tmp_path / "bin/linux" / architecture).mkdir(parents=True)
    shutil.copy(PROGRAMS / "kubectl", tmp_path / "bin/linux/amd64")
    (tmp_path / "bin/linux/arm64/kubectl").write_text("for ARM")
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=tmp_path)) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


def test_hadolint_finds_nothing():
    if not HADOLINT.exists():
        lacking("hadolint is not installed: see `make test-long`")
    call(HADOLINT, PROJECT / "Dockerfile")


def test_an_image_for_arm_gets_the_kubectl_for_arm(buildah, downloads, tmp_path):
    """ARM's programs cannot run here, so this builds the steps that run none."""
    lines = (PROJECT / "Dockerfile").read_text().splitlines()
    (tmp_path / "Dockerfile").write_text("\n".join(line for line in lines if line.startswith(("ARG", "FROM", "ADD"))))
    arguments = ["--build-arg=BASE=scratch", f"--build-arg=KUBECTL={downloads}", "--platform=linux/arm64"]
    buildah("build", *arguments, "--tag=arm", tmp_path)
    root = Path(buildah("mount", buildah("from", "--pull-never", "--platform=linux/arm64", "arm")))
    assert (root / "usr/local/bin/kubectl").read_text() == "for ARM"


def test_the_image_trains_as_a_pods_user_and_finds_a_driver_where_gke_puts_it(buildah, downloads, tmp_path):
    wheels = [
        f"--volume={path}:{path}:ro" for path in os.environ.get("PIP_FIND_LINKS", "").split() if "://" not in path
    ]
    arguments = ["--build-arg=BASE=localhost/base", f"--build-arg=KUBECTL={downloads}", *wheels]
    buildah("build", "--isolation=chroot", "--pull-never", *arguments, "--tag=outlast", PROJECT)
    container = buildah("from", "--pull-never", "outlast")

    def in_container(volume, *argv):
        as_a_pod = ["--user=1000:1000", "--env=HOME=/tmp", "--env=USER=outlast", "--cap-drop=ALL"]
        return buildah("run", "--isolation=chroot", *as_a_pod, f"--volume={volume}", container, "--", *argv)

    (work := tmp_path / "work").mkdir()
    work.chmod(0o777)
    (work / "text.txt").write_text("All the world's a stage. " * 200)
    architecture = {"model_type": "qwen3", "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1}
    write_job(work, {"model": {"architecture": architecture}, "data": {"train": "text.txt", "seq_len": 32}})
    in_container(f"{work}:/mnt", "outlast", "run", "/mnt/job.yaml", "--dir", "/mnt/run", "train.duration=2steps")
    assert (work / "run/exports/model/config.json").exists()

    driver = tmp_path / "nvidia"
    for name in ("bin", "lib64"):
        (driver / name).mkdir(parents=True)
    (driver / "bin/nvidia-smi").write_text("#!/bin/sh\nprintf 'GPU %s: H100\\n' 0 1 2 3 4 5 6 7\n")
    (driver / "bin/nvidia-smi").chmod(0o755)
    (tmp_path / "cuda.c").write_text("int cuInit(int flags) { return 42; }")
    call("cc", "-shared", "-o", driver / "lib64/libcuda.so.1", tmp_path / "cuda.c")
    mounted = f"{driver}:/usr/local/nvidia"
    assert in_container(mounted, "python3", "-c", _LIKE_GKES_DRIVER) == "42 8"
    assert "v1.34" in in_container(mounted, "kubectl", "version", "--client")
    assert "Name: liger" in in_container(mounted, "python3", "-m", "pip", "show", "liger-kernel")
