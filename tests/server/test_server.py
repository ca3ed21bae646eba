"""The real server, and real runs."""

import json
import os
import random
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest
from support.postgres import PASSWORD
from support.runs import is_gone, outlast, wait_for, write_job
from support.service import Server, loop_job, small_job

from outlast.runs.views.reader import open_reader
from outlast.server.queue import ledger
from outlast.server.queue.dispatcher import Dispatcher


def assert_no_secret(server, *secrets):
    files = [server.log, *(file for file in server.folder.rglob("*") if file.is_file())]
    for secret in (*server.keys.values(), *secrets):
        assert [file for file in files if secret.encode() in file.read_bytes()] == []


def test_from_a_new_user_to_a_downloaded_model_by_commands(tmp_path, shared_template):
    def command(*arguments, status=0):
        done = outlast(*arguments, cwd=tmp_path, env=server.environment("ada") if server.keys else None)
        assert done.returncode == status and "Traceback" not in done.stderr, done.stderr
        return done.stdout + done.stderr

    with closing(Server(tmp_path / "lab")) as server:
        server.keys["ada"] = json.loads(command("user", "add", "ada", "--budget", "1h", "--dir", "lab", "--json"))[
            "key"
        ]
        job = write_job(tmp_path, small_job(tmp_path, name="<b>$(x)"))
        run = json.loads(command("submit", job, "--json"))["run"]
        assert "submitted before" in command("submit", job)
        assert run in command("queue", "--all")
        assert "Another server" in command("serve", "--dir", "lab", "--port", "0", status=2)
        command("logs", "--follow", run)
        status = json.loads(command("status", run, "--json"))
        assert (status["state"], status["step"]) == ("completed", 4), status["message"]
        assert status["charged_seconds"] == pytest.approx(status["used_seconds"], abs=0.001)
        command("download", run, "--to", "model")
        assert (tmp_path / "model/model.safetensors").exists()
        assert "holds files already" in command("download", run, "--to", "model", status=2)
        [account] = json.loads(command("user", "list", "--dir", "lab", "--json"))
        assert account["balance_seconds"] == pytest.approx(3600 - status["charged_seconds"])
        command("user", "revoke", "ada", "--dir", "lab")
        assert "revoked" in command("status", run, status=2)
        assert_no_secret(server)


def test_a_run_outlives_the_server_and_is_cancelled_and_charged_by_the_next(tmp_path, shared_template):
    secrets = {"SOME_URL": "db://kept-from-runs", "LAB_TOKEN": "forwarded-and-masked"}
    with closing(Server(tmp_path / "lab", None, "--slots", "1", "compute.secrets=[LAB_TOKEN]", **secrets)) as server:
        ada = server.user("ada", trusted=True)
        run, behind = ada.submit(loop_job(tmp_path)), ada.submit(loop_job(tmp_path, "b"))
        before = wait_for(lambda: (status := run.status())["step"] and status)
        server.kill()
        wait_for(lambda: open_reader(before["path"]).status()["step"] > before["step"] + 5)
        server.start()
        assert behind.state == "queued"
        behind.cancel(), run.cancel()
        after = run.wait(120)
        assert (after["state"], after["supervisor_pid"]) == ("stopped", before["supervisor_pid"])
        assert after["checkpoints"][-1]["step"] == after["step"] and (tmp_path / "starts").read_text() == "a\n"
        assert ada.account()["balance_seconds"] == pytest.approx(360_000 - after["used_seconds"], abs=0.002)
        assert "'LAB_TOKEN': '***'" in run.logs()[0]["text"]
        assert_no_secret(server, *secrets.values())


def test_a_cancel_during_set_up_ends_the_process_and_costs_nothing(routes, tmp_path):
    run, dispatcher = routes.user("ada").submit(small_job(tmp_path)), Dispatcher(routes.rules, routes.engine)
    dispatcher.tick(), dispatcher.tick()
    pid = int((routes.rules.process_folder(run.id) / "lock").read_text())
    assert run.cancel()["state"] == "running"
    wait_for(lambda: dispatcher.tick() or run.state == "stopped")
    assert is_gone(pid) and run.status()["charged_seconds"] == 0


def test_a_run_whose_journal_is_damaged_fails_and_frees_its_slot(routes, tmp_path):
    run = routes.user("ada").submit(small_job(tmp_path))
    ledger.start(routes.engine, ledger.find(routes.engine, run.id), [0])
    (journal := routes.rules.run_folder(run.id) / "journal").mkdir(parents=True)
    (journal / "00000001.json").write_text("{")
    Dispatcher(routes.rules, routes.engine).tick()
    assert ledger.unfinished(routes.engine) == [] and "checksum" in ledger.find(routes.engine, run.id).message


@pytest.mark.slow
def test_a_bad_row_fails_the_run_with_its_line_and_costs_nothing(routes, tmp_path, shared_template):
    job, dispatcher = small_job(tmp_path), Dispatcher(routes.rules, routes.engine)
    with (tmp_path / "train.jsonl").open("a") as file:
        file.write("not JSON\n")
    run = routes.user("ada").submit(job)
    wait_for(lambda: dispatcher.tick() or time.sleep(0.3) or run.state == "failed", 300)
    assert "train.jsonl:41" in run.status()["message"] and "train.jsonl:41" in run.logs()[-1]["text"]
    assert run.status()["charged_seconds"] == 0


@pytest.mark.slow
def test_a_run_continues_after_a_kill_a_reboots_signal_and_a_requeue(tmp_path, shared_template):
    def at_work(attempts):
        def look():
            status = run.status()
            live = len(status["attempts"]) == attempts and status["step"] > status["attempts"][-1]["resumes"]
            return time.sleep(0.2) or (live and status)

        return wait_for(look, 300)

    with closing(Server(tmp_path / "lab")) as server:
        run = server.user("ada", trusted=True).submit(loop_job(tmp_path))
        os.kill(at_work(1)["supervisor_pid"], signal.SIGKILL)
        os.kill(at_work(2)["supervisor_pid"], signal.SIGTERM)
        at_work(3), run.cancel()
        stopped = run.wait(120)
        (tmp_path / "gate").touch()
        run.requeue()
        ended = run.wait(300)
        assert (stopped["state"], ended["state"], ended["step"]) == ("stopped", "completed", stopped["step"] + 1)
        assert len(server.charges()) == 2
        assert ended["charged_seconds"] == pytest.approx(ended["used_seconds"], abs=0.001)


@pytest.mark.slow
def test_after_kills_of_the_server_every_job_has_run_once_and_been_charged_once(tmp_path, database, shared_template):
    (tmp_path / "gate").touch()
    jobs, chance = [loop_job(tmp_path, f"job{number}") for number in range(4)], random.Random(0)
    with closing(Server(tmp_path / "lab", database, "--slots", "2")) as server, ThreadPoolExecutor(4) as pool:
        users = [server.user(name, "20min", trusted=True) for name in ("ada", "bob")]
        submitted = [pool.submit(users[number % 2].submit, job) for number, job in enumerate(jobs)]
        kills = 0
        while len(server.charges()) < len(jobs) and kills < 12:
            # The first kills fall among the submissions and the starts, and the later among the runs and their ends.
            time.sleep(chance.uniform(0, 0.05 * 3 ** min(kills, 4)))
            server.kill(), server.start()
            kills += 1
        statuses = [future.result().wait(400) for future in submitted]
        assert kills >= 3 and sorted((tmp_path / "starts").read_text().split()) == [job.stem for job in jobs]
        charged = {charge.run_id: charge.charged / 1000 for charge in server.charges()}
        assert len(server.charges()) == len(jobs)
        for status in statuses:
            claims = [event for event in open_reader(status["path"]).events() if event["kind"] == "Claimed"]
            assert (status["state"], len(claims), len(status["attempts"])) == ("completed", 1, 1)
            assert 0 < charged[status["run"]] == pytest.approx(status["used_seconds"], abs=0.001)
        for user, own in zip(users, (statuses[::2], statuses[1::2]), strict=True):
            assert user.account()["balance_seconds"] == pytest.approx(1200 - sum(charged[s["run"]] for s in own))
        assert_no_secret(server, PASSWORD)
