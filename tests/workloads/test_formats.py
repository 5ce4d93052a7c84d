"""What each format's fields mean, and how files combine."""

import gzip
import json
from pathlib import Path

import pytest

from kvconform.perf.workloads import rows

WHOLE = "message_array_with_responses"
NO_CONVERSATIONS = "the trace has no conversations"


def row(length, ids=None, **fields):
    return {"input_length": length, "hash_ids": ids, **fields}


def chat(name, parent, length, ids):
    return row(length, ids, chat_id=name, parent_chat_id=parent, type="text", turn=1)


def agent(name, **fields):
    requests = [{"t": 0, "in": 8, "hash_ids": [1, 2]}, {"t": 5, "in": 12, "hash_ids": [1, 2, 3]}]
    return {"id": name, "block_size": 4, "requests": requests, **fields}


@pytest.fixture
def counts(command):
    """The input tokens and those reused. With room for all, the reference reaches the ceiling."""

    def run(*arguments):
        result = command("simulate", *arguments, "--json")
        assert result["reused_tokens"] == result["ceiling_tokens"]
        return result["input_tokens"], result["reused_tokens"]

    return run


def test_row_extends_its_session(counts):
    trace = [row(1024, [1, 2], session_id="a"), row(512, [3], session_id="a")]
    assert counts(trace) == (1024 + 1536, 1024)


def test_replies_join_their_session_and_are_reused_once_decoded(counts):
    trace = [
        row(100, session_id="a", output_length=10),
        row(100, session_id="b", output_length=7),
        row(20, session_id="a", output_length=5),
        row(30, session_id="a"),
    ]
    inputs = 100 + 100 + 130 + 165
    assert counts(trace) == (inputs, 100 + 130)
    assert counts(trace, "--decode", "--check") == (inputs, 109 + 134)
    assert counts(trace, "--context-mode=deltas_with_responses", "--decode") == (470, 100 + 120)


def test_sessions_share_a_first_turn_but_no_reply(counts):
    turns = [(512, [1]), (512, [2])]
    trace = [row(*turn, session_id=name, output_length=3) for name in "ab" for turn in turns]
    assert counts(trace) == (2 * (512 + 1027), 512 + 511 + 512)


def test_rows_that_are_whole_prompts(command, counts):
    trace = [row(1024, [1, 2], session_id=7), row(1536, [1, 2, 3], session_id=7)]
    assert f"--context-mode={WHOLE}" in command("simulate", trace, status=2)
    assert counts(trace, "--context-mode=deltas_without_responses") == (1024 + 2560, 1024)
    assert counts(trace, f"--context-mode={WHOLE}") == (2560, 1024)
    assert counts([fields | {"context_mode": WHOLE} for fields in trace]) == (2560, 1024)


def test_whole_prompts_are_noticed_after_a_short_first_turn(command):
    prompts = [(100, [1]), (600, [2, 3]), (700, [2, 4])]
    trace = [row(*prompt, session_id="a") for prompt in prompts]
    assert "line 3: it begins with the same id" in command("simulate", trace, status=2)


def test_ids_that_name_only_the_beginning(command, counts):
    assert counts([row(600, [1]), row(600, [1])]) == (1200, 512)
    trace = [row(2000, [1, 2]), row(2000, [1, 2])]
    assert "pass --hash-block=512" in command("simulate", trace, status=2)
    assert counts(trace, "--hash-block=512") == (4000, 1024)
    assert counts(trace, "--hash-block=1024") == (4000, 1999)


@pytest.mark.parametrize(
    ("prompts", "reused_tokens"),
    [
        ([(6, [1, 2]), (6, [1, 2])], 5),  # The partial block has an id.
        ([(6, [1, 2]), (8, [1, 2])], 6),
        ([(6, [1, 2]), (8, [1, 3])], 4),
        ([(6, [1]), (7, [1, 2])], 6),  # Only the later one's has.
        ([(14, [1, 2]), (16, [1, 2, 3, 4])], 8),  # The ids end early.
        ([(9, []), (9, [])], 0),
        ([(5, [1, 2, 3]), (12, [1, 2, 3])], 5),  # The ids go on too long.
    ],
)
def test_agentic_request_with_any_number_of_ids(counts, prompts, reused_tokens):
    requests = [{"in": length, "hash_ids": ids} for length, ids in prompts]
    inputs = sum(length for length, _ in prompts)
    assert counts([agent("a", requests=requests)]) == (inputs, reused_tokens)


def test_rows_without_ids_share_nothing(counts):
    assert counts([{"input_length": 50}, row(50), row(50, [])]) == (150, 0)


def test_dynamo_names(counts):
    first = {"session_id": "a", "input_tokens": 600, "output_tokens": 4, "created_time": 1.5}
    second = {"session_id": "a", "input_tokens": 9, "output_length": None, "hash_ids": None}
    assert counts([first | {"hash_ids": [1, 2]}, second]) == (600 + 613, 600)


def test_bailian(counts):
    # An id names a block's content, so 3 is no hit after another block than before.
    trace = [chat(1, -1, 40, [1, 2, 3]), chat(2, 1, 50, [1, 2, 4, 5]), chat(3, -1, 24, [1, 3])]
    assert counts(trace) == (114, 32 + 16)


def test_bailian_conversation_follows_the_parents(command):
    # The last goes on from the first, whose window only a third retained turn keeps.
    prompts = [[1], [1, 2], [1, 2, 3], [1, 4]]
    trace = [chat(n, n - 1, 16 * len(ids), ids) for n, ids in enumerate(prompts, start=10)]
    options = ("--layers=full,window:2", "--tokens-per-block=16", "--capacity=1K", "--json")
    turns = ("--policy=per_conversation", "--max-num-turns=2", "--max-num-turns=3")
    results = command("sweep", trace, *options, *turns)["results"]
    assert [result["reused_tokens"] for result in results] == [16 + 32, 16 + 32 + 16]


def test_hash_block(command, counts):
    trace = [row(40, [1, 2, 3]), row(40, [1, 2, 4])]
    assert "pass --hash-block" in command("simulate", trace, status=2)
    assert counts(trace, "--hash-block=16") == (80, 32)
    assert counts([fields | {"block_size": 19} for fields in trace]) == (80, 38)
    assert counts([agent("a", block_size=None)], "--hash-block=4") == (20, 8)
    options = ("--hash-block=16", "--capacity=1K", "--policy=all_reusable", "--json")
    assert command("sweep", trace, *options)["results"][0]["reused_tokens"] == 32


def test_sessions_in_files_of_their_own(counts):
    Path("all/older").mkdir(parents=True)
    a, b, c = (json.dumps(agent(name)) for name in "abc")
    Path("all/a.json").write_text(a)
    Path("all/b.json.gz").write_bytes(gzip.compress(b.encode()))
    Path("all/c.json").write_text(json.dumps(agent("c"), indent=2))
    for other in ("hit_rates.txt", "._a.json", "older/d.json"):
        Path("all", other).write_text("no trace")
    assert counts("all") == counts("all/a.json", "all/b.json.gz", "all/c.json") == (60, 3 * 8)
    assert counts((a + b + c).encode()) == (60, 3 * 8)


def test_files_are_read_in_order_as_one(counts):
    Path("parts").mkdir()
    Path("parts/1.jsonl").write_text(json.dumps(row(512, [1], session_id="a")))
    Path("parts/2.jsonl").write_text(json.dumps(row(100, session_id="a")))
    Path("more").write_text(json.dumps(row(600, [1, 2])))
    assert counts("parts", "more") == (512 + 612 + 600, 512 + 512)
    assert counts("parts/2.jsonl", "parts/1.jsonl") == (100 + 612, 100)


def test_file_that_would_be_replayed_twice_is_refused(command, counts):
    first, second = (json.dumps(row(512, [name])) + "\n" for name in (1, 2))
    Path("all").mkdir()
    Path("all/a.jsonl").write_text(first + second)
    assert "every row of all/a.jsonl" in command("simulate", "all", "all/a.jsonl", status=2)
    Path("all/a.jsonl.gz").write_bytes(gzip.compress((first + second).encode()))
    assert "a.jsonl.gz is also in all/a.jsonl" in command("simulate", "all", status=2)
    Path("head").write_text(first.replace(" ", ""))
    assert "every row of head" in command("simulate", "head", "all/a.jsonl", status=2)
    # A request may recur, in one file or in two.
    Path("more").write_text(first + first + json.dumps(row(512, [3])))
    assert counts("all/a.jsonl", "more") == (5 * 512, 2 * 511)


@pytest.mark.parametrize(
    ("trace", "options", "warning"),
    [
        ([row(5, [1]), row(5, [1], lora=9), row(5, [1], lora=9)], (), "2: the field 'lora' is"),
        ([row(5, [1], extra={"cache_salt": "x"})], (), "line 1: the field 'extra' is ignored"),
        ([row(5, [1], input_tokens=6)], (), "the field 'input_tokens' is ignored"),
        ([chat(1, -1, 5, [1]) | {"session_id": "a"}], (), "the field 'session_id' is ignored"),
        ([agent("a", requests=[{"in": 3, "lora": 1}])], (), "the field 'lora' is ignored"),
        ([row(5, [1]), row(5), row(5)], (), "line 2: without hash_ids"),
        ([row(5, [n], session_id=1, timestamp=n) for n in (2, 1)], (), "2: timestamp goes back"),
        ([row(9, [1], block_size=4)], (), "line 1: hash_ids end a block or more before"),
        ([agent("a", requests=[{"in": 3, "hash_ids": [1, 2]}])], (), "go on past the end"),
        ([agent("a"), agent("b")], ("--capacity=1K",), "does not say when its sessions begin"),
        ([row(5, [1], timestamp="noon")], (), "timestamp is no number"),
        ([agent(name, system_tokens=4) for name in "ab"], (), "2: ids are local"),
        ([agent("a", requests=[{"in": 3, "model": m} for m in "xy"])], (), "differ in model"),
        ([chat(1, -1, 5, [1])], ("--sessions=2",), "--sessions has no effect on the Bailian"),
        ([agent("a")], (f"--context-mode={WHOLE}",), "--context-mode has no effect"),
        ([row(5, [1])], ("--set=block_reuse_config.policy=per_conversation",), NO_CONVERSATIONS),
    ],
)
def test_what_is_not_replayed_gets_one_warning(command, trace, options, warning):
    shown = command("simulate", trace, *options)
    assert warning in shown
    assert shown.count("warning:") == 1


def test_labels_get_no_warning_and_strange_fields_few(command):
    labelled = row(5, [1], timestamp=0, request_id="r", priority=None, group_id=1)
    assert "warning" not in command("simulate", [labelled, labelled])
    strange = row(5, [1], **{f"field{n}": 1 for n in range(100)})
    assert command("simulate", [strange]).count("warning:") == 21


@pytest.mark.parametrize(
    ("trace", "has_none"),
    [
        ([row(5, [1]), row(5, [1])], True),
        ([chat(1, -1, 5, [1]), chat(2, -1, 5, [1])], True),
        ([chat(1, -1, 5, [1]), chat(2, 1, 5, [1])], False),
        ([row(5, session_id="a"), row(5, session_id="a")], False),
    ],
)
def test_sweep_says_when_there_are_no_conversations(command, trace, has_none):
    shown = command("sweep", trace, "--capacity=64", "--policy=all_reusable")
    assert (NO_CONVERSATIONS in shown) == has_none


@pytest.mark.parametrize(
    ("trace", "options", "complaint"),
    [
        ([{"session_id": "a", "messages": []}], (), "trace, line 1: messages is text"),
        ([row(5), chat(1, -1, 5, [1])], (), "line 2: its format is Bailian"),
        ([row(5, context_mode="message_array_without_responses")], (), "line 1: context_mode"),
        ([row(5, session_id=1, context_mode=WHOLE), row(5, session_id=1)], (), "2: context_mode"),
        ([row(5)], ("--context-mode=whole",), WHOLE),
        ([agent("a")], ("--hash-block=8",), "block_size is 4, and the command line says 8"),
        ([agent("a", hash_id_scope="Global")], (), "line 1: hash_id_scope"),
        ([row(2**12, session_id="a")] * (2**12 + 1), (), "line 4097: its session has grown past"),
        (b'\n{\n  "input_length": 5,\n  oops\n}', (), "line 4: not JSON at column 3"),
        (b'{\n "input_length": 5\n}\n{\n "input_length": -5\n}', (), "line 4: input_length"),
        (b'{"input_length": 5\n{"input_length": 5}', (), "line 1: not JSON at column 19"),
        ([agent("a"), agent("a")], (), "line 2: id 'a' was read before, at trace, line 1"),
        ([chat(1, -1, 5, [1])] * 2, (), "line 2: chat_id 1 was read before"),
        ([agent("a", block_size=None)], (), "does not suit blocks of 64"),
        ([agent("a")], ("--subagent-times=both",), "absolute or relative"),
        ([row(5, timestamp=1), row(5)], (), "line 2: only one of this row and trace, line 1"),
        ([row(5, timestamp=float("nan"))], (), "line 1: timestamp is nan"),
        ([row(5, delay=-1)], (), "line 1: delay"),
        ([{"schema": "dynamo.agentic_mooncake"}], (), "a graph of dependencies"),
        ([row(5)], ("absent.jsonl",), "cannot read absent.jsonl"),
        (".", (), "the folder . has no trace"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_refusal(command, trace, options, complaint):
    assert complaint in command("simulate", trace, *options, status=2)


def test_indented_file_has_a_limit(command, monkeypatch):
    monkeypatch.setattr(rows, "LONGEST_LINE", 20)
    indented = json.dumps(row(5, [1]), indent=1).encode()
    assert "line 1: indented JSON may have at most 20" in command("simulate", indented, status=2)
