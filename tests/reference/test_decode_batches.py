"""Decode steps that coast, and those between them in which requests need a page."""

from serving import make, prefill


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
