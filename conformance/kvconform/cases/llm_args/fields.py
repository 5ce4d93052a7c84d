"""One field at a time, at the edges of what its row of the manifest allows."""

from collections.abc import Iterator
from typing import Any

from kvconform.cases.llm_args.parser import Parser
from kvconform.cases.llm_args.surroundings import CACHE, CONNECTOR, MOONCAKE, around
from kvconform.llm_args.manifest import Row, type_atoms

_NEVER_KEPT = {f"{CACHE}.mamba_state_cache_interval", f"{MOONCAKE}.stage_through_host"}
"""Settings that a parser accepts, but whose given value it does not keep."""
_NULL_IS_FILLED_IN = {
    f"{CACHE}.kv_events_config.publisher",
    f"{CONNECTOR}.connector_module",
    f"{CONNECTOR}.connector_scheduler_class",
    f"{CONNECTOR}.connector_worker_class",
}


def field_follows_the_manifest(row: Row, parser: Parser) -> None:
    path, others = row.path, around(row.path)

    def kept(value: Any) -> dict[str, Any]:
        if path in _NEVER_KEPT or (value is None and path in _NULL_IS_FILLED_IN):
            return {}
        return {path: row.default if value is None else value}

    if row.required:
        parser.expect_refusal("CONFIG-3", others)
    else:
        parser.expect_values("CONFIG-1", others, kept(row.default))
    for value in _good_values(row):
        parser.expect_values("CONFIG-2", {**others, path: value}, kept(value))
    refused = list(_wrongly_typed(row))
    if not row.added_bounds:  # `added_bound_is_checked` judges those.
        refused += _beyond_bounds(row)
    for value in refused:
        parser.expect_refusal("CONFIG-3", {**others, path: value})


def added_bound_is_checked(row: Row, parser: Parser) -> None:
    for value in _beyond_bounds(row):
        parser.expect_refusal("CONFIG-4", {**around(row.path), row.path: value})


def _good_values(row: Row) -> Iterator[Any]:
    low, high = row.bounds.get("minimum"), row.bounds.get("maximum")
    edges = [edge for edge in (low, high) if edge is not None]
    samples: dict[str, list[Any]] = {
        "none": [None],
        "bool": [True, False],
        "int": [*edges, 1, 64],
        "float": [*edges, 0.5],
        "str": [row.default or "text"],
        "literal": row.allowed_values,
        "list[int]": [[row.bounds.get("items.minimum", 1), 64]],
        "list[float]": [[0.25, 0.75]],
        "list[literal]": [row.allowed_values],
    }
    for atom in sorted(type_atoms(row.type)):
        yield from samples[atom]


def _wrongly_typed(row: Row) -> Iterator[Any]:
    atoms = type_atoms(row.type)
    yield {"a": "mapping"}
    if "none" not in atoms:
        yield None
    if "str" not in atoms or "pattern" in row.bounds:
        yield "text"
    if "int" in atoms:
        yield 1.5


def _beyond_bounds(row: Row) -> Iterator[Any]:
    step = 0.01 if "float" in row.type else 1
    for key, limit in row.bounds.items():
        offset = {"minimum": -step, "exclusiveMinimum": 0, "maximum": step, "exclusiveMaximum": 0}
        if (name := key.removeprefix("items.")) in offset:
            value = limit + offset[name]
            # With a 1 beside it, a ratio of 0 still leaves the sum right.
            yield value if name == key else [value, 1]
        elif key in ("minItems", "minLength"):
            yield [] if key == "minItems" else ""
