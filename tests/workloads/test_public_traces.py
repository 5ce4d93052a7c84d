"""The published Mooncake traces, whose exact hits are known. They are not in this repository."""

import json
import os
from pathlib import Path

import pytest

SHARED = os.environ.get("KVCONFORM_SHARED")
IMPL = os.environ.get("KVCONFORM_TRACE_IMPL", "kvref")
pytestmark = pytest.mark.skipif(not SHARED, reason="KVCONFORM_SHARED names no folder of traces")


def simulate(project, name, options=""):
    trace = Path(SHARED, "traces", name)
    ran = project.shell(f"kvconform simulate '{trace}' --impl={IMPL} {options} --json").expect(0)
    return json.loads(ran.output.splitlines()[-1])


@pytest.mark.parametrize(
    ("name", "requests", "tokens", "blocks"),
    [("conversation", 12_031, 144_793_823, 105_592), ("synthetic", 3_993, 61_194_628, 77_740)],
)
def test_mooncake_hits_are_exact(project, name, requests, tokens, blocks):
    options = "--tokens-per-block=512 --set=enable_partial_reuse=false"
    result = simulate(project, f"mooncake/{name}_trace.jsonl.gz", options)
    assert (result["requests"], result["input_tokens"]) == (requests, tokens)
    assert result["reused_tokens"] == 512 * blocks


@pytest.mark.parametrize(
    ("name", "requests"),
    [("ragpulse", 7_106), ("agentic/sessions_with_subagents.jsonl.gz", 29 + 56)],
)
def test_reference_reaches_the_ceiling(project, name, requests):
    result = simulate(project, name, "--check")
    assert result["requests"] == requests
    assert result["reused_tokens"] == result["ceiling_tokens"] > 0
