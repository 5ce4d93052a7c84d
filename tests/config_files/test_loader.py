"""Text that the server's loader refuses is not valid."""

import json

import pytest
import yaml

BLOCK = "kv_cache_config:\n  dtype: fp8\n"


@pytest.mark.parametrize(
    ("text", "line", "phrase"),
    [
        (json.dumps({"kv_cache_config": {}}, indent="\t"), 2, "tab"),
        ("a: &x 1\nb: &x 2\n" + BLOCK, 2, "duplicate anchor"),
        ("a: &x.y 1\n" + BLOCK, 1, "anchor"),
        (BLOCK + "model: !ENV MODEL\n", 3, "!ENV"),
        ("kv_cache_config: !Cache {}\n", 1, "!Cache"),
        (BLOCK + "---\n", 3, "single document"),
        (BLOCK + "model: {{ name }}\n", 3, "{{ name }} is unexpanded"),
        (BLOCK + "? [a]\n: 1\n", 3, "unhashable key"),
        (BLOCK + "revision: 2026-13-01\n", 3, "timestamp"),
        (BLOCK + "a: =\n", 3, "constructor"),
    ],
)
def test_refusal_is_an_error(config, text, line, phrase):
    with pytest.raises((yaml.YAMLError, ValueError)):
        yaml.safe_load(text)
    problem = config.holding(text).only_problem(status=1)
    assert phrase in problem["message"]
    assert problem["line"] == line
    config.holding(json.dumps({"data": {"engine.yaml": text}}))
    assert phrase in config.only_problem(status=1)["message"]


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-be", "utf-32"])
def test_only_utf_8_is_valid(config, encoding):
    assert "as UTF-8" in config.holding(BLOCK.encode(encoding)).only_problem(status=1)["message"]
    assert config.holding(BLOCK.encode("utf-8-sig")).check(status=0)["valid"]


@pytest.mark.parametrize(
    "content",
    [
        json.dumps({"data": {"engine.yaml": BLOCK}}, indent="\t"),
        json.dumps({"data": {"engine.yaml": BLOCK}}).encode("utf-16"),
        "name: !Ref Name\nengine.yaml: |\n  kv_cache_config: {}\n",
        "kind: Other\n---\nspec: {kv_cache_config: {}}\n",
    ],
)
def test_wrapper_that_the_server_never_loads_may_be_valid(config, content):
    assert config.holding(content).check(status=0)["valid"]


def test_block_scalar_may_open_with_a_blank_line_that_is_less_indented(config):
    text = "engine.yaml: |\n  \n    kv_cache_config:\n      dtype: fp9\n"
    assert yaml.safe_load(text) == {"engine.yaml": "\nkv_cache_config:\n  dtype: fp9\n"}
    problem = config.holding(text).only_problem(status=1)
    assert (problem["line"], problem["path"]) == (4, "engine.yaml.kv_cache_config.dtype")
    config.holding(text.replace("dtype: fp9", "mamba_state_cache_interval: 8"))
    assert b"\n        periodic_snapshot_interval: 8" in config.migrate()
