"""Retention ranges, the clock, and the question whether a prefix is worth waiting for."""

import pytest
from serving import make, prefill

import kvref
from kvref import RetentionRange


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((4, 4, 50), "start < stop"),
        ((-1, None, 50), "start < stop"),
        ((0, 4, 101), "from 0 to 100"),
        ((0, 4, 50, 0), "positive time"),
        ((0, 4, 50, float("nan")), "positive time"),
        ((0, 4.0, 50), "must be an integer"),
    ],
)
def test_bad_range_is_refused(arguments, message):
    with pytest.raises(kvref.InvalidRequestError, match=message):
        RetentionRange(*arguments)


@pytest.mark.parametrize(
    ("ranges", "message"),
    [
        ([RetentionRange(4, 8, 50), RetentionRange(0, 5, 50)], "overlap"),
        ([RetentionRange(0, None, 50), RetentionRange(8, 9, 50)], "overlap"),
        ([(0, 4, 50)], "must be a RetentionRange"),
        (None, "must be a Sequence"),
    ],
)
def test_bad_list_of_ranges_admits_nothing(ranges, message):
    manager = make()
    with pytest.raises(kvref.InvalidRequestError, match=message):
        manager.admit("alice", range(12), retention=ranges)
    assert manager.admit("alice", range(12)) == 0


def test_time_cannot_go_back_without_a_connector():
    manager = make()
    manager.set_time(5)
    with pytest.raises(kvref.InvalidRequestError, match="cannot go back from 5 to 4"):
        manager.set_time(4)


def test_shorter_duration_does_not_cut_anothers_short():
    manager = make(pages=5)
    for name, seconds in ("alice", 100), ("bob", 1):
        prefill(manager, name, [*range(8), 50], retention=[RetentionRange(0, 8, 90, seconds)])
        manager.release(name)
    manager.set_time(50)
    for first in 100, 200:
        prefill(manager, "rival", range(first, first + 12), priority=50)
        manager.release("rival")
    assert manager.probe_reuse(None, range(8)) == 8


@pytest.mark.parametrize(
    ("layers", "policy", "expected"),
    [
        ([kvref.FullAttention()], "all_reusable", 8),
        ([kvref.FullAttention()], "per_request", 12),
        ([kvref.FullAttention(), kvref.SlidingWindow(4)], "per_request", 0),
    ],
)
def test_prefix_in_flight_is_what_waiting_gains(layers, policy, expected):
    manager, waiting = make(layers, policy=policy), [*range(12), 99]
    manager.admit("alice", range(20))
    manager.computed(manager.reserve({"alice": 4}))
    before = manager.probe_reuse(None, waiting)
    assert manager.prefix_in_flight("alice", None, waiting) == expected
    assert manager.prefix_in_flight("alice", kvref.ReuseScope(salt="other"), waiting) == 0
    manager.computed(manager.reserve({"alice": 16}))
    assert manager.probe_reuse(None, waiting) - before == expected
    assert manager.prefix_in_flight("alice", None, waiting) == 0
