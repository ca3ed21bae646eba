import os
import signal
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
from support.runs import is_gone, wait_for

from outlast.data.prompting.prompts import Prompt
from outlast.errors import InputError, OutlastError
from outlast.grading import math_equality, rewards
from outlast.grading.rewards import Rewards
from outlast.job.settings.matches import Reward

FUNCTIONS = """
import os, signal, subprocess, sys, time

def loops(prediction, row):
    while True:
        try:
            while True:
                pass
        except BaseException:
            pass

def is_stuck_in_c(prediction, row): return sum(range(10**15))

def waits_for_a_program(prediction, row):
    program = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(100)"])
    with open(row["file"], "w") as file:
        file.write(str(program.pid))
    program.wait()

def sets_an_alarm(prediction, row):
    signal.signal(signal.SIGALRM, lambda *_: None)
    return os.getpid()

def crashes(prediction, row): os._exit(7)
def needs(prediction, row, reasoning): return len(reasoning)
def may_take(prediction, row, scale=10, *, reasoning=None): return scale * len(reasoning)
def wrapped(*arguments, **options): return plain(*arguments, **options)
def plain(prediction, row): return len(prediction) + row.pop("n")
"""


@pytest.fixture
def rewards_of(tmp_path):
    (tmp_path / "judges.py").write_text(FUNCTIONS)
    return lambda *names: Rewards([Reward(function=f"{tmp_path}/judges.py:{name}") for name in names], "rewards")


def prompt(answer=None, **row):
    return Prompt([], "", answer, "rows.jsonl:3", row)


def in_thread(function, *arguments):
    with ThreadPoolExecutor(1) as threads:
        return threads.submit(function, *arguments).result()


def test_only_a_function_that_names_the_reasoning_gets_it(rewards_of):
    values = rewards_of("needs", "may_take", "plain", "wrapped")("a", "why", prompt(n=1))
    assert list(values.values()) == [37, 3, 30, 2, 2]


@pytest.mark.parametrize("name", ["loops", "is_stuck_in_c", "waits_for_a_program"])
def test_the_time_out_holds_in_any_thread(rewards_of, name, tmp_path, monkeypatch):
    monkeypatch.setattr(rewards, "TIMEOUT_SECONDS", 0.5)
    with pytest.raises(OutlastError, match=rf"{name} took over 0.5 s on rows.jsonl:3, for the answer 'a'"):
        in_thread(rewards_of(name), "a", "", prompt(file=str(tmp_path / "pid")))
    if name == "waits_for_a_program":
        pid = int((tmp_path / "pid").read_text())
        wait_for(lambda: is_gone(pid), seconds=10)


def test_a_pattern_that_backtracks_for_ever_meets_the_time_out(monkeypatch):
    judge = Rewards([Reward(match={"regex": "(a+)+$"})], "rewards")
    assert judge("baa", "", prompt("aa"))["reward"] == 1
    monkeypatch.setattr(rewards, "TIMEOUT_SECONDS", 0.2)
    with pytest.raises(OutlastError, match="regex took over"):
        in_thread(judge, "a" * 60 + "!", "", prompt("aa"))


def test_a_function_has_a_main_thread_outlives_a_stop_signal_and_ends_with_its_caller(rewards_of):
    judge = rewards_of("sets_an_alarm")
    pid = int(in_thread(judge, "", "", prompt())["reward"])
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1):
        os.kill(pid, number)
    assert judge("", "", prompt())["reward"] == pid
    del judge
    assert not psutil.pid_exists(pid)


def test_a_crash_names_its_row(rewards_of):
    with pytest.raises(ChildProcessError, match=r"crashes crashed on rows.jsonl:3.*status 7"):
        rewards_of("crashes")("", "", prompt())


def test_a_zero_for_lack_of_time_is_told_apart(monkeypatch, caplog):
    judge = Rewards([Reward(match="math", weight=2)], "rewards")
    assert judge("4^5", "", prompt("2^{10}")) == {"reward": 2, "reward/math": 1, "reward/math/timed_out": 0}
    monkeypatch.setattr(math_equality, "TIMEOUT_SECONDS", 0.2)
    assert judge("9^{9^{9^9}}", "", prompt("2^{10}")) == {"reward": 0, "reward/math": 0, "reward/math/timed_out": 1}
    assert "math ran out of time on rows.jsonl:3" in caplog.text


def test_a_function_that_takes_a_batch_is_told_the_signature(tmp_path):
    (tmp_path / "batched.py").write_text("def lengths(completions, **kwargs):\n    return [1.0]\n")
    judge = Rewards([Reward(function=f"{tmp_path}/batched.py:lengths")], "rewards")
    with pytest.raises(InputError, match=r"takes 1 positional argument.*\nWrite a function as f\(prediction, row\)"):
        judge.check([prompt()])
