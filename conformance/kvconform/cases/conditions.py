"""Runs stories under the conditions that the rows of `golden/conditions.json` give them."""

import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import fields, replace
from functools import partial
from typing import Any

from kvconform.cases.disturbed import Conditions, Disturbed
from kvconform.cases.registry import Story
from kvconform.driver.errors import NoRoom
from kvconform.protocol import Capability, Declaration, Layer
from kvconform.resources import shipped
from kvconform.sim.case import Case
from kvconform.sim.presets import FULL, POLICIES, STATE

Row = Mapping[str, Any]

_KINDS: dict[str, Callable[[int], Layer]] = {
    "full": lambda block: FULL,
    "window": lambda block: Layer("window", window=block + block // 2 + 1),
    "sinks": lambda block: Layer("window", window=block + 1, sinks=2),
    "state": lambda block: STATE,
    "compressed": lambda block: Layer("compressed", ratio=2 - block % 2, keys_only=True),
}
_PREFIXES: dict[str, dict[str, Any]] = {
    "device": {},
    "host": {"host": 1024},
    "disk": {"host": 8, "disk": 1024},
    "store": {"store": True},
    "synchronous": {"connector": True},
    "asynchronous": {"connector": True},
    "prefill-server": {"connector": True},
}
_DISTURBANCES: dict[str, set[Capability]] = {
    "none": set(),
    "preempted": set(),
    "squeezed": set(),
    "evicting": set(),
    "suspended": {Capability.SUSPEND},
    "reverted": {Capability.REVERT},
    "ahead": {Capability.RUN_AHEAD},
    "drafts": set(),
}
_PARTIAL: dict[str, dict[str, Any]] = {
    "default": {},
    "off": {"partial": False},
    "takeover": {"partial": True, "copy": False},
}
_SETTINGS: dict[str, dict[str, Any]] = {
    "none": {},
    "events": {"events": 2**16},
    "rewind": {"rewind": 1},
    "pool_ratio": {"uneven": True},
    "limits": {"dtype": "bfloat16", "most_bytes": 2**40, "memory_fraction": 0.8},
}

FACTORS: dict[str, list[Any]] = {
    "model": [
        "full",
        "window",
        "state",
        "compressed",
        "full+window",
        "full+state",
        "full+compressed",
        "window+state",
        "window+compressed",
        "state+compressed",
        "window+state+full",
        "sinks+window",
    ],
    "prefix": list(_PREFIXES),
    "disturbance": list(_DISTURBANCES),
    "pool": ["fresh", "warm", "short"],
    "duplicate": [False, True],
    "saving": [False, True],
    "policy": POLICIES,
    "partial": list(_PARTIAL),
    "snapshots": ["usual", "aligned", "unaligned", "from-end", "branch"],
    "setting": list(_SETTINGS),
    "chunk": ["whole", "short", "long"],
    "block": [4, 1, 2, 16],
}
"""The values of each condition. The first value needs no capability of a backend."""
_MODULES = [
    "prefixes",
    "partial",
    "scopes",
    "keys",
    "probes",
    "policies",
    "hybrid",
    "snapshots",
    "conversations",
    "forks",
    "weights",
    "speculation",
]
"""The modules whose stories run under conditions, except for those in `_LEFT_OUT`."""
_LEFT_OUT = {
    # These are about one size or one order of calls, or are too long to run a dozen times.
    "one_prefix_with_many_continuations",
    "hundreds_share_one_prefix",
    "overlapping_turns",
    "turns_that_are_loaded_from_outside",
    "images_share_the_block_that_decode_completes",
    "fork_computes_shared_blocks_again",
    "nested_prompts_end_in_one_step",
    "forks_outgrow_the_pool",
    "prompt_begins_with_the_tokens_of_a_later_block",
    "thue_morse_prompts_do_not_collide",
    "memory_stays_flat_in_a_long_request",
    "abandoned_conversations_never_cause_a_refusal",
    "reuse_can_be_turned_off",
    # These check nothing but their own expectation.
    "forks_share_their_whole_blocks",
    "drafts_past_the_stop_cost_no_snapshot",
    "weights_change_under_a_transfer",
    "two_tenants_use_one_conversation_id",
    "prompt_that_fills_the_pool_comes_twice",
    "overriding_the_policy_gives_a_warning",
    "listed_pages_are_evicted_last",
    "probe_holds_no_page",
    "probe_does_not_renew_a_prefix",
}
_TREE_STORY, _STATE_STORY = "accepted_path_moves_up", "state_of_the_last_accepted_token_goes_on"
_PAGES = 28
_WITH_A_STORE = {"prefix": "store", "saving": False}


def portable(stories: Sequence[Story]) -> dict[str, list[Story]]:
    """The stories that run under conditions, by the name of their script."""
    found: dict[str, list[Story]] = {}
    for story in stories:
        name, module = story.script.__name__, story.script.__module__.rpartition(".")[2]
        is_special = {"ahead", "reuse"} & story.parameters.keys()
        if module in _MODULES and name not in _LEFT_OUT and not is_special:
            # Each part of a key is a story of its own, so that each meets every condition.
            found.setdefault(",".join([name, *story.parameters.get("part", ())]), []).append(story)
    return found


def is_possible(row: Row) -> bool:
    """Whether the row's conditions can hold together. The row need not have every column."""
    has_tiers = row.get("prefix") in ("host", "disk") or row.get("disturbance") == "suspended"
    conflicts = [
        row.get("story") in (_TREE_STORY, _STATE_STORY) and not _suits_a_story_with_drafts(row),
        row.get("disturbance") == "drafts" and "state" in row.get("model", ""),
        row.get("saving") and row.get("prefix") == "store",
        row.get("setting") == "pool_ratio" and has_tiers,
        row.get("setting") == "rewind" and row.get("policy") in POLICIES[1:],
    ]
    return not any(conflicts)


def _suits_a_story_with_drafts(row: Row) -> bool:
    """These stories may propose drafts on a recurrent model, which rules out a connector."""
    story, model = row["story"], row.get("model")
    conflicts = [
        row.get("saving"),
        row.get("prefix", "device") not in ("device", "host", "disk"),
        row.get("disturbance") in ("ahead", "drafts"),
        model and story == _TREE_STORY and "compressed" in model,
        model and story == _STATE_STORY and "state" not in model,
    ]
    return not any(conflicts)


def rows() -> list[Row]:
    array = json.loads(shipped("golden/conditions.json").read_bytes())
    return [dict(zip(array["columns"], row, strict=True)) for row in array["rows"]]


def conditioned_cases(stories: Sequence[Story]) -> Iterator[Case]:
    by_name = portable(stories)
    for number, row in enumerate(rows()):
        # Unpacking fails if a story has lost a value that a row has, and so a baseline may name.
        (story,) = (story for story in by_name[row["story"]] if story.takes(row["parameters"]))
        name = f"under_conditions[{row['story']},row={number}]"
        yield replace(
            _case(story, name, _without_conditions(row)),
            is_thorough=row["thorough"],
            fit=partial(_fit, story, name, number, row),
        )


def _without_conditions(row: Row) -> dict[str, Any]:
    """The row with each factor at its first value.

    A prefill server is the exception: such a row is of no use without it.
    """
    needed = {"prefix": row["prefix"]} if row["prefix"] == "prefill-server" else {}
    plain = {factor: values[0] for factor, values in FACTORS.items()}
    return plain | needed | {"parameters": row["parameters"]}


def _fit(story: Story, name: str, number: int, row: Row, declared: Declaration) -> Case:
    """The row's case for one backend.

    Each condition is kept if the backend can take it together with those that are already kept.
    """
    kept = _without_conditions(row)
    if (
        declared.connector
        and kept["prefix"] == "device"
        and is_possible({"story": row["story"], **_WITH_A_STORE})
    ):
        # Some connectors find a prefix by its full-attention blocks, and take no other models.
        model = "+".join(dict.fromkeys([*row["model"].split("+"), "full"]))
        row = {**row, **_WITH_A_STORE, "model": model}
        kept |= _WITH_A_STORE
    kinds = row["model"].split("+")
    models = [f"{kind}+full" if declared.connector and kind != "full" else kind for kind in kinds]
    attempts = [("model", model) for model in models] + [(f, row[f]) for f in FACTORS]
    if number % 2:  # Of two conditions that exclude each other, either one is kept in some rows.
        attempts.reverse()
    for factor, value in attempts:
        if factor == "model" and value.count("+") < kept["model"].count("+"):
            continue  # A mix of layers that is already kept does not give way to a simpler one.
        if _case(story, name, kept | {factor: value}).needs <= set(declared.capabilities):
            kept[factor] = value
    return _case(story, name, kept | {"block": _block_size(story, number, row, declared)})


def _block_size(story: Story, number: int, row: Row, declared: Declaration) -> int:
    """If the row's size is not usable, the rows take turns at the three smallest that are."""
    wanted = int(row["block"])
    if not declared.block_sizes:
        return max(wanted, story.least_block)
    usable = story.usable_blocks(declared.block_sizes)
    if wanted in usable:
        return wanted
    smallest = usable[:3]
    return smallest[number % len(smallest)]


def _case(story: Story, name: str, row: Row) -> Case:
    """The row's conditions replace the story's parameters, except those that the story fixes."""
    chosen = {axis: row["parameters"][axis] for axis in story.axes}
    block = row["block"]
    given = {factor: row[factor] for factor in ("policy", "chunk")} | _PARTIAL[row["partial"]]
    layers = tuple(_KINDS[kind](block) for kind in row["model"].split("+"))
    if STATE in layers:
        given["snapshots"] = row["snapshots"]
    fixed = {k: v for k, v in story.parameters.items() if k in given and k not in story.axes}
    if "partial" in chosen:
        chosen["partial"] = None  # The row decides, also where it leaves the manager's default.
    chosen |= given | fixed | _SETTINGS[row["setting"]] | _PREFIXES[row["prefix"]]
    if chosen["policy"] != POLICIES[0]:
        chosen.pop("rewind", None)  # It is valid under no other policy.
    chosen |= {"block": block, "pages": _PAGES, "connector": row["saving"] or "connector" in chosen}
    if row["disturbance"] == "suspended":
        chosen.setdefault("host", 1024)
    if row["disturbance"] == "drafts":
        chosen["max_drafts"] = block + 1
    case = story.case(name, chosen, layers)
    conditions = Conditions(**{field.name: row[field.name] for field in fields(Conditions)})
    of_prefix = {Capability.DISAGGREGATED} if row["prefix"] == "prefill-server" else set()
    return replace(
        case,
        script=partial(_tell, case),
        capabilities=case.capabilities | _DISTURBANCES[row["disturbance"]] | of_prefix,
        sim=partial(Disturbed, conditions),
        conditions=", ".join(f"{k}={row[k]}" for k in FACTORS if row[k] != FACTORS[k][0]),
    )


def _tell(case: Case, sim: Any) -> None:
    sim.warm_up()
    try:
        with sim.telling():
            case.script(sim)
    except NoRoom as error:
        # The manager was right to refuse. The steps so far are still checked for leaks.
        sim.loop.notes.cut_short = f"under its conditions, {error}"
