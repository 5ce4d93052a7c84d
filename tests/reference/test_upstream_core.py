"""TensorRT-LLM's scenarios that need the core's own calls, with upstream's numbers."""

import pytest
from serving import make, prefill

import kvref
from kvref import FullAttention, Recurrent, SlidingWindow

HYBRID = (FullAttention(), Recurrent())


def hybrid(points, **settings):
    snapshots = {"additional_snapshot_offsets_from_start": points}
    return make(HYBRID, block=32, policy="per_request", mamba_state_config=snapshots, **settings)


def copies_in(manager, steps):
    """Counts the page copies of these steps, and those that the last commit left for the next."""
    return sum(len(copy.sources) for step in [*steps, manager.reserve({})] for copy in step.copies)


@pytest.mark.parametrize(
    ("layers", "policy", "reuse", "expected"),
    [
        (HYBRID[:1], "all_reusable", True, False),
        (HYBRID[:1], "per_request", True, True),
        (HYBRID[:1], "per_conversation", True, True),
        (HYBRID[:1], "per_request", False, False),
        (HYBRID, "all_reusable", True, True),
    ],
)
def test_s01_s02_when_minimum_snapshots_are_on(layers, policy, reuse, expected):
    assert make(layers, policy=policy, enable_block_reuse=reuse).policy.min_snapshot is expected


def test_s10_overlap_warning_names_the_conversation_and_both_requests(caplog):
    manager = make((FullAttention(), SlidingWindow(4)), policy="per_conversation")
    manager.admit(1, range(8), conversation="c1")
    prefill(manager, 2, [0, 1, 2, 3, 100, 101, 102, 103], conversation=" c1 ")
    (record,) = caplog.records
    assert all(part in record.getMessage() for part in ("'c1'", "request 1", "request 2"))


def test_s13_stale_blocks_have_no_page():
    manager = make([SlidingWindow(64)], block=32, policy="per_request")
    prefill(manager, "a", range(128))
    assert (manager.slots("a", 0, 0, 128)[::32] >= 0).tolist() == [False, False, True, True]


def test_s14_a_commit_always_ends_at_the_history():
    """Upstream refuses to commit 32 tokens at a history of 48. Here no step passes a point."""
    manager = hybrid([32, 48], enable_partial_reuse=False)
    spans = [step.granted["a"] for step in prefill(manager, "a", range(60))]
    assert spans == [range(32), range(32, 48), range(48, 60)]
    assert [manager.probe_reuse(None, range(n)) for n in (32, 48)] == [32, 48]


def test_s15_records_free_only_their_own_window():
    manager = make((SlidingWindow(8), FullAttention()), block=8)
    records = {}
    for length in (24, 8):
        prefill(manager, length, range(length))
        records[length] = manager.record_committed_blocks(length)
        manager.release(length)
    assert manager.probe_reuse(None, range(8)) == 8
    records[8].release()
    assert manager.probe_reuse(None, range(8)) == 0
    assert manager.probe_reuse(None, range(24)) == 24
    records[24].release()
    assert manager.probe_reuse(None, range(24)) == 16
    with pytest.raises(kvref.InvalidRequestError):
        records[24].release()


def test_s19_snapshot_outlives_one_of_two_records():
    manager = hybrid([32, 64], enable_partial_reuse=False)
    prefill(manager, "a", range(64))
    records = [manager.record_committed_blocks("a") for _ in range(2)]
    manager.release("a")
    matched = [manager.probe_reuse(None, range(64))]
    for record in records:
        record.release()
        matched.append(manager.probe_reuse(None, range(64)))
    assert matched == [64, 64, 32]
    manager.admit("b", range(100, 110))
    assert manager.record_committed_blocks("b") is None


def test_s20_both_snapshots_of_a_block_are_kept():
    manager = hybrid([10, 20])
    prefill(manager, "a", range(20))
    assert manager.probe_reuse(None, [*range(15), *range(100, 125)]) == 10


@pytest.mark.parametrize(("prefill_only", "copies"), [(True, 0), (False, 2)])
def test_s22_final_chunk_moves_the_tail_and_the_state(prefill_only, copies):
    manager = hybrid([48])
    steps = prefill(manager, "a", range(48), prefill_only=prefill_only)
    used = [manager.slots("a", group, 47, 48)[0] for group in (0, 1)]
    assert copies_in(manager, steps) == copies
    manager.release("a")
    assert manager.admit("b", range(49)) == 48
    assert ([manager.slots("b", group, 47, 48)[0] for group in (0, 1)] == used) is prefill_only


@pytest.mark.parametrize(
    ("seed", "lookup", "partial", "expected"),
    [
        (0, 48, False, (0, 1, 0, 48, 0)),
        (32, 48, False, (1, 0, 32, 16, 1)),
        (48, 64, True, (1, 0, 48, 16, 0)),
    ],
)
def test_s23_snapshot_statistics(seed, lookup, partial, expected):
    manager = hybrid([seed or 999], enable_partial_reuse=partial)
    if seed:
        prefill(manager, "seed", range(seed), prefill_only=True)
        manager.release("seed")
        manager.take_stats()
    prefill(manager, "a", range(lookup))
    stats = manager.take_stats()
    names = ("hits", "misses", "reused_tokens", "unreused_tokens", "aligned_hits")
    assert tuple(getattr(stats, f"snapshot_{name}") for name in names) == expected


@pytest.mark.parametrize(("expected_length", "missed"), [(None, 2), (4, 1)])
def test_s24_request_totals(expected_length, missed):
    manager = make()
    manager.admit("a", range(8), expected_prompt_length=expected_length)
    for _ in range(2):
        manager.computed(manager.reserve({"a": 4}))
    manager.append({"a": 8})
    manager.computed(manager.reserve({"a": 1}))
    totals = manager.request_stats("a")
    assert (totals.alloc_blocks, totals.missed_blocks) == (3, missed)


def test_identical_prompt_hits_where_upstream_lacks_a_window_block():
    manager = make([SlidingWindow(4)], policy="per_request")
    prefill(manager, "a", range(7))
    assert manager.admit("b", range(7)) == 6


def test_hit_rate_is_reused_over_reused_and_missed():
    assert kvref.Stats().hit_rate == 0
    assert (
        kvref.Stats(full_reused_blocks=2, partial_reused_blocks=1, missed_blocks=1).hit_rate == 0.75
    )


def test_snapshot_counts_and_gaps_in_event_ids():
    manager = make(
        [kvref.Recurrent()],
        policy="per_request",
        mamba_state_config={"additional_snapshot_offsets_from_end": [0]},
        event_buffer_max_size=2,
    )
    for length in (4, 6, 9):
        prefill(manager, length, range(length))
    stats = manager.take_stats()
    assert (stats.snapshot_misses, stats.snapshot_hits, stats.snapshot_aligned_hits) == (1, 2, 1)
    assert (stats.snapshot_reused_tokens, stats.snapshot_unreused_tokens) == (4 + 6, 4 + 2 + 3)
    assert [event.event_id for event in manager.take_events()] == [1, 2]
