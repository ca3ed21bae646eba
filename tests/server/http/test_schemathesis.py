import subprocess
import sys
from contextlib import closing
from pathlib import Path

import pytest
from support.service import Routes, small_job

from outlast.server.queue import ledger, processes


@pytest.mark.slow
@pytest.mark.parametrize("database", ["postgresql", pytest.param("sqlite", marks=pytest.mark.long)], indirect=True)
def test_schemathesis_finds_no_server_error(tmp_path, database, run_job):
    with closing(Routes(tmp_path / "lab", database, allowed=("org/*",), requests_per_second=10**6)) as routes:
        ada = routes.user("ada", "1e6h")
        ended, waiting = (ada.submit(small_job(tmp_path, seed=seed)).id for seed in (0, 1))
        job = processes.runnable_job(routes.rules, ended, ledger.job_of(routes.engine, ended))
        used = run_job(job, dir=routes.rules.run_folder(ended)).status()["used_seconds"]
        ledger.settle(routes.engine, ledger.find(routes.engine, ended), "completed", "", used)
        # Real names in most requests, or it would see little but 404.
        (tmp_path / "schemathesis.toml").write_text(f"""
            headers = {{ Authorization = "Bearer {routes.keys["ada"]}" }}
            [dictionaries]
            runs.values = ["{ended}", "{waiting}"]
            exports.values = ["model"]
            evals.values = ["val"]
            [parameters]
            run = {{ dictionary = "runs", probability = 0.8 }}
            export = {{ dictionary = "exports", probability = 0.8 }}
            eval = {{ dictionary = "evals", probability = 0.8 }}
        """)
        command = [Path(sys.executable).with_name("schemathesis"), "run", f"{routes.url}/openapi.json", "--seed", "0"]
        command += ["--checks", "not_a_server_error,response_schema_conformance", "--max-examples", "25"]
        command += ["--phases", "examples,coverage,fuzzing", "--max-redirects", "0"]
        done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
        print(done.stdout[-1500:])
        assert done.returncode == 0, done.stdout[-8000:] + done.stderr[-2000:]
