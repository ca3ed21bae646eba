import uuid
from contextlib import closing

import pytest
from support.needs import lacking


@pytest.fixture(scope="session")
def postgres_url():
    from support.postgres import postgres, programs

    if not programs():
        lacking("PostgreSQL is not installed: see .ci/packages.sh")
    with postgres() as url:
        yield url


@pytest.fixture(params=["sqlite", "postgresql"])
def database(request):
    """What `--database` takes for a new, empty one."""
    if request.param == "sqlite":
        return None
    import psycopg

    url, name = request.getfixturevalue("postgres_url"), f"test_{uuid.uuid4().hex}"
    with psycopg.connect(f"{url}/postgres", autocommit=True) as connection:
        connection.execute(f"CREATE DATABASE {name}")
    return f"{url}/{name}"


@pytest.fixture
def routes(tmp_path):
    """A server on SQLite that starts nothing, and allows `tmp_path/allowed`, one bucket's prefix and `lab/*`."""
    from support.service import Routes

    (tmp_path / "allowed").mkdir()
    allowed = (str(tmp_path.resolve() / "allowed"), "s3://bucket/open", "lab/*", "hellaswag")
    with closing(Routes(tmp_path / "lab", allowed=allowed, upload_bytes=2_000_000)) as server:
        yield server


@pytest.fixture
def finish(routes, run_job):
    """Does the dispatcher's part for a run of `routes`, with the tests' quick template."""
    from outlast.server.queue import ledger, processes

    def run(run_id):
        job = processes.runnable_job(routes.rules, run_id, ledger.job_of(routes.engine, run_id))
        status = run_job(job, dir=routes.rules.run_folder(run_id)).status()
        row = ledger.find(routes.engine, run_id)
        ledger.settle(routes.engine, row, status["state"], status["message"], status["used_seconds"])
        return status

    return run
