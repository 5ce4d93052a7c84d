"""Decode steps on the fast path, and those between them in which requests need a page."""

import pytest
from serving import make, prefill

import kvref


def decode(manager, names):
    manager.append(dict.fromkeys(names, 7))
    step = manager.reserve(dict.fromkeys(names, 1))
    manager.computed(step)
    return step.granted


def test_last_pages_go_to_the_first_requests_that_need_one():
    manager = make(pages=5)
    for name in range(3):
        prefill(manager, name, [name] * 4)
    assert decode(manager, range(3)) == {0: range(4, 5), 1: range(4, 5)}
    manager.release(0)
    assert manager.reserve({2: 1}).granted == {2: range(4, 5)}


def test_blocks_are_counted_although_nobody_asks_between_the_steps():
    manager = make()
    for name in "ab":
        prefill(manager, name, [ord(name)] * 4)
    for _ in range(9):
        decode(manager, "ab")
    manager.release("a")
    assert manager.take_stats().gen_alloc_blocks == 2 * 3
    assert manager.request_stats("b").gen_alloc_blocks == 3


def test_slots_and_table_of_a_batch_are_those_of_its_requests():
    manager = make([kvref.FullAttention(), kvref.SlidingWindow(3)], pages=32, tensors=True)
    prefill(manager, "a", range(13))
    manager.append({"a": 7})
    manager.admit("b", range(100, 109))
    manager.admit("c", [*range(6), *range(200, 207)])
    step = manager.reserve({"b": 9, "a": 1, "c": 5})
    for group in (0, 1):
        spans = step.granted.items()
        each = [slot for i, s in spans for slot in manager.slots(i, group, s.start, s.stop)]
        assert manager.slot_mapping(step, group).tolist() == each
        pages = [(manager.slots(i, group, 0, s.stop)[::4] // 4).clip(0).tolist() for i, s in spans]
        assert manager.block_table(step, group).tolist() == [(p + [0] * 4)[:4] for p in pages]


def test_limits_hold_in_the_middle_of_a_block():
    llm_args = {"max_seq_len": 6, "kv_cache_config": {"tokens_per_block": 8, "max_tokens": 64}}
    manager = kvref.KVCacheManager(llm_args, [kvref.Layer()], tensors=False)
    prefill(manager, "long", range(5))
    decode(manager, ["long"])
    prefill(manager, "done", [9], prefill_only=True)
    prefill(manager, "drafting", [8])
    manager.propose("drafting", [1])
    for name, complaint in {
        "long": "max_seq_len",
        "done": "prefill_only",
        "drafting": "drafts",
    }.items():
        with pytest.raises(kvref.InvalidRequestError, match=complaint):
            manager.append({name: 7})
