"""What `kvconform bench` measures and says. No test depends on how long anything takes."""

import json

import pytest
from rich.console import Console

import speed
from kvconform.perf.bench.results import tables

SMALL = "--tokens=64 --tokens-per-block=16 --rounds=1 --capacity=150000 --reply-tokens=2"


def bench(project, options):
    return project.shell(f"kvconform bench {SMALL} {options}")


def test_every_operation_of_every_implementation_has_a_row(project):
    project.adapter(then="Implementation.create_timed = None\nprint('loading')")
    ran = bench(project, "--impl=kvref --impl=mine --json 2>/dev/null").expect(0)
    results = json.loads(ran.output)
    rows = {(row["impl"], row["operation"]): row for row in results["results"]}
    steps = ("cold", "cached", "decode", "release_after_decode")
    operations = (*steps, "probe", "release", *(f"{step}_with_slots" for step in steps))
    whole = [row for row in results["results"] if row["operation"] == "request"]
    assert [(row["impl"], row["tokens"], row["requests"]) for row in whole] == [
        (impl, 64, batch) for batch in (1, 256) for impl in ("kvref", "mine")
    ]
    rows = {key: row for key, row in rows.items() if row not in whole}
    assert rows.keys() == {(impl, name) for impl in ("kvref", "mine") for name in operations}
    for (_, operation), row in rows.items():
        size = (row["requests"], row["tokens"], row["tokens_per_block"])
        assert size == ((256, 512, 16) if "decode" in operation else (1, 64, 16))
        assert "without_stand_in" not in row
        assert 0 < row["quartiles"][0] <= row["microseconds"] <= row["quartiles"][1]
    assert len({row["samples"] for row in rows.values() if row["tokens"] == 64}) == 1
    assert (rows["kvref", "cold"]["direct"], rows["mine", "cold"]["direct"]) == (True, False)
    assert rows["mine", "cached"]["reused_tokens"] == 63
    # A hit inside a block would need a copy, which a cache without tensors cannot issue.
    for impl in "kvref", "mine":
        assert rows[impl, "cached_with_slots"]["reused_tokens"] == 48
    assert [row["tokens"] for row in results["floor"]] == [64]
    # No cache that compares tokens exactly can take less than they do.
    assert [row["bytes_per_block"] > 16 * 4 for row in results["memory"]] == [True, True]


def test_small_batches_short_fillers_and_a_stand_in(project):
    project.adapter(
        then="""
        def create_timed(self, setup):
            cache = kvref.Implementation.create_timed(self, setup)
            cache.stand_in_nanoseconds, prefill = 0, cache.prefill

            def prefill_with_a_stand_in(request, tokens):
                assert request != "filler" or len(tokens) == 32
                cache.stand_in_nanoseconds += 1000
                return prefill(request, tokens)

            cache.prefill = prefill_with_a_stand_in
            return cache

        Implementation.create_timed = create_timed
        """
    )
    options = "--impl=mine --capacity=8192 --requests=1 --requests=8 --fill-tokens=32 --cpu-time"
    results = json.loads(bench(project, f"{options} --json 2>/dev/null").expect(0).output)
    rows = {(row["operation"], row["requests"]): row for row in results["results"]}
    assert (results["fill_tokens"], results["clock"]) == (32, "cpu")
    assert [rows["decode", batch]["samples"] for batch in (1, 8)] == [16, 16]
    assert [rows["release_after_decode", batch]["samples"] for batch in (1, 8)] == [1, 8]
    assert [key for key, row in rows.items() if "without_stand_in" in row] == [
        ("cold", 1),
        ("cached", 1),
    ]
    cold = rows["cold", 1]
    for figure in "microseconds", "mean":
        assert cold["without_stand_in"][figure] == pytest.approx(cold[figure] - 1, abs=0.01)
    console = Console(width=200, record=True)
    console.print(*tables(results))
    table = console.export_text()
    assert table.count("no stand-in") == 2
    assert table.count("then release") == 4
    assert "8 x 512" in table


def test_trace_is_read_as_simulate_reads_it(project):
    row = {"input_length": 600, "output_length": 4, "hash_ids": [0, 1, 2], "lora": 1}
    project.write("trace.jsonl", json.dumps(row))
    options = "--requests=1 --no-parts --no-memory --trace=trace.jsonl"
    bench(project, options).expect(2, "pass --hash-block")
    bench(project, f"{options} --hash-block=256").expect(0, "warning: trace.jsonl, line 1")


def test_whole_requests_and_a_trace_make_every_call_once(project):
    project.adapter(
        then="""
        import atexit, collections, json, pathlib

        calls = collections.Counter()
        atexit.register(lambda: pathlib.Path("calls.json").write_text(json.dumps(calls)))

        def create_timed(self, setup):
            cache = kvref.Implementation.create_timed(self, setup)
            cache.stand_in_nanoseconds, decode = 0, cache.decode_with_slots

            def counted_decode(sampled):
                calls[len(sampled)] += 1
                cache.stand_in_nanoseconds += 1000 * len(sampled)
                decode(sampled)

            cache.decode_with_slots = counted_decode
            return cache

        Implementation.create_timed = create_timed
        """
    )
    rows = [{"input_length": 600, "output_length": n, "hash_ids": [0, n]} for n in (4, 6, 9)]
    project.write("trace.jsonl", "\n".join(map(json.dumps, rows)))
    options = (
        "--impl=mine --requests=4 --no-parts --no-memory --trace=trace.jsonl --trace-requests=2"
    )
    results = json.loads(bench(project, f"{options} --json 2>/dev/null").expect(0).output)
    alone, batched, trace = results["results"]
    assert (trace["operation"], trace["tokens"], trace["reused_tokens"]) == ("trace", 600, 512)
    assert json.loads((project.folder / "calls.json").read_text()) == {
        "1": 5 * 2 + 2,
        "4": 2 * 2,
        "2": 3,
    }
    for row, steps in (alone, 2), (batched, 2), (trace, (3 + 5) / 2):
        assert row["without_stand_in"]["mean"] == pytest.approx(row["mean"] - steps, abs=0.01)


def test_memory_leaves_out_what_a_server_keeps_on_the_device(project):
    project.adapter(
        then="""
        def create_timed(self, setup):
            cache = kvref.Implementation.create_timed(self, setup)
            tokens = setup.llm_args["kv_cache_config"]["max_tokens"]
            cache.indices, cache.device_bytes_per_token = bytearray(8 * tokens), 8
            return cache

        Implementation.create_timed = create_timed
        """
    )
    ran = bench(project, "--impl=kvref --impl=mine --json 2>/dev/null").expect(0)
    plain, heavy = (row["bytes_per_block"] for row in json.loads(ran.output)["memory"])
    assert abs(heavy - plain) < 16


def test_table_marks_a_cache_that_neither_reuses_nor_probes(project):
    project.write(
        "plain.py",
        """
        from kvconform import protocol
        from kvconform.faults.without_reuse import WithoutReuse

        class Plain:
            def declare(self, options):
                return protocol.Declaration("plain", "1")

            def create(self, setup):
                return WithoutReuse(setup)

        kvconform_implementation = Plain()
        """,
    )
    bench(project, "--impl=kvref --impl=plain --no-memory").expect(0, "no hit", "unsupported", "x)")


def test_exception_of_a_backend_is_a_violation(project):
    project.adapter(
        "def append(self, sampled): raise KeyError('lost')",
        then="Implementation.create_timed = None",
    )
    bench(project, "--impl=mine").expect(1, "CALL-1", "KeyError", "mine.py")


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ("--capacity=1000", "need --capacity="),
        ("--fill-tokens=100000", "need --capacity=200000"),
        ("--capacity=4096 --requests=1 --reply-tokens=9000 --no-parts", "need --capacity=9096"),
        ("--impl=kvref,memory=none", "takes memory=tensors"),
        ("--trace=nothing.jsonl", "nothing.jsonl"),
        ("--impl=mine", "only blocks of [4]"),
    ],
)
def test_bad_option(project, options, complaint):
    project.adapter(declares="block_sizes=[4]")
    bench(project, options).expect(2, complaint)


def test_published_ratios_leave_out_stand_ins_and_span_the_runs(tmp_path):
    load = {"operation": "request", "tokens": 1024, "requests": 8}
    files = [tmp_path / "1.json", tmp_path / "2.json"]
    for file, own in zip(files, (100, 200), strict=True):
        ours = load | {"impl": "kvref", "microseconds": own}
        theirs = load | {"impl": "peer", "microseconds": 900}
        theirs["without_stand_in"] = {"microseconds": 300}
        file.write_text(json.dumps({"results": [ours, theirs]}))
    *_, row = speed.table(speed.read_times(files))
    assert row == "| 1,024 | 8 | 150 | 1.5 to 3.0 |"
