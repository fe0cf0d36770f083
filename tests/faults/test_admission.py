"""Whom admission sheds once the queue before it is long. Its other limits are in test_overload."""

import pytest

from semel_server.core.errors import Refusal
from semel_server.service import admission as module
from semel_server.service.admission import BYTES_PER_UNIT, Admission
from semel_server.service.backlog import LONGEST_QUEUE, MOST_REFUSED_CALLS
from semel_server.service.jobs import Job


@pytest.fixture
def admission(timings):
    return Admission(timings)


@pytest.fixture
def late(timings):
    timings.backlog_delay = 0


def admits(admission, kind="claim", namespace="loud", size=0):
    try:
        admission.leave(admission.enter([Job(kind, None, namespace)], size))
    except Refusal:
        return False
    return True


def served(admission, offered, **options):
    return sum(admits(admission, **options) for _ in range(offered))


def test_a_late_queue_is_served_up_to_its_limit_and_then_only_to_owners(admission, late):
    with admission.backlog.round():
        assert served(admission, LONGEST_QUEUE + 100) == LONGEST_QUEUE
        assert not admits(admission, "lookup")
        assert all(admits(admission, kind) for kind in ("complete", "fail", "renew"))
    assert admits(admission)


def test_bytes_count_towards_the_queue(admission, late):
    with admission.backlog.round():
        assert served(admission, 200, size=99 * BYTES_PER_UNIT) == LONGEST_QUEUE // 100


def test_a_long_queue_that_moves_quickly_is_served_whole(admission, timings):
    timings.backlog_delay = 3600
    with admission.backlog.round():
        assert served(admission, 2 * LONGEST_QUEUE) == 2 * LONGEST_QUEUE


def test_another_namespace_is_served_until_it_too_is_crowding(admission, late):
    with admission.backlog.round():
        served(admission, LONGEST_QUEUE)
        half = LONGEST_QUEUE // 2
        assert served(admission, half + 100, namespace="quiet") == half + 1


def test_the_next_round_spreads_its_refusals_and_a_short_one_ends_them(admission, late):
    large = {"size": 99 * BYTES_PER_UNIT}
    with admission.backlog.round():
        served(admission, 4 * LONGEST_QUEUE // 100, **large)
    with admission.backlog.round():
        assert [admits(admission, **large) for _ in range(8)] == [True, False, False, False] * 2
        assert admits(admission, namespace="quiet")
    with admission.backlog.round():
        assert served(admission, 8, **large) == 8


def test_refusing_small_calls_never_takes_all_the_time(admission, late):
    with admission.backlog.round():
        assert served(admission, 2 * LONGEST_QUEUE) == 2 * LONGEST_QUEUE - MOST_REFUSED_CALLS


def test_parking_is_bounded_in_count_and_bytes(admission, monkeypatch):
    monkeypatch.setattr(module, "MAX_PARKED", 2)
    with admission.parking(module.MAX_PARKED_BYTES) as first, admission.parking(1) as too_large:
        assert (first, too_large) == (True, False)
    with admission.parking(1), admission.parking(1) as second, admission.parking(1) as third:
        assert (second, third) == (True, False)


def test_json_counts_for_the_time_that_it_takes(timings):
    admission = module.Admission(timings)
    plain = admission.enter([Job("claim", None, "a")], 2**20)
    with_json = admission.enter([Job("claim", None, "b")], 2**20, json_size=2**20)
    assert with_json["b"] > 4 * plain["a"]
