import gc
import os
import signal
import subprocess
import tempfile
import uuid
from contextlib import closing
from pathlib import Path

import pytest
from support.needs import lacking, sample_data

os.environ.update(
    AWS_EC2_METADATA_DISABLED="true",
    HF_HUB_DISABLE_TELEMETRY="1",
    DO_NOT_TRACK="1",
    RAY_USAGE_STATS_ENABLED="0",
    WANDB_MODE="offline",
    WANDB_ERROR_REPORTING="false",
    CUDA_VISIBLE_DEVICES=os.environ.get("OUTLAST_TEST_GPUS", ""),
    # Tiny models gain nothing from threads, and tests run side by side.
    OMP_NUM_THREADS="1",
)


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """The garbage collector would walk the libraries' million objects again and again, now and during the tests."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


@pytest.fixture(scope="session", autouse=True)
def token_cache(tmp_path_factory, pytestconfig):
    os.environ["OUTLAST_CACHE"] = str(cache := tmp_path_factory.mktemp("cache"))
    # Kernels take seconds to build and are named by their source, so all test processes share them.
    (kernels := pytestconfig.rootpath / ".kernels_cache").mkdir(exist_ok=True)
    (cache / "kernels").symlink_to(kernels)


@pytest.fixture
def tmp_path(tmp_path):
    """With OUTLAST_TEST_MOUNT, a test's files are on that file system, such as one without links."""
    mount = os.environ.get("OUTLAST_TEST_MOUNT")
    return Path(tempfile.mkdtemp(dir=mount)) if mount else tmp_path


@pytest.fixture(scope="session")
def real_data():
    """The folder of public sample files, which are not part of this repository."""
    return sample_data()


@pytest.fixture(scope="session")
def spawner(token_cache):
    """One template for all tests, which saves each run its seconds of imports."""
    from support.template import shared_spawner

    with closing(shared_spawner()) as shared:
        yield shared


@pytest.fixture
def shared_template(spawner, monkeypatch):
    """Every `outlast run` and `sweep` that the test starts, through a server too, forks from the shared template."""
    from support.template import lending, python_path_with

    with lending(spawner) as folder:
        monkeypatch.setenv("PYTHONPATH", python_path_with(folder))
        yield


@pytest.fixture
def run_job(spawner, tmp_path):
    """`outlast.run`, with the shared template, in `tmp_path/run` by default. It returns the Run for any exit status."""
    from outlast import Run
    from outlast.job.loader import read_job
    from outlast.storage.store import open_store
    from outlast.supervisor.start import start

    def run(job, *overrides, dir=None, take_over=False, parent=None):
        store = open_store(dir or tmp_path / "run")
        start(read_job(job, overrides), store, spawner, take_over, parent)
        return Run(store)

    return run


@pytest.fixture
def start_job(run_job):
    """`run_job` in a thread, for tests that meddle with a live run. It returns a Future."""
    from outlast.system.threads import in_background

    return lambda *arguments, **options: in_background(lambda: run_job(*arguments, **options))


@pytest.fixture
def start_process(tmp_path):
    """Starts a program in `tmp_path`. The process has its `.output` in a file, and gets `ending` when the test ends."""
    started = []

    def start(argv, environment, ending=signal.SIGKILL, **options):
        output = tmp_path / f"output-{len(started)}.txt"
        with output.open("w") as file:
            options |= {"stdout": file, "stderr": file, "cwd": tmp_path, "start_new_session": True}
            process = subprocess.Popen(list(map(str, argv)), env=os.environ | environment, **options)
        process.output = output
        started.append((process, ending))
        return process

    yield start
    for process, ending in started:
        process.send_signal(ending)
        process.wait()


@pytest.fixture
def start_command(start_process):
    """Starts the real `outlast`. Its `run` costs seconds of imports, unless the test has `shared_template`."""
    from support.runs import OUTLAST

    return lambda *arguments, **environment: start_process([*OUTLAST, *arguments], environment)


@pytest.fixture
def writable_hub(monkeypatch):
    """A stand-in for the hub, which this process uses, with a token that may write."""
    from huggingface_hub import constants
    from support.hub import TOKEN, Hub

    with closing(Hub()) as server:
        monkeypatch.setattr(constants, "ENDPOINT", server.url)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_XET", True)
        monkeypatch.setenv("HF_TOKEN", TOKEN)
        yield server


@pytest.fixture(scope="session")
def s3_port(tmp_path_factory):
    from support.s3 import WEED, seaweedfs

    if not WEED.exists():
        lacking("SeaweedFS is not installed: see `make tools`")
    with seaweedfs(tmp_path_factory.mktemp("s3")) as port:
        yield port


@pytest.fixture
def s3(s3_port, monkeypatch):
    """A new `s3://` prefix, with the environment set up for it."""
    from support.s3 import KEYS

    for name, value in (KEYS | {"AWS_ENDPOINT_URL": f"http://127.0.0.1:{s3_port}"}).items():
        monkeypatch.setenv(name, value)
    return f"s3://runs/{uuid.uuid4().hex}"
