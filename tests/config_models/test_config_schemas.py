"""The committed schemas accept what the models do, but for the exceptions in docs/config.md."""

import json
from itertools import combinations, product
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jsonschema import Draft202012Validator
from pydantic import ValidationError

from kvconform.cases.llm_args.parser import nested
from kvconform.cases.llm_args.rules import CONFLICTS
from kvconform.cases.llm_args.surroundings import around
from kvconform.llm_args.manifest import golden, type_atoms
from kvref.config import LlmArgs, problems
from kvref.config.presets import PRESETS
from kvref.config.renames import RENAMES

pytestmark = pytest.mark.filterwarnings("ignore::kvref.config.ConfigWarning")

SCHEMAS = Path(__file__).parents[2] / "schemas"
WHOLE, BLOCK = (
    Draft202012Validator(json.loads((SCHEMAS / f"{name}.schema.json").read_text()))
    for name in ("llm_args", "kv_cache_config")
)
UNSTATED = ("must sum to 1", "is not a directory", "under HELIX", "differs from its new name")
ROWS = {row.path: row for row in golden().fields}
WORDS = ["", ".", "text", "16GiB", "1.5 tib", "4GB", "HELIX", PRESETS["mooncake-store"][0]]


def values_for(row):
    """Good and bad ones, but none that pydantic would coerce."""
    atoms = type_atoms(row.type)
    values = [None, {}, "text", [], 2.5, *row.allowed_values]
    if "bool" in atoms:
        values += [True, False]
    elif atoms & {"int", "float"}:
        values += [-1, 0, 0.5, 1, 32, 64]
    if "str" in atoms:
        values += WORDS
    if "list" in row.type:
        values += [[-1], [0], [1], [0.5, 0.5], [8, None], [8, *row.allowed_values]]
    return values


def assert_they_agree(by_path):
    document = nested(by_path)
    errors = [p.message for p in problems(document) if p.severity == "error"]
    try:
        LlmArgs.model_validate(document)
    except ValidationError:
        assert errors, document
    else:
        assert not errors, document
    stated = [error for error in errors if not any(words in error for words in UNSTATED)]
    assert WHOLE.is_valid(document) == (not stated), (document, stated)
    if set(document) == {"kv_cache_config"}:
        assert BLOCK.is_valid(document["kv_cache_config"]) == (not stated), document


@pytest.mark.parametrize("validator", [WHOLE, BLOCK], ids=["llm_args", "kv_cache_config"])
def test_schema_is_valid(validator):
    assert Draft202012Validator(Draft202012Validator.META_SCHEMA).is_valid(validator.schema)


def test_they_agree_on_each_field_alone():
    for path, row in ROWS.items():
        for value in values_for(row):
            assert_they_agree({**around(path), path: value})


RULED = [
    {**valid, **change}
    for name, (valid, change) in CONFLICTS.items()
    if name != "null-cache-section"
]
RULED = [by_path for by_path in RULED if set(by_path) <= set(ROWS)]


def test_they_agree_on_each_part_of_each_rule():
    for by_path, size in product(RULED, range(5)):
        for part in combinations(by_path.items(), size):
            assert_they_agree(dict(part))


@st.composite
def documents(draw):
    """Part of a broken rule, with changes that lean towards the fields that rules read."""
    start = draw(st.sampled_from(RULED))
    by_path = {path: value for path, value in start.items() if draw(st.integers(0, 3))}
    paths = st.sampled_from(sorted({p for ruled in RULED for p in ruled})) | st.sampled_from(
        [*ROWS]
    )
    for path in draw(st.lists(paths, max_size=3)):
        row = ROWS[path]
        good = [row.default] if "list" in row.type else [row.default, *row.allowed_values]
        by_path[path] = draw(st.sampled_from(good) | st.sampled_from(values_for(row)))
    if not draw(st.integers(0, 9)):
        stray = [".".join(rename.old) for rename in RENAMES if not rename.still_accepted]
        by_path[draw(st.sampled_from([*stray, "kv_cache_config.unknown"]))] = 1
    return by_path


@settings(derandomize=True, database=None, deadline=None, max_examples=400)
@given(documents())
def test_they_agree_on_random_documents(by_path):
    assert_they_agree(by_path)


@pytest.mark.parametrize(
    ("path", "value", "schema_accepts"),
    [
        ("kv_cache_config.tokens_per_block", "32", False),
        ("kv_cache_config.use_uvm", 1, False),
        ("kv_cache_config.dtype", "FP8", False),
        ("kv_cache_config.pool_ratio", [0.5], True),
        ("tensor_parallel_size", 8, True),
        ("kv_cache_config.mamba_state_config.additional_snapshot_offsets_from_end", [8.0], True),
        ("kv_cache_config.free_gpu_memory_fraction", float("nan"), True),
    ],
)
def test_documented_exception_is_one(path, value, schema_accepts):
    document = nested({path: value})
    assert WHOLE.is_valid(document) == schema_accepts == bool(problems(document))
