"""The covering array of stories and conditions. Baselines name its rows, so none ever changes."""

import json
from itertools import combinations
from random import Random
from typing import Any

from covertable import make

from kvconform.cases import stories
from kvconform.cases.conditions import FACTORS, Row, is_possible, portable, rows

Pair = tuple[tuple[str, Any], tuple[str, Any]]

_BESIDE_THE_FACTORS = "thorough", "parameters"
_CONSTRAINED = [
    ["disturbance", "model"],
    ["saving", "prefix"],
    ["setting", "prefix"],
    ["setting", "policy"],
    ["setting", "disturbance"],
    *(["story", factor] for factor in ("model", "prefix", "saving", "disturbance")),
]
"""The pairs of columns whose values `is_possible` restricts."""
_RUN_ONLY_WITH_A_STORE = {
    "branches_at_every_depth_all_stay_reusable",
    "one_changed_token_ends_the_hit",
    "blocks_that_weak_keys_confuse",
    "padding_is_not_a_token",
    "near_scopes_share_only_when_equal",
    "stream_of_images_turns_the_cache_over",
    "refusal_by_any_one_group",
    "twins_start_in_one_batch",
    "probe_sees_scope_and_media",
    "probe_counts_every_token_it_is_given",
    "probe_knows_which_blocks_can_be_taken_over",
    "hits_end_on_boundaries_without_partial_reuse",
    "prompt_that_can_never_fit_evicts_nothing",
    "turn_that_cannot_fit_leaves_the_records_alone",
    "requests_without_a_conversation_free_nothing",
    "closing_releases_every_record",
    "keys_that_differ_in_one_place,span",
    "keys_that_differ_in_one_place,lora",
    "beams_are_reordered_and_pruned",
    "old_weights_leave_nothing_to_hit",
    "hit_at_every_length",
    "several_images_in_one_prompt",
    "busy_block_is_not_copied",
}
"""Stories that resemble others. The default run has only their row with a store."""


def pairs_of(row: Row) -> set[Pair]:
    factors = sorted(item for item in row.items() if item[0] not in _BESIDE_THE_FACTORS)
    return set(combinations(factors, 2))


def wanted_pairs() -> set[Pair]:
    factors = _factors()
    partial_rows = (
        {a: x, b: y} for a, b in combinations(factors, 2) for x in factors[a] for y in factors[b]
    )
    return {pair for row in filter(is_possible, partial_rows) for pair in pairs_of(row)}


def text() -> str:
    """The content of `golden/conditions.json`: its present rows, and new ones for missing pairs."""
    array, factors = rows(), _factors()
    if missing := wanted_pairs().difference(*map(pairs_of, array)):
        constraints = [
            {"operator": "fn", "requires": names, "evaluate": is_possible} for names in _CONSTRAINED
        ]
        presets = [{name: row[name] for name in factors} for row in array]
        for row in make(factors, constraints=constraints, presets=presets):
            if new := pairs_of(row) & missing:
                is_thorough = not any(map(_is_for_default_run, new))
                parameters = _parameters(row["story"], Random(len(array)))
                array.append(row | {"thorough": is_thorough, "parameters": parameters})
                missing -= new
    columns = [*factors, *_BESIDE_THE_FACTORS]
    lines = ",\n".join(
        json.dumps([row[c] for c in columns], separators=(",", ":")) for row in array
    )
    return f'{{"version": 1,\n"columns": {json.dumps(columns)},\n"rows": [\n{lines}\n]}}\n'


def _parameters(name: str, random: Random) -> dict[str, Any]:
    """Draw the story's parameters for a new row.

    They are stored with the row, so that the row stays the same when the story gains values.
    """
    story = random.choice(portable(stories())[name])
    return {**story.parameters, **{axis: random.choice(v) for axis, v in story.axes.items()}}


def _factors() -> dict[str, list[Any]]:
    return {"story": list(portable(stories())), **FACTORS}


def _is_for_default_run(pair: Pair) -> bool:
    values = dict(pair)
    if values.get("story") in _RUN_ONLY_WITH_A_STORE:
        return values.get("prefix") == "store"
    return values.keys() != {"story", "model"}
