import json
import os
import time

import pytest
from support.namespaces import why_not
from support.runs import OUTLAST, wait_for
from support.service import loop_job
from support.slurm import PROGRAMS, slurm_cluster


@pytest.mark.cluster
def test_a_server_runs_jobs_on_slurm_and_a_cancel_takes_a_waiting_one_out(tmp_path):
    if reason := why_not(*PROGRAMS):
        (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)
    (tmp_path / "gate").touch()
    with slurm_cluster(tmp_path) as network:
        login, folder = network.head, tmp_path / "lab"

        def command(*arguments):
            return json.loads(login.run(*OUTLAST, *arguments, "--json"))

        def status_when(run, condition):
            return wait_for(lambda: time.sleep(0.5) or (condition(status := command("status", run)) and status), 400)

        key = command("user", "add", "ada", "--budget", "1h", "--trusted", "--dir", folder)["key"]
        network.environment |= {"OUTLAST_URL": "http://127.0.0.1:8000", "OUTLAST_KEY": key}
        server = login.start(*OUTLAST, "serve", "--dir", folder, "--slots", "2", "compute.launcher=slurm")
        wait_for(lambda: "Serving" in server.output.read_text())
        first = command("submit", loop_job(tmp_path))["run"]
        late = command("submit", loop_job(tmp_path, "b"), "compute.sbatch=[--begin=now+1hour]")["run"]
        done = status_when(first, lambda status: status["state"] not in ("queued", "running"))
        assert (done["state"], done["supervisor_host"][:4]) == ("completed", "node"), done["message"]
        assert 0 < done["charged_seconds"] == pytest.approx(done["used_seconds"], abs=0.001)
        wait_for(lambda: login.run("squeue", "--noheader", "--states=PENDING"))
        assert command("status", late)["state"] == "queued"
        command("cancel", late)
        assert status_when(late, lambda status: status["state"] == "stopped")["charged_seconds"] == 0
        wait_for(lambda: not login.run("squeue", "--noheader"))
