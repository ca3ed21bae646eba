from concurrent.futures import ThreadPoolExecutor, wait

import pytest

from outlast.server.http.limits import OneAtATime


def served(turns):
    with turns.turn():
        return True


def test_a_request_waits_for_the_one_before_it_even_if_that_one_fails():
    turns = OneAtATime(patience_seconds=60)
    with ThreadPoolExecutor() as pool:
        with pytest.raises(KeyError), turns.turn():
            second = pool.submit(served, turns)
            assert not wait([second], timeout=0.2).done
            raise KeyError
        assert second.result(timeout=30)


def test_a_request_that_is_stuck_does_not_stop_the_others():
    turns = OneAtATime(patience_seconds=0.01)
    with ThreadPoolExecutor() as pool, turns.turn():
        assert pool.submit(served, turns).result(timeout=30)
