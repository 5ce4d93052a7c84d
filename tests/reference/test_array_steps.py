"""The calls that take and return arrays: `rows`, `step` and `arrays`."""

import numpy as np
import pytest
from serving import make, prefill

import kvref


def from_arrays(manager, step):
    """The step's slots and each request's block table, as `arrays` gives them."""
    rows, _, stops, slots, tables = manager.arrays(step)
    used = [tables[row, : -(-stop // 4)].tolist() for row, stop in zip(rows, stops, strict=True)]
    return slots.tolist(), used


def from_slots(manager, step):
    """The step's slots and each request's block table, as `slots` gives them."""
    slots, tables = [], []
    for name, span in step.granted.items():
        slots += manager.slots(name, 0, span.start, span.stop).tolist()
        first_slots = manager.slots(name, 0, 0, span.stop)[::4]
        tables.append((first_slots // 4).clip(0).tolist())
    return slots, tables


def test_a_reply_longer_than_the_log_of_its_row_is_cached_whole():
    manager, tokens = make(pages=700), list(range(2500))
    prefill(manager, "a", tokens[:3])
    rows, slots = manager.rows("a"), []
    for token in tokens[3:]:
        step = manager.step(rows, sampled=[token])
        slots += manager.arrays(step).slots.tolist()
        manager.computed(step)
    assert slots == manager.slots("a", 0, 3, 2500).tolist()
    manager.release("a")
    assert manager.probe_reuse(None, tokens) == 2500


def test_a_step_has_prefills_and_decodes_in_the_order_of_its_rows():
    manager = make()
    prefill(manager, "a", range(5))
    manager.append({"a": 7})
    manager.admit("b", range(10, 19))
    step = manager.step(manager.rows("ba"), [6, 1])
    assert step.granted == {"b": range(6), "a": range(5, 6)}
    assert from_arrays(manager, step) == from_slots(manager, step)


@pytest.mark.parametrize("rows", [[0, 0], [1], [-1], [99], [0.0], [[0]]])
def test_rows_must_be_those_of_distinct_live_requests(rows):
    manager = make()
    prefill(manager, "a", range(5))
    with pytest.raises(kvref.InvalidRequestError, match="distinct rows"):
        manager.step(np.array(rows))


@pytest.mark.parametrize("counts", [0, 1.0, [1, 1], [[1]]])
def test_counts_must_be_positive_integers_that_match_the_rows(counts):
    manager = make()
    manager.admit("a", range(5))
    with pytest.raises(kvref.InvalidRequestError, match="one for each row"):
        manager.step(manager.rows("a"), counts)


def test_a_step_keeps_its_rows_when_the_caller_reuses_the_array():
    manager = make()
    for name in "ab":
        prefill(manager, name, range(5))
    step = manager.step(rows := manager.rows("a"), sampled=[7])
    rows[:] = manager.rows("b")
    assert from_arrays(manager, step) == from_slots(manager, step)


def test_a_caller_may_change_the_arrays_of_a_step_that_has_run():
    manager, slots = make(), []
    prefill(manager, "a", range(5))
    for token in range(5, 15):
        step = manager.step(manager.rows("a"), sampled=[token])
        arrays = manager.arrays(step)
        slots += arrays.slots.tolist()
        assert (arrays.starts.tolist(), arrays.stops.tolist()) == ([token], [token + 1])
        manager.computed(step)
        for changed in arrays[:4]:
            changed[:] = 99
    assert slots == manager.slots("a", 0, 5, 15).tolist()


def test_a_step_is_not_reported_twice_or_for_the_next_holder_of_a_row():
    manager = make()
    prefill(manager, "a", range(5))
    manager.computed(done := manager.step(manager.rows("a"), sampled=[7]))
    with pytest.raises(kvref.InvalidRequestError, match="next in line"):
        manager.computed(done)
    stale = manager.step(manager.rows("a"), sampled=[7])
    manager.release("a")
    prefill(manager, "b", range(10, 16))
    manager.step(manager.rows("b"), sampled=[7])
    with pytest.raises(kvref.UnknownRequestError, match="'a'"):
        manager.computed(stale)
