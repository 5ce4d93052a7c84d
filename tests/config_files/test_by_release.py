"""`--release`, and what is said of releases without it."""

import json
from dataclasses import astuple

import pytest
import yaml

from kvconform.llm_args.operator.models import ServerArgs
from kvconform.llm_args.operator.releases import COMPLETE, READ, RELEASES, SPANS

FLAT = "block_reuse_policy: per_request"
NESTED = "block_reuse_config: {policy: per_request}"
EXTENDED_TURNS = "block_reuse_config: {policy: per_conversation, drop_extended_turns: true}"


def block(*entries):
    return "kv_cache_config:\n" + "".join(f"  {entry}\n" for entry in entries)


def test_every_bound_is_at_a_release_with_a_source():
    assert set().union(*COMPLETE.values()) <= set(READ) <= set(RELEASES)
    for key, span in SPANS.items():
        bounds = [bound for bound in astuple(span) if bound]
        assert bounds == sorted(bounds), key
        assert set(bounds) <= set(READ), key
        assert (span.last is None) == (span.after is None), key


def test_every_key_has_a_span_and_a_type():
    listed = {key for key in SPANS if "=" not in key}
    sections_with_listed_keys = {key.rpartition(".")[0] for key in listed}
    typed = {"kv_cache_config", "kv_connector_config"}
    for section in ServerArgs.sections():
        path = ".".join(section.location)
        if path and path in sections_with_listed_keys:
            typed.update(f"{path}.{name}" for name in section.model_fields)
    assert listed == typed


@pytest.mark.parametrize(
    ("entry", "phrase"),
    [
        ("onboard_blocks: true", "1.0.0 to 1.2.1 (not known for 1.3.0rc0 to 1.3.0rc10)"),
        (FLAT, "By 1.3.0rc24, it was renamed to kv_cache_config.block_reuse_config.policy"),
        ("free_gpu_memory_fraction: null", "1.0.0 to 1.1.0"),
        ("cold_tier_offload_min_priority: 30", "1.4.0rc2 and later"),
        ("mixed_precision_first_n: 256", "1.4.0rc2 and later"),
        ("dtype: MIXED_nvfp4_fp8", "1.4.0rc4 and later"),
        ("block_reuse_config: {enable_branch_snapshot: true}", "1.4.0rc4 and later"),
        ("defer_generation_only_release: true", "only in development builds"),
        ("mamba_state_cache_interval: 256", "From 1.3.0rc24 on"),
    ],
)
@pytest.mark.parametrize("options", [[], ["--allow-unknown"]])
def test_what_some_release_takes_is_a_warning_with_the_range(config, entry, phrase, options):
    problem = config.holding(block(entry)).only_problem(*options, status=0)
    assert (problem["severity"], problem["line"]) == ("warning", 2)
    assert phrase in problem["message"]


@pytest.mark.parametrize(
    ("entries", "phrase"),
    [
        (["onboard_blocks: 7"], "Write true or false"),
        (["block_reuse_policy: sometimes"], '"per_request"'),
        (["disk_io_threads: 999"], "<= 256"),
        (["remote_cache_config: 1"], "a mapping"),
        (["mixed_precision_first_n: ${N}"], "unexpanded"),
        (["mixed_precision_frist_n: 1"], "Did you mean mixed_precision_first_n?"),
        (["dtype: mixed_nvfp4_int8"], "not allowed"),
        (["block_reuse_config.policy: per_request"], "dotted keys"),
        (["onboard_blocks: true", NESTED], "No release takes both"),
        ([NESTED, FLAT], "No release takes both"),
    ],
)
def test_what_no_release_takes_is_an_error(config, entries, phrase):
    problems = config.holding(block(*entries)).check(status=1)["problems"]
    (error,) = (problem for problem in problems if problem["severity"] == "error")
    assert phrase in error["message"]


@pytest.mark.parametrize(
    ("entry", "oldest", "newest"),
    [
        ("dtype: fp8", "1.0.0", None),
        ("tokens_per_block: 64", "1.1.0", None),
        ("onboard_blocks: true", "1.0.0", "1.2.1"),
        (NESTED, "1.3.0rc24", None),
    ],
)
def test_valid_file_is_given_its_range(config, entry, oldest, newest):
    record = config.holding(block(entry)).check(status=0)
    assert (record["oldest_release"], record["newest_release"]) == (oldest, newest)
    assert f"Releases that take all its keys: {oldest}" in config.run("check", status=0).stdout


@pytest.mark.parametrize(
    ("release", "entry"),
    [
        ("1.2.1", "onboard_blocks: false"),
        ("v1.2", "sink_token_length: 4"),
        ("1.0.0", "free_gpu_memory_fraction: ~"),
        ("1.3.0rc23", FLAT),
        ("1.3.0rc23", "mamba_state_cache_interval: 256"),
        ("1.3.0rc24.post1", NESTED),
        ("1.4.0rc2", "cold_tier_offload_min_priority: 0"),
        ("1.4.0rc6", EXTENDED_TURNS),
        ("1.4.0rc6", "mamba_state_config: {cold_tier_states_per_request: 2}"),
        ("1.3.0rc27", "mamba_state_config: {enable_branch_snapshot: true}"),
    ],
)
def test_release_takes(config, release, entry):
    assert config.holding(block(entry)).check("--release", release, status=0)["problems"] == []


@pytest.mark.parametrize(
    ("release", "entry", "phrase"),
    [
        ("1.3.0", "onboard_blocks: true", "It was removed by 1.3.0rc11"),
        ("1.3.0rc24", FLAT, "was renamed to kv_cache_config.block_reuse_config.policy"),
        ("1.3.0rc23", NESTED, "it has kv_cache_config.block_reuse_policy"),
        ("1.2.1", NESTED, "is too old for this key. Releases that take it: 1.3.0rc24 and later"),
        ("1.2.1", "use_kv_cache_manager_v2: auto", "too old for this key"),
        ("1.3.0rc12", "use_kv_cache_manager_v2: auto", "too old for this value"),
        ("1.3.0", "block_reuse_config: {swa_endpoint_rewind_tokens: 8}", "1.4.0rc1 and later"),
        ("1.2.0", "free_gpu_memory_fraction: null", "no longer takes this value"),
        ("1.0.0", "tokens_per_block: 32", "1.1.0 and later"),
        ("1.4.0rc4", EXTENDED_TURNS, "1.4.0rc6"),
        ("1.4.0rc4", "mamba_state_config: {cold_tier_states_per_request: 2}", "1.4.0rc6"),
        ("1.3.0", "cold_tier_offload_min_priority: 1", "it has kv_cache_config.secondary_offload"),
    ],
)
def test_release_refuses(config, release, entry, phrase):
    config.holding(block(entry))
    problem = config.only_problem("--release", release, "--allow-unknown", status=1)
    assert phrase in problem["message"]


@pytest.mark.parametrize(
    ("release", "entry"), [("1.3.0rc5", "onboard_blocks: true"), ("1.3.0rc23.post1", NESTED)]
)
def test_release_that_was_not_read_is_not_guessed_at(config, release, entry):
    problem = config.holding(block(entry)).only_problem("--release", release, status=0)
    assert f"not known whether {release} takes" in problem["message"]
    assert config.check("--release", release, status=0)["verdict"] == "unconfirmed"
    assert "(inferred" in config.run("check", "--release", release, status=0).stdout
    assert config.run("migrate", "--release", release, status=0).stdout == ""


@pytest.mark.parametrize("options", [[], ["--release", "1.4.0rc6"]])
@pytest.mark.parametrize(
    "text",
    [
        block("defer_context_only_release: true", "deferred_release_thread: true"),
        block("mixed_precision_reuse: strict"),
        block("enable_disagg_completion_reservation: true"),
        block("remote_cache_config: {directory: $JOB, level: {size: 1}}"),
        "kv_connector_config: {connector: kvbm, transfer_timeout_sec: 9, control_grace_sec: 9}",
        "kv_connector_config:\n  connector: mooncake-store\n  mooncake_store:\n"
        "    {pool: p, model_key: m, stage_through_host: false, group_blocks: true}",
    ],
)
def test_key_of_development_builds_is_neither_refused_nor_valid(config, text, options):
    record = config.holding(text).check(*options, status=0)
    assert record["verdict"] == "unconfirmed"
    assert all("not known" in problem["message"] for problem in record["problems"])


@pytest.mark.parametrize(
    ("release", "entry", "verdict"),
    [
        ("1.4.0rc5", "brand_new: 1", "unconfirmed"),
        ("1.4.0rc6", "brand_new: 1", "unconfirmed"),
        ("1.4.0rc5", "block_reuse_config: {brand_new: 1}", "unconfirmed"),
        ("1.4.0rc6", "block_reuse_config: {brand_new: 1}", "invalid"),
        ("1.3.0", "brand_new: 1", "invalid"),
        ("1.4.0rc5", "enable_block_reus: true", "invalid"),
        ("1.4.0rc5", "max_num_turns: 2", "invalid"),
    ],
)
def test_unknown_key_is_refused_only_where_all_keys_were_read(config, release, entry, verdict):
    record = config.holding(block(entry)).check(
        "--release", release, status=int(verdict == "invalid")
    )
    assert record["verdict"] == verdict
    assert "delete" not in record["problems"][0]["message"].lower()


def test_blocks_that_share_no_release_are_not_valid(config):
    config.holding(f"a: {{kv_cache_config: {{{FLAT}}}}}\nb: {{kv_cache_config: {{{NESTED}}}}}\n")
    assert config.check(status=0)["verdict"] == "unconfirmed"


@pytest.mark.parametrize(
    ("release", "connector"),
    [
        ("1.0.0", "{connector_module: m, connector_scheduler_class: S, connector_worker_class: W}"),
        ("1.2.1", "{connector: lmcache}"),
    ],
)
def test_connector_is_judged_by_release(config, release, connector):
    config.holding(f"kv_connector_config: {connector}\n")
    assert "too old" in config.only_problem("--release", release, status=1)["message"]
    assert config.check("--release", "1.3.0", status=0)["verdict"] == "valid"


@pytest.mark.parametrize(
    ("entry", "silent", "warned"),
    [
        ("secondary_offload_min_priority: 10", "1.3.0", "1.4.0rc2"),
        ("mamba_state_config: {enable_branch_snapshot: true}", "1.3.0", "1.4.0rc4"),
        ("use_kv_cache_manager_v2: no", "1.3.0", "1.4.0rc6"),
        ("sink_token_length: 4", "1.2.1", "1.3.0"),
    ],
)
def test_deprecation_is_told_from_its_release_on(config, entry, silent, warned):
    config.holding(block(entry))
    assert config.check("--release", silent, status=0)["problems"] == []
    for options in ([], ["--release", warned]):
        message = config.only_problem(*options, status=0)["message"]
        assert "deprecated" in message
        assert "delete" not in message.lower()


@pytest.mark.parametrize("options", [[], ["--release", "1.2.1"]])
def test_verdict_names_a_release(config, options):
    named = options[1] if options else "1.4.0rc6"
    record = config.holding(block("dtype: fp8")).check(*options, status=0)
    assert record["upstream_version"] == f"TensorRT-LLM {named}"
    footer = config.run("check", *options, status=0).stdout.splitlines()[-1]
    assert named in footer
    assert "@" not in footer


@pytest.mark.parametrize("command", ["check", "migrate"])
@pytest.mark.parametrize("release", ["latest", "", "0.21.0", "1.2.7", "1.3.0rc99", "1.3.0.dev1"])
def test_unknown_release_is_refused(config, command, release):
    output = config.holding(block(FLAT)).run(command, "--release", release, status=2).output
    assert "1.2.1" in output


def test_migrate_says_the_oldest_release_that_reads_its_output(config):
    output = config.holding(block("mamba_state_cache_interval: 8")).run("migrate", status=0).output
    assert "the result: 1.3.0rc24 and later" in output


@pytest.mark.parametrize(
    ("release", "old", "new"),
    [
        ("1.2.1", ["onboard_blocks: true"], ["onboard_blocks: true"]),
        ("1.3.0rc12", ["dtype: fp8", "onboard_blocks: true"], ["dtype: fp8"]),
        ("1.3.0rc23", [FLAT, "mamba_state_cache_interval: 8"], None),
        ("1.3.0", [FLAT], ["block_reuse_config:", "  policy: per_request"]),
        ("1.3.0rc23", [NESTED], [FLAT]),
        ("1.3.0", ["secondary_offload_min_priority: 9"], None),
        ("1.3.0", ["mamba_state_config: {enable_branch_snapshot: true}"], None),
        ("1.3.0", ["cold_tier_offload_min_priority: 9"], ["secondary_offload_min_priority: 9"]),
        ("1.4.0rc2", ["secondary_offload_min_priority: 9"], ["cold_tier_offload_min_priority: 9"]),
        (
            "1.3.0rc20",
            ["mamba_state_config:", "  periodic_snapshot_interval: 8  # why", "dtype: fp8"],
            ["mamba_state_cache_interval: 8  # why", "dtype: fp8"],
        ),
    ],
)
def test_migrate_for_a_release(config, release, old, new):
    config.holding(block(*old)).run("migrate", "--write", "--release", release, status=0)
    assert config.text == block(*new or old)
    assert config.check("--release", release, status=0)["problems"] == []


@pytest.mark.parametrize("dump", [json.dumps, lambda data: json.dumps(data, indent=2), yaml.dump])
def test_migrating_back_undoes_migrating_forward(config, dump):
    text = dump({"kv_cache_config": {"block_reuse_policy": "per_request", "dtype": "fp8"}})
    assert config.holding(text).migrate().decode() != text
    config.run("migrate", "--write", "--release", "1.3.0rc23", status=0)
    assert config.text == text


@pytest.mark.parametrize(
    ("release", "text", "phrase"),
    [
        ("1.2.1", block(FLAT), "is too old for this key"),
        ("1.3.0", block("block_reuse_config: {enable_branch_snapshot: true}"), "too old"),
        ("1.3.0rc12", block("onboard_blocks: true", "pool_ratio: [1]"), "yaml:3: error"),
        ("1.3.0rc23", block("block_reuse_config: {policy: x, max_num_turns: 2}"), "too old"),
        ("1.3.0rc23", block(FLAT, NESTED), "Conflicts with"),
        ("1.3.0rc23", "a: &a {policy: x}\n" + block("block_reuse_config: *a"), "by hand"),
        ("1.3.0rc23", block("block_reuse_config:", "  # why", "  policy: x"), "by hand"),
    ],
)
def test_migrate_writes_nothing_that_the_release_refuses(config, release, text, phrase):
    result = config.holding(text).run("migrate", "--write", "--release", release, status=1)
    assert phrase in result.output
    assert config.text == text
