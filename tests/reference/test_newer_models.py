"""Draft models, layers with smaller blocks, and timeouts, where the suite has no case."""

import pytest
from serving import prefill

import kvref
from kvref.connectors import KvCacheConnectorScheduler, KvCacheConnectorWorker

LLM_ARGS = {"kv_cache_config": {"tokens_per_block": 4, "max_tokens": 64}}
FULL = kvref.Layer(kvref.FullAttention())
DRAFT = kvref.Layer(kvref.FullAttention(), is_draft=True)
UNCACHED = kvref.Layer(kvref.UncachedWindow(4))


class Offering(KvCacheConnectorScheduler):
    def get_num_new_matched_tokens(self, request, num_computed_tokens):
        return (0, False) if Stalled.cancelled else (4, True)

    def build_connector_meta(self, scheduler_output):
        return None


class Stalled(KvCacheConnectorWorker):
    cancelled = None

    def start_load_kv(self, stream):
        pass

    def wait_for_save(self, stream):
        pass

    def cancel(self, request_id):
        Stalled.cancelled = request_id


def manager_of(*layers, **arguments):
    return kvref.KVCacheManager(LLM_ARGS, layers, device="cpu", **arguments)


def test_table_and_slots_count_in_the_layers_own_blocks():
    manager = manager_of(FULL, kvref.Layer(kvref.FullAttention(), tokens_per_block=2))
    prefill(manager, "other", range(100, 105))
    manager.admit("a", range(7))
    step = manager.reserve({"a": 7})
    (table,), slots = manager.block_table(step, 1).tolist(), manager.slot_mapping(step, 1)
    assert manager.storage.kv(1).shape[2] == 2
    assert slots.tolist() == [2 * table[position // 2] + position % 2 for position in range(7)]


@pytest.mark.parametrize("manager_class", [kvref.PlainManager, kvref.KVCacheManager])
def test_empty_step_has_an_empty_table_of_the_layers_own_blocks(manager_class):
    manager = manager_class(LLM_ARGS, [kvref.Layer(tokens_per_block=2)], device="cpu")
    assert manager.block_table(manager.reserve({})).shape == (0, 0)


def test_last_position_is_reused_once_its_next_token_is_known():
    manager = manager_of(FULL, DRAFT)
    prefill(manager, "a", range(8))
    assert manager.probe_prefix_match_length(range(9)) == 7
    manager.append({"a": 8})
    manager.release("a")
    assert manager.probe_prefix_match_length(range(9)) == 8
    assert manager.probe_prefix_match_length([*range(8), 99]) == 7


def test_model_with_a_draft_layer_takes_no_fork():
    manager = manager_of(FULL, DRAFT)
    prefill(manager, "a", range(8))
    with pytest.raises(kvref.InvalidRequestError, match="draft model"):
        manager.fork("a", "b")


@pytest.mark.parametrize(
    ("layers", "arguments", "cause"),
    [
        ([UNCACHED], {}, "some layer that is not"),
        ([FULL, UNCACHED], {"connector": (Offering(None), Stalled(None))}, "takes no connector"),
        ([kvref.Layer(kvref.FullAttention(), tokens_per_block=3)], {}, "cannot divide"),
        ([FULL], {"connector": (Offering(None), Stalled(None)), "transfer_timeout": 0}, "positive"),
    ],
)
def test_bad_setup_is_refused(layers, arguments, cause):
    with pytest.raises(kvref.InvalidSetupError, match=cause):
        manager_of(*layers, **arguments)


def test_time_names_who_begins_again(monkeypatch):
    monkeypatch.setattr(Stalled, "cancelled", None)
    manager = manager_of(FULL, connector=(Offering(None), Stalled(None)), transfer_timeout=1.5)
    manager.admit("a", range(8))
    manager.computed(manager.reserve({"a": 8}))
    assert manager.set_time(1.5) == set()
    assert manager.set_time(1.6) == {"a"}
    assert Stalled.cancelled == "a"
    assert manager.reserve({"a": 8}).granted == {"a": range(8)}
    with pytest.raises(kvref.InvalidRequestError, match="between steps"):
        manager.set_time(2)


def test_time_that_is_refused_leaves_the_clock_alone():
    manager = manager_of(FULL, connector=(Offering(None), Stalled(None)))
    step = manager.reserve({})
    with pytest.raises(kvref.InvalidRequestError, match="between steps"):
        manager.set_time(10)
    manager.computed(step)
    assert manager.set_time(5) == set()
