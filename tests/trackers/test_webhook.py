import os
import shutil
import signal
import sys
import time

import pytest
from support.gated import gated_job, release
from support.runs import is_gone, status_when, wait_for
from support.trackers import SECRET, follower_pid, has_caught_up

from outlast.errors import InputError
from outlast.job.loader import read_job
from outlast.supervisor.start import check_environment
from outlast.trackers import TRACKERS


def hooked(tmp_path, receiver, steps=20, **options):
    return gated_job(tmp_path, steps, trackers={"webhook": {"url": receiver.url, "heartbeat": "1s"}}, **options)


@pytest.mark.parametrize("outage_seconds", [0, pytest.param(60, marks=pytest.mark.long)])
def test_a_receiver_that_was_down_gets_every_event_in_order(tmp_path, start_job, receiver, outage_seconds):
    running = start_job(hooked(tmp_path, receiver, 50, holds=[(1, 25)]))
    wait_for(lambda: receiver.story[1:] and any(beat["step"] == 25 for beat in receiver.of("heartbeat")))
    receiver.answer, back = 503, time.monotonic() + outage_seconds
    status = status_when(tmp_path / "run", lambda status: status["step"] == 25)
    os.kill(status["attempts"][0]["pids"][0], signal.SIGTERM)
    release(tmp_path, 1, 25)
    run = running.result()
    wait_for(lambda: receiver.refused)
    assert run.state == "completed" and not receiver.of("preempted", "finished")

    time.sleep(max(0, back - time.monotonic()))
    receiver.answer = 204
    wait_for(lambda: is_gone(follower_pid(run.path, "webhook")))
    stopped = run.status()["attempts"][0]["step"]
    expected = [("started", 0), ("validation", 20), ("preempted", stopped), ("validation", 40), ("validation", 50)]
    assert sorted(receiver.story) == sorted([*expected, ("finished", 50)])
    events = receiver.of("started", "validation", "preempted", "finished")
    assert [event["number"] for event in events] == sorted({event["number"] for event in events})
    assert (events[0]["event"], events[-1]["event"], events[-1]["reason"]) == ("started", "finished", "completed")
    assert [event["metrics"] for event in receiver.of("validation")] == [{"loss": 2}, {"loss": 4}, {"loss": 5}]


def test_a_failed_run_finishes_with_its_reason_and_partial_results(tmp_path, start_job, receiver):
    running = start_job(hooked(tmp_path, receiver, 50, holds=[(1, 25)], compute={"max_failures": 0}))
    wait_for(lambda: receiver.of("validation"))
    status = status_when(tmp_path / "run", lambda status: status["step"] == 25)
    os.kill(status["attempts"][0]["pids"][0], signal.SIGKILL)
    assert running.result().state == "failed"
    (finished,) = wait_for(lambda: receiver.of("finished"))
    assert [kind for kind, _ in receiver.story] == ["started", "validation", "attempt_failed", "finished"]
    assert (finished["reason"], finished["exit_status"]) == ("failed", 1) and "SIGKILL" in finished["message"]
    assert [(result["step"], result["metrics"]) for result in finished["results"]["evals"]] == [(20, {"loss": 2})]
    assert [checkpoint["step"] for checkpoint in finished["results"]["checkpoints"]] == [20]


@pytest.mark.parametrize("answer", ["hang", "drop", 302])
def test_a_run_ends_without_its_receiver_and_repeating_it_catches_up_once(
    tmp_path, run_job, receiver, answer, caplog, monkeypatch
):
    if answer == "hang":  # The run's end waits for as long as it may.
        monkeypatch.setitem(TRACKERS, "webhook", TRACKERS["webhook"]._replace(finish_seconds=0.2))
    receiver.answer, job = answer, hooked(tmp_path, receiver)
    run = run_job(job)
    assert run.exit_status == 0 and "trackers.webhook is behind" in caplog.text
    wait_for(lambda: receiver.refused)
    # A request that outlives its sender would be accepted and then sent again, as the manual says it may be.
    os.kill(first := follower_pid(run.path, "webhook"), signal.SIGKILL)
    wait_for(lambda: is_gone(first))
    receiver.drain()
    receiver.answer = 204
    run_job(job)
    assert receiver.story == [("started", 0), ("validation", 20), ("finished", 20)]
    last = follower_pid(run.path, "webhook")
    run_job(job)
    assert len(receiver.story) == 3 and follower_pid(run.path, "webhook") == last


def test_a_follower_that_still_tries_ends_when_it_is_replaced_or_its_run_is_deleted(tmp_path, run_job, receiver):
    receiver.answer, job = 500, hooked(tmp_path, receiver)
    run = run_job(job)
    first = wait_for(lambda: follower_pid(run.path, "webhook"))
    run_job(job)
    wait_for(lambda: is_gone(first))
    second = follower_pid(run.path, "webhook")
    assert not is_gone(second)
    shutil.rmtree(run.path)
    wait_for(lambda: is_gone(second))
    assert not (tmp_path / "run").exists()


def test_a_secret_url_and_the_key_are_in_no_file_and_no_message(tmp_path, start_job, receiver, monkeypatch, caplog):
    url = f"{receiver.url}/t0ken-in-the-path?code=1"
    monkeypatch.setenv("HOOK", url)
    monkeypatch.setenv("SIGNER", SECRET)
    receiver.answer = 500
    job = gated_job(tmp_path, 20, holds=[(1, 5)], trackers={"webhook": {"url_env": "HOOK", "secret_env": "SIGNER"}})
    job["evals"]["prints"] = {"type": "command", "argv": ["sh", "-c", 'echo "$HOOK $SIGNER"; echo {}']}
    running = start_job(job)
    wait_for(lambda: "answered 500" in caplog.text)
    receiver.answer = 204
    release(tmp_path, 1, 5)
    run = running.result()
    wait_for(lambda: has_caught_up(run.path, "webhook"))
    assert receiver.of("finished")[0]["path"] == "/hook/t0ken-in-the-path?code=1"
    assert "*** ***" in [line["text"] for line in run.logs()]
    stored = b"".join(path.read_bytes() for path in (tmp_path / "run").rglob("*") if path.is_file())
    for secret in ("t0ken", SECRET):
        assert secret.encode() not in stored and secret not in caplog.text


@pytest.mark.parametrize(
    ("webhook", "message"),
    [
        ({}, "either url or url_env"),
        ({"url": "http://127.0.0.1/a", "url_env": "HOOK"}, "either url or url_env"),
        ({"url": "http://127.0.0.1/?key=hunter2"}, "url_env"),
        ({"url": "http://me:hunter2@127.0.0.1/"}, "url_env"),
        ({"url": "127.0.0.1/hook"}, "http://"),
        ({"url_env": "http://127.0.0.1/hunter2"}, "not its value"),
        ({"url_env": "NOT_SET"}, "names NOT_SET, which is not set"),
        ({"url_env": "HOOK"}, "HOOK must hold an http"),
        ({"url": "http://127.0.0.1/", "secret_env": "hunter2"}, "which is not set"),
    ],
)
def test_a_wrong_webhook_is_refused_before_any_work(tmp_path, run_job, monkeypatch, webhook, message):
    monkeypatch.setenv("OUTLAST_WEBHOOK_SECRET", SECRET)
    monkeypatch.setenv("HOOK", "hunter2")
    with pytest.raises(InputError, match=message) as raised:
        run_job(gated_job(tmp_path, 1, trackers={"webhook": webhook}))
    assert "hunter2" not in str(raised.value) and not (tmp_path / "run").exists()


@pytest.mark.parametrize("name", ["wandb", "tensorboard"])
def test_a_missing_extra_is_named(tmp_path, monkeypatch, name):
    job = read_job(gated_job(tmp_path, 1, trackers={name: True}))
    monkeypatch.setitem(sys.modules, name, None)
    with pytest.raises(InputError, match=rf"pip install '.\[{name}\]'"):
        check_environment(job)
