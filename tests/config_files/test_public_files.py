"""Real files from public repositories. They are not ours to ship, so they are read in place."""

import difflib
import json
import os
from pathlib import Path

import pytest

from kvconform.llm_args.operator.check import check_file
from kvconform.llm_args.operator.migrate import migrate
from kvconform.llm_args.operator.releases import parse_release

if not os.environ.get("KVCONFORM_SHARED"):
    pytest.skip("KVCONFORM_SHARED is not set", allow_module_level=True)

FOLDER = Path(os.environ["KVCONFORM_SHARED"]) / "config" / "yaml"
EXPECTED = json.loads((FOLDER / "expected.json").read_text())

# Per file, each line that goes and the lines that come in its place, without indentation.
RENAMED = {
    "dynamo-2025-deepseek-disagg.yaml": (["kv_cache_dtype: fp8"] * 2, ["dtype: fp8"] * 2),
    "dynamo-k8s-kimi-k2.5-disagg.yaml": (
        ["secondary_offload_min_priority: 35"],
        ["cold_tier_offload_min_priority: 35"],
    ),
    "trtllm-nemotron-3.5-branch-snapshot.yaml": (
        ["enable_branch_snapshot: true"],
        ["block_reuse_config:", "enable_branch_snapshot: true"],
    ),
    "inferencex-minimax-flat-policy-excerpt.yaml": (
        ["block_reuse_policy: per_conversation"],
        ["block_reuse_config:", "policy: per_conversation"],
    ),
    "srt-dsv4-flat-policy-excerpt.yaml": (
        ["block_reuse_policy: per_request"],
        ["block_reuse_config:", "policy: per_request"],
    ),
    **{
        f"srt-qwen3.5{variant}-nested-old-policy-excerpt.yaml": (
            ["block_reuse_policy: per_conversation"],
            ["policy: per_conversation"],
        )
        for variant in ("", "-dep8")
    },
}


# These override expected.json, which judges by one commit's keys and calls a file without a block
# valid.
VERDICTS = {
    "dynamo-llava-encode.yaml": "no settings",
    "srt-dsv4-flat-policy-excerpt.yaml": "valid",
    "trtllm-qwen3.5-remote-decode.yaml": "unconfirmed",
    "trtllm-qwen3.5-remote-prefill.yaml": "unconfirmed",
}


@pytest.mark.parametrize("name", EXPECTED)
def test_blocks_and_verdict(name):
    verdict = check_file(str(FOLDER / name))
    assert verdict.blocks == EXPECTED[name]["blocks"]
    assert verdict.outcome == VERDICTS.get(name, EXPECTED[name]["verdict"])


@pytest.mark.parametrize(
    ("name", "release"),
    [
        ("inferencex-dsv4-per-conversation.yaml", "1.3.0rc24"),
        ("inferencex-glm5.2-aggregated.yaml", "1.3.0rc22.post1"),
        ("inferencex-qwen3.5-per-conversation.yaml", "1.3.0rc24"),
        ("srt-qwen3.5-aggregated.yaml", "1.3.0rc23"),
    ],
)
def test_recipe_is_valid_for_the_release_that_it_names(name, release):
    assert f"release:{release}" in (FOLDER / name).read_text(encoding="utf-8")
    assert check_file(str(FOLDER / name), release=parse_release(release)).exit_status == 0


@pytest.mark.parametrize("name", EXPECTED)
def test_only_renamed_keys_migrate(name):
    old = (FOLDER / name).read_bytes().decode()
    new = migrate(old).text
    gone, come = RENAMED.get(name, ([], []))
    changes = list(difflib.ndiff(old.split("\n"), new.split("\n")))
    assert [line[1:].strip() for line in changes if line[0] == "-"] == gone
    assert [line[1:].strip() for line in changes if line[0] == "+"] == come
    assert migrate(new).text == new


@pytest.mark.parametrize("name", RENAMED)
def test_migrated_file_has_no_problem_but_its_variables(config, name):
    config.holding(migrate((FOLDER / name).read_bytes().decode()).text)
    errors = [p for p in check_file(str(config.path)).problems if p.severity == "error"]
    assert [error for error in errors if "unexpanded" not in error.message] == []
