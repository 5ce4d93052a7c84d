"""`kvconform simulate` and `sweep`, on traces that are small enough to count by hand."""

import gzip
import json
from pathlib import Path

import pytest

from kvconform.perf.workloads import rows

MOONCAKE = [
    {"timestamp": 0, "input_length": 1100, "output_length": 3, "hash_ids": [0, 1, 2]},
    {"timestamp": 1, "input_length": 600, "output_length": 40, "hash_ids": [0, 3]},
    {"timestamp": 2, "input_length": 1100, "output_length": 0, "hash_ids": [0, 1, 2]},
]
MOONCAKE_HITS = 512 + 1099


def lines(trace):
    return "".join(json.dumps(row) + "\n" for row in trace)


def session(name, *requests):
    """Each request is its time, length and ids, in blocks of four."""
    entries = [
        r if isinstance(r, dict) else {"t": r[0], "in": r[1], "out": 1, "hash_ids": r[2]}
        for r in requests
    ]
    return {"id": name, "block_size": 4, "hash_id_scope": "local", "requests": entries}


def test_mooncake(command, reused):
    result = command("simulate", MOONCAKE, "--json")
    assert (result["requests"], result["input_tokens"]) == (3, 2800)
    assert result["reused_tokens"] == result["ceiling_tokens"] == MOONCAKE_HITS
    for path in ("enable_partial_reuse", "kv_cache_config.enable_partial_reuse"):
        assert reused(MOONCAKE, "--tokens-per-block=512", f"--set={path}=false") == 512 + 1024
    loosely = ("--set=tokens_per_block='512'", "--set=max_num_tokens=1e3")
    assert reused(MOONCAKE, *loosely, "--set=enable_partial_reuse=no") == 512 + 1024


@pytest.mark.parametrize(
    "save",
    [
        lambda text: gzip.compress(text.encode()),
        lambda text: text.replace("\n", "\r\n\r\n").encode("utf-8-sig"),
        lambda text: text.replace("1100", "1100.0").replace("600", '"600"').encode(),
        lambda text: text.strip().encode("utf-16"),
        lambda text: b"".join(
            gzip.compress(line.encode("utf-8-sig")) for line in text.splitlines(1)
        ),
    ],
)
def test_files_as_people_save_them(reused, save):
    assert reused(save(lines(MOONCAKE))) == MOONCAKE_HITS


def test_ragpulse_piece_is_reused_only_after_the_same_pieces(command, reused):
    trace = [
        {"input_length": 36, "hash_ids": {"sys_prompt": [1], "passages_ids": passages}}
        for passages in ([2, 3], [3, 2], [2, 4])
    ]
    assert "needs 1_sys_prompt.jsonl" in command("simulate", trace, status=2)
    Path("1_sys_prompt.jsonl").write_text(lines([{"sys_prompt_id": 1, "token_length": 10}]))
    passages = lines({"passage_id": name, "token_length": 7} for name in (2, 3, 4))
    Path("2_passages.jsonl.gz").write_bytes(gzip.compress(passages.encode()))
    for stem in ("3_history", "4_user_input", "5_web_search"):
        Path(f"{stem}.jsonl").touch()
    assert reused(trace) == 10 + 17
    trace[1]["hash_ids"]["history"] = [9]
    assert "line 2: hash_ids.history" in command("simulate", trace, status=2)


def test_agentic_ids_are_local_and_shared_with_subagents(reused):
    helper = {"t": 1, "type": "subagent", "requests": [{"t": 0, "in": 8, "hash_ids": [1, 9]}]}
    trace = [
        session("a", (0, 10, [1, 2]), helper, (2, 12, [1, 2, 3])),
        session("b", (0, 10, [1, 2])),
    ]
    assert reused(trace) == 4 + 10


def test_interleaved_sessions_compete_for_memory(reused):
    turns = [(0, 8, [1, 2]), (5, 12, [1, 2, 3])]
    trace, small = [session(name, *turns) for name in "abc"], "--capacity=12"
    assert reused(trace, "--tokens-per-block=4", small) == 3 * 8
    assert reused(trace, "--tokens-per-block=4", small, "--sessions=3") == 0


def test_replies_take_memory(reused):
    small = ("--tokens-per-block=1", "--capacity=1188")
    assert reused(MOONCAKE, *small) == MOONCAKE_HITS
    # The second request's 39 computed tokens push out the first's 2, and 39 of its prompt.
    assert reused(MOONCAKE, *small, "--decode") == 512 + 1100 - 39


def test_prompt_that_does_not_fit_is_a_miss(command):
    result = command("simulate", MOONCAKE, "--capacity=1K", "--json")
    assert (result["refused_requests"], result["reused_tokens"]) == (2, 0)


@pytest.mark.parametrize("layers", ["full", "full,window:64", "full,recurrent"])
@pytest.mark.parametrize("memory", ["tensors", "listed"])
def test_content_check_passes_the_reference(command, layers, memory):
    options = (f"--layers={layers}", f"--impl-option=memory={memory}", "--set=max_num_tokens=200")
    assert "right KV" in command("simulate", MOONCAKE, "--check", "--decode", *options)


def test_content_check_catches_what_the_count_does_not(command, reused, project):
    project.adapter("""
        def reserve(self, wanted):
            return dataclasses.replace(super().reserve(wanted), copies=[])
    """)
    project.write("trace", lines(MOONCAKE))
    project.shell("kvconform simulate trace --impl=mine").expect(0, f"{MOONCAKE_HITS:,}")
    project.shell("kvconform simulate trace --impl=mine --check").expect(1, "KV-1", "request-3")


@pytest.mark.parametrize(
    ("row", "complaint"),
    [
        (b"{oops", "line 5: not JSON at column 2"),
        (b"[1]", "line 5: not an object"),
        (b"\xff\x00", "line 5: Byte 0xFF is not valid UTF-8"),
        (b"[" * 100_000, "line 5: it is nested too deeply"),
        (b'{"hash_ids": [1]}', "line 5: input_length: Field required"),
        (b'{"input_length": 0, "hash_ids": []}', "line 5: input_length"),
        (b'{"input_length": 99999999999, "hash_ids": []}', "line 5: input_length"),
        (b'{"input_length": 5, "hash_ids": [null]}', "line 5: hash_ids.0"),
        (b'{"input_length": 1024, "hash_ids": [1]}', "line 5: 1024 tokens take 2 hash_ids"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_bad_row_is_reported_with_its_line(command, row, complaint):
    assert complaint in command("simulate", lines(MOONCAKE).encode() + b"\n" + row, status=2)


def test_files_that_are_no_trace(command, monkeypatch):
    cut_short = gzip.compress(lines(MOONCAKE).encode())[:-12]
    assert "cut short" in command("simulate", cut_short, status=2)
    assert "no requests" in command("simulate", b"\n", status=2)
    assert "line 1: this is no Mooncake" in command("simulate", [{"prompt": "hi"}], status=2)
    monkeypatch.setattr(rows, "LONGEST_LINE", 20)
    assert "more than 20 characters" in command("simulate", MOONCAKE, status=2)


@pytest.mark.parametrize(
    ("option", "complaint"),
    [
        ("--set=enable_partial_reuse", "PATH=VALUE"),
        ("--set=enable_partal_reuse=false", "enable_partial_reuse"),
        ("--set=block_reuse_config.policy=newest", "per_request"),
        ("--set=pool_ratio=[0.5", "no YAML value"),
        ("--set=use_uvm=!!bool maybe", "no YAML value"),
        ("--set=pool_ratio=[0.5,0.5]", "one for each"),
        ("--set=pool_ratio=[1.0e-320,1]", "the limit is"),
        ("--set=dtype=nvfp4", "cannot store it"),
        ("--set=max_gpu_total_bytes=1000000", "--capacity alone"),
        ("--set=host_cache_size=107374182400", "16 bytes"),
        ("--set=max_seq_len=10", "max_seq_len of"),
        ("--capacity=lots", "such as"),
        ("--capacity=900G", "the limit is"),
        ("--layers=window", "window:TOKENS"),
        ("--layers=window:1", "from 2 tokens on"),
        ("--tokens-per-block=99999999999", "1048576"),
        ("--impl=no_such_package", "Cannot find"),
    ],
)
def test_bad_option(command, option, complaint):
    assert complaint in command("simulate", MOONCAKE, option, status=2)


@pytest.mark.parametrize("policy", ["foo", "["])
def test_bad_policy_is_refused_before_the_trace_is_read(command, policy):
    refusal = command("sweep", "absent.jsonl", f"--policy={policy}", status=2)
    assert "--policy takes one of all_reusable, per_request, per_conversation" in refusal
    assert repr(policy) in refusal


def test_largest_default_capacity_holds_the_replies_too(command):
    trace = [{"input_length": 100, "output_length": 300, "hash_ids": [1]}] * 2
    largest = command("sweep", trace, "--decode", "--policy=all_reusable", "--json")["results"][-1]
    assert (largest["refused_requests"], largest["reused_tokens"]) == (0, 99)


def test_the_size_of_a_tier_is_told_in_tokens(command):
    options = "--capacity=4K", "--layers=full,window:64", "--set=host_cache_size=65536"
    assert "host_cache_size holds 2,048 tokens" in command("simulate", MOONCAKE, *options)


def test_settings_that_would_be_overridden_or_ignored(command):
    assert "--capacity alone" in command("sweep", MOONCAKE, "--set=max_tokens=3000", status=2)
    policy = "--set=block_reuse_config.policy=per_request"
    assert "--policy" in command("sweep", MOONCAKE, policy, status=2)
    assert "may ignore" in command("simulate", MOONCAKE, "--set=max_attention_window=[128]")


def test_deprecated_alias_sets_what_its_new_name_does(reused):
    options = ("--layers=full,recurrent", "--set=mamba_state_config={}")
    for path in ("mamba_state_config.periodic_snapshot_interval", "mamba_state_cache_interval"):
        assert reused(MOONCAKE, *options, f"--set={path}=512") == 512 + 1024


def test_nothing_is_evicted_by_default_however_memory_is_shared(reused):
    assert (
        reused(MOONCAKE, "--layers=full,window:64", "--set=pool_ratio=[0.1,0.9]") == MOONCAKE_HITS
    )


def test_sweep_shows_what_a_second_retained_turn_buys(command):
    # The third turn takes back the second, and goes on from the first.
    trace = [session("a", (0, 8, [1, 2]), (1, 16, [1, 2, 3, 4]), (2, 16, [1, 2, 5, 6]))]
    options = ("--layers=full,window:2", "--tokens-per-block=4", "--capacity=8", "--capacity=1K")
    result = command("sweep", trace, *options, "--json")
    roomy = {
        (row["policy"], row["max_num_turns"]): row["reused_tokens"]
        for row in result["results"]
        if row["capacity"] == 1024
    }
    assert result["ceiling_tokens"] == 16
    assert roomy == {
        ("all_reusable", None): 16,
        ("per_request", None): 16,
        ("per_conversation", 1): 8,
        ("per_conversation", 2): 16,
        ("per_conversation", 4): 16,
    }
    shown = command("sweep", trace, *options, "--plot=plot.svg")
    for phrase in ("unbounded ceiling", "40.0%", "20.0%", "found no room", "█"):
        assert phrase in shown
    assert "max_num_turns=2" in Path("plot.svg").read_text()
