"""What a pool's memory is spent on: the shares of its groups, and the pages that are kept."""

import pytest
from serving import make, prefill

import kvref

WINDOWED = [kvref.FullAttention(), kvref.SlidingWindow(4)]


def test_pool_ratio_divides_bytes():
    manager = make([kvref.FullAttention(), kvref.Recurrent()], pages=20, pool_ratio=[0.6, 0.4])
    # 20 blocks of four slots and a state of one are 100 slots.
    assert [usage.free for usage in manager.usage()] == [60 // 4, 40]


@pytest.mark.parametrize(
    ("ratios", "complaint"), [([1.0], "one for each"), ([0.999, 0.001], "leaves no room")]
)
def test_pool_ratio_that_cannot_be_met(ratios, complaint):
    with pytest.raises(kvref.InvalidSetupError, match=complaint):
        make(WINDOWED, pool_ratio=ratios)


def serve_in_chunks(manager, tokens):
    manager.admit("request", tokens)
    while (step := manager.reserve({"request": 8})).granted:
        manager.computed(step)
    manager.release("request")


def windowed(rewind):
    """Returns a manager with 16 window pages."""
    reuse = {"swa_endpoint_rewind_tokens": rewind}
    return make(WINDOWED, pages=128, pool_ratio=[15 / 16, 1 / 16], block_reuse_config=reuse)


@pytest.mark.parametrize(("rewind", "hits"), [(0, [0, 0, 0]), (8, [40, 32, 0])])
def test_rewind_keeps_a_prompts_end_through_another_long_prompt(rewind, hits):
    manager = windowed(rewind)
    serve_in_chunks(manager, range(40))
    serve_in_chunks(manager, range(1000, 1100))
    assert [manager.probe_reuse(None, range(length)) for length in (40, 32, 28)] == hits


def test_rewind_spares_a_window_now_and_then():
    manager = windowed(8)
    serve_in_chunks(manager, range(300))
    assert manager.probe_reuse(None, range(200)) == 32 * 4


def test_block_that_a_copy_leaves_idle_merges_with_its_duplicate():
    manager = make(pages=12)
    manager.admit("short", range(8))
    manager.admit("long", range(17))
    manager.computed(manager.reserve({"short": 8, "long": 17}))
    manager.admit("fork", [*range(6), 77, 78])
    manager.release("short")
    manager.computed(manager.reserve({"fork": 2}))
    usage = manager.usage()[0]
    prefill(manager, "filler", range(100, 100 + 4 * (usage.free + usage.cached)))
    assert manager.probe_reuse(None, range(17)) == 17
