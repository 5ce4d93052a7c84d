"""The golden manifest, and the gate that any pydantic model can have."""

import json
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path
from typing import Annotated, Any, Literal

import pytest
from pydantic import BaseModel, ConfigDict, Field, create_model

from kvconform.llm_args.golden import manifest
from kvconform.llm_args.manifest import build, compare, golden, type_atoms

ROOT = Path(__file__).parents[2]


def test_golden_manifest_is_current_and_sorted():
    assert (ROOT / "golden/llm_args_golden_manifest.json").read_text() == manifest().text()
    paths = [row.path for row in golden().fields]
    assert paths == sorted(set(paths))


@pytest.mark.skipif("KVCONFORM_SHARED" not in os.environ, reason="needs KVCONFORM_SHARED")
def test_upstreams_rows_are_in_ours():
    file = Path(os.environ["KVCONFORM_SHARED"], "config/upstream_manifest_kv_rows.json")
    theirs, ours = json.loads(file.read_text())["TorchLlmArgs"], golden().fields
    rows, lacking = {row.path: row for row in ours}, {}
    for their in theirs:
        row = rows[their["path"]]
        assert set(their.get("allowed_values", ())) <= set(row.allowed_values), row.path
        types = type_atoms(their["capture_policy"].replace("allowlist", "literal"))
        if missing := types - type_atoms(row.type):
            lacking[row.path] = missing
    # Upstream's type admits this null, and its range check then crashes on it.
    assert lacking == {"kv_cache_config.free_gpu_memory_fraction": {"none"}}


def changes(old, new):
    before, after = (
        build(create_model("Root", cache=(create_model("Cache", **fields), ...)))
        for fields in (old, new)
    )
    return [(change.kind, change.is_breaking) for change in compare(before, after)]


def bounded(**bounds):
    return (Annotated[int, Field(**bounds)], 5)


@pytest.mark.parametrize(
    ("narrow", "wide"),
    [
        (bounded(gt=0), (int, 5)),
        (bounded(gt=0), bounded(ge=0)),
        (bounded(ge=2), bounded(gt=0)),
        (bounded(le=8), bounded(le=9)),
        ((int, 5), (int | None, 5)),
        ((int, 5), (float, 5)),
        ((int, ...), (int, 5)),
        ((Literal["a"], "a"), (Literal["a", "b"], "a")),
        ((Literal["a", "b"], "a"), (str, "a")),
        ((list[int], []), (list[int | str], [])),
        ((list[int], []), (Any, [])),
        ((list[Annotated[int, Field(gt=0)]], []), (list[int], [])),
        ((Annotated[str, Field(pattern="a")], "a"), (str, "a")),
    ],
)
def test_narrowing_breaks_and_widening_does_not(narrow, wide):
    assert changes({"x": wide}, {"x": narrow}) == [("narrowed", True)]
    assert changes({"x": narrow}, {"x": wide}) == [("widened", False)]


def marked(default, **extra):
    return (int, Field(default, json_schema_extra={f"x-{k}": v for k, v in extra.items()}))


@pytest.mark.parametrize(
    ("new", "expected"),
    [
        ({"x": (int, 5)}, []),
        ({"x": (int, 6)}, [("new default", True)]),
        ({"y": (int, 5)}, [("removed", True), ("added", False)]),
        ({"y": marked(5, **{"former-names": ["cache.x"]})}, [("renamed", True)]),
        ({"y": marked(6, **{"former-names": ["x"]})}, [("renamed", True), ("new default", True)]),
        ({"x": (int, 5), "y": (int, ...)}, [("narrowed", True)]),
        ({"x": marked(5, status="deprecated")}, [("annotated", False)]),
        ({"x": (int, 5), "__config__": ConfigDict(extra="forbid")}, [("narrowed", True)]),
    ],
)
def test_change_is_sorted(new, expected):
    assert changes({"x": (int, 5)}, new) == expected


def ruled(forbidden, extra):
    return ConfigDict(extra=extra, json_schema_extra={"allOf": [{"not": forbidden}]})


def given_as(name, value):
    return {"required": [name], "properties": {name: {"enum": [value]}}}


@pytest.mark.parametrize(
    ("forbidden", "extra", "is_breaking"),
    [
        pytest.param({"required": ["x", "y"]}, "forbid", False, id="a new key"),
        pytest.param({"allOf": [given_as("x", "b")]}, "forbid", False, id="a new value"),
        pytest.param({"allOf": [given_as("x", "a")]}, "forbid", True, id="an old value"),
        pytest.param({"properties": {"y": {"enum": [0]}}}, "forbid", True, id="a new default"),
        pytest.param({"required": ["y"]}, "ignore", True, id="a key that was passed over"),
    ],
)
def test_new_rule_breaks_only_if_an_old_file_can_break_it(forbidden, extra, is_breaking):
    old = {"x": (Literal["a"], "a"), "__config__": ConfigDict(extra=extra)}
    new = {"x": (Literal["a", "b"], "a"), "y": (int, 0), "__config__": ruled(forbidden, extra)}
    assert any(breaks for _, breaks in changes(old, new)) == is_breaking


class Tier(BaseModel):
    size: int = 1
    below: "Tier | None" = None


class Remote(BaseModel):
    url: str


class Unusual(BaseModel):
    model_config = ConfigDict(arbitrary_types_allowed=True)

    first: Tier = Tier(size=7)
    tiers: list[Tier] = Field(default_factory=list)
    store: Tier | Remote | None = None
    names: set[str] = {"b", "c", "a"}
    started: int = Field(default_factory=time.perf_counter_ns)
    view: memoryview = memoryview(b"")
    block: int = Field(4, alias="blockSize")


def test_any_model_has_a_stable_manifest():
    assert build(Unusual) == build(Unusual)
    rows = {row.path: (row.type, row.default) for row in build(Unusual).fields}
    assert rows["first.size"] == ("int", 7)
    assert rows["first.below"] == ("object|none", None)
    assert rows["tiers"] == ("list[object]", [])
    assert rows["tiers[].size"] == rows["store<Tier>.size"] == ("int", 1)
    assert rows["names"] == ("list[str]", ["a", "b", "c"])
    assert rows["started"] == ("int", "<computed>")
    assert rows["view"][0] == "any"
    assert rows["blockSize"] == ("int", 4)


def run(folder, *arguments, **environment):
    ran = subprocess.run(
        [sys.executable, "-B", *map(str, arguments)],
        cwd=folder,
        env=os.environ | environment,
        text=True,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
    )
    assert "Traceback" not in ran.stdout
    return ran.returncode, ran.stdout


def write_model(folder, default):
    source = f"import pydantic\nclass Settings(pydantic.BaseModel):\n    block: int = {default}\n"
    (folder / "mine.py").write_text(source)


def test_command_gates_a_backends_model(tmp_path):
    command = ["-m", "kvconform", "manifest", "mine:Settings", "golden/mine.json"]
    file = tmp_path / command[-1]
    write_model(tmp_path, 16)
    assert run(tmp_path, *command)[0] == run(tmp_path, *command, "--check")[0] == 0
    written = file.read_text()
    write_model(tmp_path, 32)
    status, output = run(tmp_path, *command, "--check")
    assert (status, file.read_text()) == (1, written)
    assert "Breaking changes:\n  new default  block: default 16 -> 32" in output


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["mine"], "MODULE:CLASS"),
        (["absent:Settings"], "No module named 'absent'"),
        (["mine:pydantic"], "no pydantic 2 model"),
        (["mine:Settings", "--check"], "needs the FILE"),
        (["mine:Settings", "absent.json", "--check"], "Cannot read"),
        (["mine:Settings", "mine.py"], "is not JSON"),
        (["mine:Settings", "newer.json"], "has version 2"),
    ],
)
def test_command_explains_bad_input(tmp_path, arguments, words):
    write_model(tmp_path, 16)
    (tmp_path / "newer.json").write_text('{"version": 2}')
    status, output = run(tmp_path, "-m", "kvconform", "manifest", *arguments)
    assert status == 2
    assert words in output


def test_check_fails_when_a_model_changes_without_its_golden_files(tmp_path):
    shutil.copy(ROOT / "README.md", tmp_path)
    for folder in ("backends", "docs", "golden", "reference", "schemas", "tools"):
        shutil.copytree(ROOT / folder, tmp_path / folder)
    models = tmp_path / "reference/kvref/config/cache.py"
    edited = models.read_text().replace("default=32", "default=64")
    models.write_text(edited.replace('"v2_sha256_64"]', '"v2_sha256_64", "v3"]'))
    rules = models.with_name("rules.py")
    rules.write_text(rules.read_text().replace('"dtype", "fp8_ds_mla")', '"dtype", "fp8")'))
    before = {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}

    status, output = run(tmp_path, "tools/golden.py", "--check", PYTHONPATH="reference")

    assert status == 1
    breaking, compatible = output.split("Compatible changes:")
    assert "new default  kv_cache_config.tokens_per_block: default 32 -> 64" in breaking
    assert "narrowed     kv_cache_config: a new or changed rule" in breaking
    assert "widened      kv_cache_config.kv_cache_event_hash_algo" in compatible
    for name in ("llm_args_golden_manifest.json", "llm_args.schema.json", "docs/config.md"):
        assert f"{name} is out of date" in output
    assert before == {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}
