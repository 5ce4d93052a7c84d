"""The models and kvref's use of them. The `config` profile covers each field and rule."""

import re
import subprocess
import sys
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pydantic import ValidationError
from ruamel.yaml import YAML

import kvref
from kvconform.cases.llm_args.parser import nested
from kvconform.llm_args.manifest import golden
from kvconform.llm_args.operator.releases import RELEASES, SPANS
from kvref.config import ConfigWarning, KvCacheConfig, LlmArgs, MambaStateConfig, parse, problems

CACHE = "kv_cache_config"


def places(document, severity, **options):
    found = problems(document, **options)
    return {".".join(map(str, p.path)) for p in found if p.severity == severity}


def test_every_problem_is_found_at_once():
    cache = {
        "tokens_per_block": 0,
        "max_attention_window": [4, 0, -2147483647, "x"],
        "pool_ratio": [0.2],
        "block_reuse_policy": "per_request",
        "block_reuse_config": {"max_num_turns": 2, "polcy": "per_request"},
    }
    assert places({CACHE: cache, "max_seq_len": -1}, "error") == {
        "max_seq_len",
        f"{CACHE}.tokens_per_block",
        f"{CACHE}.max_attention_window.1",
        f"{CACHE}.max_attention_window.3",
        f"{CACHE}.pool_ratio",
        f"{CACHE}.block_reuse_policy",
        f"{CACHE}.block_reuse_config.polcy",
    }
    assert places({CACHE: cache}, "warning") == {f"{CACHE}.block_reuse_config.max_num_turns"}


def test_rule_is_not_judged_on_an_invalid_field():
    reuse = {"policy": "per_turn", "max_num_turns": 2, "swa_endpoint_rewind_tokens": 8}
    (problem,) = problems({CACHE: {"block_reuse_config": reuse}})
    assert problem.path[-1] == "policy"
    assert '"per_conversation"' in problem.message


def test_allow_unknown_spares_no_renamed_key():
    document = {CACHE: {"brand_new": 1, "block_reuse_policy": "per_request"}}
    assert places(document, "warning", allow_unknown=True) == {f"{CACHE}.brand_new"}
    assert places(document, "error", allow_unknown=True) == {f"{CACHE}.block_reuse_policy"}


def test_host_check_can_be_left_out(tmp_path):
    document = {CACHE: {"disk_cache_size": 1, "disk_cache_path": str(tmp_path / "absent")}}
    assert places(document, "error") == {f"{CACHE}.disk_cache_path"}
    assert problems(document, check_host=False) == []


def test_key_of_another_section_is_sent_there():
    (problem,) = problems({CACHE: {"block_reuse_config": {"periodic_snapshot_interval": 8}}})
    assert f"{CACHE}.mamba_state_config.periodic_snapshot_interval" in problem.message


def test_no_message_advises_deleting_a_key():
    messages = [rule.message for section in LlmArgs.sections() for rule in section.rules]
    cache = {"onboard_blocks": False, "drop_extended_turns": True, "mamba_state_config": None}
    messages += [problem.message for problem in problems({CACHE: cache})]
    assert [message for message in messages if "delete" in message.lower()] == []


def test_helix_needs_one_block_size_and_no_reuse():
    helix = {"cp_type": "helix", "tokens_per_block": 64, "fifo_version": 2}
    assert places({"cp_config": helix}, "error") == {"cp_config.tokens_per_block"}
    assert places({"cp_config": helix}, "warning") == {"cp_config.cp_type"}
    cache = {"tokens_per_block": 64, "enable_block_reuse": False}
    assert problems({"cp_config": helix, CACHE: cache}) == []


SCALARS = st.none() | st.booleans() | st.integers() | st.floats() | st.text() | st.dates()
KEYS = st.sampled_from([*LlmArgs.model_fields, *KvCacheConfig.model_fields]) | SCALARS
ANYTHING = st.recursive(
    SCALARS, lambda inner: st.lists(inner) | st.dictionaries(KEYS, inner), max_leaves=6
)


@settings(derandomize=True, database=None, deadline=None, max_examples=100)
@given(st.dictionaries(KEYS, ANYTHING, max_size=3))
def test_any_value_gives_problems_or_settings(cache):
    if places({CACHE: cache}, "error"):
        with pytest.raises(ValidationError):
            LlmArgs.model_validate({CACHE: cache})
    else:
        assert isinstance(parse({CACHE: cache})[0], LlmArgs)


@pytest.mark.parametrize(
    "old", [{"block_reuse_policy": "x"}, {"block_reuse_config": {"block_reuse_policy": "x"}}]
)
def test_model_names_the_new_path(old):
    with pytest.raises(ValidationError, match=r"kv_cache_config\.block_reuse_config\.policy"):
        KvCacheConfig(**old)


def test_alias_warns_once_and_changes_nothing_of_the_callers():
    snapshots = MambaStateConfig(additional_snapshot_offsets_from_end=[0])
    with pytest.warns(ConfigWarning, match="deprecated") as caught:
        args = LlmArgs(
            kv_cache_config=KvCacheConfig(
                mamba_state_cache_interval=64, mamba_state_config=snapshots
            )
        )
    assert len(caught) == 1
    assert snapshots.periodic_snapshot_interval == 0
    again, _ = parse(args.model_dump())
    assert again.kv_cache_config.mamba_state_config.periodic_snapshot_interval == 64


@pytest.mark.parametrize(
    ("path", "value", "with_effect", "without_effect"),
    [
        ("mixed_precision_first_n", 0, {"dtype": "mixed_nvfp4_fp8"}, {}),
        ("kv_pool_rebalance_config", {"check_interval": 1}, {"enable_kv_pool_rebalance": True}, {}),
        ("host_cache_bind_to_gpu_numa_node", True, {}, {"use_kv_cache_manager_v2": False}),
        ("mamba_state_config.cold_tier_states_per_request", 1, {}, {"enable_block_reuse": False}),
    ],
)
def test_setting_without_effect_is_named(path, value, with_effect, without_effect):
    assert problems({CACHE: nested({path: value, **with_effect})}) == []
    idle = {CACHE: nested({path: value, **without_effect})}
    assert places(idle, "warning") == {f"{CACHE}.{path}"}


def test_models_have_the_released_keys_and_no_others():
    manifest = golden()
    paths = {row.path for row in (*manifest.fields, *manifest.sections)}
    for name, span in SPANS.items():
        if name.startswith(CACHE) and "=" not in name:
            assert (name in paths) == bool(span.covers(RELEASES[-1])), name


def test_documented_example_has_no_problem():
    page = (Path(__file__).parents[2] / "docs/config.md").read_text(encoding="utf-8")
    args, warnings = parse(YAML(typ="safe").load(re.search("```yaml\n(.*?)```", page, re.S)[1]))
    assert args.kv_cache_config.block_reuse_config.policy == "per_conversation"
    assert warnings == []


def test_models_load_without_numpy_or_torch():
    code = "import sys, kvref.config; print({'numpy', 'torch'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"


def notices_of(cache, kind=None, **top):
    heard = []
    llm_args = {CACHE: {"max_tokens": 256, **cache}, **top}
    layers = [kvref.Layer(kind or kvref.FullAttention(), 1, 4)]
    kvref.KVCacheManager(llm_args, layers, tensors=False, on_notice=heard.append)
    return [notice.message for notice in heard if notice.topic == "config"]


def test_kvref_names_the_fields_that_it_does_not_act_on():
    assert notices_of({"tokens_per_block": 3, "dtype": "float32"}) == []
    cache = {"use_uvm": True, "kv_events_config": {"publisher": "null"}}
    assert notices_of(cache, max_beam_width=2) == [
        f"kvref does not act on {CACHE}.kv_events_config.publisher, {CACHE}.use_uvm, max_beam_width"
    ]


def test_kvref_acts_on_only_some_of_a_section():
    snapshots = {"periodic_snapshot_interval": 8, "cold_tier_states_per_request": 1}
    assert notices_of({"mamba_state_config": snapshots}, kvref.Recurrent()) == [
        f"kvref does not act on {CACHE}.mamba_state_config.cold_tier_states_per_request"
    ]


def test_kvref_warns_of_reuse_without_snapshot_points():
    state = kvref.Recurrent()
    points = {"mamba_state_config": {"additional_snapshot_offsets_from_end": [0]}}
    assert "no snapshot points" in notices_of({}, state)[0]
    assert notices_of(points, state) == notices_of({"enable_block_reuse": False}, state) == []
    assert "no recurrent layer" in notices_of(points)[0]
    zeroed = {"mamba_state_cache_interval": 8, "block_reuse_config": {"policy": "per_conversation"}}
    assert "no snapshot points" in notices_of(zeroed, state)[-1]


def test_kvref_refuses_a_valid_dtype_that_it_cannot_store():
    with pytest.raises(kvref.InvalidSetupError, match=r"nvfp4 .* cannot store"):
        notices_of({"dtype": "NVFP4"})
