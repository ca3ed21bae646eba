from outlast.launchers.kubernetes.memory_kills import MemoryKill, fruitless_kills, report_memory_kills
from outlast.runs.journal.entries import AttemptEnded, AttemptStarted, Cause, FactsRecorded
from outlast.runs.journal.state import RunState
from outlast.storage.store import open_store

JOB = {"compute": {"nodes": 2}, "budget": {"time": None}}


def test_only_a_container_that_lived_when_the_attempt_began_is_blamed(tmp_path):
    store, state = open_store(tmp_path), RunState(job=JOB)
    state.apply(AttemptStarted(1, 8, 0), 100)
    report_memory_kills(store, state, [MemoryKill(0, 10, 50), MemoryKill(0, 150, 160), MemoryKill(1, 90, 140)])
    assert list(store.files()) == ["attempts/1/endings/rank-4.json"]


def test_kills_are_not_held_against_a_run_while_its_plan_keeps_shrinking():
    state, kills, counts = RunState(job=JOB), [], []
    for number, tokens in enumerate([4096, 2048, 1024, 512, 512, 512], 1):
        state.apply(AttemptStarted(number, 2, 0), 100 * number)
        state.apply(FactsRecorded({"micro_batch_tokens": tokens}), 100 * number + 1)
        state.apply(AttemptEnded("failed", Cause.OUT_OF_MEMORY), 100 * number + 90)
        kills += [MemoryKill(index, 100 * number - 5, 100 * number + 50) for index in (0, 1)]
        counts.append(fruitless_kills(state, kills))
    assert counts == [1, 1, 1, 1, 2, 3]
