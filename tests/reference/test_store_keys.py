"""A key of the folder store stands for the same KV in every process, and for no other."""

from enum import Enum

import numpy as np
import pytest
from serving import forward, make, prefill, serve

import kvref
from kvref import Media, ReuseScope
from kvref.connectors.folder import folder_config

PROMPT = list(range(1, 15))
OTHER_KV = [token + 100 for token in PROMPT]
LORA = ReuseScope(1)


def manager_on(folder, **settings):
    return make(kv_connector_config=folder_config(folder), tensors=True, model="m", **settings)


@pytest.mark.parametrize("name", ["m", None])
def test_new_weights_under_the_present_name_are_refused(tmp_path, name):
    manager = manager_on(tmp_path)
    serve(manager, "a", PROMPT)
    with pytest.raises(kvref.InvalidSetupError, match="need a new name"):
        manager.update_weights(name)
    assert manager.probe_reuse(None, PROMPT) == 14
    manager.update_weights("m2")
    assert serve(manager, "b", PROMPT, OTHER_KV) == 0


def test_adapter_without_a_name_is_hit_by_its_own_engine_alone(tmp_path):
    first = manager_on(tmp_path)
    serve(first, "a", PROMPT, scope=LORA)
    first.reset()
    assert serve(first, "b", PROMPT, scope=LORA) == 12
    assert serve(manager_on(tmp_path), "c", PROMPT, OTHER_KV, scope=LORA) == 0


def test_adapter_without_a_name_is_not_hit_after_it_has_been_swapped(tmp_path):
    """The model's own weights have not changed, so the engine goes back to their name."""
    manager = manager_on(tmp_path)
    serve(manager, "a", PROMPT, scope=LORA)
    manager.update_weights("swapping")
    manager.update_weights("m")
    assert serve(manager, "b", PROMPT, OTHER_KV, scope=LORA) == 0


def test_named_adapter_is_hit_under_any_id(tmp_path):
    serve(manager_on(tmp_path, lora_name={1: "math"}.get), "a", PROMPT, scope=LORA)
    other = manager_on(tmp_path, lora_name={1: "law", 2: "math"}.get)
    assert serve(other, "b", PROMPT, OTHER_KV, scope=LORA) == 0
    assert serve(other, "c", PROMPT, scope=ReuseScope(2)) == 12


def test_id_gets_another_adapter_only_with_new_weights(tmp_path):
    names = {1: "math"}
    manager = manager_on(tmp_path, lora_name=names.get)
    manager.admit("live", PROMPT, scope=LORA)
    names[1] = "law"
    with pytest.raises(kvref.InvalidRequestError, match="Call update_weights first"):
        manager.admit("b", PROMPT, scope=LORA)

    manager.update_weights("m2")
    step = manager.reserve({"live": 14})
    forward(manager, "live", OTHER_KV, step.granted["live"])()
    manager.computed(step)
    reader = manager_on(tmp_path, lora_name={1: "math", 2: "law"}.get)
    reader.update_weights("m2")
    assert serve(reader, "c", PROMPT, scope=LORA) == 0
    assert serve(reader, "d", PROMPT, OTHER_KV, scope=ReuseScope(2)) == 12


@pytest.mark.parametrize(
    ("saved_with", "loaded_with", "hit"), [(None, 2, 0), (2, None, 0), (2, 2, 12), (None, 4, 12)]
)
def test_layers_own_block_size_is_part_of_the_key(tmp_path, saved_with, loaded_with, hit):
    """A page that is a run of smaller blocks has its keys and values in another order."""

    def manager_with(tokens_per_block):
        cache = {"tokens_per_block": 4, "max_tokens": 64}
        llm_args = {"kv_cache_config": cache, "kv_connector_config": folder_config(tmp_path)}
        layers = [kvref.Layer(tokens_per_block=tokens_per_block)]
        return kvref.KVCacheManager(llm_args, layers, device="cpu", model="m")

    prefill(manager_with(saved_with), "a", PROMPT)
    assert manager_with(loaded_with).admit("b", PROMPT) == hit


class Masked(str):
    def __repr__(self):
        return "'***'"


def test_salts_that_print_alike_stay_apart(tmp_path):
    serve(manager_on(tmp_path), "a", PROMPT, scope=ReuseScope(salt=Masked("alice")))
    assert manager_on(tmp_path).admit("b", PROMPT, scope=ReuseScope(salt=Masked("bob"))) == 0


def test_equal_values_of_other_types_give_the_same_keys(tmp_path):
    plain = {"scope": ReuseScope(1, "alice"), "media": [Media(1, 3, b"cat")]}
    serve(manager_on(tmp_path, layers=[kvref.SlidingWindow(99)], lora_name=int), 0, PROMPT, **plain)
    tenant = Enum("Tenant", {"ALICE": "alice"}, type=str).ALICE
    others = {
        "scope": ReuseScope(np.int64(1), tenant),
        "media": [Media(np.int32(1), np.int64(3), np.bytes_(b"cat"))],
    }
    reader = manager_on(tmp_path, layers=[kvref.SlidingWindow(np.int64(99))], lora_name=np.int64)
    assert serve(reader, 0, PROMPT, **others) == 12


def test_part_of_a_step_cannot_be_reported_as_the_step(tmp_path):
    """The connector would save all that it had planned to, and so pages that nobody wrote."""
    manager = manager_on(tmp_path)
    manager.admit("a", PROMPT)
    manager.reserve({"a": 14})
    with pytest.raises(kvref.InvalidRequestError, match="Report each step whole"):
        manager.computed(kvref.Step({"a": range(4)}))
    assert manager_on(tmp_path).admit("b", PROMPT) == 0


def test_empty_step_cannot_go_unreported(tmp_path):
    """Each later save would come a step late, when a window's pages may be another request's."""
    manager = manager_on(tmp_path)
    manager.admit("a", PROMPT)
    manager.reserve({})
    with pytest.raises(kvref.InvalidRequestError, match="even an empty one"):
        manager.computed(manager.reserve({"a": 14}))


def test_store_with_a_limit_leaves_other_files_alone(tmp_path):
    (tmp_path / "size").write_text("my own notes on sizes")
    store = folder_config(tmp_path, max_bytes=2**20)
    serve(make(kv_connector_config=store, tensors=True, model="m"), "a", PROMPT)
    assert (tmp_path / "size").read_text() == "my own notes on sizes"
