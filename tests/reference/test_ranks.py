"""Tensor-parallel ranks read only their own entries of a store, and agree on every hit."""

from concurrent.futures import ThreadPoolExecutor
from copy import deepcopy
from functools import partial
from random import Random
from threading import Barrier

import pytest
from serving import make, prefill, serve

import kvref
from kvref.connectors.folder import folder_config

PROMPT = list(range(1, 18))


def on_two_ranks(program):
    """Runs `program(rank, allgather)` in two threads, and returns both results."""
    barrier, values = Barrier(2, timeout=30), [None, None]

    def allgather(rank, value):
        values[rank] = value
        barrier.wait()
        gathered = list(values)
        barrier.wait()
        return gathered

    with ThreadPoolExecutor(2) as threads:
        return list(threads.map(lambda rank: program(rank, partial(allgather, rank)), range(2)))


def manager_on(folder, allgather, max_bytes=None, **settings):
    store = folder_config(folder, max_bytes)
    return make(kv_connector_config=store, tensors=True, model="m", allgather=allgather, **settings)


def share_of(rank, tokens):
    return [token + 1000 * rank for token in tokens]


def test_ranks_that_pass_only_their_collective_read_their_own_entries(tmp_path):
    def program(rank, allgather):
        manager = manager_on(tmp_path, allgather)
        serve(manager, "a", PROMPT, share_of(rank, PROMPT))
        manager.reset()
        return serve(manager, "b", PROMPT, share_of(rank, PROMPT))

    assert on_two_ranks(program) == [16, 16]


def hits_after_a_loss(tmp_path, layers, lost):
    """Each rank has a folder of its own. `lost` has the blocks that each loses in one group."""

    def program(rank, allgather):
        folder = tmp_path / str(rank)
        manager = manager_on(folder, allgather, layers=layers, rank=(rank, 2))
        entries = []
        for length in range(5, 18, 4):
            serve(manager, "a", PROMPT[:length], share_of(rank, PROMPT[:length]))
            entries += set(folder.glob(f"*/??/*.{len(layers) - 1}")) - set(entries)
        for block in lost[rank]:
            entries[block].unlink()
        manager.reset()
        told = manager.admit("b", PROMPT)
        manager.release("b")
        return told, serve(manager, "c", PROMPT, share_of(rank, PROMPT))

    return on_two_ranks(program)


def test_entry_that_one_rank_has_lost_ends_the_hit_of_both(tmp_path):
    assert hits_after_a_loss(tmp_path, [kvref.FullAttention()], [[], [2]]) == [(8, 8)] * 2


def test_agreed_hit_is_one_at_which_every_rank_has_its_window(tmp_path):
    """Rank 0 can resume at 16 or 8, and rank 1 at 12 or 8. The lesser of their best is no hit."""
    layers = [kvref.FullAttention(), kvref.SlidingWindow(4)]
    assert hits_after_a_loss(tmp_path, layers, [[2], [3]]) == [(8, 8)] * 2


def test_ranks_agree_while_a_full_store_evicts(tmp_path):
    def program(rank, allgather):
        manager = manager_on(tmp_path, allgather, 1500, rank=(rank, 2), pages=5)
        random, hits = Random(0), []
        for _ in range(100):
            first = 20 * random.randrange(6)
            prompt = list(range(first, first + 17))
            hits.append(serve(manager, "a", prompt, share_of(rank, prompt)))
        return hits

    first, second = on_two_ranks(program)
    assert first == second
    assert {0, 16} < set(first)


def test_id_that_does_not_survive_the_collective_is_refused(tmp_path):
    """A failed load that was reported under it would not be found, and its pages would be read."""
    manager = manager_on(tmp_path, lambda own: [deepcopy(own)])
    with pytest.raises(kvref.InvalidRequestError, match="came back from allgather"):
        manager.admit(object(), PROMPT)


def test_ranks_with_unequal_memory_take_the_smaller_pool():
    def program(rank, allgather):
        manager = make(allgather=allgather, pages=[16, 5][rank])
        for name, prompt in ("a", PROMPT), ("b", range(100, 120)):
            prefill(manager, name, prompt)
            manager.release(name)
        return manager.admit("c", PROMPT)

    assert on_two_ranks(program) == [0, 0]


def test_ranks_whose_layers_differ_in_block_size_are_both_refused():
    def program(rank, allgather):
        llm_args = {"kv_cache_config": {"tokens_per_block": 4, "max_tokens": 64}}
        layers = [kvref.Layer(tokens_per_block=[2, None][rank])]
        with pytest.raises(kvref.InvalidSetupError) as refusal:
            kvref.KVCacheManager(llm_args, layers, tensors=False, allgather=allgather)
        return "block sizes is [2] on rank 0, and [4] on rank 1" in str(refusal.value)

    assert on_two_ranks(program) == [True, True]


def test_ranks_with_different_settings_are_both_refused():
    def program(rank, allgather):
        with pytest.raises(kvref.InvalidSetupError) as refusal:
            make(allgather=allgather, block=[4, 8][rank])
        return "tokens_per_block is 4 on rank 0, and 8 on rank 1" in str(refusal.value)

    assert on_two_ranks(program) == [True, True]
