"""The policy and the journal, with no process: a seeded world throws events at them in any order."""

import random

import pytest

from outlast.job.identity import work_keys
from outlast.job.loader import read_job
from outlast.runs import ranking
from outlast.runs.journal import journal as journal_module
from outlast.runs.journal.entries import (
    AttemptEnded,
    AttemptStarted,
    Cause,
    CheckpointCommitted,
    CheckpointRetired,
    Claimed,
    TryStarted,
    Warned,
)
from outlast.runs.journal.journal import FencedError, Journal
from outlast.runs.journal.messages import ExitReport, Progress
from outlast.storage.store import Store
from outlast.supervisor.policy import Observations, decide

STEPS = 24


class Memory(dict):
    """A backend whose creates sometimes succeed and then report an error."""

    def __init__(self, chance):
        self.chance = chance

    def read(self, path, start=0, size=-1):
        if path not in self:
            raise FileNotFoundError(path)
        return self[path]

    def names(self, folder):
        return [path.removeprefix(f"{folder}/") for path in self if path.startswith(f"{folder}/")]

    def write(self, path, data, durable):
        self[path] = data

    def create(self, path, data):
        if self.setdefault(path, data) is not data or self.chance.random() < 0.1:
            raise FileExistsError(path)

    def delete(self, path):
        del self[path]


class World:
    def __init__(self, job, seed=0):
        self.job, self.chance, self.now = job, random.Random(seed), 0.0
        self.store = Store("memory://run", Memory(self.chance), patience_seconds=0)
        self.losses = {step: self.chance.random() for step in range(STEPS + 1)}
        self.scoring_memory = seed % 2  # Without it, the ranks score nothing.
        self.claim()

    def claim(self):
        self.journal = Journal.open(self.store, clock=lambda: self.now)
        self.state = self.journal.state
        self.journal.append(Claimed("id", {}, self.job.model_dump(mode="json"), {}, work_keys(self.job, {}), {}))

    def observe(self, stormy):
        roll, state = self.chance.random, self.state
        seen = {"tries": {}, "stop": "asked" if stormy and roll() < 0.01 else None}
        if attempt := state.attempt:
            facts = {"evals_fit": attempt.number % 3 > 0, "scoring_memory": self.scoring_memory}
            seen["progress"] = Progress(facts=facts, awaits_evals=roll() < 0.5)
            step = max(attempt.resumes, attempt.committed_step) + self.chance.choice([1, 2])
            step -= step % 2 and step - 2 >= max(attempt.resumes, attempt.committed_step)
            if step > STEPS:
                seen["attempt"] = ExitReport(Cause.COMPLETED)
            elif roll() < 0.4:
                seen["commit"] = CheckpointCommitted(attempt.number, step, "", 0, due={} if step % 2 else {"val": {}})
            if stormy and roll() < 0.08:
                seen["attempt"] = ExitReport(
                    Cause(self.chance.choice(["killed", "signal", "hung", "lost", "error"])), "fault"
                )
            elif stormy and roll() < 0.05 and not attempt.commits and len(state.checkpoints) > 1:
                seen |= {
                    "commit": None,
                    "attempt": ExitReport(Cause.DAMAGED, damaged=f"{state.checkpoints[-1].path}/manifest.json"),
                }
        for started in state.running:
            scores = {"val": {"metrics": {"loss": self.losses[started.work.step]}}}
            if roll() < 0.3:
                seen["tries"][started.number] = ExitReport(Cause.COMPLETED, scores=scores)
            elif stormy and roll() < 0.05:
                seen["tries"][started.number] = ExitReport(Cause.KILLED)
        return Observations(**seen)

    def turn(self, seen):
        while not self.state.ended and (entry := decide(self.state, self.job, seen, self.now)):
            self.check(entry)
            self.journal.append(entry)
            if isinstance(entry, CheckpointCommitted | AttemptStarted | AttemptEnded):
                return

    def check(self, entry):
        state = self.state
        match entry:
            case CheckpointRetired(step):
                assert step != state.step and not state.unscored(state.checkpoint(step))
                assert step not in [started.work.step for started in state.running]
                assert state.checkpoint(step) != ranking.checkpoint_to_ship(state)
            case AttemptStarted():
                assert not state.attempt and entry.resumes == state.step
                assert not any(started.attempt for started in state.running)
            case TryStarted(_, work, attempt):
                assert work.id not in state.results and work not in [started.work for started in state.running]
                assert work.step == 0 or state.checkpoint(work.step)
                holds_the_device = state.attempt and state.facts.get("evals_fit") is False
                assert attempt == (state.attempt.number if holds_the_device else None)
                assert self.scoring_memory or not attempt


def model_job(*overrides):
    job = {"model": {"pretrained": "any"}, "data": {"train": "a.txt"}, "best": {"metric": "val/loss"}}
    return read_job(job, overrides)


@pytest.mark.parametrize("seed", range(40))
def test_any_order_of_events_ends_with_every_eval_once_and_the_best_exported(seed, monkeypatch):
    monkeypatch.setattr(journal_module, "SNAPSHOT_EVERY", 17)
    world, dead = World(model_job(f"checkpoint.keep_last={1 + seed % 3}"), seed), set()
    for turn in range(5000):
        stormy, state = turn < 150, world.state
        if state.ended and state.ended.state == "completed":
            break
        if state.ended or (stormy and world.chance.random() < 0.03):
            old = world.journal
            world.claim()
            with pytest.raises(FencedError):
                old.append(Warned("late", "from the old supervisor"))
        world.now += world.chance.random() * 5
        world.turn(world.observe(stormy))
        state, names = world.state, [str(step) for step in range(STEPS + 1)]
        dead |= {path for attempt in state.attempts for path in state.dead_checkpoints(attempt, names)}
        assert dead.isdisjoint(checkpoint.path for checkpoint in state.checkpoints)
        assert state.checkpoints or not state.commits
    assert state.ended.state == "completed" and state.step == STEPS
    whole = Journal(world.store)
    whole.refresh()
    assert Journal.open(world.store).state == whole.state == state
    scored = [r.work.step for r in state.results.values() if r.work.kind == "eval" and not r.work.of_export]
    assert sorted(scored) == list(range(0, STEPS + 1, 2))
    if not state.damaged:
        exported = [result.work.step for result in state.results.values() if result.work.kind == "export"]
        assert exported == [min(range(2, STEPS + 1, 2), key=world.losses.get)]


def test_restarts_wait_only_while_nothing_is_committed():
    world, waits = World(model_job("compute.max_failures=9")), []
    for step in (None, None, None, 1, None):
        world.turn(Observations())
        if step:
            world.turn(Observations(commit=CheckpointCommitted(world.state.attempt.number, step, "", 0)))
        world.turn(Observations(attempt=ExitReport(Cause.ERROR, "fault")))
        began = world.now
        while not decide(world.state, world.job, Observations(), world.now):
            world.now += 0.25
        waits.append(world.now - began)
    assert waits == [0, 0.5, 1, 0, 0]


def test_kills_are_forgiven_after_a_commit_and_errors_are_not():
    for cause, attempts in (("killed", 6), ("error", 2)):
        world = World(model_job("compute.max_failures=1"))
        for step in range(1, 7):
            world.turn(Observations())
            if not world.state.ended:
                world.turn(Observations(commit=CheckpointCommitted(step, step, "", 0)))
                world.turn(Observations(attempt=ExitReport(Cause(cause), "fault")))
        assert len(world.state.attempts) == attempts


@pytest.mark.parametrize("starved", ["eval", "ranks"])
def test_memory_that_runs_out_beside_an_eval_is_held_against_neither_and_they_then_take_turns(starved):
    world, out = World(model_job("compute.max_failures=0", "evals.val.baseline=false")), ExitReport(Cause.OUT_OF_MEMORY)
    world.turn(Observations())
    world.turn(Observations(commit=CheckpointCommitted(1, 2, "", 0, due={"val": {}})))
    world.turn(Observations())
    assert world.state.attempt and world.state.running
    world.turn(Observations(tries={1: out}) if starved == "eval" else Observations(attempt=out))
    world.turn(Observations())
    state = world.state
    assert state.metadata.takes_turns and not state.ended and bool(state.attempt) != bool(state.running)
    assert (
        list(state.setbacks.values()) == [["interrupted"]]
        if starved == "eval"
        else state.attempts[0].outcome == "preempted"
    )
