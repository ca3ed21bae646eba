from types import SimpleNamespace

from hypothesis import given, settings
from hypothesis import strategies as st
from support.service import small_job

from outlast.server.queue import ledger
from outlast.server.queue.fair_share import in_start_order, runs_to_start


def run(name, ranks=1, slots=(), last_start=0):
    state = "running" if slots else "queued"
    return SimpleNamespace(id=name, user_id=name[0], ranks=ranks, slots=slots, state=state, last_start=last_start)


def started(runs, slots):
    return [(chosen.id, taken) for chosen, taken in runs_to_start(runs, slots)]


def test_a_late_user_does_not_wait_behind_a_flood():
    runs = [run("a0", slots=[1]), *(run(f"a{number}") for number in range(1, 4)), run("b0"), run("b1")]
    assert [each.id for each in in_start_order(runs)] == ["b0", "a1", "b1", "a2", "a3"]
    assert started(runs, 3) == [("b0", [0]), ("a1", [2])]


def test_a_wide_run_is_not_overtaken_and_one_too_wide_blocks_nobody():
    assert started([run("a0", slots=[0]), run("b0", ranks=2), run("c0")], 2) == []
    assert started([run("b0", ranks=3), run("c0")], 2) == [("c0", [0])]


def test_with_one_slot_users_take_turns(routes, tmp_path):
    job, users = small_job(tmp_path), {name: routes.user(name) for name in ("ada", "bob")}
    for name, count in (("ada", 3), ("bob", 2)):
        for seed in range(count):
            users[name].submit(job | {"seed": seed})
    assert [entry["position"] for entry in users["bob"].queue()] == [2, 4]
    order = []
    while choice := list(runs_to_start(ledger.unfinished(routes.engine), 1)):
        [(row, slots)] = choice
        ledger.start(routes.engine, row, slots)
        assert not list(runs_to_start(ledger.unfinished(routes.engine), 1))
        ledger.settle(routes.engine, row, "completed", "", 1)
        order.append(row.user)
    assert order == ["ada", "bob", "ada", "bob", "ada"]


@settings(max_examples=100, derandomize=True, deadline=None, database=None)
@given(st.lists(st.tuples(st.sampled_from("abc"), st.integers(1, 4))), st.sets(st.integers(0, 7)), st.integers(1, 6))
def test_no_slot_is_given_twice_even_after_a_restart_with_fewer(waiting, held, slots):
    runs = [run(f"a{slot}", slots=[slot]) for slot in held] + [run(user, ranks) for user, ranks in waiting]
    given_out = [slot for _, taken in runs_to_start(runs, slots) for slot in taken]
    assert len({*given_out, *held}) == len(given_out) + len(held) <= max(slots, len(held))
    assert all(slot < slots for slot in given_out)
