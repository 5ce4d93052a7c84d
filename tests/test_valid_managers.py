"""No valid manager fails a walk, whatever its mix of behaviours, traits and capabilities."""

import json
import os
from dataclasses import asdict
from typing import get_args, get_type_hints

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from kvconform.driver.config import Subject
from kvconform.driver.connector import ScriptedConnector
from kvconform.faults import VARIANTS
from kvconform.faults.mixes import mix
from kvconform.faults.registry import WITH_TENSORS
from kvconform.faults.variants import PARTS, TRAIT_PARTS
from kvconform.fuzz.exploration import any_walk
from kvconform.ops.stable_random import StableRandom
from kvconform.protocol import TRTLLM_QUIRKS, Capability, Traits
from kvconform.scenario.format import scenario_of
from kvconform.sim.loop import Failure
from kvconform.sim.presets import take_config

DRAWS = int(os.environ.get("KVCONFORM_DRAWS", 0))
"""If set, how many managers to draw. The draws then differ from run to run."""

QUEUEING = "looks-up-when-scheduled preempts counts-tokens"
CHOICES = [
    f"{QUEUEING} swaps shares-loads skips-ahead",
    "publishes-on-reserve publishes-after-prefill publishes-a-step-late publishes-when-finished "
    "keeps-prompt-ends snapshots-replies",
    "recomputes-in-place recomputes-last-block hits-whole-blocks",
    "hits-whole-media",
    "limits-token-ids",
    "declares-little evicts-leaves evicts-at-random",
    "holds-spare-pages reserves-max-tokens",
    "keeps-windows",
    "deduplicates",
    "clears-states",
    "stops-at-forks",
    "drops-preempted",
    "announces-copies",
    "stores-privately",
    "loads-whole-chunks",
]
"""A manager has at most one part of each line, as those make the same decision."""

CLASHES = [
    ("shares-loads", CHOICES[1], None),
    (QUEUEING, "publishes-on-reserve", Capability.PARTIAL_REUSE),
    (QUEUEING, "publishes-on-reserve", Capability.REVERT),
]
"""A part from the first list and one from the second make an invalid manager together.

If a capability follows, that holds only for a manager that declares it.
"""

LOOSER_TRAITS = {
    "hit_granularity": [2, 2**20],
    "retention": ["unspecified"],
    "eviction": ["unspecified"],
    "keeps_preempted": [False],
    "recovers_async_loads": [False],
    "recovers_sync_loads": [False],
    "sheds_windows": [False],
    "quirks": [TRTLLM_QUIRKS, *((quirk,) for quirk in TRTLLM_QUIRKS)],
    "shares_store": [False],
    "store_granularity": [0],
    "counters": [()],
    "publishes_past_forks": [False],
    "hits_inside_media": [False],
    "recomputed_blocks": [2],
    "updates_under_transfers": [False],
    "token_limit": [2**19],
}
"""Any manager may declare these values of traits, as they only promise less."""

ALL_PARTS = PARTS | TRAIT_PARTS


def clashes(names):
    """The capabilities that a mix of these parts must lack. None stands for an invalid mix."""
    return {
        capability
        for some, others, capability in CLASHES
        if {*some.split()} & {*names} and {*others.split()} & {*names}
    }


def has_no_clash(names):
    return None not in clashes(names)


def perhaps(values):
    return st.sampled_from([None] * max(3, len(values) // 2) + values)


@st.composite
def valid_managers(draw):
    choices = st.tuples(*(perhaps(line.split()) for line in CHOICES))
    names = [name for name in draw(choices.filter(has_no_clash)) if name]
    lacks = draw(st.sets(st.sampled_from(sorted(set(Capability) - {Capability.TENSORS}))))
    lacks |= clashes(names)
    traits = {}
    for trait in draw(st.sets(st.sampled_from(sorted(LOOSER_TRAITS)), max_size=3)):
        traits[trait] = draw(st.sampled_from(LOOSER_TRAITS[trait]))
    name = f"{names}, without {sorted(capability.value for capability in lacks)}, with {traits}"
    return mix(name, [ALL_PARTS[name] for name in names], lacks, traits)


@settings(
    max_examples=DRAWS or 150,
    derandomize=not DRAWS,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
@given(valid_managers(), st.integers(0, 2**32))
def test_a_valid_manager_passes_a_walk(manager, seed):
    subject = Subject(manager, manager.declare({}))
    spare_pages = manager.manager.declares.get("spare_pages", 0)
    try:
        any_walk(subject, StableRandom(seed), spare_pages)
    except Failure as failure:
        scenario = json.dumps(scenario_of(failure))
        pytest.fail(f"{manager.id}\n{failure.violation.finding}\n{scenario}")


def test_every_part_is_drawn():
    assert sorted(name for line in CHOICES for name in line.split()) == sorted(ALL_PARTS)


def test_each_value_of_each_trait_and_each_capability_has_a_variant():
    """Only variants get a whole run, from `nox -s faults -- --variants`. Other mixes do not."""
    declared, capabilities = [], set()
    for variant in [*VARIANTS.values(), WITH_TENSORS]:
        subject = Subject(variant, variant.declare({}))
        setup = take_config({"block": 4}).setup(subject, ScriptedConnector(), None)
        declared.append(asdict(variant.create(setup).layout().traits))
        capabilities |= set(subject.declaration.capabilities)
    assert capabilities == set(Capability)

    for trait, hint in get_type_hints(Traits).items():
        values = {str(traits[trait]) for traits in declared}
        assert len(values) > 1, trait
        assert values >= {choice for choice in get_args(hint) if isinstance(choice, str)}, trait
