"""What `config check` finds, and how it reports it."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from kvconform.llm_args.operator.findings import MAX_DEPTH, MAX_VALUES
from kvconform.llm_args.operator.search import Survey
from kvconform.llm_args.operator.sizing import refuse_oversized
from kvconform.llm_args.operator.sources import Source

BAD = "kv_cache_config:\n  # too small\n  tokens_per_block: 0\n"


@pytest.mark.parametrize(
    ("text", "location", "line"),
    [
        (BAD, "", 3),
        ("a:\n  b: {kv_cache_config: {tokens_per_block: 0}}\n", "a.b.", 2),
        ("servers:\n- name: a\n- kv_cache_config:\n    tokens_per_block: 0\n", "servers[1].", 4),
        ("kind: Other\n---\nspec: {kv_cache_config: {tokens_per_block: 0}}\n", "[1].spec.", 3),
        ("data:\n  a.yaml: |\n\n    " + BAD.replace("\n", "\n    "), "data.a.yaml.", 6),
        ("a: 1\n" + yaml.dump({"b.yaml": BAD}, default_style='"', width=20), "b.yaml.", 3),
        ('args:\n- -x\n- \'{"kv_cache_config": {"tokens_per_block": 0}}\'\n', "args[1].", 3),
        ("x: &x\n  tokens_per_block: 0\nkv_cache_config:\n  <<: *x\n", "", 2),
        ('{\n "kv_cache_config":{\n  "tokens_per_block":0}}', "", 3),
    ],
)
@pytest.mark.parametrize("line_end", ["\n", "\r\n"])
def test_block_is_found_and_its_problem_placed(config, text, location, line, line_end):
    record = config.holding(text.replace("\n", line_end)).check(status=1)
    assert record["blocks"] == [f"{location}kv_cache_config"]
    (problem,) = record["problems"]
    assert problem["path"] == f"{location}kv_cache_config.tokens_per_block"
    assert problem["line"] == line


def test_every_problem_is_printed_at_once(config):
    config.holding(
        "max_batch_size: many\nnot_ours: [1]\nkv_cache_config:\n  enable_block_reus: true\n"
        "  block_reuse_config: {block_reuse_policy: per_request}\n  '[red]x\\e': 1\n"
    )
    first, second, third, fourth, summary, version = config.run(
        "check", status=1
    ).stdout.splitlines()
    assert first.startswith(f"{config.path}:1: error: max_batch_size: ")
    assert "enable_block_reuse" in second
    assert "kv_cache_config.block_reuse_config.policy" in third
    assert "[red]x" in fourth
    assert summary == f"{config.path}: invalid (kv_cache_config)"
    assert "TensorRT-LLM 1.0.0 to " in version


@pytest.mark.parametrize("text", ["", "# kv_cache_config:\n", "max_batch_size: many\n", "- 1\n"])
def test_file_without_a_block_passes_but_is_not_called_valid(config, text):
    assert "no kv_cache_config block found" in config.holding(text).run("check", status=0).stdout
    assert config.check(status=0)["verdict"] == "no settings"


def test_connector_is_judged_without_a_block(config):
    config.holding("kv_connector_config: {connector: nonesuch}\n")
    assert config.check(status=1)["problems"][0]["path"].startswith("kv_connector_config")
    config.holding("kv_connector_config: {connector: kvbm}\n")
    assert "valid (kv_connector_config)" in config.run("check", status=0).stdout


def test_allow_unknown_spares_unknown_keys_but_not_renamed_ones(config):
    config.holding("kv_cache_config: {brand_new: 1}\n")
    assert config.only_problem("--allow-unknown", status=0)["severity"] == "warning"
    assert config.check("--allow-unknown", status=0)["verdict"] == "unconfirmed"
    config.holding("kv_cache_config: {block_reuse_config: {block_reuse_policy: per_request}}\n")
    assert config.only_problem("--allow-unknown", status=1)["severity"] == "error"


def test_host_checks_can_be_skipped(config, tmp_path):
    config.holding(f"kv_cache_config: {{disk_cache_size: 1, disk_cache_path: {tmp_path}/no}}\n")
    assert "not a directory" in config.only_problem(status=1)["message"]
    assert config.check("--skip-host-checks", status=0)["problems"] == []


@pytest.mark.parametrize(
    ("text", "status", "line", "phrase"),
    [
        ("kv_cache_config:\n  dtype: fp8\n  dtype: fp8\n", 1, 3, "Duplicate key 'dtype'"),
        ("kv_cache_config: {}\nkv_cache_config: {}\n", 1, 2, "line 1"),
        ("a: {kv_cache_config: {}}\na: 1\n", 1, 2, "Duplicate key 'a'"),
        ("x: &x {dtype: a, dtype: fp8}\nkv_cache_config: {<<: *x}\n", 1, 1, "Duplicate"),
        ("a: 1\na: 2\nkv_cache_config: {}\n", 0, 2, "Duplicate key 'a'"),
        ("kv_cache_config:\n\tdtype: fp8\n", 1, 2, "tab"),
        ("kv_cache_config:\n  max_tokens: ${N}\n", 1, 2, "${N} is an unexpanded"),
        ("kv_cache_config:\n  max_tokens: $n\n", 1, 2, "$n is an unexpanded"),
        ("kv_cache_config: {max_tokens: ${N}}\n", 1, 1, "${N} is unexpanded"),
        ("kv_cache_config:\n  max_tokens: {{ .Values.n }}\n", 1, 2, "{{ .Values.n }}"),
        ("kv_cache_config:\n  kv_events_config:\n    topic: ${T}\n", 0, 3, "${T}"),
        ("kv_cache_config:\n  max_tokens: !ENV n\n", 1, 2, "!ENV"),
        ("kv_cache_config:\n  max_tokens: 0100\n", 0, 2, "octal: 64"),
        ("kv_cache_config:\n  dtype: off\n", 1, 2, "off as false"),
        ("kv_cache_config: *missing\n", 1, 1, "&missing"),
        ("kv_cache_config: {<<: 1}\n", 1, 1, "merge key"),
        ("kv_cache_config:\n  dtype:\xa0fp8\n  max_tokens: 1\n", 1, 2, "no-break space"),
        ("a:\n\xa0\xa0kv_cache_config: {}\n", 1, 2, "Did you mean kv_cache_config"),
        ("kv-cache-config: {}\n", 1, 1, "Did you mean kv_cache_config"),
        ("```yaml\nkv_cache_config: {}\n```\n", 1, 1, "code fence"),
        ('// note\n{\n  "kv_cache_config": {}}', 1, 1, "comments"),
        ("a: 1\n<<<<<<< HEAD\nb: 1\n", 1, 2, "merge conflict"),
        ('{\n\t"a": "b"\n\t"c": 1}', 1, 3, "expected ','"),
        ("a: 1\nb: \x07\n", 1, 2, "U+0007"),
        (b"a: 1\n# caf\xe9\n", 1, 2, "UTF-8"),
        ("a.yaml: |\n  kv_cache_config:\n    a: b: c\n", 1, 3, "Not valid YAML"),
        ("run: |\n  cat <<E\n  kv_cache_config:\n    a: 1\n  E\n", 2, 1, "not checked"),
        ('run: serve --args {"kv_cache_config":{}}\n', 2, 1, "not checked"),
        ("kv_cache_config: {}\nrun: serve --set kv_cache_config.dtype=x\n", 2, 2, "not checked"),
        ("kv_cache_config = {dtype = 'fp8'}\n", 1, 1, "one string"),
        ("kv_cache_dtype: fp8\nkv_cache_config: {}\n", 1, 1, "kv_cache_config.dtype"),
    ],
)
def test_cause_is_named(config, text, status, line, phrase):
    problems = config.holding(text).check(status=status)["problems"]
    assert [problem["line"] for problem in problems if phrase in problem["message"]] == [line]


def _bomb(wrap: str) -> str:
    levels = (f"a{n + 1}: &a{n + 1} " + wrap % ", ".join([f"*a{n}"] * 9) for n in range(12))
    return "a0: &a0 {x: 1}\n" + "\n".join(levels)


OVER_LIMITS = {
    "size": ("#" * (1 << 20) + "\n", "1 MiB"),
    "depth": ("[" * 200 + "]" * 200, "64 levels"),
    "unclosed depth": ("[" * 900_000, "64 levels"),
    "alias depth": (
        "a0: &a0 1\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}]\n" for n in range(70)),
        "64 levels",
    ),
    "aliases": (_bomb("[%s]"), "100,000 values"),
    "merges": (_bomb("{<<: [%s]}"), "100,000 values"),
    "in a string": (json.dumps({"a": _bomb("[%s]") + "\nkv_cache_config: {}"}), "100,000 values"),
    "cycle": ("a: &a [*a]\n", "its own anchor"),
}


@pytest.mark.parametrize("kind", OVER_LIMITS)
def test_input_over_a_limit_gets_no_verdict(config, kind):
    text, phrase = OVER_LIMITS[kind]
    assert phrase in config.holding(text).only_problem(status=2)["message"]
    assert phrase in config.run("migrate", "--write", status=2).output


@pytest.mark.skipif(not yaml.__with_libyaml__, reason="the quick count needs libyaml")
@pytest.mark.parametrize("kind", ["size", "values", "depth", "unclosed depth", "aliases", "merges"])
def test_oversized_file_never_reaches_the_slow_parser(config, monkeypatch, kind):
    monkeypatch.delattr("kvconform.llm_args.operator.parsing.YAML")
    text, phrase = OVER_LIMITS.get(kind, ("- 1\n" * 100_000, "100,000 values"))
    assert phrase in config.holding(text).only_problem(status=2)["message"]


def test_quick_pass_refuses_nothing_within_the_limits():
    nine_values = Source("a: &a [1, 2]\nb: *a\n")
    refuse_oversized(nine_values, MAX_VALUES - 9)
    deepest = "[" * (MAX_DEPTH + 1) + "]" * (MAX_DEPTH + 1)
    assert len(Survey(deepest).documents) == 1


def test_unreadable_file_does_not_hide_the_others(config):
    records = json.loads(config.holding(BAD).run("check", "--json", "missing", status=2).stdout)
    assert "No such file" in records[0]["problems"][0]["message"]
    assert records[1]["blocks"] == ["kv_cache_config"]


@pytest.mark.parametrize("command", ["check", "migrate"])
def test_commands_import_nothing_heavy(config, command):
    config.holding("kv_cache_config: {}\n")
    arguments = [sys.executable, "-X", "importtime", "-m", "kvconform", "config", command]
    done = subprocess.run([*arguments, config.path], capture_output=True, text=True, check=True)
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "pydantic" in imported
    assert not imported & {"torch", "pytest"}


@pytest.fixture
def hook():
    (hook,) = yaml.safe_load((Path(__file__).parents[2] / ".pre-commit-hooks.yaml").read_text())
    program, group, *arguments = hook["entry"].split()
    assert (program, group) == ("kvconform", "config")
    return arguments


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16", "utf-32-be"])
def test_pre_commit_hook_runs_the_check(config, hook, encoding):
    assert "tokens_per_block" in config.holding(BAD.encode(encoding)).run(*hook, status=1).stdout


def test_pre_commit_hook_sees_a_misspelt_block(config, hook):
    assert "Did you mean" in config.holding("kv_cahce_config: {}\n").run(*hook, status=1).stdout


UNRELATED = {
    "Helm": "{{- if .Values.x }}\nkind: Service\n{{- end }}\n",
    "broken": "a: b: c\n",
    "Latin-1": b"# caf\xe9\n",
    "large": "a: 1\n" * (1 << 18),
    "cycle": "a: &a [*a]\n",
}


@pytest.mark.parametrize("kind", UNRELATED)
def test_pre_commit_hook_passes_files_without_cache_settings(config, hook, kind):
    assert config.holding(UNRELATED[kind]).run(*hook, status=0).output == ""


def test_pre_commit_hook_sees_a_block_that_straddles_the_size_limit(config, hook):
    config.holding("#" * ((1 << 20) - 6) + "\n" + BAD).run(*hook, status=2)
