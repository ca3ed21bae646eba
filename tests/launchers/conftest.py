import json
import os
import shutil
import signal
from pathlib import Path

import psutil
import pytest
from support.namespaces import why_not
from support.runs import is_gone, status_when, wait_for

from outlast.runs.views.reader import open_reader

SECRET = "open sesame 4711"
# Of what a template imports, torch's compiler takes nearly half the time, and loop.py has no use for it.
_CONSTANTS = {
    "outlast.launchers.process.spawner": {"_PRELOADED_FOR_ANY_JOB": ["outlast.workers.prepare", "outlast.workers.rank"]}
}


class Work:
    """job.yaml and its run, in a folder whose name a shell would act on."""

    def __init__(self, parent):
        self.folder = parent / "it's $(touch pwned) 100%j"
        self.folder.mkdir()
        for name in ("job.yaml", "loop.py"):
            shutil.copy(Path(__file__).with_name(name), self.folder)
        self.path = self.folder / "run"
        self.environment = {"PASSPHRASE": SECRET}

    def set_constants(self, module, **values):
        """For the commands that are started from now on."""
        constants = json.loads(self.environment.get("OUTLAST_TEST_CONSTANTS", "{}")) or _CONSTANTS
        self.environment["OUTLAST_TEST_CONSTANTS"] = json.dumps(constants | {module: values})

    def shorten_the_lease(self):
        self.set_constants("outlast.runs.lease", LEASE_SECONDS=8, RENEW_SECONDS=0.5)

    def give_up_on_an_absent_file_at_once(self):
        self.set_constants("outlast.launchers.scheduler.in_job", _MAX_LOOKS_FOR_FILE=2)

    def arguments(self, *overrides):
        return ["run", self.folder / "job.yaml", *overrides, "--dir", self.path]

    def status(self):
        return open_reader(self.path).status()

    def outcomes(self):
        return [attempt["outcome"] for attempt in self.status()["attempts"]]

    def logs(self):
        return [line["text"] for line in open_reader(self.path).logs()]

    def stepping(self, attempt):
        """The status once that attempt has taken a step."""

        def has_stepped(status):
            assert status["state"] != "failed", status["message"]
            attempts = status["attempts"]
            assert len(attempts) <= attempt, attempts
            is_open = len(attempts) == attempt and attempts[-1]["outcome"] == "running" and attempts[-1]["pids"]
            return is_open and status["step"] > attempts[-1]["resumes"]

        return status_when(self.path, has_stepped)

    def kill_a_rank(self, attempt):
        os.kill(self.stepping(attempt)["attempts"][-1]["pids"][-1], signal.SIGKILL)

    def switch(self, name):
        (self.folder / name).touch()

    def ended(self, process, status):
        """The output of a command that exits with that status."""
        wait_for(lambda: process.poll() is not None, seconds=180)
        output = process.output.read_text()
        assert process.returncode == status, output
        assert "\nTraceback" not in f"\n{output}" or "torchrun" in str(process.args), output
        return output

    def assert_completed(self):
        """Every step counted once, one eval, the variables forwarded, and nothing left or leaked."""
        status = self.status()
        assert status["state"] == "completed", status["message"]
        totals = [row["total"] for row in open_reader(self.path).metrics()]
        assert totals == pytest.approx(list(range(1, status["step"] + 1)))
        assert [each["metrics"] for each in status["evals"]] == [{"value": pytest.approx(status["step"])}]
        said = [line for line in self.logs() if line.startswith(("rank ", "eval "))]
        assert all("with plain $(text) and ***" in line for line in said)
        assert len([line for line in said if line.startswith("eval ") and line.endswith("RANK None")]) == 1
        assert not [file for file in self.folder.rglob("*") if file.is_file() and SECRET.encode() in file.read_bytes()]
        assert not list(self.folder.parent.rglob("pwned"))
        wait_for(lambda: all(is_gone(pid) for attempt in status["attempts"] for pid in attempt["pids"]))

    @staticmethod
    def assert_secret_is_in_no_command_line():
        assert not [p for p in psutil.process_iter(["cmdline"]) if SECRET in " ".join(p.info["cmdline"] or ())]


@pytest.fixture(scope="module", autouse=True)
def changed_constants():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTHONPATH", str(Path(__file__).with_name("site")), prepend=os.pathsep)
        patch.setenv("OUTLAST_TEST_CONSTANTS", json.dumps(_CONSTANTS))
        yield


@pytest.fixture
def work(tmp_path):
    return Work(tmp_path)


@pytest.fixture(scope="session")
def require():
    def check(*programs):
        if reason := why_not(*programs):
            (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)

    return check
